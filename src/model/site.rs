//! Checks what a rollout promises to the site: its requests, its pods, its control planes, and its
//! way back from a bad image.

use super::cluster::Image;
use super::common::broken_if;
use super::pods::Workload;
use super::world::World;
use crate::cluster::DOUBTED_LABEL;
use crate::rollout::{Action, Call, Change};

/// Checks that the node may take `action`, which `is_current` unless its board has changed since.
pub fn check_action(
    world: &World,
    node: usize,
    action: &Action,
    is_current: bool,
) -> Result<(), String> {
    let nodes = &world.cluster.nodes;
    let is_new_lock = matches!(action, Action::Call(Call::StoreLock(lock)) if lock.uid.is_none() && !lock.spec.failed);
    broken_if(
        (is_new_lock || *action == Action::Call(Call::Cordon))
            && world.cluster.request.is_some()
            && !world.is_outage,
        "5: a node goes down while the site asks it to wait",
    )?;
    broken_if(
        matches!(action, Action::Soak(_)) && world.is_outage,
        "9: a node soaks on its way back from an outage",
    )?;
    match action {
        Action::Record(Change::Arm(target, _)) if is_current => {
            let image = Image::of(target.path[0].checksum);
            broken_if(
                world.witness.nodes[node].has_sent_pod_in_vain
                    && image.is_some_and(Image::fails_the_pods),
                "6: a second node boots an image on which its pods do not run",
            )?;
            let is_doubting = |other: usize| {
                let other = (&world.members[other], &nodes[other]);
                other.0.is_broken
                    && other.1.labels.contains_key(DOUBTED_LABEL)
                    && image == Some(Image::Late)
            };
            broken_if(
                (0..nodes.len()).any(is_doubting) && world.witness.nodes[node].was_doubted_at_lock,
                "6: a node boots an image that has stopped working on another",
            )?;
            let has_yet_to_go = |other: usize| world.members[other].boots == 0;
            broken_if(
                !nodes[node].has_cordon_mark
                    && nodes[node].is_cordoned
                    && world.is_undisturbed
                    && (0..nodes.len()).all(has_yet_to_go),
                "6: a node that can get no pods is the canary",
            )?;
            let have_gone = (0..nodes.len()).filter(|&other| !has_yet_to_go(other));
            broken_if(
                world.empty_node == Some(node) && world.is_undisturbed && have_gone.count() == 1,
                "6: a node with no pods to test the image is the second to boot it",
            )?;
            let is_waiting_worker = |other: usize| {
                !nodes[other].is_control_plane()
                    && !nodes[other].is_cordoned
                    && has_yet_to_go(other)
                    && world.empty_node != Some(other)
            };
            broken_if(
                nodes[node].is_control_plane()
                    && world.cluster.version.is_none()
                    && world.is_undisturbed
                    && (0..nodes.len()).any(is_waiting_worker),
                "6: a control plane goes before a worker, with no new Kubernetes to bring",
            )
        }
        // Only a node on probation has to make a new lock for its halt.
        Action::Call(Call::StoreLock(lock)) if lock.spec.failed && lock.uid.is_none() => broken_if(
            world.cluster.workload == Workload::Dependent
                && lock.spec.checksum == Image::Good.digest().to_string(),
            "6: a good image is halted for a pod that needs the draining node",
        ),
        Action::Record(Change::Revert(..)) if is_current => {
            broken_if(
                world.witness.nodes[node].has_run_kubeadm,
                "6: a node goes back by itself after kubeadm has upgraded it",
            )?;
            let is_serving = world.cluster.pods[node]
                .0
                .iter()
                .any(|pod| pod.is_ready && !pod.is_node_bound && pod.workload.is_some());
            broken_if(
                is_serving && nodes[node].is_ready && world.is_undisturbed,
                "5: a node goes back under a pod that serves",
            )
        }
        _ => Ok(()),
    }
}
