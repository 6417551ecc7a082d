//! Versions of images, and of the Kubernetes inside them.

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

    /// What an image holds unless its catalog entry says otherwise.
    pub fn kubernetes(&self) -> Kubernetes {
        Kubernetes {
            minor: Minor(self.0.major, self.0.minor),
            patch: self.0.patch,
        }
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
        let version = text.parse().ok().map(|v: Version| v.kubernetes());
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

deserialize_from_str!(Version, Kubernetes);
