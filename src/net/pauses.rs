//! Remembers the pauses for which servers have asked with `Retry-After`.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;

use super::Url;
use crate::fault::Reason;
use crate::wait::{Deadline, locked};

/// The longest `Retry-After` that is obeyed, so that one wrong header cannot keep a long-running
/// process away from its server for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);

/// The pauses that are in force. The list is global so that later passes wait too.
static PAUSES: Mutex<Vec<Pause>> = Mutex::new(Vec::new());

#[derive(Clone)]
struct Pause {
    url: Url,
    /// The message that says how the server has answered.
    message: String,
    until: Deadline,
}

/// Records that the server of `url` has asked for a pause of this `length` in a `refusal`. Returns
/// the error that each request for `url` gets until the pause is over.
pub fn begin(url: Url, length: Duration, refusal: &anyhow::Error) -> anyhow::Error {
    let message = format!("{refusal}, and its Retry-After asks for a pause");
    let error = Reason::DownloadFailed.error(&message);
    locked(&PAUSES).push(Pause {
        url,
        message,
        until: Deadline::after(length.min(LONGEST_PAUSE)),
    });
    error
}

/// Returns how much of the pause for `url` is left, or `None` if the URL may be requested now.
pub fn left(url: &Url) -> Option<Duration> {
    Some(find(url)?.until.left())
}

/// Fails while a pause for `url` is in force.
pub fn check(url: &Url) -> Result<()> {
    match find(url) {
        Some(pause) => Err(Reason::DownloadFailed.error(pause.message)),
        None => Ok(()),
    }
}

fn find(url: &Url) -> Option<Pause> {
    let mut all = locked(&PAUSES);
    all.retain(|pause| !pause.until.has_passed());
    all.iter().find(|pause| pause.url == *url).cloned()
}
