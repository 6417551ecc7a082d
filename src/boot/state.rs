//! The state of the slots, on which every decision rests, and how the environment stores it.

use anyhow::{Context, Result};

use super::record::{Record, Requester, SlotState, Why};
use crate::fault::{Because, Reason};
use crate::host::OsRelease;
use crate::release::{Tag, Version};
use crate::slot::{PerSlot, Slot};
use crate::text;
use crate::uboot::Env;

/// The names of the variables that hold the slot records.
pub const RECORDS: PerSlot<&str> = PerSlot(["slotup_a", "slotup_b"]);
const HOLD: &str = "slotup_hold";
const FAILURE: &str = "slotup_failure";
/// A failed gate's message is shortened to this length before it is stored.
const MAX_FAILURE: usize = 600;
const DEFAULT_BOOTLIMIT: &str = "3";

/// What the kernel and the running image say about the current boot. None of it changes until the
/// board reboots.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Boot {
    /// The slot that the board has booted, or `None` on a rescue system.
    pub running: Option<Slot>,
    /// A tag of the kernel's boot ID, which tells this boot from all others.
    pub id: Tag,
    /// The version that the running image declares in its os-release file.
    pub os: OsRelease,
}

/// The state of a board's slots: what the environment says about them, and which one is running.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub boot: Boot,
    /// The slot that U-Boot boots next, or `None` if the slot variable is not set.
    pub next: Option<Slot>,
    /// Whether U-Boot counts boots and falls back at the limit. This is `upgrade_available`.
    pub counting: bool,
    /// Whether the hold is on, which keeps `run` from starting updates.
    pub hold: bool,
    /// The slot records. A slot has `None` if its record is missing or cannot be parsed.
    pub records: PerSlot<Option<Record>>,
    /// The message of the last gate that failed, after a tag that identifies the failed attempt.
    /// [`Self::failure_of`] returns the message alone.
    pub failure: Option<String>,
}

/// What the slot records, U-Boot's variables and the running slot amount to. The situation decides
/// which transitions are allowed, and what `run` does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Situation {
    /// The board runs a rescue system, which is in neither slot.
    Rescue,

    // In the following situations, the running slot also boots next.
    /// The running slot is `good`, and no trial or reboot is pending.
    Settled,
    /// The running slot is not confirmed yet, and U-Boot counts its boots.
    Trial,
    /// The spare slot's record says `trial`, but U-Boot or a person has gone back to the running
    /// slot.
    FellBack,
    /// `upgrade_available` contradicts the running slot's record. A person has set or cleared it,
    /// or the boot script has set it after a load error.
    StrayFlag,
    /// A slot that is not `good` has been booted, and U-Boot does not count its boots.
    Unconfirmed,

    // In the following situations, the spare slot boots next.
    /// The spare slot was armed in this boot, and its trial starts with the next reboot.
    Armed,
    /// The spare slot was armed in an earlier boot, but the bootloader did not start it.
    BootloaderIgnored,
    /// The running slot has failed a health gate in this boot, and the board has yet to reboot.
    RollingBack,
    /// A person has chosen the spare slot, with `rollback` or by editing the environment.
    Diverted,
}

impl State {
    /// Reads the state from `env`. Fails if the variable `slot_variable` holds anything other than
    /// `a` or `b`.
    pub fn read(env: &Env, slot_variable: &str, boot: Boot) -> Result<Self> {
        // Any other value belongs to a boot script that slotup does not know, and writing `a` or
        // `b` might break that script.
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

    /// Sets those variables of `env` that differ from this state. A record that has not changed, or
    /// that could not be parsed, keeps its bytes.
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

    /// Gives the running slot a record if it has no valid one. A factory image has no record, and a
    /// slot that was flashed without slotup has the record of an earlier image. Either slot counts
    /// as `good`, unless U-Boot is counting its boots.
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

    /// Returns a `good` record for the running slot, made only from what its os-release says.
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

    /// Whether the running slot has booted because slotup has condemned the image in the other.
    pub(super) fn has_reverted(&self) -> bool {
        self.boot.running.is_some_and(|running| {
            let other = self.records[running.other()].as_ref();
            self.requester_of(running) == Some(Requester::Rollback)
                && other.is_some_and(|it| it.state == SlotState::Good && it.why.is_some())
        })
    }

    /// Describes the situation for a person, and says what to do if anything has to be done.
    pub fn describe(&self) -> String {
        let running = self.boot.running.unwrap_or(Slot::A);
        let spare = running.other();
        match self.situation() {
            Situation::Rescue => {
                "neither slot is running, according to the kernel command line (slotup.slot= and \
                 root=) and the device mounted at /"
                    .into()
            }
            Situation::Settled | Situation::StrayFlag => format!("settled on slot {running}"),
            Situation::Trial if self.has_reverted() => {
                format!("went back from slot {spare} to slot {running}")
            }
            Situation::Trial => {
                format!("slot {running} is on trial until it is confirmed or rolled back")
            }
            Situation::FellBack => format!("fell back from slot {spare} to slot {running}"),
            Situation::Unconfirmed => {
                format!("slot {running} runs but is not good; use `rollback` or `confirm --force`")
            }
            Situation::Armed => format!("slot {spare} is armed; reboot to start its trial"),
            Situation::BootloaderIgnored => {
                format!("slot {spare} was armed, but the bootloader started slot {running}")
            }
            Situation::RollingBack if self.state_of(running) == Some(SlotState::Good) => {
                format!("slot {running} has stopped working; reboot to slot {spare}")
            }
            Situation::RollingBack => {
                format!("slot {running} failed its trial; reboot to slot {spare}")
            }
            Situation::Diverted => format!("slot {spare} was chosen by hand and boots next"),
        }
    }

    /// Keeps the `message` of the gate that `slot` has failed, so that it can be shown after the
    /// reboot. Backslashes are removed, because U-Boot would double them.
    pub fn note_failure(&mut self, slot: Slot, message: &str) {
        let message = text::excerpt(message, MAX_FAILURE).replace('\\', "");
        let tag = self.failure_tag(slot).filter(|_| !message.is_empty());
        self.failure = tag.map(|tag| format!("{tag} {message}"));
    }

    /// Returns the message of the gate that the image in `slot` has failed. Returns `None` if no
    /// message is stored, or if the stored one is about another attempt.
    pub fn failure_of(&self, slot: Slot) -> Option<String> {
        let (tag, message) = self.failure.as_ref()?.split_once(' ')?;
        (tag.parse().ok() == Some(self.failure_tag(slot)?)).then(|| text::printable(message))
    }

    /// Returns a tag of the slot, its image and the failed gate, or `None` if no gate has failed.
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

    /// Returns who asked for the image in `slot`, if its record says so.
    pub fn requester_of(&self, slot: Slot) -> Option<Requester> {
        self.records[slot].as_ref()?.by
    }

    pub fn running_record(&self) -> Option<&Record> {
        self.records[self.boot.running?].as_ref()
    }

    /// Whether `kubeadm upgrade` is pending for the running image, and may run in this turn.
    pub fn is_kubeadm_due(&self) -> bool {
        self.running_record()
            .is_some_and(|record| record.is_kubeadm_due)
    }

    /// Whether `kubeadm upgrade` is pending for the running image, but has to wait for a turn.
    pub fn is_kubeadm_deferred(&self) -> bool {
        self.running_record()
            .is_some_and(|record| record.is_kubeadm_deferred)
    }

    /// Whether `kubeadm upgrade` has yet to succeed for the running image, be it due or deferred.
    pub fn is_kubeadm_pending(&self) -> bool {
        self.is_kubeadm_due() || self.is_kubeadm_deferred()
    }

    /// Whether the node is in the middle of an update, and so has to keep its cordon and its locks.
    /// That is the case while a slot is armed at the cluster's request, during any trial or the
    /// rollback that ends it, and while `kubeadm upgrade` is due.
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

    /// Returns the version of the running image, from its record or else from its os-release.
    pub fn running_version(&self) -> Option<Version> {
        let recorded = self
            .running_record()
            .and_then(|record| record.version.clone());
        recorded.or(self.boot.os.version.clone())
    }

    /// Names the slot and its image for a message, as in `v1.34.3 in slot b`.
    pub fn name_of(&self, slot: Slot) -> String {
        match self.records[slot]
            .as_ref()
            .and_then(|record| record.version.as_ref())
        {
            Some(version) => format!("{version} in slot {slot}"),
            None => format!("slot {slot}"),
        }
    }

    /// Whether `slot` was armed, or was rolled back from, since the board last booted.
    pub fn changed_in_this_boot(&self, slot: Slot) -> bool {
        self.records[slot]
            .as_ref()
            .is_some_and(|record| record.boot == Some(self.boot.id))
    }
}

/// Returns the variables of a new state partition, from which `slot` boots.
pub fn initial_environment(slot: Slot) -> Result<Env> {
    let mut env = Env::default();
    env.set("slot", slot.to_string())?;
    env.set("upgrade_available", "0")?;
    env.set("bootcount", "0")?;
    env.set("bootlimit", DEFAULT_BOOTLIMIT)?;
    Ok(env)
}

/// Whether the variable `name` is part of the A/B state, which only transitions may change.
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

/// Whether U-Boot counts boots but has no `bootlimit`, so that it would never fall back.
pub fn counts_without_limit(env: &Env) -> bool {
    is_nonzero(env, "upgrade_available") && !is_nonzero(env, "bootlimit")
}

/// Whether the variable `name` holds a number other than 0. Like U-Boot, this reads up to the first
/// character that is not a digit.
fn is_nonzero(env: &Env, name: &str) -> bool {
    let value = env.get(name).unwrap_or_default();
    let hex = value.strip_prefix(b"0x").map(|digits| (digits, 16));
    let (digits, radix) = hex.unwrap_or((value, 10));
    let mut digits = digits
        .iter()
        .map_while(|&byte| char::from(byte).to_digit(radix));
    digits.any(|digit| digit != 0)
}
