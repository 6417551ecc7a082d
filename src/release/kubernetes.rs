//! Versions of the Kubernetes inside an image.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

use super::Version;
use crate::text::deserialize_from_str;

/// The `1.34` of Kubernetes v1.34.3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Minor(pub u64, pub u64);

impl Minor {
    /// How many minors this one is ahead of `other`; a major is very many.
    pub fn ahead_of(self, other: Self) -> i128 {
        let rank = |minor: Self| i128::from(minor.0) * 1_000_000 + i128::from(minor.1);
        rank(self) - rank(other)
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A version of Kubernetes as kubeadm takes it: with no suffix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kubernetes {
    pub minor: Minor,
    pub patch: u64,
}

impl Kubernetes {
    /// It has to fit a slot record.
    pub const LAST: Self = Self {
        minor: Minor(9, 999),
        patch: 999,
    };

    pub fn bare(self) -> String {
        format!("{}.{}", self.minor, self.patch)
    }
}

impl FromStr for Kubernetes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let version = text.parse().ok().and_then(|v: Version| v.kubernetes());
        version
            .filter(|version| version.bare().len() <= Self::LAST.bare().len())
            .with_context(|| format!("{text:?} is not a Kubernetes version such as v1.34.3"))
    }
}

impl fmt::Display for Kubernetes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "v{}", self.bare())
    }
}

deserialize_from_str!(Kubernetes);
