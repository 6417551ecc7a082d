//! `slotup_a` and `slotup_b`: one readable line about each slot.
//!
//! After a fallback an older binary reads what a newer one wrote. So a word that means
//! nothing here is kept as it is. docs/design.md has the format.

use std::fmt;

use crate::fault::Reason;
use crate::release::{Digest, Kubernetes, Tag, Version};

const FORMAT: &str = "v1";
const OWED: &str = "owed";
const DEFERRED: &str = "wait";
const MAX_HOOK_NAME: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SlotState {
    Writing,
    Staged,
    Trial,
    Good,
    Bad,
}

/// Who asked for an image, and so who owes the reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Requester {
    Cluster,
    /// `run --from`.
    File,
    Console,
    Rollback,
}

/// Why a slot is bad.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Why {
    // It never held the right bytes.
    Checksum,
    Corrupt,
    Size,
    TooLarge,
    // It never ran.
    Disarmed,
    Ignored,
    // It failed its trial.
    Apiserver,
    /// The image could not have installed the next one.
    CannotUpdate,
    FellBack,
    Hook(String),
    Manual,
    NodeNotReady,
    PausePod,
    Pods,
    Preflight,
}

const STATES: [(SlotState, &str); 5] = [
    (SlotState::Writing, "writing"),
    (SlotState::Staged, "staged"),
    (SlotState::Trial, "trial"),
    (SlotState::Good, "good"),
    (SlotState::Bad, "bad"),
];

const REQUESTERS: [(Requester, &str); 4] = [
    (Requester::Cluster, "cluster"),
    (Requester::File, "file"),
    (Requester::Console, "console"),
    (Requester::Rollback, "rollback"),
];

const WHYS: [(Why, &str); 14] = [
    (Why::Checksum, "checksum"),
    (Why::Corrupt, "corrupt"),
    (Why::Size, "size"),
    (Why::TooLarge, "too-large"),
    (Why::Disarmed, "disarmed"),
    (Why::Ignored, "ignored"),
    (Why::Apiserver, "apiserver"),
    // After a fallback any release may read this word, and a release shows a gate's message only
    // for a word that it knows. Every release knows `hook:NAME`.
    (Why::CannotUpdate, "hook:slotup"),
    (Why::FellBack, "fell-back"),
    (Why::Manual, "manual"),
    (Why::NodeNotReady, "node-not-ready"),
    (Why::PausePod, "pause-pod"),
    (Why::Pods, "pods"),
    (Why::Preflight, "preflight"),
];

fn word_for<T: PartialEq>(table: &[(T, &'static str)], value: &T) -> &'static str {
    table
        .iter()
        .find(|row| row.0 == *value)
        .map_or("", |row| row.1)
}

fn value_of<T: Clone>(table: &[(T, &str)], word: &str) -> Option<T> {
    table
        .iter()
        .find(|row| row.1 == word)
        .map(|row| row.0.clone())
}

impl SlotState {
    pub fn word(self) -> &'static str {
        word_for(&STATES, &self)
    }
}

impl Requester {
    pub fn word(self) -> &'static str {
        word_for(&REQUESTERS, &self)
    }
}

impl Why {
    /// Keeps as much of the name as is safe in the environment and fits.
    pub fn hook(name: &str) -> Self {
        let safe = |c: char| {
            if c.is_ascii_alphanumeric() || "-.".contains(c) {
                c
            } else {
                '_'
            }
        };
        // `hook:slotup` stands for `CannotUpdate`, so a real hook of that name is stored otherwise.
        let name = if name == "slotup" { "slotup." } else { name };
        Self::Hook(name.chars().map(safe).take(MAX_HOOK_NAME).collect())
    }

    /// For the faults that show an image to have arrived complete but wrong.
    pub fn of_wrong_bytes(reason: Reason) -> Option<Self> {
        let wrong_bytes = [Self::Checksum, Self::Corrupt, Self::Size, Self::TooLarge];
        wrong_bytes.into_iter().find(|why| why.reason() == reason)
    }

    pub fn reason(&self) -> Reason {
        match self {
            Self::Checksum => Reason::ChecksumMismatch,
            Self::Corrupt => Reason::CorruptImage,
            Self::Size => Reason::SizeMismatch,
            Self::TooLarge => Reason::ImageTooLarge,
            Self::Ignored => Reason::BootloaderIgnored,
            _ => Reason::RolledBack,
        }
    }

    pub fn is_failed_gate(&self) -> bool {
        matches!(
            self,
            Self::Apiserver
                | Self::CannotUpdate
                | Self::Hook(_)
                | Self::NodeNotReady
                | Self::PausePod
                | Self::Pods
                | Self::Preflight
        )
    }

    pub fn explain(&self) -> String {
        match self {
            Self::Checksum => "its checksum did not match",
            Self::Corrupt => "it did not decode",
            Self::Size => "its size was not the declared one",
            Self::TooLarge => "it is too large for the slot",
            Self::Disarmed => "it was disarmed by hand",
            Self::Ignored => "the bootloader did not start it",
            Self::Apiserver => "the apiserver did not answer during its trial",
            Self::CannotUpdate => "it could not have installed the next update",
            Self::FellBack => "the board fell back before it was confirmed",
            Self::Hook(name) => return format!("the health hook {name} failed"),
            Self::Manual => "it was rolled back by hand",
            Self::NodeNotReady => "the Node did not become Ready during its trial",
            Self::PausePod => "a test pod did not become ready during its trial",
            Self::Pods => "the node's own pods did not come back during its trial",
            Self::Preflight => "kubeadm's preflight failed during its trial",
        }
        .into()
    }

    pub(super) fn word(&self) -> String {
        match self {
            Self::Hook(name) => format!("hook:{name}"),
            _ => word_for(&WHYS, self).into(),
        }
    }

    fn parse(word: &str) -> Option<Self> {
        value_of(&WHYS, word).or(word.strip_prefix("hook:").map(Self::hook))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Record {
    pub state: SlotState,
    pub version: Option<Version>,
    pub digest: Option<Digest>,
    pub size: Option<u64>,
    /// Only if the version does not say it.
    pub kubernetes: Option<Kubernetes>,
    /// `kubeadm upgrade` has yet to succeed for this image.
    pub is_kubeadm_due: bool,
    /// `kubeadm upgrade` has yet to run, but the node has to take a turn first. A record
    /// never has both this and `is_kubeadm_due`.
    pub is_kubeadm_deferred: bool,
    pub by: Option<Requester>,
    /// The boot that armed the slot, or that left it.
    pub boot: Option<Tag>,
    pub why: Option<Why>,
    /// Of os-release's version, when the slot was confirmed.
    pub os: Option<Tag>,
    /// Of the OSUpgrade's UID.
    pub upgrade: Option<Tag>,
    /// Of the `retryNonce` under which the image was tried.
    pub nonce: Option<Tag>,
    pub unknown: Vec<String>,
}

impl Record {
    pub fn new(state: SlotState) -> Self {
        Self {
            state,
            version: None,
            digest: None,
            size: None,
            kubernetes: None,
            is_kubeadm_due: false,
            is_kubeadm_deferred: false,
            by: None,
            boot: None,
            why: None,
            os: None,
            upgrade: None,
            nonce: None,
            unknown: Vec::new(),
        }
    }

    /// The longest line that a transition can write.
    pub fn longest() -> Self {
        let tag = Some(Tag::of(""));
        Self {
            version: format!("{:x<1$}", "v0.0.0-", Version::MAX_LENGTH)
                .parse()
                .ok(),
            digest: Some(Digest::of("")),
            size: Some(999_999_999_999),
            kubernetes: Some(Kubernetes::LAST),
            is_kubeadm_due: true,
            by: Some(Requester::Rollback),
            boot: tag,
            why: Some(Why::hook(&"x".repeat(MAX_HOOK_NAME))),
            os: tag,
            upgrade: tag,
            nonce: tag,
            ..Self::new(SlotState::Bad)
        }
    }

    /// Returns `None` unless the line starts with the format and a known state.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = String::from_utf8_lossy(line);
        let mut words = line.split_ascii_whitespace();
        words.next().filter(|&format| format == FORMAT)?;
        let mut record = Self::new(value_of(&STATES, words.next()?)?);
        for word in words {
            match word {
                OWED => record.is_kubeadm_due = true,
                DEFERRED => record.is_kubeadm_deferred = true,
                _ if record.absorb(word).is_none() => record.unknown.push(word.into()),
                _ => {}
            }
        }
        record.is_kubeadm_deferred &= !record.is_kubeadm_due;
        Some(record)
    }

    fn absorb(&mut self, word: &str) -> Option<()> {
        let (key, value) = word.split_once('=')?;
        match key {
            "ver" => self.version = Some(value.parse().ok()?),
            "sha" => self.digest = Some(value.parse().ok()?),
            "size" => self.size = Some(value.parse().ok()?),
            "k8s" => self.kubernetes = Some(value.parse().ok()?),
            "by" => self.by = Some(value_of(&REQUESTERS, value)?),
            "boot" => self.boot = Some(value.parse().ok()?),
            "why" => self.why = Some(Why::parse(value)?),
            "os" => self.os = Some(value.parse().ok()?),
            "uid" => self.upgrade = Some(value.parse().ok()?),
            "nonce" => self.nonce = Some(value.parse().ok()?),
            _ => return None,
        }
        Some(())
    }

    /// Whether the slot holds part of an image, or the wrong one.
    pub fn is_damaged(&self) -> bool {
        let wrong_bytes = |why: &Why| Why::of_wrong_bytes(why.reason()).is_some();
        self.state == SlotState::Writing || self.why.as_ref().is_some_and(wrong_bytes)
    }

    /// A factory image has no digest, and is known by its version.
    pub fn is_same_image(&self, other: &Self) -> bool {
        match self.digest {
            Some(digest) => other.digest == Some(digest),
            None => self.version == other.version && !self.is_damaged(),
        }
    }

    pub fn kubernetes_inside(&self) -> Option<Kubernetes> {
        self.kubernetes
            .or(self.version.as_ref().and_then(Version::kubernetes))
    }

    /// The version, for a message.
    pub fn name(&self) -> String {
        self.version
            .as_ref()
            .map_or("an unknown version".into(), Version::to_string)
    }

    pub fn explain_why(&self) -> String {
        self.why
            .as_ref()
            .map_or("it is marked bad".into(), Why::explain)
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fn field(key: &str, value: Option<impl fmt::Display>) -> Option<String> {
            value.map(|value| format!("{key}={value}"))
        }
        let known = [
            field("ver", self.version.as_ref()),
            field("sha", self.digest),
            field("size", self.size),
            field("k8s", self.kubernetes.map(Kubernetes::bare)),
            self.is_kubeadm_due.then(|| OWED.into()),
            self.is_kubeadm_deferred.then(|| DEFERRED.into()),
            field("by", self.by.map(Requester::word)),
            field("boot", self.boot),
            field("why", self.why.as_ref().map(Why::word)),
            field("os", self.os),
            field("uid", self.upgrade),
            field("nonce", self.nonce),
        ];
        let known: Vec<_> = known.iter().flatten().collect();
        let key = |word: &str| word.split('=').next().map(str::to_owned);
        let kept = self
            .unknown
            .iter()
            .filter(|word| known.iter().all(|k| key(k) != key(word)));
        write!(f, "{FORMAT} {}", self.state.word())?;
        known
            .iter()
            .copied()
            .chain(kept)
            .try_for_each(|word| write!(f, " {word}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_line_reads_and_writes_unchanged() {
        let manual = include_str!("../../docs/design.md");
        let line = manual
            .lines()
            .find_map(|line| line.strip_prefix("slotup_b="))
            .unwrap();
        let record = Record::parse(line.as_bytes()).unwrap();
        assert_eq!(record.why, Some(Why::Hook("10-network".into())));
        assert_eq!(
            (record.to_string().as_str(), record.unknown.len()),
            (line, 0)
        );
    }

    #[test]
    fn both_records_stay_under_512_bytes() {
        let longest = Record::longest();
        assert_eq!(
            Record::parse(longest.to_string().as_bytes()).as_ref(),
            Some(&longest)
        );
        assert!(longest.version.is_some());
        assert!(2 * format!("slotup_a={longest}\0").len() < 512);
    }

    #[test]
    fn what_a_newer_binary_wrote_is_kept() {
        let mut record = Record::parse(b"v1 trial colour=red by=robot why=gremlins flag").unwrap();
        record.state = SlotState::Bad;
        record.why = Some(Why::FellBack);
        assert_eq!(
            record.to_string(),
            "v1 bad why=fell-back colour=red by=robot flag"
        );
    }

    #[test]
    fn what_cannot_be_read_is_no_record() {
        for line in [&b""[..], b"v2 good", b"v1", b"v1 splendid"] {
            assert_eq!(Record::parse(line), None);
        }
    }

    #[test]
    fn a_hook_name_cannot_break_the_line() {
        assert_eq!(Why::hook("a b;$(x)\\\n").word(), "hook:a_b___x___");
    }
}
