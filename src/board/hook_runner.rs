//! Runs the hooks of each point, and decides what their failure means.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use log::warn;

use super::boot_store::BootStore;
use crate::boot::{Record, Requester, State};
use crate::config::Config;
use crate::fault::fail;
use crate::host::Host;
use crate::host::hooks::{self, Hook, HookPoint};
use crate::kubeadm::Kubelet;
use crate::slot::{Layout, Slot};
use crate::wait;

/// Runs the integrator's hooks, and tells them of the slots in their `SLOTUP_` variables.
pub struct HookRunner {
    host: Host,
    /// No hook may take longer than this, which is `hooks.timeout`.
    timeout: Duration,
    layout: Arc<Layout>,
    store: Arc<BootStore>,
    kubelet: Kubelet,
}

impl HookRunner {
    pub(super) fn new(
        host: &Host,
        config: &Config,
        layout: Arc<Layout>,
        store: Arc<BootStore>,
    ) -> Self {
        Self {
            host: host.clone(),
            timeout: config.hooks.timeout.0,
            layout,
            store,
            kubelet: Kubelet::of(host, config),
        }
    }

    /// Runs the hooks of this `point` about the `image` in `slot`, up to the first that fails.
    pub fn run(&self, point: HookPoint, slot: Slot, image: Option<&Record>) -> Result<()> {
        let all = hooks::list(&self.host, point)?;
        all.iter()
            .try_for_each(|hook| self.run_one(hook, slot, image, self.timeout))
    }

    /// Runs the `pre-reboot` hooks before a rollback to the slot `to`. Nothing may stand in the way
    /// of a rollback, so a failure is only logged.
    pub fn before_rollback(&self, to: Slot, state: &State) {
        if let Err(error) = self.run(HookPoint::PreReboot, to, state.records[to].as_ref()) {
            warn!("{error:#}; going back all the same");
        }
    }

    /// Runs all `post-confirm` hooks for the running `slot`, and returns whether there were any.
    ///
    /// A failure cannot undo the confirmation, so it is logged and the next hook runs. But after
    /// kubeadm, the hook that failed may be the one that restarts the kubelet. The gates would then
    /// test a kubelet that has not read its new configuration. So this fails with `KubeadmFailed`
    /// in that case, unless the kubelet is seen to run in a new process.
    pub fn after_confirming(
        &self,
        slot: Slot,
        state: &State,
        is_after_kubeadm: bool,
    ) -> Result<bool> {
        let (image, old_kubelets) = (state.running_record(), self.kubelet.processes());
        let (all, mut errors) = match hooks::list(&self.host, HookPoint::PostConfirm) {
            Ok(all) => (all, Vec::new()),
            Err(error) => (Vec::new(), vec![error]),
        };
        for hook in all.iter().take_while(|_| !wait::is_cancelled()) {
            errors.extend(self.run_one(hook, slot, image, self.timeout).err());
        }
        for error in &errors {
            warn!("{error:#}; slot {slot} stays confirmed");
        }
        if is_after_kubeadm {
            // The upgrade stays due until its hooks have run, so the next pass repeats them.
            wait::check_cancelled()?;
            if let Some(error) = errors.last()
                && !self.kubelet.has_restarted(&old_kubelets)?
            {
                fail!(
                    KubeadmFailed,
                    "cannot see that the kubelet was restarted after kubeadm: {error:#}"
                );
            }
        }
        Ok(!all.is_empty() || !errors.is_empty())
    }

    /// Runs one `hook` about the `image` in `slot`. It gets `timeout`, but never over
    /// `hooks.timeout`.
    pub fn run_one(
        &self,
        hook: &Hook,
        slot: Slot,
        image: Option<&Record>,
        timeout: Duration,
    ) -> Result<()> {
        fn text(value: Option<impl ToString>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        let (state, device) = (self.store.read()?, self.layout.device(slot).ok());
        let requester = image.and_then(|image| image.by);
        let variables = [
            ("ROOT", self.host.path("/").display().to_string()),
            ("RUNNING_SLOT", text(state.boot.running)),
            ("RUNNING_VERSION", text(state.running_version())),
            ("SLOT", slot.to_string()),
            ("DEVICE", text(device.map(|path| path.display()))),
            ("VERSION", text(image.and_then(|it| it.version.as_ref()))),
            ("SHA256", text(image.and_then(|image| image.digest))),
            ("REQUESTED_BY", text(requester.map(Requester::word))),
        ];
        hook.run(&variables, timeout.min(self.timeout))
    }
}
