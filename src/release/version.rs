//! Versions, and the Kubernetes minors that they belong to.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};

use crate::text::deserialize_from_str;

/// A semantic version; read with or without its `v`, and shown with it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(semver::Version);

impl Version {
    /// With the `v`. It has to fit a slot record.
    pub const MAX_LENGTH: usize = 40;

    pub fn minor(&self) -> Minor {
        Minor(self.0.major, self.0.minor)
    }
}

fn without_v(text: &str) -> &str {
    text.strip_prefix(['v', 'V']).unwrap_or(text)
}

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = without_v(text);
        ensure!(
            bare.len() < Self::MAX_LENGTH,
            "a version has at most {} characters",
            Self::MAX_LENGTH
        );
        bare.parse()
            .map(Self)
            .map_err(|cause| anyhow!("{text:?} is not a version such as v1.34.3 ({cause})"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("v{}", self.0))
    }
}

impl serde::Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// The `1.34` of Kubernetes v1.34.3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Minor(pub u64, pub u64);

impl FromStr for Minor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = without_v(text).split('.').map(str::parse::<u64>);
        let mut next = || numbers.next()?.ok().filter(|&number| number < 1000);
        let minor = next().zip(next()).map(|(major, minor)| Self(major, minor));
        minor.with_context(|| format!("{text:?} is not a Kubernetes version such as v1.34.3"))
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

deserialize_from_str!(Version, Minor);
