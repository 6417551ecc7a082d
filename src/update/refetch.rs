//! Telling a bad image from a bad network: only the first is wrong in the same way twice.

use anyhow::Result;
use log::warn;

use crate::fault::{Reason, fail};
use crate::source::Location;

/// In one pass. A later pass starts afresh.
const MOST_FETCHES: usize = 3;

/// Calls `fetch` until it works, or blames the image in words that it has used before.
/// Those hold a digest wherever two faults could else read alike. Its argument says
/// whether this is a repeat.
pub fn until_certain<T>(source: &Location, mut fetch: impl FnMut(bool) -> Result<T>) -> Result<T> {
    let blames_image = |reason: Reason| {
        reason.condemns() || matches!(reason, Reason::UnsupportedImage | Reason::IncompatibleImage)
    };
    let mut complaints = Vec::new();
    loop {
        let error = match fetch(!complaints.is_empty()) {
            Err(error) if source.is_remote() && blames_image(Reason::of(&error)) => error,
            outcome => return outcome,
        };
        let complaint = format!("{error:#}");
        if complaints.contains(&complaint) {
            return Err(error);
        }
        if complaints.len() + 1 == MOST_FETCHES {
            fail!(
                DownloadFailed,
                "{source} has arrived damaged {MOST_FETCHES} times, each in another way; the \
                 last: {complaint}"
            );
        }
        warn!("{complaint}; the fault may lie on the way, so fetching it again");
        complaints.push(complaint);
    }
}
