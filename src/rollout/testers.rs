//! Which node goes after the canary.
//!
//! An image is tested by the pods that the next node's drain sends to it, so that node needs to have
//! some. A node that has pods of the site is a *tester*, and says so in a label. A node that has none
//! lets the testers go first, whatever those are waiting for. A tester that is on hold, or has given
//! the image up, removes its label when it becomes idle.

use super::action::Action;
use super::fact::{Known, Subject};
use super::facts::Facts;
use super::step::{Step, need};
use super::update::Update;
use super::{control_plane, handover, labels, room};
use crate::cluster::{Node, Peer, Peers, Pod, TESTER_LABEL};
use crate::fault::Reason;
use crate::release::Digest;

/// Testers go first until this many workers have the image. Control planes do not count, because a
/// taint may keep all pods away from them.
const FIRST_WORKERS: usize = 2;

/// Whether the eviction of `pod` would test an image with one of the site's own applications.
pub fn can_test_with(pod: &Pod) -> bool {
    pod.workload.is_some() && pod.is_ready && pod.is_live() && pod.namespace != "kube-system"
}

/// Labels the node if it is a tester. This comes before the download, so that a slow node is waited
/// for. The label stays when a pod ends, or a pod that keeps restarting would keep changing it.
pub fn announce(facts: &Facts, update: &Update) -> Step {
    match need!(image_before_drain(facts, update)) {
        Some(image) if need!(facts.pods()).iter().any(can_test_with) => {
            labels::set(facts, vec![(TESTER_LABEL, Some(Node::image_label(image)))])
        }
        _ => Step::Finished(()),
    }
}

/// Whether the node has to watch its pods during `action`, since another's drain may make it a tester.
pub fn watches_for_pods(facts: &Facts, action: &Action) -> bool {
    matches!(action, Action::Stage(_) | Action::Wait { .. })
        && facts
            .pods()
            .is_ok_and(|pods| !pods.iter().any(can_test_with))
}

/// Makes a node without the site's pods wait for a tester.
pub fn let_a_tester_go_first(facts: &Facts, update: &Update) -> Step {
    let Some(image) = need!(image_before_drain(facts, update)) else {
        return Step::Finished(());
    };
    if need!(facts.pods()).iter().any(can_test_with) {
        return Step::Finished(());
    }
    // The label goes first, or two nodes that have lost their pods could wait for each other.
    labels::set(facts, vec![(TESTER_LABEL, None)]).then(|()| {
        let testers = Peers::Testers(update.resolved.spec.node_selector.clone(), image);
        let Some(tester) = need!(first_to_go(facts, update, &testers, image)) else {
            return Step::Finished(());
        };
        let message = format!(
            "waiting for {} to go first, since it has pods to test the image with; to go on without \
             it, cordon it",
            tester.name
        );
        let on = [testers, Peers::Completed(image)].map(Subject::Peers);
        Step::wait_watching(on.into(), Reason::WaitingForOtherNodes, message)
    })
}

/// Returns the image that the site's pods have to test, if this node is up and has yet to begin its
/// drain. A node that is no tester asks again once it has its lock, in case it took that lock on an
/// old view of the cluster.
fn image_before_drain(facts: &Facts, update: &Update) -> Known<Option<Digest>> {
    let Some(image) = handover::image_to_test(facts, update) else {
        return Ok(None);
    };
    let node = facts.node()?;
    let may_have_begun = room::has_live_lock(facts)?
        && (node.has_cordon_mark || node.labels.contains_key(TESTER_LABEL));
    let is_up = node.is_ready && !facts.is_down();
    Ok((update.resolved.spec.drain.enabled && is_up && !may_have_begun).then_some(image))
}

/// Returns one of the `testers` that has to boot `image` before this node, if there is one.
fn first_to_go<'a>(
    facts: &'a Facts,
    update: &Update,
    testers: &Peers,
    image: Digest,
) -> Known<Option<&'a Peer>> {
    let (me, holders) = (facts.node()?, room::other_holders(facts)?);
    let can_go = |peer: &&Peer| {
        peer.name != me.name && (peer.is_ready && !peer.is_cordoned || holders.contains(&peer.name))
    };
    let mut testers = Vec::from_iter(facts.peers(testers)?.iter().filter(can_go));
    if testers.is_empty() {
        return Ok(None);
    }
    let completed = facts.peers(&Peers::Completed(image))?;
    let workers = completed.iter().filter(|peer| !peer.is_in_quorum).count();
    if completed.is_empty() || workers >= FIRST_WORKERS {
        return Ok(None);
    }
    let is_among = |peers: &[Peer], peer: &Peer| peers.iter().any(|it| it.name == peer.name);
    testers.retain(|peer| !is_among(completed, peer));
    // With a new version of Kubernetes, a tester of the other kind may have to wait for this node.
    if control_plane::kubernetes_change(facts, update)?.is_some() {
        let control_planes = facts.peers(&Peers::ControlPlanes)?;
        testers.retain(|peer| is_among(control_planes, peer) == me.is_control_plane());
    }
    Ok(testers.first().copied())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::release::Tag;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_with_the_sites_pods_says_so_before_it_downloads_and_until_it_is_idle() {
        let mut example = Example::worker();
        example.pods[0].workload = Some(Tag::of("web"));
        example.pods[0].is_ready = true;
        while !matches!(example.take().action, Action::Stage(_)) {}
        assert!(example.node.labels.contains_key(TESTER_LABEL));
        example.run_to_end();
        assert!(!example.node.labels.contains_key(TESTER_LABEL));
    }

    #[test]
    fn a_pause_keeps_the_label_and_a_hold_removes_it() {
        let mut example = Example::worker().with_spec(json!({"paused": true}));
        example.node.labels.insert(TESTER_LABEL.into(), "0".into());
        example.run_to_end();
        assert!(example.node.labels.contains_key(TESTER_LABEL));
        let mut example = example.with_spec(json!({}));
        example.pass.facts.board.hold = true;
        example.run_to_end();
        assert!(!example.node.labels.contains_key(TESTER_LABEL));
    }
}
