//! The slot records `slotup_a` and `slotup_b`, each of which is one readable line about a slot.
//!
//! After a fallback, an older slotup reads what a newer one has written. A word that this release
//! does not know is therefore kept as it is. docs/design.md describes the format.

use std::fmt;

use crate::fault::Reason;
use crate::release::{Digest, Kubernetes, Parts, Tag, Version};

const FORMAT: &str = "v1";
const KUBEADM_DUE: &str = "owed";
const KUBEADM_DEFERRED: &str = "wait";
const KUBEADM_HAS_RUN: &str = "ran";
const RETURN: &str = "back";
const FROM_CONFIGURATION: &str = "from";
const NO_DATA: &str = "no-data";
const MAX_HOOK_NAME: usize = 12;

/// The state of the image in a slot, as the slot record gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SlotState {
    /// The slot is being written, or holds only part of an image.
    Writing,
    /// The slot holds a verified image that is not armed.
    Staged,
    /// The slot is armed, or it runs and is not confirmed yet.
    Trial,
    /// The slot holds a confirmed image.
    Good,
    /// The slot holds an image that has failed or was rejected. [`Record::why`] has the reason.
    Bad,
}

/// Who asked for the image in a slot. That decides who reboots the board once the slot is armed:
/// `run` for `Cluster` and `File`, and otherwise a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Requester {
    /// `run` installed the image for an OSUpgrade in the cluster.
    Cluster,
    /// `run --from` installed the image for an OSUpgrade in a file.
    File,
    /// A person installed the image with `slotup install`.
    Console,
    /// A rollback has chosen the image that was already in the slot.
    Rollback,
}

/// The reason for which a slot is marked `bad`. A slot record stores it as `why=`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Why {
    // For the following reasons, the slot never held the right bytes.
    /// The image's checksum was not the expected one.
    Checksum,
    /// The image could not be decoded.
    Corrupt,
    /// The image's size was not the declared one.
    Size,
    /// The image does not fit into the slot.
    TooLarge,

    // For the following reasons, the image never ran.
    /// A person disarmed the slot before it booted.
    Disarmed,
    /// The slot was armed, but the bootloader started the other one.
    Ignored,

    // For the following reasons, the image failed its trial or was rolled back.
    /// The apiserver did not answer during the trial.
    Apiserver,
    /// The image could not have installed the next one.
    CannotUpdate,
    /// The board went back to the other slot before the image was confirmed.
    FellBack,
    /// The health hook of this name failed.
    Hook(String),
    /// A person rolled the image back.
    Manual,
    /// The Node did not become Ready during the trial.
    NodeNotReady,
    /// The pause pod did not become ready during the trial.
    PausePod,
    /// The node's own pods did not come back during the trial.
    Pods,
    /// kubeadm's preflight check failed during the trial, or kubeadm was missing.
    Preflight,
    /// The pause pod could not reach a Service, or a pod on another node, during the trial.
    Traffic,

    // For the following reasons, the node condemned an image that it had confirmed.
    /// The image failed in its soak.
    Soak,
    /// The image failed its final check, or failed on probation.
    Unhealthy,
}

const STATE_WORDS: [(SlotState, &str); 5] = [
    (SlotState::Writing, "writing"),
    (SlotState::Staged, "staged"),
    (SlotState::Trial, "trial"),
    (SlotState::Good, "good"),
    (SlotState::Bad, "bad"),
];

const REQUESTER_WORDS: [(Requester, &str); 4] = [
    (Requester::Cluster, "cluster"),
    (Requester::File, "file"),
    (Requester::Console, "console"),
    (Requester::Rollback, "rollback"),
];

const WHY_WORDS: [(Why, &str); 17] = [
    (Why::Checksum, "checksum"),
    (Why::Corrupt, "corrupt"),
    (Why::Size, "size"),
    (Why::TooLarge, "too-large"),
    (Why::Disarmed, "disarmed"),
    (Why::Ignored, "ignored"),
    (Why::Apiserver, "apiserver"),
    // These two are stored as if they were hooks. After a fallback any release may read the word,
    // and a release shows a gate's message only for a word that it knows. Every release knows
    // `hook:NAME`.
    (Why::CannotUpdate, "hook:slotup"),
    (Why::Traffic, "hook:slotup-net"),
    (Why::FellBack, "fell-back"),
    (Why::Manual, "manual"),
    (Why::NodeNotReady, "node-not-ready"),
    (Why::PausePod, "pause-pod"),
    (Why::Pods, "pods"),
    (Why::Preflight, "preflight"),
    (Why::Soak, "soak"),
    (Why::Unhealthy, "unhealthy"),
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
    /// Returns the word that stands for this state in a slot record.
    pub fn word(self) -> &'static str {
        word_for(&STATE_WORDS, &self)
    }
}

impl Requester {
    /// Returns the word that stands for this requester in a slot record.
    pub fn word(self) -> &'static str {
        word_for(&REQUESTER_WORDS, &self)
    }
}

impl Why {
    /// Returns the reason for a failure of the health hook `name`. The name is shortened to fit the
    /// record, and characters that are unsafe in the environment are replaced.
    pub fn hook(name: &str) -> Self {
        let safe = |c: char| {
            if c.is_ascii_alphanumeric() || "-.".contains(c) {
                c
            } else {
                '_'
            }
        };
        // A real hook whose name stands for one of slotup's own gates gets a dot appended.
        let dot = value_of(&WHY_WORDS, &format!("hook:{name}")).map(|_| '.');
        Self::Hook(
            name.chars()
                .map(safe)
                .take(MAX_HOOK_NAME)
                .chain(dot)
                .collect(),
        )
    }

    /// Returns the `Why` for a `reason` which shows that an image arrived complete but wrong.
    /// Returns `None` for any other reason.
    pub fn of_wrong_bytes(reason: Reason) -> Option<Self> {
        let wrong_bytes = [Self::Checksum, Self::Corrupt, Self::Size, Self::TooLarge];
        wrong_bytes.into_iter().find(|why| why.reason() == reason)
    }

    /// Returns the [`Reason`] that is reported for an image which was marked `bad` in this way.
    pub fn reason(&self) -> Reason {
        match self {
            Self::Checksum => Reason::ChecksumMismatch,
            Self::Corrupt => Reason::CorruptImage,
            Self::Size => Reason::SizeMismatch,
            Self::TooLarge => Reason::ImageTooLarge,
            Self::Ignored => Reason::BootloaderIgnored,
            Self::Soak => Reason::SoakFailed,
            _ => Reason::RolledBack,
        }
    }

    /// Whether the image booted and then failed one of the health gates.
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
                | Self::Soak
                | Self::Traffic
                | Self::Unhealthy
        )
    }

    /// Explains the reason as a clause for a message, in which "it" is the image.
    pub fn explain(&self) -> String {
        match self {
            Self::Checksum => "its checksum did not match",
            Self::Corrupt => "it could not be decoded",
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
            Self::PausePod => "the pause pod did not become ready during its trial",
            Self::Pods => "the node's own pods did not come back during its trial",
            Self::Preflight => "kubeadm's preflight failed during its trial",
            Self::Traffic => "its pod network carried no traffic during its trial",
            Self::Soak => "it failed in its soak",
            Self::Unhealthy => "it stopped working after its trial",
        }
        .into()
    }

    /// Returns the word that follows `why=` in a slot record.
    pub(super) fn word(&self) -> String {
        match self {
            Self::Hook(name) => format!("hook:{name}"),
            _ => word_for(&WHY_WORDS, self).into(),
        }
    }

    fn parse(word: &str) -> Option<Self> {
        value_of(&WHY_WORDS, word).or(word.strip_prefix("hook:").map(Self::hook))
    }
}

/// A slot record: what one slot holds, and what state that image is in. A record also serves as a
/// *request*, which describes an image that a slot is to get.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Record {
    pub state: SlotState,
    /// The version of the image.
    pub version: Option<Version>,
    /// The checksum of the raw image.
    pub digest: Option<Digest>,
    /// The size of the raw image, in bytes.
    pub size: Option<u64>,
    /// The parts that the image has besides its root.
    pub parts: Parts,
    /// The Kubernetes version in the image. It is set only if `version` does not imply it.
    pub kubernetes: Option<Kubernetes>,
    /// Whether `kubeadm upgrade` has yet to succeed for this image, and may run in the node's
    /// current turn. It is stored as `owed`.
    pub is_kubeadm_due: bool,
    /// Whether `kubeadm upgrade` has yet to run for this image, but the node has to get a turn
    /// first. It is stored as `wait`. A record never has both this and `is_kubeadm_due`.
    pub is_kubeadm_deferred: bool,
    /// Whether `kubeadm upgrade` has run for this image, after which the image in the other slot
    /// may no longer work. It is stored as `ran`.
    pub has_run_kubeadm: bool,
    /// Whether the node returns to this image from a later version, and so does not soak with it.
    /// It is stored as `back`.
    pub is_return: bool,
    /// Who asked for the image.
    pub by: Option<Requester>,
    /// Whether the image came by the `from` of the configuration, so that it needs one too. It is
    /// stored as `from`.
    pub is_from_configuration: bool,
    /// Whether the data partition had already failed to mount when the slot was armed. The trial
    /// then does not require it. This is stored as `no-data`.
    pub had_no_data: bool,
    /// A tag of the boot in which the slot was armed, or was rolled back from.
    pub boot: Option<Tag>,
    /// The reason for which the slot is `bad`. A `good` slot has one only while the node leaves it.
    pub why: Option<Why>,
    /// A tag of the version in the image's os-release when the slot was confirmed. If the running
    /// slot has another version later, it was flashed without slotup.
    pub os: Option<Tag>,
    /// A tag of the UID of the OSUpgrade that asked for the image.
    pub upgrade: Option<Tag>,
    /// A tag of the `retryNonce` under which the image was tried.
    pub nonce: Option<Tag>,
    /// The words of the stored line that this release does not understand. They are written back,
    /// unless a known field with the same key has been set.
    pub unknown: Vec<String>,
}

impl Record {
    pub fn new(state: SlotState) -> Self {
        Self {
            state,
            version: None,
            digest: None,
            size: None,
            parts: Parts::default(),
            kubernetes: None,
            is_kubeadm_due: false,
            is_kubeadm_deferred: false,
            has_run_kubeadm: false,
            is_return: false,
            by: None,
            is_from_configuration: false,
            had_no_data: false,
            boot: None,
            why: None,
            os: None,
            upgrade: None,
            nonce: None,
            unknown: Vec::new(),
        }
    }

    /// Stores the reason for which the board leaves this image. It takes the room of the words that
    /// only a trial needs.
    pub(super) fn give_up(&mut self, why: Why) {
        (self.why, self.is_from_configuration, self.had_no_data) = (Some(why), false, false);
    }

    /// Returns a record whose line is as long as any that a transition can write for an image of
    /// one part.
    pub fn longest() -> Self {
        let tag = Some(Tag::of(""));
        Self {
            version: format!("{:x<1$}", "v0.0.0-", Version::MAX_LENGTH)
                .parse()
                .ok(),
            digest: Some(Digest::of("")),
            size: Some(999_999_999_999),
            kubernetes: Some(Kubernetes::MAX),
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

    /// Parses a stored line. Returns `None` unless it starts with `v1` and a known state.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = String::from_utf8_lossy(line);
        let mut words = line.split_ascii_whitespace();
        words.next().filter(|&format| format == FORMAT)?;
        let mut record = Self::new(value_of(&STATE_WORDS, words.next()?)?);
        for word in words {
            match word {
                KUBEADM_DUE => record.is_kubeadm_due = true,
                KUBEADM_DEFERRED => record.is_kubeadm_deferred = true,
                KUBEADM_HAS_RUN => record.has_run_kubeadm = true,
                RETURN => record.is_return = true,
                FROM_CONFIGURATION => record.is_from_configuration = true,
                NO_DATA => record.had_no_data = true,
                _ if record.parse_field(word).is_none() => record.unknown.push(word.into()),
                _ => {}
            }
        }
        record.is_kubeadm_deferred &= !record.is_kubeadm_due;
        Some(record)
    }

    /// Sets the field that a `key=value` word gives. Returns `None` if the word is not understood.
    fn parse_field(&mut self, word: &str) -> Option<()> {
        let (key, value) = word.split_once('=')?;
        match key {
            "ver" => self.version = Some(value.parse().ok()?),
            "sha" => self.digest = Some(value.parse().ok()?),
            "size" => self.size = Some(value.parse().ok()?),
            "parts" => self.parts = value.parse().ok()?,
            "k8s" => self.kubernetes = Some(value.parse().ok()?),
            "by" => self.by = Some(value_of(&REQUESTER_WORDS, value)?),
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

    /// Whether this record and `other` describe the same image. The checksums decide, unless this
    /// record has none, as with a factory image. Then the versions decide.
    pub fn is_same_image(&self, other: &Self) -> bool {
        match self.digest {
            Some(digest) => other.digest == Some(digest),
            None => self.version == other.version && !self.is_damaged(),
        }
    }

    /// Returns the Kubernetes version in the image, as recorded or as implied by its version.
    pub fn kubernetes_inside(&self) -> Option<Kubernetes> {
        self.kubernetes
            .or(self.version.as_ref().and_then(Version::kubernetes))
    }

    /// Returns the image's version for a message, or "an unknown version".
    pub fn name(&self) -> String {
        self.version
            .as_ref()
            .map_or("an unknown version".into(), Version::to_string)
    }

    /// Explains why the slot is `bad`, as a clause for a message.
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
            field("parts", Some(&self.parts).filter(|it| !it.is_empty())),
            field("k8s", self.kubernetes.map(Kubernetes::bare)),
            self.is_kubeadm_due.then(|| KUBEADM_DUE.into()),
            self.is_kubeadm_deferred.then(|| KUBEADM_DEFERRED.into()),
            self.has_run_kubeadm.then(|| KUBEADM_HAS_RUN.into()),
            self.is_return.then(|| RETURN.into()),
            field("by", self.by.map(Requester::word)),
            self.is_from_configuration
                .then(|| FROM_CONFIGURATION.into()),
            self.had_no_data.then(|| NO_DATA.into()),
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
    fn a_line_that_cannot_be_parsed_gives_no_record() {
        for line in [&b""[..], b"v2 good", b"v1", b"v1 splendid"] {
            assert_eq!(Record::parse(line), None);
        }
    }

    #[test]
    fn a_hook_name_cannot_break_the_line() {
        assert_eq!(Why::hook("a b;$(x)\\\n").word(), "hook:a_b___x___");
    }
}
