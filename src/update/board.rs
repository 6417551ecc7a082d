//! The real board: its environment, slots, hooks and reboot.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use log::warn;

use super::{kubelet_flags, overlap};
use crate::boot::{Boot, Record, Requester, Situation, State, check_fallback};
use crate::cluster::{Client, KubeadmConfig};
use crate::config::Config;
use crate::fault::{Reason, fail};
use crate::host::hooks::{self, Hook, Point};
use crate::host::kubeadm::Kubeadm;
use crate::host::kubelet::Kubelet;
use crate::host::{Host, reboot};
use crate::release::{BoardNames, Tag};
use crate::slot::{Block, Extent, Layout, Slot};
use crate::uboot::{Env, Store};
use crate::wait::{self, KeepGoing};

pub struct Board {
    pub host: Host,
    pub config: Config,
    pub layout: Layout,
    store: Result<Store>,
    pub boot: Boot,
}

impl Board {
    /// What is wrong with the slots or the environment shows when they are
    /// used, so that every command gets as far as it can.
    pub fn open(host: Host, config: Config) -> Self {
        let config = host.complete(config);
        let layout = Layout::find(&config.slots, &host.cmdline(), host.is_simulated());
        let store = open_store(&host, &config, &layout);
        let boot = Boot {
            running: layout.running().unwrap_or(None),
            // A rescue system may have no /proc; `run` insists on it.
            id: Tag::of(&host.boot_id().unwrap_or_default()),
            os: host.os_release(),
        };
        Self {
            host,
            config,
            layout,
            store,
            boot,
        }
    }

    pub fn reopen(&self) -> Self {
        Self::open(self.host.clone(), self.config.clone())
    }

    /// Only a simulated board can, with its processes still running.
    pub fn has_rebooted(&self) -> bool {
        self.host.is_simulated()
            && self
                .host
                .boot_id()
                .is_ok_and(|id| !id.is_empty() && Tag::of(&id) != self.boot.id)
    }

    pub fn store(&self) -> Result<&Store> {
        self.store
            .as_ref()
            .map_err(|error| Reason::of(error).error(error))
    }

    pub fn client(&self) -> Client {
        let cluster = &self.config.cluster;
        let kubeconfig = self.host.path_or(
            cluster.kubeconfig.as_deref(),
            "/etc/kubernetes/kubelet.conf",
        );
        Client::new(
            vec![kubeconfig],
            cluster.node_name.clone(),
            self.host.name(),
        )
    }

    /// With kubeadm's own credentials, which only a control plane has.
    pub fn admin_client(&self) -> Client {
        Client::new(
            vec![self.host.path("/etc/kubernetes/admin.conf")],
            None,
            self.host.name(),
        )
    }

    pub fn kubeadm(&self) -> Option<Kubeadm> {
        let cluster = &self.config.cluster;
        let program = self
            .host
            .path_or(cluster.kubeadm.as_deref(), "/usr/bin/kubeadm");
        program.exists().then(|| Kubeadm {
            program,
            arguments: cluster.kubeadm_args.clone(),
            host: self.host.clone(),
        })
    }

    pub fn kubeadm_config(&self, client: &Client) -> Result<Option<KubeadmConfig>> {
        KubeadmConfig::get(client, self.kubelet().was_joined_by_kubeadm())
    }

    pub fn kubelet(&self) -> Kubelet {
        Kubelet {
            program: self
                .host
                .path_or(self.config.cluster.kubelet.as_deref(), "/usr/bin/kubelet"),
            folder: self.host.path("/var/lib/kubelet"),
        }
    }

    pub fn observe(&self) -> Result<State> {
        State::read(
            &self.store()?.read()?,
            &self.config.env.slot_variable,
            self.boot.clone(),
        )
    }

    /// Observes, makes a transition and stores it, all under the lock.
    pub fn change<T>(&self, transition: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.layout.running()?;
        let slot_variable = &self.config.env.slot_variable;
        let (outcome, before, after) = self.store()?.update(|env| {
            let before = State::read(env, slot_variable, self.boot.clone())?;
            let mut state = before.clone();
            let outcome = transition(&mut state)?;
            if state != before {
                state.write(env, slot_variable)?;
            }
            // The words of a failure must not take the room that a transition needs.
            if state.failure.is_some()
                && state != before
                && self.check_room_in(env.clone()).is_err()
            {
                state.failure = None;
                state.write(env, slot_variable)?;
            }
            // A rollback leads to an image that has booted before, so any `altbootcmd` will do.
            let is_rollback = |slot| state.requester_of(slot) == Some(Requester::Rollback);
            let may_go_back =
                state.next.is_some_and(is_rollback) && env.get("altbootcmd").is_some();
            if state.counting && state.next != before.next && !may_go_back {
                check_fallback(env, slot_variable)?;
            }
            Ok((outcome, before.situation(), state))
        })?;
        match (before, after.situation()) {
            (before, after) if before == after => {}
            (Situation::Trial, _) => {
                self.note_trial_over();
                kubelet_flags::follow(self, &after);
            }
            (_, Situation::Armed) => kubelet_flags::drop_obsolete(self, &after),
            _ => {}
        }
        Ok(outcome)
    }

    /// Tells slotup-service not to reboot in this boot, whatever breaks later.
    /// The service also asks `status`, so a failure here does no harm.
    fn note_trial_over(&self) {
        let boot = self.host.boot_id().unwrap_or_default();
        _ = fs::create_dir_all(self.runtime_file(""))
            .and_then(|()| fs::write(self.runtime_file("trial-over"), boot + "\n"));
    }

    /// Checks that U-Boot would fall back, and that the update can be stored safely.
    pub fn check_environment(&self) -> Result<()> {
        self.check_fallback()?;
        self.check_redundant()?;
        self.check_room()
    }

    pub fn check_fallback(&self) -> Result<()> {
        check_fallback(&self.store()?.read()?, &self.config.env.slot_variable)
    }

    pub fn check_redundant(&self) -> Result<()> {
        match self.store()?.weakness() {
            Some(weakness) if !self.config.env.allow_single_copy => fail!(
                EnvironmentUnusable,
                "{weakness}; give U-Boot two copies, or accept that risk with \
                 `env: {{allowSingleCopy: true}}` in /etc/slotup/config.yaml"
            ),
            _ => Ok(()),
        }
    }

    /// Checks that every later transition could be stored.
    pub fn check_room(&self) -> Result<()> {
        self.check_room_in(self.store()?.read()?)
    }

    pub fn check_room_in(&self, mut env: Env) -> Result<()> {
        let mut fullest = State::read(&env, &self.config.env.slot_variable, self.boot.clone())?;
        (fullest.next, fullest.counting) = (Some(Slot::A), true);
        fullest.records.0.fill(Some(Record::longest()));
        fullest.write(&mut env, &self.config.env.slot_variable)?;
        self.store()?.check_could_store(&env)
    }

    /// Checks that writing `slot` would touch nothing else.
    pub fn check_apart(&self, slot: Slot) -> Result<()> {
        overlap::check_slot(&self.layout, self.store.as_ref().ok(), slot)
    }

    /// Whether `path` lies in a file system on one of the slots, and so is lost by an update.
    pub fn is_inside_a_slot(&self, path: &Path) -> bool {
        let beneath = Block::holding(path).map(|block| block.foundations());
        let extents = beneath
            .iter()
            .flatten()
            .flat_map(|it| Extent::of(&it.node()));
        let slots = Slot::BOTH.map(|slot| self.layout.device(slot).and_then(Extent::of).ok());
        extents.map(Some).any(|extent| slots.contains(&extent))
    }

    pub fn names(&self) -> BoardNames {
        BoardNames {
            configured: self.config.compatible.clone(),
            device_tree: self.host.device_tree_names(),
        }
    }

    /// A file that lasts until the next boot.
    pub fn runtime_file(&self, name: &str) -> PathBuf {
        self.host.path("/run/slotup").join(name)
    }

    /// Runs the hooks about the image in `slot`, up to the first that fails, and the
    /// kubelet's restart in any case. Returns whether there were any.
    pub fn run_hooks(
        &self,
        point: Point,
        slot: Slot,
        image: Option<&Record>,
        keep_going: KeepGoing,
    ) -> Result<bool> {
        let limit = self.config.hooks.timeout.0;
        let all = hooks::list(&self.host, point)?;
        let mut outcome = Ok(!all.is_empty());
        for hook in &all {
            if outcome.is_ok() || hook.restarts_kubelet() {
                match self.run_hook(hook, slot, image, limit, keep_going) {
                    // The gates would judge a kubelet that has not read what kubeadm wrote.
                    Err(error)
                        if hook.restarts_kubelet()
                            && image.is_some_and(|image| image.is_kubeadm_due)
                            && Reason::of(&error) == Reason::HookFailed =>
                    {
                        fail!(
                            KubeadmFailed,
                            "the kubelet was not restarted after kubeadm: {error:#}"
                        )
                    }
                    ran => outcome = outcome.and_then(|any| ran.map(|()| any)),
                }
            }
        }
        outcome
    }

    pub fn run_hook(
        &self,
        hook: &Hook,
        slot: Slot,
        image: Option<&Record>,
        limit: Duration,
        keep_going: KeepGoing,
    ) -> Result<()> {
        fn text(value: Option<impl ToString>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        let facts = [
            ("ROOT", text(Some(self.host.path("/").display()))),
            ("RUNNING_SLOT", text(self.boot.running)),
            ("RUNNING_VERSION", text(self.observe()?.running_version())),
            ("SLOT", text(Some(slot))),
            (
                "DEVICE",
                text(self.layout.device(slot).ok().map(|path| path.display())),
            ),
            (
                "VERSION",
                text(image.and_then(|image| image.version.as_ref())),
            ),
            ("SHA256", text(image.and_then(|image| image.digest))),
            (
                "REQUESTED_BY",
                text(image.and_then(|image| image.by).map(Requester::word)),
            ),
        ];
        hook.run(&facts, limit, keep_going)
    }

    /// Nothing may stand in the way of going back, so a failure is only logged.
    pub fn prepare_to_go_back(&self, to: Slot, state: &State) {
        let image = state.records[to].as_ref();
        if let Err(error) = self.run_hooks(Point::PreReboot, to, image, &mut wait::check_signal) {
            warn!("{error:#}; going back all the same");
        }
    }

    pub fn reboot(&self) -> Result<()> {
        reboot::reboot(&self.host, &self.config)
    }
}

pub(super) fn fw_env_config(host: &Host, config: &Config) -> PathBuf {
    host.path_or(config.env.config.as_deref(), "/etc/fw_env.config")
}

fn open_store(host: &Host, config: &Config, layout: &Layout) -> Result<Store> {
    let path = fw_env_config(host, config);
    let is_bare_rescue =
        config.env.config.is_none() && !path.exists() && matches!(layout.running(), Ok(None));
    let disk = layout.disk().filter(|_| is_bare_rescue);
    let found = disk.and_then(|disk| Store::discover(&disk, host));
    let store = found.map_or_else(|| Store::open(&path, host), Ok)?;
    overlap::check_environment(&store)?;
    Ok(store)
}
