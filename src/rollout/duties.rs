//! What a node tells the cluster first, whatever its phase: that an image has failed on it, and
//! what its board runs.

use super::action::{Action, Call, Hooks};
use super::fact::Fact;
use super::facts::Facts;
use super::halt;
use super::outcome::Outcome;
use super::step::{Step, need};
use crate::boot::{self, Record, RequiredStep, Situation, SlotState};
use crate::cluster::Profile;

/// What the duties remember in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The Node did not take the board's profile, so this pass does not send it again.
    cannot_publish: bool,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        match (action, outcome) {
            (Action::TryCall(Call::Publish(sent)), Outcome::Learnt(Fact::Node(node))) => {
                self.cannot_publish = node.profile.as_ref() != Some(sent)
            }
            (Action::TryCall(Call::Publish(_)), Outcome::Failed(_)) => self.cannot_publish = true,
            _ => {}
        }
    }
}

/// Returns the duty that has to come before the phase's `action`, or else that action.
pub fn before(action: Action, facts: &Facts, state: &State) -> Action {
    let is_rolling_back = facts.board.situation() == Situation::RollingBack;
    let duty = match (boot::required_step(&facts.board), &action) {
        // `releasing` raises the halts of a pass that has failed.
        _ if facts.has_failed() => Step::Finished(()),
        // The hooks need no apiserver, and kubeadm may just have restarted it.
        (None, Action::RunHooks(Hooks::PostConfirm)) => Step::Finished(()),
        (None, Action::End(_)) if facts.lacks_kubeconfig() => Step::Finished(()),
        (None, _) => publish_profile(facts, state).then(|()| halt::raise(facts)),
        (Some(RequiredStep::NeedsPerson), _) => halt::raise(facts).if_reachable(facts),
        (Some(due), _) if due == RequiredStep::RunGates || is_rolling_back => {
            halt::raise_if_rejected(facts).if_reachable(facts)
        }
        (Some(_), _) => Step::Finished(()),
    };
    duty.action().unwrap_or(action)
}

/// Returns the next call that halts an image which `slotup rollback` has just left, if there is
/// one.
pub fn halt_call(facts: &Facts) -> Option<Action> {
    halt::raise_if_rejected(facts).if_reachable(facts).action()
}

/// Tells `slotup plan` what the board runs. A Node that will not take this holds up no update.
fn publish_profile(facts: &Facts, state: &State) -> Step {
    if !facts.follows_cluster() || state.cannot_publish {
        return Step::Finished(());
    }
    let (board, names) = (&facts.board, &facts.setup.board_names);
    let spare = board.records[facts.spare()].as_ref();
    let bad = spare.filter(|record| record.state == SlotState::Bad);
    let profile = Profile {
        version: board.running_version(),
        compatible: names.configured.clone(),
        device_tree: names.device_tree.clone(),
        kubeadm: facts.setup.has_kubeadm,
        hold: board.hold,
        waits: true,
        running: board.running_record().map(Record::to_string),
        spare: bad.map(Record::to_string),
    };
    let is_published = need!(facts.node()).profile.as_deref() == Some(&profile);
    Step::unless(is_published, Action::TryCall(Call::Publish(profile.into())))
}
