//! The version of the Kubernetes that an image contains.

use std::fmt;

/// A Kubernetes minor release, as its major and minor numbers. The minor of v1.34.3 is `1.34`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Minor(pub u64, pub u64);

impl Minor {
    /// Returns how many minors this one is ahead of `other`, which is negative if it is behind. A
    /// major release counts as a million minors.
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

/// A version of Kubernetes as kubeadm takes it: three numbers and no suffix. It is parsed by way of
/// [`Version`](super::Version), so its `FromStr` is beside that type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kubernetes {
    pub minor: Minor,
    pub patch: u64,
}

impl Kubernetes {
    /// The highest version that is taken for a real Kubernetes. A slot record has room for a
    /// version of this length.
    pub const MAX: Self = Self {
        minor: Minor(9, 999),
        patch: 999,
    };

    /// Whether a cluster that runs slotup could have this version, or one within its version skew.
    /// An image that is numbered v1.3.0 or v2.0.0 does not hold a Kubernetes of that number.
    pub fn is_plausible(self) -> bool {
        matches!(self.minor, Minor(1, 20..))
    }

    /// Returns the version without its `v`, such as `1.34.3`.
    pub fn bare(self) -> String {
        format!("{}.{}", self.minor, self.patch)
    }
}

impl fmt::Display for Kubernetes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "v{}", self.bare())
    }
}
