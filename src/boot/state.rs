//! Everything that a decision rests on, and its form in the environment.

use anyhow::{Context, Result};

use super::record::{Record, Requester, SlotState, Why};
use crate::fault::{Because, Reason};
use crate::host::OsRelease;
use crate::release::{Tag, Version};
use crate::slot::{PerSlot, Slot};
use crate::text;
use crate::uboot::Env;

pub const RECORDS: PerSlot<&str> = PerSlot(["slotup_a", "slotup_b"]);
const HOLD: &str = "slotup_hold";
const FAILURE: &str = "slotup_failure";
const MAX_FAILURE: usize = 600;
const DEFAULT_BOOTLIMIT: &str = "3";

/// What the kernel and the running image say. It holds until the next boot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Boot {
    /// `None` on a rescue system.
    pub running: Option<Slot>,
    pub id: Tag,
    pub os: OsRelease,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub boot: Boot,
    /// What U-Boot boots.
    pub next: Option<Slot>,
    /// `upgrade_available`: U-Boot counts boots, and falls back at the limit.
    pub counting: bool,
    pub hold: bool,
    pub records: PerSlot<Option<Record>>,
    /// What the last failed gate said, after a tag of the record that it is about.
    pub failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Situation {
    /// Neither slot runs.
    Rescue,

    // The running slot also boots next.
    Settled,
    Trial,
    /// The spare slot was on trial; U-Boot or a person went back.
    FellBack,
    /// Someone set or cleared `upgrade_available` by hand.
    StrayFlag,
    /// Someone booted a slot that is not `good`.
    Unconfirmed,

    // The spare slot boots next.
    Armed,
    /// It was armed in an earlier boot, and still the other one runs.
    BootloaderIgnored,
    /// The running slot failed its health gates in this boot.
    RollingBack,
    /// A person chose that, by `rollback` or in the environment.
    Diverted,
}

impl State {
    pub fn read(env: &Env, slot_variable: &str, boot: Boot) -> Result<Self> {
        // Another value means another boot script, which `a` or `b` might break.
        let next = env
            .get(slot_variable)
            .map(|value| String::from_utf8_lossy(value).parse());
        let next = next
            .transpose()
            .with_context(|| format!("the environment's variable `{slot_variable}`"))
            .because(Reason::EnvironmentUnusable)?;
        let mut state = Self {
            boot,
            next,
            counting: is_nonzero(env, "upgrade_available"),
            hold: is_nonzero(env, HOLD),
            records: PerSlot::from_fn(|slot| env.get(RECORDS[slot]).and_then(Record::parse)),
            failure: env
                .get(FAILURE)
                .map(|text| String::from_utf8_lossy(text).into()),
        };
        state.adopt_running();
        Ok(state)
    }

    /// Sets what differs from `env`. A record that has not changed, or could
    /// not be read, keeps its bytes.
    pub fn write(&self, env: &mut Env, slot_variable: &str) -> Result<()> {
        let next = self.next.map(|slot| slot.to_string()).unwrap_or_default();
        let was_counting = is_nonzero(env, "upgrade_available");
        if self.counting != was_counting
            || env.get(slot_variable).unwrap_or_default() != next.as_bytes()
        {
            env.set(slot_variable, next)?;
            env.set("upgrade_available", if self.counting { "1" } else { "0" })?;
            env.set("bootcount", "0")?;
            if self.counting && !is_nonzero(env, "bootlimit") {
                env.set("bootlimit", DEFAULT_BOOTLIMIT)?;
            }
        }
        env.set(HOLD, if self.hold { "1" } else { "" })?;
        env.set(FAILURE, self.failure.as_deref().unwrap_or_default())?;
        for slot in Slot::BOTH {
            if let Some(record) = &self.records[slot]
                && env.get(RECORDS[slot]).and_then(Record::parse).as_ref() != Some(record)
            {
                env.set(RECORDS[slot], record.to_string())?;
            }
        }
        Ok(())
    }

    /// A factory image has no record, and one flashed from outside has a void
    /// one. Either counts as good, unless U-Boot is counting its boots.
    pub(super) fn adopt_running(&mut self) {
        let Some(running) = self.boot.running else {
            return;
        };
        let on_trial = self.counting && self.next == Some(running);
        let fresh = self.fresh_record();
        let record = &mut self.records[running];
        let reflashed = |record: &Record| record.os.zip(fresh.os).is_some_and(|(a, b)| a != b);
        *record = match record.take() {
            None if on_trial => None,
            None => Some(fresh),
            Some(old) if !reflashed(&old) => Some(old),
            Some(old) if on_trial => Some(Record {
                state: old.state,
                by: old.by,
                ..fresh
            }),
            Some(_) => Some(fresh),
        };
    }

    /// All that can be said of the running slot without a record.
    pub(super) fn fresh_record(&self) -> Record {
        Record {
            version: self.boot.os.version.clone(),
            os: self.boot.os.tag,
            ..Record::new(SlotState::Good)
        }
    }

    pub fn situation(&self) -> Situation {
        let Some(running) = self.boot.running else {
            return Situation::Rescue;
        };
        let spare = running.other();
        let spare_on_trial = self.state_of(spare) == Some(SlotState::Trial);
        if self.next != Some(spare) {
            return match (self.state_of(running), self.counting) {
                _ if spare_on_trial => Situation::FellBack,
                (Some(SlotState::Good), true) | (Some(SlotState::Trial), false) => {
                    Situation::StrayFlag
                }
                (_, true) => Situation::Trial,
                (Some(SlotState::Good) | None, false) => Situation::Settled,
                (_, false) => Situation::Unconfirmed,
            };
        }
        let why = self.records[running]
            .as_ref()
            .and_then(|record| record.why.as_ref());
        if why.is_some_and(Why::is_failed_gate) && self.changed_in_this_boot(running) {
            Situation::RollingBack
        } else if !(self.counting && spare_on_trial) {
            Situation::Diverted
        } else if self.changed_in_this_boot(spare) {
            Situation::Armed
        } else {
            Situation::BootloaderIgnored
        }
    }

    /// The situation in a sentence, with what to do about it.
    pub fn describe(&self) -> String {
        let running = self.boot.running.unwrap_or(Slot::A);
        let spare = running.other();
        match self.situation() {
            Situation::Rescue => {
                "neither slot is running, by slotup.slot=, root= or the mounted root".into()
            }
            Situation::Settled | Situation::StrayFlag => format!("settled on slot {running}"),
            Situation::Trial => format!("slot {running} is on trial until `confirm` or `rollback`"),
            Situation::FellBack => format!("fell back from slot {spare} to slot {running}"),
            Situation::Unconfirmed => {
                format!("slot {running} runs but is not good; use `rollback` or `confirm --force`")
            }
            Situation::Armed => format!("slot {spare} is armed; reboot to start its trial"),
            Situation::BootloaderIgnored => {
                format!("slot {spare} was armed, but the bootloader started slot {running}")
            }
            Situation::RollingBack => {
                format!("slot {running} failed its trial; reboot to slot {spare}")
            }
            Situation::Diverted => format!("slot {spare} was chosen by hand and boots next"),
        }
    }

    /// Keeps what a gate said of `slot` for the next boot. U-Boot would double a backslash.
    pub fn note_failure(&mut self, slot: Slot, message: &str) {
        let message = text::excerpt(message, MAX_FAILURE).replace('\\', "");
        let tag = self.failure_tag(slot).filter(|_| !message.is_empty());
        self.failure = tag.map(|tag| format!("{tag} {message}"));
    }

    /// Returns what a gate said of the image in `slot`, unless that was about another attempt.
    pub fn failure_of(&self, slot: Slot) -> Option<String> {
        let (tag, message) = self.failure.as_ref()?.split_once(' ')?;
        (tag.parse().ok() == Some(self.failure_tag(slot)?)).then(|| text::printable(message))
    }

    fn failure_tag(&self, slot: Slot) -> Option<Tag> {
        let record = self.records[slot].as_ref()?;
        let why = record.why.as_ref().filter(|why| why.is_failed_gate())?;
        let digest = record.digest.map(|digest| digest.to_string());
        Some(Tag::of(&format!(
            "{slot} {} {}",
            digest.unwrap_or_default(),
            why.word()
        )))
    }

    pub fn state_of(&self, slot: Slot) -> Option<SlotState> {
        self.records[slot].as_ref().map(|record| record.state)
    }

    pub fn requester_of(&self, slot: Slot) -> Option<Requester> {
        self.records[slot].as_ref()?.by
    }

    pub fn running_record(&self) -> Option<&Record> {
        self.records[self.boot.running?].as_ref()
    }

    pub fn is_kubeadm_due(&self) -> bool {
        self.running_record()
            .is_some_and(|record| record.is_kubeadm_due)
    }

    pub fn is_kubeadm_deferred(&self) -> bool {
        self.running_record()
            .is_some_and(|record| record.is_kubeadm_deferred)
    }

    /// Whether `kubeadm upgrade` has yet to succeed for the running image, now or after a turn.
    pub fn is_kubeadm_pending(&self) -> bool {
        self.is_kubeadm_due() || self.is_kubeadm_deferred()
    }

    /// Whether the node is between arming and the end of an update that the
    /// cluster asked for, and so has to keep its cordon and its locks.
    pub fn is_down_for_update(&self) -> bool {
        match (self.situation(), self.next) {
            (Situation::Armed, Some(slot))
                if self.requester_of(slot) == Some(Requester::Cluster) =>
            {
                true
            }
            (Situation::Trial | Situation::RollingBack, _) => true,
            _ => self.is_kubeadm_due(),
        }
    }

    pub fn running_version(&self) -> Option<Version> {
        let recorded = self
            .running_record()
            .and_then(|record| record.version.clone());
        recorded.or(self.boot.os.version.clone())
    }

    /// `v1.34.3 in slot b`, for a message.
    pub fn name_of(&self, slot: Slot) -> String {
        match self.records[slot]
            .as_ref()
            .and_then(|record| record.version.as_ref())
        {
            Some(version) => format!("{version} in slot {slot}"),
            None => format!("slot {slot}"),
        }
    }

    pub fn changed_in_this_boot(&self, slot: Slot) -> bool {
        self.records[slot]
            .as_ref()
            .is_some_and(|record| record.boot == Some(self.boot.id))
    }
}

/// Whether a variable is part of the A/B state, which only transitions change.
pub fn is_state_variable(name: &str, slot_variable: &str) -> bool {
    [
        slot_variable,
        "upgrade_available",
        "bootcount",
        HOLD,
        FAILURE,
    ]
    .contains(&name)
        || RECORDS.0.contains(&name)
}

/// Whether U-Boot counts boots, but would never act on the count.
pub fn counts_in_vain(env: &Env) -> bool {
    is_nonzero(env, "upgrade_available") && !is_nonzero(env, "bootlimit")
}

/// As U-Boot reads a number: up to the first character that is no digit.
fn is_nonzero(env: &Env, name: &str) -> bool {
    let value = env.get(name).unwrap_or_default();
    let hex = value.strip_prefix(b"0x").map(|digits| (digits, 16));
    let (digits, radix) = hex.unwrap_or((value, 10));
    let mut digits = digits
        .iter()
        .map_while(|&byte| char::from(byte).to_digit(radix));
    digits.any(|digit| digit != 0)
}
