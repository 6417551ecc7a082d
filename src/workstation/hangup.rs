//! Lets a command clean up when its terminal goes away.

use anyhow::Result;
use signal_hook::consts::SIGHUP;

use crate::{text, wait};

/// Makes SIGHUP cancel the work, so that the drafts are also removed if the terminal goes away. It
/// leaves the signal alone if it is ignored, as under `nohup`.
pub fn catch_hangup() -> Result<()> {
    let status = text::read_file("/proc/self/status".as_ref()).unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    if ignored.unwrap_or(0) & 1 << (SIGHUP - 1) == 0 {
        signal_hook::flag::register(SIGHUP, &wait::SIGNALLED)?;
    }
    Ok(())
}
