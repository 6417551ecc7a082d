//! Which node tries an image first, where Kubernetes' versions leave a choice.

use std::time::Duration;

use super::fact::Subject;
use super::facts::Facts;
use super::step::{Step, need};
use super::update::Update;
use super::{control_plane, room};
use crate::cluster::{Peer, PeerStatus, Peers, ProgressPhase, TESTER_LABEL};
use crate::fault::Reason;

/// A worker that has not reported this long after an edit of the OSUpgrade is not waited for.
const TIME_TO_REPORT: Duration = Duration::from_secs(45);

/// A control plane lets the workers go first, unless it has to bring a new version of Kubernetes.
/// A site can better spare a worker, and only a worker is sure to run the site's pods. A node that
/// an admin has cordoned gets no pods at all, so it lets all others go first.
///
/// The others' reports say which of them are on their way. A wrong report can only change the
/// order.
pub fn let_others_go_first(facts: &Facts, update: &Update) -> Step {
    let (node, upgrade) = (need!(facts.node()), update.resolved.upgrade);
    let has_admins_cordon = node.is_cordoned && !node.has_cordon_mark;
    let has_choice = (has_admins_cordon || node.is_in_quorum())
        && node.is_ready
        && !facts.is_down()
        && update.target().is_some()
        && need!(facts.own_locks()).iter().all(|lock| lock.spec.failed)
        && (has_admins_cordon || need!(control_plane::kubernetes_change(facts, update)).is_none());
    if !has_choice {
        return Step::Finished(());
    }
    let (selected, holders) = (
        room::selected(update.resolved.spec),
        need!(room::other_holders(facts)),
    );
    let can_go =
        |peer: &&Peer| (has_admins_cordon || !peer.is_in_quorum) && room::can_go(peer, &holders);
    let is_fresh = facts
        .now
        .zip(upgrade.edited)
        .is_none_or(|(now, edited)| now < edited + TIME_TO_REPORT);
    // A peer that waits for other nodes is still on its way, unless it may be waiting for this one.
    let may_be_awaited = !node.is_cordoned && node.labels.contains_key(TESTER_LABEL);
    let will_go = |status: &PeerStatus| {
        is_on_its_way(status, update)
            || !may_be_awaited && status.known_reason() == Some(Reason::WaitingForOtherNodes)
    };
    for peer in need!(facts.peers(&selected)).iter().filter(can_go) {
        let mut statuses = need!(facts.statuses(upgrade)).into_iter();
        let status = statuses.find(|status| status.node == peer.name);
        if status.map_or(is_fresh, will_go) {
            let on = vec![Subject::Peers(selected), Subject::Statuses];
            let who = match has_admins_cordon {
                true => "nodes that are not cordoned",
                false => "workers",
            };
            let message = format!("waiting for the {who} to go first, such as {}", peer.name);
            return Step::wait_watching(on, Reason::WaitingForOtherNodes, message);
        }
    }
    Step::Finished(())
}

/// Whether a node is being updated, or waits for nothing that this node would not wait for too.
fn is_on_its_way(status: &PeerStatus, update: &Update) -> bool {
    use Reason::{
        NodesNotReady, OutsideWindow, WaitingForCanary, WaitingForLock, WaitingForObjects,
    };
    match status.phase {
        Some(ProgressPhase::Pending) => matches!(
            status.known_reason(),
            Some(
                NodesNotReady
                    | OutsideWindow
                    | WaitingForCanary
                    | WaitingForLock
                    | WaitingForObjects
            )
        ),
        // Such a node has yet to read the catalog again.
        Some(ProgressPhase::Completed) => status
            .target
            .as_ref()
            .is_some_and(|it| *it != update.resolved.version),
        phase => phase.is_some_and(|phase| !phase.is_final()),
    }
}

/// Waits for a canary whose soak was cut short, for example because its OSUpgrade was deleted and
/// applied again. That node soaks again, so no second node has to boot the image untried.
pub fn let_canary_finish(facts: &Facts, update: &Update) -> Step {
    let (request, resolved) = (update.request(), &update.resolved);
    let needs_soak =
        !resolved.upgrade.soak.canary().0.is_zero() && !request.is_return && !facts.is_down();
    let Some(image) = request
        .digest
        .filter(|_| needs_soak && update.target().is_some())
    else {
        return Step::Finished(());
    };
    let canaries = Peers::Canaries(resolved.spec.node_selector.clone(), image);
    let me = &need!(facts.node()).name;
    let mut peers = need!(facts.peers(&canaries)).iter();
    match peers.find(|peer| peer.can_get_pods() && peer.name != *me) {
        Some(peer) => {
            let message = format!(
                "waiting for {} to finish its soak with this image",
                peer.name
            );
            Step::wait_watching(
                vec![Subject::Peers(canaries)],
                Reason::WaitingForCanary,
                message,
            )
        }
        None => Step::Finished(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_control_plane_without_a_new_kubernetes_waits_for_a_worker_that_can_go() {
        let mut example = Example::worker();
        example.node.labels = Example::control_plane().node.labels;
        example.run_to(Phase::Waiting);
        assert_eq!(example.waits_for(), Some(Reason::WaitingForOtherNodes));
        example.statuses.push(PeerStatus {
            node: example.other.name.clone(),
            upgrade_uid: "example".into(),
            phase: Some(ProgressPhase::Pending),
            reason: "Held".into(),
            ..PeerStatus::default()
        });
        assert_eq!(example.waits_for(), None);
    }

    #[test]
    fn a_node_that_an_admin_has_cordoned_waits_for_one_that_can_get_pods() {
        let mut example = Example::worker().at(Phase::Waiting);
        example.node.is_cordoned = true;
        assert_eq!(example.waits_for(), Some(Reason::WaitingForOtherNodes));
        example.other.is_cordoned = true;
        assert_eq!(example.waits_for(), None);
    }
}
