//! The wall clock, which a board without a battery starts in 1970, and the boot
//! clock, which nobody sets.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// 2026-01-01. A clock that says less has not been set.
const EARLIEST: Duration = Duration::from_secs(1_767_225_600);

/// The time since 1970, unless the clock is unset.
pub fn now() -> Option<Duration> {
    let now = SystemTime::UNIX_EPOCH.elapsed().ok();
    now.filter(|&now| now >= EARLIEST)
}

/// What the clock says, set or not, in RFC 3339.
pub fn timestamp() -> String {
    crate::text::timestamp(SystemTime::now())
}

/// The time since the kernel started.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}
