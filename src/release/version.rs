//! Parses and orders the versions of images.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::{Kubernetes, Minor};
use crate::text::deserialize_from_str;

const MAX_NUMBERS: usize = 5;

/// A version whose first number is at least this is a calendar version.
const FIRST_YEAR: u64 = 2000;

/// The version of an image: one to five numbers between dots, and an optional suffix.
///
/// A leading `v`, leading zeros and missing numbers make no difference, so `2026.02` equals
/// `v2026.2.0`.
#[derive(Clone)]
pub struct Version {
    /// The version as it was written, except that a semantic version always has its `v` unless it
    /// is a calendar version.
    shown: Arc<str>,
    /// The numbers before the suffix, padded with zeros.
    numbers: [u64; MAX_NUMBERS],
    /// How many bytes at the end of `shown` are the suffix.
    suffix_length: usize,
    /// Whether the version has exactly three numbers, none has a leading zero, and the first is not
    /// a year.
    could_be_kubernetes: bool,
}

impl Version {
    /// The most characters that a version may have, counting its `v`. A version has to fit in a
    /// slot record.
    pub const MAX_LENGTH: usize = 40;

    /// Returns the Kubernetes version that this version stands for, if it looks like one. An image
    /// is assumed to contain that Kubernetes unless its catalog entry says otherwise.
    pub fn kubernetes(&self) -> Option<Kubernetes> {
        let [major, minor, patch, ..] = self.numbers;
        let minor = Minor(major, minor);
        self.could_be_kubernetes
            .then_some(Kubernetes { minor, patch })
    }

    /// Whether this version, without its `v`, is valid SemVer.
    pub fn is_semantic(&self) -> bool {
        is_semantic(without_v(&self.shown))
    }

    /// Returns the spelling that signatures and Node labels use, on which all releases of slotup
    /// have to agree. In it, every semantic version has its `v`, even a calendar version.
    pub fn canonical(&self) -> String {
        match self.is_semantic() {
            true => format!("v{}", without_v(&self.shown)),
            false => self.to_string(),
        }
    }

    /// Returns the version as the value of a Kubernetes label. Such a value may hold neither `+`
    /// nor `~`, and has to end in a letter or a digit.
    pub fn as_label(&self) -> String {
        let label = self.canonical().replace(['+', '~'], "_");
        label.trim_end_matches(['-', '_', '.']).into()
    }

    fn suffix(&self) -> &str {
        &self.shown[self.shown.len() - self.suffix_length..]
    }

    /// Returns the key that orders versions whose numbers are equal. As in SemVer, a version with a
    /// suffix comes before the version without one, unless the suffix starts with `+`.
    fn suffix_order(&self) -> impl Ord {
        let (pre_release, build) = self.suffix().split_once('+').unwrap_or((self.suffix(), ""));
        let words = pre_release
            .strip_prefix(['-', '.', '_', '~'])
            .unwrap_or(pre_release);
        (
            pre_release.is_empty(),
            natural_order(words),
            natural_order(build),
            self.suffix(),
        )
    }
}

/// Returns a key that orders dot-separated words naturally: `rc9` comes before `rc10`, and a word
/// that is only a number comes before any other word.
fn natural_order(words: &str) -> impl Ord {
    fn run_order(bytes: &[u8]) -> (usize, &[u8]) {
        let zeros = bytes.iter().take_while(|&&byte| byte == b'0').count();
        match bytes[0].is_ascii_digit() {
            true => (bytes.len() - zeros, &bytes[zeros..]),
            false => (usize::MAX, bytes),
        }
    }
    let words = words.split_terminator('.').map(|word| {
        let is_alike = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
        let runs: Vec<_> = word.as_bytes().chunk_by(is_alike).map(run_order).collect();
        (!word.bytes().all(|byte| byte.is_ascii_digit()), runs)
    });
    words.collect::<Vec<_>>()
}

fn without_v(text: &str) -> &str {
    text.strip_prefix(['v', 'V']).unwrap_or(text)
}

fn is_semantic(bare: &str) -> bool {
    semver::Version::parse(bare).is_ok()
}

/// Splits a version without its `v` into its numbers and its suffix, or returns `None` if the
/// suffix is not valid. The CRD's pattern has to allow every version that this function allows.
fn split(bare: &str) -> Option<(Vec<&str>, &str)> {
    let end = bare.find(|c: char| !c.is_ascii_digit() && c != '.');
    let core = &bare[..end.unwrap_or(bare.len())];
    let core = core.strip_suffix('.').unwrap_or(core);
    let (numbers, suffix): (Vec<_>, _) = (core.split('.').collect(), &bare[core.len()..]);
    // Each kind of suffix needs a minimum count of numbers before it. That keeps out a commit's
    // hash such as 3fa9c1, and a pattern such as 1.34.x.
    let (fewest_numbers, words) = match suffix.chars().next() {
        None => return Some((numbers, suffix)),
        Some('-' | '+' | '_' | '~') => (1, &suffix[1..]),
        Some('.') => (3, &suffix[1..]),
        Some(_) => (2, suffix),
    };
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_~".contains(c);
    let is_word = |word: &str| !word.is_empty() && word.chars().all(is_allowed);
    let is_valid = numbers.len() >= fewest_numbers && words.split(['.', '+']).all(is_word);
    is_valid.then_some((numbers, suffix))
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
        let parsed = split(bare).and_then(|(written, suffix)| {
            let mut numbers = [0; MAX_NUMBERS];
            for (index, digits) in written.iter().enumerate() {
                *numbers.get_mut(index)? = digits.parse().ok()?;
            }
            let is_calendar = numbers[0] >= FIRST_YEAR;
            Some(Self {
                shown: match is_semantic(bare) && !is_calendar {
                    true => format!("v{bare}").into(),
                    false => text.into(),
                },
                numbers,
                suffix_length: suffix.len(),
                could_be_kubernetes: is_semantic(&written.join(".")) && !is_calendar,
            })
        });
        parsed.with_context(|| format!("{text:?} is not a version such as v1.34.3 or 2026.02"))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        (self.numbers, self.suffix()) == (other.numbers, other.suffix())
    }
}

impl Eq for Version {}

impl Hash for Version {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.numbers, self.suffix()).hash(state);
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_suffix = || self.suffix_order().cmp(&other.suffix_order());
        self.numbers.cmp(&other.numbers).then_with(by_suffix)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.shown)
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.shown)
    }
}

impl serde::Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl FromStr for Kubernetes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let version = text.parse().ok().and_then(|v: Version| v.kubernetes());
        version
            .filter(|version| version.bare().len() <= Self::MAX.bare().len())
            .with_context(|| format!("{text:?} is not a Kubernetes version such as v1.34.3"))
    }
}

deserialize_from_str!(Version, Kubernetes);

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn the_versions_in_each_row_are_in_ascending_order() {
        for row in [
            "1.0.0-2 1.0.0-11 1.0.0-alpha 1.0.0-alpha.1 1.0.0-alpha.beta 1.0.0-beta 1.0.0",
            "1.34.3 1.34.3+rke2r9 1.34.3+rke2r10 1.34.3+rke3r1 1.34.4+k3s1 1.34.10",
            "1.34.3-r2 1.34.3-r010 1.34.3-r10 1.34.3-r10+b2 1.34.3-r10+b11 1.34.3",
            "2025.2 2025.11.1 2026.02-rc1 2026.02 2026.02.1 2026.10 20260214 20260214.1",
            "2026-02-14 2026-10-01 2027-01-01",
            "1.2~rc1 1.2rc2 1.2_rc10 1.2 1.2.0.1 1.2.3.Final 1.10 24.04 24.10.0-rc1",
            "1-99999999999999999999999 1-100000000000000000000000",
        ] {
            let versions: Vec<_> = row.split(' ').map(version).collect();
            for (index, low) in versions.iter().enumerate() {
                for high in &versions[index + 1..] {
                    let orders = [low.cmp(high), high.cmp(low).reverse()];
                    assert_eq!(orders, [Ordering::Less; 2], "{low} {high}");
                }
            }
        }
    }

    #[test]
    fn spellings_of_one_version_are_equal_and_each_is_shown_as_written() {
        for row in [
            "2026.02 v2026.2 2026.2.0 v2026.2.0",
            "1.34 v1.34.0 V1.34.00.0",
        ] {
            let first = version(row.split(' ').next().unwrap());
            for text in row.split(' ') {
                assert!(version(text) == first && version(text).cmp(&first).is_eq());
                assert_eq!(version(text).to_string(), text);
            }
        }
        assert_eq!(version("V1.34.3-r2").to_string(), "v1.34.3-r2");
    }

    #[test]
    fn in_signatures_and_labels_a_semantic_version_has_its_v() {
        for (text, label) in [
            ("2025.11.1+b", "v2025.11.1_b"),
            ("2026.02.1", "2026.02.1"),
            ("1.2.3-rc-", "v1.2.3-rc"),
            ("1.2~rc1", "1.2_rc1"),
        ] {
            assert_eq!(version(text).as_label(), label);
        }
    }

    #[test]
    fn only_what_looks_like_a_version_of_kubernetes_stands_for_one() {
        let inside = |text| version(text).kubernetes().map(|it| it.to_string());
        assert_eq!(inside("1.34.3_r1").as_deref(), Some("v1.34.3"));
        for text in ["1.34", "1.34.3.1", "24.04.1", "2025.11.1"] {
            assert_eq!(inside(text), None, "{text}");
        }
    }
}
