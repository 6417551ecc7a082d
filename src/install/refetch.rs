//! Tells a bad image from a bad network: only a bad image is wrong in the same way twice.

use anyhow::Result;
use log::warn;

use crate::fault::{Reason, Symptom, fail};
use crate::source::Location;

/// One pass fetches an image at most this many times. A later pass starts counting again.
const MOST_FETCHES: usize = 3;

/// Calls `fetch` until it succeeds, or until it fails with a [`Symptom`] that it has shown before.
/// The argument of `fetch` says whether an earlier call has failed.
///
/// Only an error that blames the image is retried, and only if the source is remote. After
/// [`MOST_FETCHES`] different symptoms, this fails with `DownloadFailed`.
pub fn refetch_if_damaged<T>(
    source: &Location,
    mut fetch: impl FnMut(bool) -> Result<T>,
) -> Result<T> {
    let blames_image = |reason: Reason| {
        reason.marks_image_bad()
            || matches!(reason, Reason::UnsupportedImage | Reason::IncompatibleImage)
    };
    let mut symptoms = Vec::new();
    loop {
        let error = match fetch(!symptoms.is_empty()) {
            Err(error) if source.is_remote() && blames_image(Reason::of(&error)) => error,
            outcome => return outcome,
        };
        let symptom = Symptom::of(&error);
        if symptom.is_some() && symptoms.contains(&symptom) {
            return Err(error);
        }
        symptoms.push(symptom);
        if symptoms.len() == MOST_FETCHES {
            fail!(
                DownloadFailed,
                "{source} has arrived damaged {MOST_FETCHES} times, differently each time; the \
                 last: {error:#}"
            );
        }
        warn!("{error:#}; the network may have damaged the image, so slotup is fetching it again");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how a download ends whose fetches fail with these sizes and messages.
    fn ending(fetches: [(u64, &str); MOST_FETCHES]) -> Reason {
        let (source, mut fetches) = ("http://images/a".parse().unwrap(), fetches.into_iter());
        let fetch = |_| -> Result<()> {
            let (size, message) = fetches.next().unwrap();
            fail!(SizeMismatch, symptom = size, "{message}")
        };
        Reason::of(&refetch_if_damaged(&source, fetch).unwrap_err())
    }

    #[test]
    fn the_symptom_decides_and_the_message_does_not() {
        assert_eq!(ending([(1, "a"), (2, "b"), (1, "c")]), Reason::SizeMismatch);
        assert_eq!(
            ending([(1, "a"), (2, "a"), (3, "a")]),
            Reason::DownloadFailed
        );
    }
}
