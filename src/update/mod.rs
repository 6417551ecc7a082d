//! The life of an update. `run` observes, asks [`rollout::decide`] for one action,
//! takes it, and observes again, until the action is to rest.
//!
//! - `run`: the command; `preview`: its dry run
//! - `view`: keeps the facts current, by `watches`; it alone cancels an action
//! - `calls`: requests to the apiserver, within `timeout`; `report`, `metrics`: the status
//! - `keeper`: the status of the OSUpgrades, from a `census` of their nodes
//! - `effects`: the longer actions; `board`: the environment, hooks and reboot
//! - `stage`: writes a slot, after `trust` has checked the image and `overlap` the disk
//! - `trial`, `soak`: the health gates; `next_update`: the gate of an image that could install no other
//! - `evidence`: what a real kubelet shows them; `kubelet_flags`: lets a new one start
//! - `console`, `inspect`, `import`, `recovery`: what a person does; `mistyped`: checks their boot scripts

mod board;
pub mod calls;
mod census;
pub mod console;
mod effects;
mod evidence;
pub mod import;
pub mod inspect;
mod keeper;
mod kubelet_flags;
pub mod metrics;
mod mistyped;
mod next_update;
mod overlap;
mod preview;
pub mod recovery;
mod refetch;
mod report;
pub mod run;
mod soak;
mod stage;
mod timeout;
mod trial;
mod trust;
mod view;
mod watches;

use anyhow::Result;

pub use self::board::Board;
pub use self::evidence::static_pod_folder;
pub use self::trust::{Keys, Provenance};
use self::view::View;
use crate::image::Progress;
use crate::rollout::outcome::Outcome;
use crate::rollout::{self, Action, Rest};
use crate::wait;

/// One pass. It gets as far as it can: to a reboot, to the end of the update, or
/// to a failure, after which the node gives back what it holds.
fn pass(view: &mut View, meter: &mut dyn FnMut(Progress)) -> Rest {
    kubelet_flags::follow(&view.board, &view.facts.board);
    evidence::remove_pause_pod(&view.board);
    loop {
        let action = rollout::decide(&view.facts);
        view.begin(&action);
        let outcome = match action {
            Action::Rest(rest) => {
                view.links.reports.metrics.borrow_mut().record(&view.board);
                return rest;
            }
            _ if view.facts.has_failed() => wait::despite_signal(|| take(view, &action, meter)),
            _ => take(view, &action, meter),
        };
        view.finish(&action, outcome);
    }
}

/// The actions in the order in which an update meets them.
fn take(view: &mut View, action: &Action, meter: &mut dyn FnMut(Progress)) -> Result<Outcome> {
    wait::check_signal()?;
    match action {
        // Read the OSUpgrade and its catalog. Later calls take a lock and cordon
        // the node, and the last ones label it and give both back.
        Action::Call(call) => view.call_patiently(action, call),
        Action::TryCall(call) => view.call(action, call),

        // While the node still serves: write the spare slot, and wait for its turn.
        Action::Stage(target) | Action::Verify(target) => {
            effects::stage(view, action, target, meter)
        }
        Action::PullImages(version, from) => {
            effects::pull_images(view, action, *version, from.as_deref())
        }
        Action::Wait { cause, .. } => effects::wait_for_turn(view, action, cause),

        // With the lock: empty the node, note what works, and ask the integrator's hooks.
        Action::Evict(pods) => effects::evict(view, action, pods),
        Action::AwaitPods(_) => effects::await_pods(view, action),
        Action::TakeBaseline => effects::take_baseline(view, action),
        Action::RunHooks(hooks) => effects::run_hooks(view, action, *hooks),

        // Read everything again, arm the slot, and reboot. In the next boot, a
        // record confirms the slot or rolls back from it.
        Action::Recheck => Ok(Outcome::Done),
        Action::Record(change) => effects::record(view, action, change),
        Action::Announce(rest) => effects::announce(view, rest),
        Action::Reboot => effects::reboot(view),

        // In the new image: the trial, kubeadm, and proof that the node still works.
        Action::Judge | Action::Check => effects::run_gates(view, action),
        Action::Kubeadm(upgrade) => effects::kubeadm(view, *upgrade),

        // Uncordoned, and still with its lock: the gates, again and again.
        Action::Soak(soak) => effects::soak(view, action, *soak),

        // A node that came by its image in another way needs only a turn and kubeadm.
        Action::Preflight(upgrade) => effects::preflight(view, action, *upgrade),

        Action::Fail(_) | Action::Rest(_) => Ok(Outcome::Done),
    }
}
