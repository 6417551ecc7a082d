//! One round of the gates: each probe is run once, in order, up to the first that fails.

use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::kubelet::KubeletProbes;
use super::next_update::{self, UpdateSource};
use super::soak::SoakRound;
use super::verdict::GateFailure;
use super::workloads::explain_unproven;
use crate::board::Board;
use crate::boot::{Record, Requester, Situation, State, Why};
use crate::cluster::{Client, Node};
use crate::fault::Reason;
use crate::host::clock;
use crate::host::hooks::{self, HookPoint};
use crate::kubeadm::{Kubeadm, KubeadmUpgrade, NO_KUBEADM};
use crate::release::{Kubernetes, Tag};
use crate::slot::Slot;
use crate::source::Location;
use crate::wait::Deadline;

/// A hook that starts just before the deadline still gets this long.
const SHORTEST_HOOK: Duration = Duration::from_secs(5);

/// kubeadm's preflight gets at least this long, since it may have container images to pull.
const SHORTEST_PREFLIGHT: Duration = Duration::from_secs(2 * 60);
const LONGEST_PREFLIGHT: Duration = Duration::from_secs(10 * 60);

/// A kubelet updates its readiness this often, so a Node is never NotReady for less long.
const SHORTEST_NOT_READY: Duration = Duration::from_secs(10);

/// The gates of the running slot, for its trial, its final check or its soak.
pub struct Gates<'a> {
    pub board: &'a Board,
    pub client: &'a Client,
    /// The document that `run --from` names, if it names one.
    pub from: Option<&'a Location>,
    pub state: &'a State,
    /// The running slot.
    pub slot: Slot,
}

impl Gates<'_> {
    pub(super) fn is_trial(&self) -> bool {
        self.state.situation() == Situation::Trial
    }

    /// Runs one round of a trial or a final check. The probes try to end by the `deadline`.
    pub(super) fn round(&self, deadline: Deadline) -> Result<(), GateFailure> {
        self.hooks(deadline)
            .map_err(|(why, error)| failing(why)(error))?;
        // The trial of an image that the cluster did not ask for does not involve the cluster.
        let is_by_cluster = self.state.requester_of(self.slot) == Some(Requester::Cluster);
        let node = (is_by_cluster || !self.is_trial()).then(|| self.ready_node());
        let node = node.transpose()?;
        self.next_update(node.as_ref())?;
        let Some(node) = &node else {
            return Ok(());
        };
        let upgrade = self.due_upgrade()?;
        let has_real_kubelet = self.kubelet(node, Some(deadline))?;
        let Some((kubeadm, version)) = upgrade else {
            return Ok(());
        };
        if !has_real_kubelet && node.is_control_plane() {
            self.probes(node)
                .start_pod_as_admin(&kubeadm.admin_client(), deadline.left())
                .map_err(blame(Why::PausePod))?;
        }
        self.preflight(node, &kubeadm, version, deadline)
            .map_err(blame(Why::Preflight))
    }

    /// Runs one round of the soak that began at the uptime `start`. The node has to run the pods of
    /// the `expected` workloads that have come to it.
    pub(super) fn soak_round(
        &self,
        start: Duration,
        with_pause_pod: bool,
        expected: &[Tag],
    ) -> SoakRound {
        if let Err((why, error)) = self.hooks(Deadline::after(Duration::MAX)) {
            return match Reason::of(&error) {
                Reason::WaitingForHook => SoakRound::NotYet(failing(why)(error)),
                _ => SoakRound::Failed(failing(why)(error)),
            };
        }
        let node = self.ready_node();
        let node = match node.and_then(|node| self.check_stayed_ready(&node, start).map(|()| node))
        {
            Ok(node) => node,
            Err(failure) => return SoakRound::Failed(failure),
        };
        let for_pod = with_pause_pod.then(|| Deadline::after(self.board.config.health.timeout.0));
        let unproven = self.kubelet(&node, for_pod).and_then(|_| {
            let unproven = self.probes(&node).unproven_pod(expected);
            unproven.map_err(blame(Why::Apiserver))
        });
        let failure = |pod| GateFailure {
            why: Why::Pods,
            message: explain_unproven(&pod),
        };
        match unproven {
            Ok(None) => SoakRound::Passed,
            Ok(Some((pod, true))) => SoakRound::Failed(failure(pod)),
            Ok(Some((pod, false))) => SoakRound::NotYet(failure(pod)),
            Err(failure) => SoakRound::NotYet(failure),
        }
    }

    /// Runs the `health` hooks. If one does not pass, this returns its gate and its error.
    fn hooks(&self, deadline: Deadline) -> Result<(), (Why, anyhow::Error)> {
        let (board, image) = (self.board, self.state.running_record());
        let all = hooks::list(&board.host, HookPoint::Health);
        for hook in all.map_err(|error| (Why::hook("health.d"), error))? {
            let timeout = deadline.left().max(SHORTEST_HOOK);
            let ran = board.hooks.run_one(&hook, self.slot, image, timeout);
            ran.map_err(|error| (Why::hook(&hook.name), error))?;
        }
        Ok(())
    }

    /// Returns the Node if it is Ready in this boot. Any error counts against the gate, even a
    /// broken kubeconfig, since the image may be its cause.
    fn ready_node(&self) -> Result<Node, GateFailure> {
        let node = Node::get(self.client).map_err(|error| match Reason::of(&error) {
            Reason::InvalidConfig => error.context("cannot ask the apiserver"),
            _ => error,
        });
        let node = node.map_err(failing(Why::Apiserver))?;
        if node.is_ready_in(self.state.boot.id) {
            return Ok(node);
        }
        let (name, cause) = (&node.name, &node.not_ready_message);
        let message = format!("Node {name} is not Ready in this boot: {cause}");
        Err(GateFailure {
            why: Why::NodeNotReady,
            message: message.trim_end_matches([':', ' ']).into(),
        })
    }

    /// While the node was cut off from the apiserver, or slotup did not run, it may have been
    /// NotReady for a time. The date of its Ready condition has then changed since the last round,
    /// which this notes in a runtime file.
    fn check_stayed_ready(&self, node: &Node, start: Duration) -> Result<(), GateFailure> {
        let path = self.board.host.runtime_file("soak");
        let this_soak = format!("{} {} ", self.board.boot.id, start.as_secs());
        let (now, ready_since) = (clock::uptime().as_secs(), node.ready_since.to_string());
        let noted = fs::read_to_string(&path).unwrap_or_default();
        let is_long_ago = |then| now.saturating_sub(then) >= SHORTEST_NOT_READY.as_secs();
        if let Some(noted) = noted.strip_prefix(&this_soak)
            && let Some((last_round, was_ready_since)) = noted.split_once(' ')
            && last_round.parse().is_ok_and(is_long_ago)
            && was_ready_since != ready_since
        {
            let name = &node.name;
            return Err(GateFailure {
                why: Why::NodeNotReady,
                message: format!("Node {name} has been NotReady while slotup could not see it"),
            });
        }
        _ = fs::write(path, format!("{this_soak}{now} {ready_since}"));
        Ok(())
    }

    /// In a trial, checks that the image could install another.
    fn next_update(&self, node: Option<&Node>) -> Result<(), GateFailure> {
        let Some(record) = self.state.running_record().filter(|_| self.is_trial()) else {
            return Ok(());
        };
        let source = UpdateSource {
            cluster: node.map(|node| (self.client, node)),
            from: self.from,
        };
        next_update::check(self.board, record, source).map_err(|error| next_update::failure(&error))
    }

    /// Runs the gates of a real kubelet, and returns whether there is one. The kubelet is asked to
    /// start a pod only if there is a deadline for that.
    fn kubelet(&self, node: &Node, for_pod: Option<Deadline>) -> Result<bool, GateFailure> {
        let probes = self.probes(node);
        if !probes.has_real_kubelet().map_err(blame(Why::Apiserver))? {
            return Ok(false);
        }
        let earlier = probes.pods().map_err(blame(Why::Apiserver))?;
        let renewed = probes.await_lease_renewal();
        renewed.map_err(blame(Why::NodeNotReady))?;
        if let Some(deadline) = for_pod {
            let started = probes.check_starts_pods(deadline.left());
            if let Some(pod) = started.map_err(blame(Why::PausePod))? {
                probes.check_traffic(&pod).map_err(blame(Why::Traffic))?;
            }
        }
        let are_back = probes.check_pods_are_back(&earlier);
        are_back.map(|()| true).map_err(blame(Why::Pods))
    }

    /// Returns kubeadm and the version to upgrade to, if an upgrade is due. Fails if the node needs
    /// kubeadm for that and the image has none.
    fn due_upgrade(&self) -> Result<Option<(Kubeadm, Kubernetes)>, GateFailure> {
        let record = self.state.running_record().filter(|it| it.is_kubeadm_due);
        let (version, clients) = (
            record.and_then(Record::kubernetes_inside),
            &self.board.clients,
        );
        match (clients.kubeadm(), version) {
            (None, Some(_)) if clients.kubelet().was_joined_by_kubeadm() => Err(GateFailure {
                why: Why::Preflight,
                message: NO_KUBEADM.into(),
            }),
            (kubeadm, version) => Ok(kubeadm.zip(version)),
        }
    }

    /// `kubeadm upgrade` cannot be undone, so its preflight runs while a rollback is still
    /// possible.
    fn preflight(
        &self,
        node: &Node,
        kubeadm: &Kubeadm,
        version: Kubernetes,
        deadline: Deadline,
    ) -> Result<()> {
        let Some(config) = self.board.clients.kubeadm_config(self.client)? else {
            return Ok(());
        };
        let upgrade = KubeadmUpgrade::choose(node, &self.probes(node).pods()?, &config, version);
        let timeout = deadline.left().clamp(SHORTEST_PREFLIGHT, LONGEST_PREFLIGHT);
        kubeadm.preflight(upgrade, timeout)
    }

    fn probes<'a>(&'a self, node: &'a Node) -> KubeletProbes<'a> {
        KubeletProbes {
            board: self.board,
            client: self.client,
            node,
        }
    }
}

/// Returns a function that turns a probe's error into a failure of the gate `why`.
fn failing(why: Why) -> impl FnOnce(anyhow::Error) -> GateFailure {
    |error| GateFailure {
        why,
        message: format!("{error:#}"),
    }
}

/// Does what [`failing`] does, but blames a transient error on the apiserver and not on the gate.
fn blame(why: Why) -> impl FnOnce(anyhow::Error) -> GateFailure {
    |error| match Reason::of(&error).is_transient() {
        true => failing(Why::Apiserver)(error),
        false => failing(why)(error),
    }
}
