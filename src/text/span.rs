//! A duration as a person writes it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

/// A duration that is written with its unit, such as `90s` or `1h 30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Span(pub Duration);

impl Span {
    pub const fn seconds(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl FromStr for Span {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let duration = humantime::parse_duration(text)
            .map_err(|_| anyhow!("{text:?} is not a duration such as 30s, 10m or 2h"))?;
        // To the parser a capital M is a month, which nobody means here.
        ensure!(
            !text.contains('M'),
            "{text:?} has a capital M, which means months; write minutes as m"
        );
        ensure!(duration.as_secs() < 1 << 32, "{text:?} is too long");
        Ok(Self(duration))
    }
}

super::deserialize_from_str!(Span);
