//! The probes of a real kubelet. A Node's Ready condition says little: it is true with no runc and
//! no CNI plugin, and for most of a minute after the kubelet has died.

use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use log::warn;
use serde_json::Value;

use super::pods::{PodListings, PodProblem};
use crate::board::Board;
use crate::cluster::{Baseline, Client, Lease, Node, Pod, pause_pod};
use crate::fault::Reason;
use crate::host::clock;
use crate::kubeadm::replace_file;
use crate::wait::{self, Deadline};

/// One pause pod gets at least this long to become Ready, however little time is left.
const SHORTEST_TRY: Duration = Duration::from_secs(15);
/// One pause pod, or one renewal of the Lease, gets at most this long.
const LONGEST_TRY: Duration = Duration::from_secs(2 * 60);

/// The name of the pause pod's file in the folder of static pods.
const MANIFEST: &str = "slotup-probe.yaml";

/// Probes the kubelet of this `node`.
pub struct KubeletProbes<'a> {
    pub board: &'a Board,
    pub client: &'a Client,
    pub node: &'a Node,
}

impl KubeletProbes<'_> {
    /// Whether the node has a real kubelet, which a simulated board has not. A node that had one
    /// before the update has to have it still.
    pub fn has_real_kubelet(&self) -> Result<bool> {
        Ok(self.node.baseline.is_some()
            || self.board.clients.kubelet().config_file().exists() && self.lease()?.is_some())
    }

    /// Finds out what works now, and so has to work after the update.
    pub fn take_baseline(&self) -> Result<Baseline> {
        let (before, timeout) = (self.pods()?, self.board.config.health.timeout.0);
        let started = match self.node.is_ready {
            true => self.start_static_pod(timeout),
            false => Err(anyhow!("the Node is not Ready")),
        };
        wait::check_cancelled()?;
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
            pods: self.listings(&before, &self.pods()?).steady(),
        })
    }

    pub(super) fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.client.list(&Pod::path_on_node(&self.node.name))?.items)
    }

    /// Waits until the kubelet has renewed its Lease, which shows that it is alive.
    pub(super) fn await_lease_renewal(&self) -> Result<()> {
        let old = self.lease()?.context("the kubelet has no Lease")?;
        let deadline = Deadline::after((old.duration / 2).min(LONGEST_TRY));
        while self.lease()?.is_none_or(|lease| lease == old) {
            ensure!(
                !deadline.has_passed(),
                "the kubelet does not renew its Lease"
            );
            wait::sleep(Duration::from_secs(1))?;
        }
        Ok(())
    }

    /// Checks that the node starts a pod, unless it could not do so before the update. An install
    /// by hand takes no baseline, so then the pod is asked for if it can be.
    pub(super) fn check_starts_pods(&self, timeout: Duration) -> Result<()> {
        let folder = self.board.clients.kubelet().static_pod_folder();
        match (&self.node.baseline, folder) {
            (Some(baseline), _) if !baseline.starts_pods => Ok(()),
            (None, Err(error)) => {
                warn!("{error:#}; so no pause pod is started");
                Ok(())
            }
            _ => self.start_static_pod(timeout),
        }
    }

    /// Checks that the pods of the baseline were Ready in the `earlier` listing, and still are.
    pub(super) fn check_pods_are_back(&self, earlier: &[Pod]) -> Result<()> {
        let Some(baseline) = &self.node.baseline else {
            return Ok(());
        };
        let later = self.pods()?;
        let listings = self.listings(earlier, &later);
        match listings.first_problem(baseline, self.board.boot.id) {
            None => Ok(()),
            Some(PodProblem::HasCrashed(pod)) => bail!(
                "pod {} has crashed in this boot, and not yet run for long since",
                pod.full_name()
            ),
            Some(PodProblem::NotYetSteady(pod)) => bail!(
                "pod {} has not been seen to stay Ready in this boot",
                pod.full_name()
            ),
            Some(PodProblem::NotReady(pod)) => bail!(
                "pod {} was Ready before the update, and is not: {}",
                pod.full_name(),
                pod.explain(self.client)
            ),
            Some(PodProblem::Gone(role)) => bail!("the {role} is gone"),
        }
    }

    fn listings<'a>(&self, earlier: &'a [Pod], later: &'a [Pod]) -> PodListings<'a> {
        PodListings {
            earlier,
            later,
            now: SystemTime::now(),
            uptime: clock::uptime(),
            min_uptime: self.board.config.health.min_uptime.0,
        }
    }

    /// Creates the pause pod through the apiserver, with the `admin` client. This is for a control
    /// plane whose kubelet keeps its configuration where slotup does not find it.
    pub(super) fn start_pod_as_admin(&self, admin: &Client, timeout: Duration) -> Result<()> {
        let (node, (name, manifest)) = (&self.node.name, self.pause_pod()?);
        pause_pod::remove(admin, node)?;
        let outcome = pause_pod::create(admin, &manifest)
            .and_then(|()| pause_pod::await_ready(admin, node, &name, one_try(timeout)));
        outcome.and(pause_pod::remove(admin, node))
    }

    /// Starts the pause pod as a static pod, the only kind that a node may start by itself.
    fn start_static_pod(&self, timeout: Duration) -> Result<()> {
        let folder = self.board.clients.kubelet().static_pod_folder()?;
        let (name, manifest) = self.pause_pod()?;
        fs::create_dir_all(&folder)?;
        let file = folder.join(MANIFEST);
        replace_file(&file, &manifest.to_string())?;
        let outcome = pause_pod::await_ready(self.client, &self.node.name, &name, one_try(timeout));
        outcome.and(fs::remove_file(file).map_err(Into::into))
    }

    /// Returns the name and the manifest of a pause pod. Each pod gets a new name, so that the
    /// status of an earlier one cannot be mistaken for its own.
    fn pause_pod(&self) -> Result<(String, Value)> {
        let name = format!("slotup-probe-{:08x}", fastrand::u32(..));
        let manifest = pause_pod::manifest(&name, &self.node.name, &self.pause_image()?);
        Ok((name, manifest))
    }

    /// Prefers a pause image that the node has already, since that needs no registry.
    fn pause_image(&self) -> Result<String> {
        if let Some(image) = &self.node.pause_image {
            return Ok(image.clone());
        }
        let known = self.board.clients.kubeadm().zip(self.node.kubelet);
        let (kubeadm, version) =
            known.context("the Node lists no pause image, and there is no kubeadm to name one")?;
        let config = self.board.clients.kubeadm_config(self.client)?;
        kubeadm.pause_image(version, config.and_then(|c| c.image_repository).as_deref())
    }

    fn lease(&self) -> Result<Option<Lease>> {
        Lease::get(self.client, &self.node.name)
    }
}

/// Removes the manifest of a pause pod that a crash or a power cut has left behind.
pub fn remove_pause_pod(board: &Board) {
    let folder = board.clients.kubelet().static_pod_folder();
    _ = folder.map(|folder| fs::remove_file(folder.join(MANIFEST)));
}

fn one_try(timeout: Duration) -> Deadline {
    Deadline::after(timeout.clamp(SHORTEST_TRY, LONGEST_TRY))
}
