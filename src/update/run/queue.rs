//! Waiting for this node's turn, at no cost to the apiserver.

use std::time::Duration;

use anyhow::Result;
use log::info;

use super::{Pass, resident};
use crate::boot::State;
use crate::cluster::{Lock, Mirror, Node, Obstacle, Phase, Turn, Window};
use crate::fault::Reason;
use crate::host::clock;
use crate::wait::Deadline;

/// After this long the node asks and reports afresh, so that its status comes
/// to name a holder that is stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// Nodes spread their attempts over this time.
const SPREAD: Duration = Duration::from_secs(3);

/// What stood in the way, and how to tell that it may have gone.
pub enum Wait {
    Window(Window),
    Nodes(Turn, &'static str),
    Locks(Turn),
}

impl Pass<'_> {
    /// Returns when another attempt is worth it. Fails once `--wait` is over.
    pub(super) fn queue(&mut self, obstacle: Obstacle, wait: Wait, state: &State) -> Result<()> {
        let patience = match self.runner.options.watch {
            true => Deadline::after(Duration::MAX),
            false => *self.patience.get_or_insert(self.runner.deadline()),
        };
        if patience.has_passed() {
            return Err(obstacle.reason.error(obstacle.message));
        }
        info!("{}", obstacle.message);
        self.runner.describe(&obstacle.message);
        self.report
            .say(Phase::Pending, Some(obstacle.reason), &obstacle.message);

        let revision = self.course()?.0.revision;
        let lookout = self.runner.desire.lookout();
        let mut has_moved = self.sentinel(obstacle, wait);
        let mut my_moment = None;
        let longest = Deadline::after(LONGEST_WAIT);
        let limit = Deadline::after(LONGEST_WAIT.min(patience.left()));
        resident::idle(self.board, Some(state), limit, &mut || {
            my_moment =
                has_moved().then(|| my_moment.unwrap_or_else(|| Deadline::after(hesitation())));
            my_moment.is_some_and(Deadline::has_passed) || lookout.revision() != revision
        })?;
        if longest.has_passed() || lookout.revision() != revision {
            self.order = None;
        }
        Ok(())
    }

    /// Tells, from watches alone, whether `obstacle` is no longer what stands
    /// in the way. That one holder follows another is no such change.
    fn sentinel(&self, obstacle: Obstacle, wait: Wait) -> Box<dyn FnMut() -> bool> {
        let client = self.runner.client.clone();
        let differs = move |now: Option<Obstacle>| match (now, obstacle.reason) {
            (None, _) => true,
            (Some(now), Reason::WaitingForLock | Reason::WaitingForCanary) => {
                now.reason != obstacle.reason
            }
            (Some(now), _) => now != obstacle,
        };
        match wait {
            Wait::Window(window) => Box::new(move || differs(window.check(clock::now()).err())),
            Wait::Nodes(turn, query) => {
                let nodes = Mirror::<Node>::start(client, query.into());
                Box::new(move || {
                    nodes
                        .items()
                        .is_some_and(|nodes| differs(turn.check_nodes(&nodes).err()))
                })
            }
            Wait::Locks(mut turn) => {
                let (locks, mut canary) = (Mirror::of_locks(client), None);
                Box::new(move || {
                    locks.items().is_some_and(|locks| {
                        // Once that lock has changed hands, the image may have been completed.
                        let now = Lock::canary(&locks).map(|lock| lock.uid.clone());
                        turn.is_proven |= *canary.get_or_insert(now.clone()) != now;
                        differs(turn.locks_to_take(&locks).err())
                    })
                })
            }
        }
    }
}

/// Every waiting node sees a lock come free, and all but the first to act see
/// it taken again. Each moment of [`SPREAD`] is chosen by exponentially more
/// nodes than the one before, so the first is nearly alone in a fleet of any
/// size up to about e^7.
fn hesitation() -> Duration {
    SPREAD.mul_f64((1.0 + fastrand::f64().ln() / 7.0).max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn about_one_node_tries_for_a_freed_lock_however_many_wait() {
        fastrand::seed(1);
        let until_the_others_see_it = Duration::from_millis(200);
        for fleet in [5, 100, 500] {
            let attempts = (0..200).map(|_| {
                let moments: Vec<_> = (0..fleet).map(|_| hesitation()).collect();
                let end = *moments.iter().min().unwrap() + until_the_others_see_it;
                moments.iter().filter(|&&moment| moment < end).count()
            });
            assert!(attempts.sum::<usize>() < 2 * 200, "{fleet} nodes");
        }
    }
}
