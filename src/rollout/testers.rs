//! Decides which node goes after the canary.
//!
//! An image is tested by the pods that the next node's drain sends to it, so that node needs to
//! have some. A node that has pods of the site is a *tester*, and says so in a label. A node that
//! has none lets the testers go first, whatever those are waiting for. A tester that is on hold, or
//! has given the image up, removes its label when it becomes idle.

use super::action::Action;
use super::fact::{Known, Subject};
use super::facts::Facts;
use super::step::{Step, need};
use super::update::Update;
use super::{control_plane, handover, labels, room};
use crate::cluster::{Node, Peer, Peers, Pod, TESTER_LABEL, Upgrade};
use crate::fault::Reason;
use crate::release::Digest;

/// Testers go first until this many workers have the image. Control planes do not count, because a
/// taint may keep all pods away from them.
const FIRST_WORKERS: usize = 2;

/// Whether `pod` is a Ready pod of one of the site's own applications, which a drain would move.
pub fn is_of_the_site(pod: &Pod) -> bool {
    pod.workload.is_some() && pod.is_ready && pod.is_live() && pod.namespace != "kube-system"
}

fn has_pods_to_test_with(facts: &Facts) -> Known<bool> {
    let mut pods = facts.pods()?.iter();
    Ok(pods.any(|pod| is_of_the_site(pod) && facts.pod_clock.works(pod)))
}

/// Labels the node if it is a tester. This comes before the download, so that a slow node is waited
/// for. The label stays when a pod ends, because a pod that keeps restarting would otherwise make
/// it flap.
pub fn announce(facts: &Facts, update: &Update) -> Step {
    match need!(image_before_drain(facts, update)) {
        Some(image) if need!(has_pods_to_test_with(facts)) => {
            let label = Node::tester_label(image, update.resolved.upgrade.tag);
            labels::set(facts, vec![(TESTER_LABEL, Some(label))])
        }
        _ => Step::Finished(()),
    }
}

/// Removes the label, so that no other node waits for this one.
pub fn withdraw(facts: &Facts) -> Step {
    labels::set(facts, vec![(TESTER_LABEL, None)])
}

/// Removes the label if the node has set it under another OSUpgrade than the one that applies now.
pub fn withdraw_from_others(facts: &Facts, upgrade: &Upgrade) -> Step {
    let is_of_another = |label: &String| !label.ends_with(&upgrade.tag.to_string());
    match facts.follows_cluster()
        && need!(facts.node())
            .labels
            .get(TESTER_LABEL)
            .is_some_and(is_of_another)
    {
        true => withdraw(facts),
        false => Step::Finished(()),
    }
}

/// Whether the node has to watch its pods during `action`, since another's drain may make it a
/// tester.
pub fn watches_for_pods(facts: &Facts, action: &Action) -> bool {
    matches!(action, Action::Stage(_) | Action::Wait { .. })
        && matches!(has_pods_to_test_with(facts), Ok(false))
}

/// Makes a node without the site's pods wait for a tester.
pub fn let_a_tester_go_first(facts: &Facts, update: &Update) -> Step {
    let image = match need!(image_before_drain(facts, update)) {
        Some(image) if !need!(has_pods_to_test_with(facts)) => image,
        _ => return Step::Finished(()),
    };
    // The node first removes its own label. Otherwise two nodes that have lost their pods could
    // wait for each other.
    withdraw(facts).then(|()| {
        let testers = Peers::Testers(image, update.resolved.upgrade.tag);
        let Some(Peer { name, .. }) = need!(first_to_go(facts, update, &testers, image)) else {
            return Step::Finished(());
        };
        let message = match need!(room::other_holders(facts)).contains(name) {
            true => format!("waiting for {name} to finish its update, since its pods test the image"),
            false => format!(
                "waiting for {name} to go first, since it has pods to test the image with; to go on \
                 without it, cordon it"
            ),
        };
        let on = [testers, Peers::Completed(image)].map(Subject::Peers);
        Step::wait_watching(on.into(), Reason::WaitingForOtherNodes, message)
    })
}

/// Returns the image that the site's pods have to test, if this node is up and has yet to begin its
/// drain. A node without the label looks for testers again once it has its lock,
/// in case it took that lock on an old view of the cluster.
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
    let can_go = |peer: &&Peer| peer.name != me.name && room::can_go(peer, &holders);
    let mut testers = Vec::from_iter(facts.peers(testers)?.iter().filter(can_go));
    if testers.is_empty() {
        return Ok(None);
    }
    let completed = facts.peers(&Peers::Completed(image))?;
    let workers = completed.iter().filter(|peer| !peer.is_in_quorum).count();
    if completed.is_empty() || workers >= FIRST_WORKERS {
        return Ok(None);
    }
    testers.retain(|peer| !is_among(completed, peer));
    drop_those_behind_this_node(facts, update, completed, &mut testers)?;
    Ok(testers.first().copied())
}

/// Drops the `testers` that version skew may force to wait for this node. If this node waited for
/// them in turn, neither would ever go. A patch holds no node back once a control plane has
/// `completed` it.
fn drop_those_behind_this_node(
    facts: &Facts,
    update: &Update,
    completed: &[Peer],
    testers: &mut Vec<&Peer>,
) -> Known<()> {
    let Some((from, to)) = control_plane::kubernetes_change(facts, update)? else {
        return Ok(());
    };
    let (me, control_planes) = (facts.node()?, facts.peers(&Peers::ControlPlanes)?);
    if from.minor == to.minor && control_planes.iter().any(|it| is_among(completed, it)) {
        return Ok(());
    }
    let has_same_minor = |peer: &Peer| peer.kubelet.is_some_and(|it| it.minor == from.minor);
    testers.retain(|peer| match me.is_control_plane() {
        true => is_among(control_planes, peer) && has_same_minor(peer),
        false => !is_among(control_planes, peer),
    });
    Ok(())
}

fn is_among(peers: &[Peer], peer: &Peer) -> bool {
    peers.iter().any(|it| it.name == peer.name)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::boot::{Requester, SlotState};
    use crate::release::Tag;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    fn tester() -> Example {
        let mut example = Example::worker();
        (example.pods[0].workload, example.pods[0].is_ready) = (Some(Tag::of("web")), true);
        example
    }

    fn is_labelled(example: &Example) -> bool {
        example.node.labels.contains_key(TESTER_LABEL)
    }

    #[test]
    fn a_node_with_the_sites_pods_says_so_before_it_downloads_and_until_it_is_idle() {
        let mut example = tester();
        while !matches!(example.take().action, Action::Stage(_)) {}
        assert!(is_labelled(&example));
        example.run_to_end();
        assert!(!is_labelled(&example));
    }

    #[test]
    fn a_pod_that_is_between_two_crashes_makes_no_tester() {
        let mut example = tester();
        let clock = &mut example.pass.facts.pod_clock;
        clock.min_uptime = Duration::from_secs(60);
        (example.pods[0].restart_count, example.pods[0].ready_since) = (3, Some(clock.now));
        example.run_to(Phase::Waiting);
        assert!(!is_labelled(&example));
    }

    #[test]
    fn a_pause_keeps_the_label_and_a_hold_removes_it() {
        let mut example = tester()
            .at(Phase::Waiting)
            .with_spec(json!({"paused": true}));
        example.run_to_end();
        assert!(is_labelled(&example));
        let mut example = example.with_spec(json!({}));
        example.pass.facts.board.hold = true;
        example.run_to_end();
        assert!(!is_labelled(&example));
    }

    #[test]
    fn a_paused_upgrade_removes_the_label_of_another() {
        let mut example = tester().with_spec(json!({"paused": true}));
        let label = Node::tester_label(Digest::of("new"), Tag::of("another"));
        example.node.labels.insert(TESTER_LABEL.into(), label);
        example.run_to_end();
        assert!(!is_labelled(&example));
    }

    #[test]
    fn a_node_whose_next_boot_a_person_has_chosen_removes_the_label() {
        let mut example = tester().at(Phase::Waiting);
        let facts = &mut example.pass.facts;
        let (spare, board) = (facts.spare(), &mut facts.board);
        let record = board.records[spare].as_mut().unwrap();
        (record.state, record.by) = (SlotState::Trial, Some(Requester::Console));
        (board.next, board.counting) = (Some(spare), true);
        example.run_to_end();
        assert!(!is_labelled(&example));
    }
}
