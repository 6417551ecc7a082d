//! What a real kubelet shows of its node. A Node's Ready condition says little: it is
//! true with no runc and no CNI plugin, and for most of a minute after the kubelet's end.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::warn;
use rustix::fs::{Access, access};
use serde_json::Value;

use super::Board;
use crate::cluster::{Baseline, Client, Lease, Node, Pod, Restart, pause_pod};
use crate::fault::Reason;
use crate::host::{clock, kubelet};
use crate::release::Tag;
use crate::wait::{self, Deadline, KeepGoing};

/// How long one pause pod gets at least, and at most.
const SHORTEST_TRY: Duration = Duration::from_secs(15);
const LONGEST_TRY: Duration = Duration::from_secs(2 * 60);

/// For the kubelet to report a container's end.
const MARGIN: Duration = Duration::from_secs(10);

const MANIFEST: &str = "slotup-probe.yaml";

pub struct Evidence<'a> {
    pub board: &'a Board,
    pub client: &'a Client,
    pub node: &'a Node,
}

impl Evidence<'_> {
    /// A simulated board has no such kubelet. One that had it before the update has to
    /// have it still.
    pub fn has_real_kubelet(&self) -> Result<bool> {
        Ok(self.node.baseline.is_some()
            || self.board.kubelet().config_file().exists() && self.lease()?.is_some())
    }

    /// What works now, and so has to work after the update.
    pub fn baseline(&self, keep_going: KeepGoing) -> Result<Baseline> {
        let (before, limit) = (self.pods()?, self.board.config.health.timeout.0);
        let started = match self.node.is_ready {
            true => self.start_static_pod(limit, keep_going),
            false => Err(anyhow!("the Node is not Ready")),
        };
        keep_going()?;
        let starts_pods = match started {
            Err(error) if Reason::of(&error).is_transient() => return Err(error),
            Err(error) => {
                warn!("{error:#}; so the new image is not asked to start a pod either");
                false
            }
            Ok(()) => true,
        };
        Ok(Baseline {
            boot: self.board.boot.id.to_string(),
            starts_pods,
            pods: self.steady(&before, &self.pods()?),
        })
    }

    pub fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.client.list(&Pod::on(&self.node.name))?.items)
    }

    pub fn await_renewal(&self, keep_going: KeepGoing) -> Result<()> {
        let old = self.lease()?.context("the kubelet has no Lease")?;
        let deadline = Deadline::after((old.duration / 2).min(LONGEST_TRY));
        while self.lease()?.is_none_or(|lease| lease == old) {
            ensure!(
                !deadline.has_passed(),
                "the kubelet does not renew its Lease"
            );
            wait::sleep_while(Duration::from_secs(1), keep_going)?;
        }
        Ok(())
    }

    /// Checks that the node starts a pod, unless it could not before the update. An install by
    /// hand takes no baseline.
    pub fn starts_pods(&self, limit: Duration, keep_going: KeepGoing) -> Result<()> {
        match (&self.node.baseline, static_pod_folder(self.board)) {
            (Some(baseline), _) if !baseline.starts_pods => Ok(()),
            (None, Err(error)) => {
                warn!("{error:#}; so no pause pod is started");
                Ok(())
            }
            _ => self.start_static_pod(limit, keep_going),
        }
    }

    /// Checks that the pods of the baseline were Ready in the `earlier` list, and have
    /// stayed so. A status that the last boot left does not count.
    pub fn has_its_pods(&self, earlier: &[Pod]) -> Result<()> {
        let Some(baseline) = &self.node.baseline else {
            return Ok(());
        };
        let now = self.pods()?;
        let (running, is_same_boot) = (
            self.steady(earlier, &now),
            baseline.boot == self.board.boot.id.to_string(),
        );
        for (role, old_run) in &baseline.pods {
            let has_role = |pod: &&Pod| pod.role.as_ref() == Some(role);
            match (running.get(role), now.iter().chain(earlier).find(has_role)) {
                (Some(run), _) if run != old_run || is_same_boot => {}
                (_, Some(pod)) if pod.is_ready && self.may_crash_again(pod) => bail!(
                    "pod {} has crashed in this boot, and not yet run for long since",
                    pod.full_name()
                ),
                (_, Some(pod)) if pod.is_ready => bail!(
                    "pod {} has not been seen to stay Ready in this boot",
                    pod.full_name()
                ),
                (_, Some(pod)) => bail!(
                    "pod {} was Ready before the update, and is not: {}",
                    pod.full_name(),
                    pod.explain(self.client)
                ),
                // A DaemonSet may have been deleted meanwhile.
                (_, None) => ensure!(!role.starts_with(Pod::STATIC), "the {role} is gone"),
            }
        }
        Ok(())
    }

    /// The DaemonSet and static pods that are Ready in both lists, with no restart between.
    fn steady(&self, earlier: &[Pod], later: &[Pod]) -> BTreeMap<String, String> {
        let is_steady = |pod: &&Pod| {
            let is_same = |old: &Pod| old.is_ready && (&old.uid, &old.run) == (&pod.uid, &pod.run);
            pod.is_ready
                && !pod.is_terminating
                && earlier.iter().any(is_same)
                && !self.may_crash_again(pod)
        };
        let entry = |pod: &Pod| Some((pod.role.clone()?, Tag::of(&pod.run).to_string()));
        later.iter().filter(is_steady).filter_map(entry).collect()
    }

    /// A container that keeps crashing is Ready for a while each time. So one that has ended
    /// in this boot has to outlast that run by far, or else last for `health.minUptime`.
    fn may_crash_again(&self, pod: &Pod) -> bool {
        let age = |time: SystemTime| time.elapsed().unwrap_or_default();
        let is_unproven = |restart: &Restart| {
            let lasted = age(restart.last_began).saturating_sub(age(restart.last_ended));
            let needed = (2 * lasted + MARGIN).min(self.board.config.health.min_uptime.0);
            age(restart.last_began) < clock::uptime() && age(restart.runs_since) < needed
        };
        pod.restarts.iter().any(is_unproven)
    }

    /// For a control plane whose kubelet keeps its configuration elsewhere.
    pub fn start_pod_as_admin(&self, limit: Duration, keep_going: KeepGoing) -> Result<()> {
        let (admin, node) = (&self.board.admin_client(), &self.node.name);
        let (name, manifest) = self.pause_pod()?;
        pause_pod::remove(admin, node)?;
        let outcome = pause_pod::create(admin, &manifest)
            .and_then(|()| pause_pod::await_ready(admin, node, &name, one_try(limit), keep_going));
        outcome.and(pause_pod::remove(admin, node))
    }

    /// The one kind of pod that a node may start by itself.
    fn start_static_pod(&self, limit: Duration, keep_going: KeepGoing) -> Result<()> {
        let (folder, (name, manifest)) = (static_pod_folder(self.board)?, self.pause_pod()?);
        fs::create_dir_all(&folder)?;
        let file = folder.join(MANIFEST);
        kubelet::replace(&file, &manifest.to_string())?;
        let node = &self.node.name;
        let outcome = pause_pod::await_ready(self.client, node, &name, one_try(limit), keep_going);
        outcome.and(fs::remove_file(file).map_err(Into::into))
    }

    /// Each has a new name, so that no earlier one's status can pass for its own.
    fn pause_pod(&self) -> Result<(String, Value)> {
        let name = format!("slotup-probe-{:08x}", fastrand::u32(..));
        let manifest = pause_pod::manifest(&name, &self.node.name, &self.pause_image()?);
        Ok((name, manifest))
    }

    /// One that the node has already needs no registry.
    fn pause_image(&self) -> Result<String> {
        if let Some(image) = &self.node.pause_image {
            return Ok(image.clone());
        }
        let known = self.board.kubeadm().zip(self.node.kubelet);
        let (kubeadm, version) =
            known.context("the Node lists no pause image, and there is no kubeadm to name one")?;
        let config = self.board.kubeadm_config(self.client)?;
        kubeadm.pause_image(version, config.and_then(|c| c.image_repository).as_deref())
    }

    fn lease(&self) -> Result<Option<Lease>> {
        Lease::get(self.client, &self.node.name)
    }
}

/// After a crash, or a power cut.
pub fn remove_pause_pod(board: &Board) {
    _ = static_pod_folder(board).map(|folder| fs::remove_file(folder.join(MANIFEST)));
}

/// It can be written to, or made: a worker may never have had a static pod.
pub fn static_pod_folder(board: &Board) -> Result<PathBuf> {
    let kubelet = board.kubelet();
    let folder: Option<String> = kubelet.config()?.get("staticPodPath").optional()?;
    let folder = match folder.context("the kubelet's configuration has no staticPodPath")? {
        absolute if absolute.starts_with('/') => board.host.path(&absolute),
        relative => kubelet.folder.join(relative),
    };
    let nearest = folder.ancestors().find(|path| path.exists());
    access(nearest.unwrap_or(&folder).join("."), Access::WRITE_OK)
        .with_context(|| format!("cannot write a static pod to {}", folder.display()))?;
    Ok(folder)
}

fn one_try(limit: Duration) -> Deadline {
    Deadline::after(limit.clamp(SHORTEST_TRY, LONGEST_TRY))
}
