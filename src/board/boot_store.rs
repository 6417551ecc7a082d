//! The slot records and the choice of slot, as the U-Boot environment stores them.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use log::warn;

use super::environment::open_environment;
use crate::boot::{Boot, Evidence, Record, Requester, Situation, SlotState, State, check_fallback};
use crate::config::Config;
use crate::fault::{Reason, fail};
use crate::host::Host;
use crate::kubeadm::{Kubelet, flag_changes};
use crate::release::Parts;
use crate::slot::{Layout, Slot};
use crate::uboot::{Env, Store};

/// Reads the board's [`State`] from the environment, and stores each transition in one write.
pub struct BootStore {
    /// The environment, or the error that kept it from being opened.
    environment: Result<Store>,
    slot_variable: String,
    allows_single_copy: bool,
    layout: Arc<Layout>,
    boot: Boot,
    host: Host,
    /// The kubelet's flags have to be changed when a slot is armed, and when a trial ends.
    kubelet: Kubelet,
}

impl BootStore {
    pub(super) fn open(host: &Host, config: &Config, layout: Arc<Layout>, boot: Boot) -> Self {
        Self {
            environment: open_environment(host, config, &layout),
            slot_variable: config.env.slot_variable.clone(),
            allows_single_copy: config.env.allow_single_copy,
            layout,
            boot,
            host: host.clone(),
            kubelet: Kubelet::of(host, config),
        }
    }

    /// Returns the environment itself, for the commands that read or set any variable.
    pub fn environment(&self) -> Result<&Store> {
        let environment = self.environment.as_ref();
        environment.map_err(|error| Reason::of(error).error(error))
    }

    /// Whether the board keeps its state in a state partition, and so boots with `boot.scr`.
    pub fn is_in_state_partition(&self) -> bool {
        self.environment().is_ok_and(Store::is_in_state_partition)
    }

    /// Tells `boot.scr` that this boot has reached slotup. After ten boots in a row that have not,
    /// the script tries the other slot. The count of a trial stays as it is.
    pub fn note_boot(&self) {
        if !self.is_in_state_partition() {
            return;
        }
        let state = self
            .environment()
            .and_then(|store| store.update(|env| self.state_in(env)));
        match state {
            Ok(state) if state.situation() == Situation::StrayFlag && state.counting => {
                let spare = self.boot.running.map(Slot::other);
                if let Some(spare) = spare.filter(|&it| state.state_of(it) == Some(SlotState::Good))
                {
                    warn!("the boot script has left slot {spare}, which no longer boots");
                }
            }
            Ok(_) => {}
            Err(error) => warn!("{error:#}"),
        }
    }

    pub fn read(&self) -> Result<State> {
        self.state_in(&self.environment()?.read()?)
    }

    fn state_in(&self, env: &Env) -> Result<State> {
        State::read(env, &self.slot_variable, self.boot.clone())
    }

    /// Reads the state, applies a `transition` and stores the result, all under the environment's
    /// lock. Nothing is written if the transition fails, or starts a trial with no fallback.
    pub fn change<T>(&self, transition: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.layout.running()?;
        let (result, before, after) = self.environment()?.update(|env| {
            let before = self.state_in(env)?;
            let mut state = before.clone();
            let result = transition(&mut state)?;
            if state != before {
                self.write(&mut state, env)?;
            }
            // A rollback leads to an image that has booted before, so any `altbootcmd` will do.
            let is_rollback = |slot| state.requester_of(slot) == Some(Requester::Rollback);
            let has_script = self.is_in_state_partition() || env.get("altbootcmd").is_some();
            let may_roll_back = state.next.is_some_and(is_rollback) && has_script;
            if state.counting && state.next != before.next && !may_roll_back {
                self.check_fallback_in(env)?;
            }
            Ok((result, before.situation(), state))
        })?;
        match (before, after.situation()) {
            (before, after) if before == after => {}
            (Situation::Trial, _) => {
                self.note_trial_over();
                flag_changes::sync_with_state(&self.kubelet, &after);
            }
            (_, Situation::Armed) => flag_changes::drop_obsolete(&self.kubelet, &after),
            _ => {}
        }
        Ok(result)
    }

    /// Puts `state` into `env`. The message of a failed gate is left out if it would take the room
    /// that a later transition needs.
    fn write(&self, state: &mut State, env: &mut Env) -> Result<()> {
        state.write(env, &self.slot_variable)?;
        if state.failure.is_some() && self.check_room_in(env.clone()).is_err() {
            state.failure = None;
            state.write(env, &self.slot_variable)?;
        }
        Ok(())
    }

    /// Tells slotup-service not to reboot in this boot, whatever breaks later. The service also
    /// asks `slotup status`, so a failure here does no harm.
    fn note_trial_over(&self) {
        let boot = self.host.boot_id().unwrap_or_default();
        _ = fs::create_dir_all(self.host.runtime_file(""))
            .and_then(|()| fs::write(self.host.runtime_file("trial-over"), boot + "\n"));
    }

    /// Checks that U-Boot would fall back from a bad image, and that an update can be stored
    /// safely.
    pub fn check_fit_for_update(&self) -> Result<()> {
        self.check_fallback()?;
        self.check_redundant()?;
        self.check_room()
    }

    /// Checks that the boot script would switch slots once a trial has used up its boots.
    pub fn check_fallback(&self) -> Result<()> {
        self.check_fallback_in(&self.environment()?.read()?)
    }

    fn check_fallback_in(&self, env: &Env) -> Result<()> {
        if !self.is_in_state_partition() {
            return check_fallback(env, &self.slot_variable);
        }
        // A script that does not read the state could boot a slot that is half written.
        if Evidence::parse(&self.host.cmdline()).has_read_state == Some(false) {
            fail!(
                NoFallback,
                "the boot script could not read the A/B state in this boot; reboot, and if that \
                 does not help, see `slotup doctor`"
            );
        }
        Ok(())
    }

    /// Checks that a power cut cannot lose the environment, unless the configuration accepts that.
    pub fn check_redundant(&self) -> Result<()> {
        match self.environment()?.power_cut_risk() {
            Some(power_cut_risk) if !self.allows_single_copy => fail!(
                EnvironmentUnusable,
                "{power_cut_risk}; give U-Boot two copies, or accept that risk with \
                 `env: {{allowSingleCopy: true}}` in /etc/slotup/config.yaml"
            ),
            _ => Ok(()),
        }
    }

    /// Checks that the stored environment has room for every later transition.
    pub fn check_room(&self) -> Result<()> {
        self.check_room_in(self.environment()?.read()?)
    }

    /// Checks that `env`, if it were stored, would have room for every later transition.
    pub fn check_room_in(&self, env: Env) -> Result<()> {
        let records = self.state_in(&env)?.records.0;
        let parts = records.into_iter().flatten().map(|it| it.parts);
        let longest = parts.max_by_key(|it| it.to_string().len());
        self.check_room_with(env, longest.unwrap_or_default())
    }

    /// Checks that the stored environment has room for every transition of the image in `record`.
    pub fn check_room_for(&self, record: &Record) -> Result<()> {
        if record.parts.is_empty() {
            return Ok(());
        }
        self.check_room_with(self.environment()?.read()?, record.parts.clone())
    }

    fn check_room_with(&self, mut env: Env, parts: Parts) -> Result<()> {
        let mut fullest = self.state_in(&env)?;
        (fullest.next, fullest.counting) = (Some(Slot::A), true);
        let longest = Record::longest();
        fullest.records.0.fill(Some(Record { parts, ..longest }));
        fullest.write(&mut env, &self.slot_variable)?;
        self.environment()?.check_could_store(&env)
    }
}
