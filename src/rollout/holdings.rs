//! What the node holds in the cluster: its cordon, its locks, its labels and its annotations.
//!
//! A lock is taken before the cordon is set and released after it is lifted, so
//! that a crash never leaves more nodes cordoned than there are locks.

use super::action::{Action, Call, Next, Rest};
use super::{Facts, halt, kubeadm, soak, turn};
use crate::boot::{Record, Requester, Situation, SlotState};
use crate::cluster::{
    IMAGE_LABEL, KUBERNETES_LABEL, LabelChanges, Lock, Node, Profile, ProgressPhase, SOAKED_LABEL,
    VERSION_LABEL,
};
use crate::release::Kubernetes;

/// Whether the node is between arming and the end of an update.
pub fn is_down(facts: &Facts) -> bool {
    facts.board.is_down_for_update() || facts.memory.trouble().is_some()
}

/// Returns once the node serves and holds nothing but halts, or soaks, or is still down.
pub fn give_back(facts: &Facts) -> Next<()> {
    if !facts.takes_turns() || is_down(facts) || soak::begin(facts)?.is_some() {
        return Ok(());
    }
    let (me, own, running) = (facts.node()?, facts.own_locks()?, kept_record(facts));
    let has_failed_soak = soak::failure(facts)?.is_some();
    if running.is_some_and(|record| is_unproven(record, me, &own))
        && (!has_failed_soak || own.iter().any(|lock| turn::takes_room(lock)))
    {
        await_proof(facts)?;
    }
    // Before the lock goes, so that the next holder sees them.
    let image = running
        .and_then(|record| record.digest)
        .filter(|_| !has_failed_soak)
        .map(Node::image_label);
    let has_soaked =
        |image: &String| facts.memory.has_soaked || me.labels.get(SOAKED_LABEL) == Some(image);
    let mut labels = vec![
        (IMAGE_LABEL, image.clone()),
        (SOAKED_LABEL, image.filter(has_soaked)),
    ];
    if let Some(version) = installed_by_cluster(facts) {
        labels.push((KUBERNETES_LABEL, kubernetes_label(facts, Some(version))));
    }
    label(facts, labels)?;
    if me.has_cordon_mark {
        // A person is leaving an image that has never shown that it works.
        if running.is_none() && facts.board.situation() == Situation::Armed {
            return Ok(());
        }
        return Err(Action::Call(Call::Uncordon));
    }
    // `control-plane` is listed first, and goes last.
    for lock in own.into_iter().rev() {
        if !lock.spec.failed || lock.name == turn::CONTROL_PLANE {
            return Err(Action::Call(Call::ReleaseLock(lock.clone().into())));
        }
        if lock.is_still_down {
            return Err(Action::store(Lock {
                is_still_down: false,
                ..lock.clone()
            }));
        }
    }
    match me.baseline {
        Some(_) => Err(Action::Call(Call::DropBaseline)),
        None => Ok(()),
    }
}

/// That of the running image, unless it is being left.
pub fn kept_record(facts: &Facts) -> Option<&Record> {
    let record = facts.board.running_record();
    record.filter(|_| !halt::is_rejected(facts, facts.running()))
}

/// Returns once the gates have passed since the node was last changed.
pub fn await_proof(facts: &Facts) -> Next<()> {
    match facts.memory.evidence.is_some() && facts.node()?.is_ready_in(facts.board.boot.id) {
        true => Ok(()),
        false => Err(Action::Check),
    }
}

/// Whether the node has yet to show that it works with the running image. The
/// image's label says that it has, and outlasts a crash.
fn is_unproven(running: &Record, me: &Node, own: &[&Lock]) -> bool {
    let mut locks = own.iter().filter(|lock| turn::takes_room(lock));
    let Some(digest) = running.digest else {
        return locks.any(|lock| halt::is_for_factory_image(lock, running));
    };
    match me.labels.get(IMAGE_LABEL) == Some(&Node::image_label(digest)) {
        true => locks.any(|lock| lock.spec.checksum == digest.to_string()),
        false => running.by == Some(Requester::Cluster) || locks.next().is_some(),
    }
}

/// Of an image that the cluster did not install, only the catalog can say what it
/// holds. Without one the kubelet's word is better than a guess.
pub fn label_kubernetes(facts: &Facts, listed: Option<Kubernetes>) -> Next<()> {
    if is_down(facts) || kubeadm::is_deferred(facts) || installed_by_cluster(facts).is_some() {
        return Ok(());
    }
    label(
        facts,
        [(KUBERNETES_LABEL, kubernetes_label(facts, listed))].into(),
    )
}

/// Labels a node that has finished, and corrects a label that is no longer true.
/// Not in mid-path, where a selector on the label would lose the node.
pub fn label_version(facts: &Facts, rest: Rest) -> Next<Rest> {
    let is_labelled = || {
        facts
            .node()
            .is_ok_and(|me| me.labels.contains_key(VERSION_LABEL))
    };
    let is_due = match rest {
        Rest::Fine(ProgressPhase::Completed, ..) => true,
        Rest::Fine(ProgressPhase::Pending, ..) => false,
        _ => is_labelled(),
    };
    if let Some(version) = facts.board.running_version().filter(|_| is_due) {
        label(facts, [(VERSION_LABEL, Some(version.as_label()))].into())?;
    }
    Ok(rest)
}

/// Tells `plan` what the board runs. A Node that will not take that holds up no update.
pub fn publish(facts: &Facts) -> Next<()> {
    if !facts.takes_turns() || facts.memory.cannot_publish {
        return Ok(());
    }
    let board = &facts.board;
    let bad = board.records[facts.spare()]
        .as_ref()
        .filter(|record| record.state == SlotState::Bad);
    let profile = Profile {
        version: board.running_version(),
        compatible: facts.setup.board_names.configured.clone(),
        device_tree: facts.setup.board_names.device_tree.clone(),
        kubeadm: facts.setup.has_kubeadm,
        hold: board.hold,
        running: board.running_record().map(Record::to_string),
        spare: bad.map(Record::to_string),
    };
    match facts.node()?.profile.as_deref() == Some(&profile) {
        true => Ok(()),
        false => Err(Action::TryCall(Call::Publish(profile.into()))),
    }
}

pub fn label(facts: &Facts, mut labels: LabelChanges) -> Next<()> {
    if !facts.takes_turns() {
        return Ok(());
    }
    let me = facts.node()?;
    labels.retain(|(key, value)| me.labels.get(*key) != value.as_ref());
    match labels.is_empty() {
        true => Ok(()),
        false => Err(Action::Call(Call::Label(labels))),
    }
}

fn kubernetes_label(facts: &Facts, version: Option<Kubernetes>) -> Option<String> {
    version
        .filter(|_| facts.setup.has_kubeadm)
        .map(|version| version.to_string())
}

pub fn installed_by_cluster(facts: &Facts) -> Option<Kubernetes> {
    let record = facts.board.running_record()?;
    record
        .kubernetes_inside()
        .filter(|_| record.by == Some(Requester::Cluster) && !kubeadm::is_deferred(facts))
}

/// What the node holds, in words, if it knows.
pub fn held(facts: &Facts) -> Option<Vec<String>> {
    let (me, own) = (facts.node().ok()?, facts.own_locks().ok()?);
    let cordon = (me.has_cordon_mark && me.is_cordoned).then(|| "the cordon".into());
    let is_due = |lock: &&Lock| turn::takes_room(lock) && !soak::is_under_way(facts);
    let locks = own.into_iter().filter(is_due);
    let locks = locks.map(|lock| format!("the lock {}", lock.name));
    Some(cordon.into_iter().chain(locks).collect())
}
