//! Checks that each hook can run, and that a hook or the cluster would test an image in its trial.

use super::notes::Notes;
use crate::board::Board;
use crate::host::hooks::{self, HookPoint};
use crate::host::program;

pub fn check(board: &Board, notes: &mut Notes) {
    let lists = HookPoint::ALL.map(|point| hooks::list(&board.host, point));
    let fix = "keep the hooks in a readable folder of the expected name";
    let hooks = lists.map(|list| notes.require(list, fix));
    let (mut count, mut has_gate) = (0, false);
    for hook in hooks.iter().flatten().flatten() {
        let path = hook.path.display();
        has_gate |= hook.point == HookPoint::Health;
        match program::start_problem(&hook.path) {
            Some(problem) => notes.fail(
                format!("the hook {path} cannot run: {}", problem.cause),
                problem.fix,
            ),
            None => count += 1,
        }
    }

    match (has_gate, board.clients.apiserver().has_kubeconfig()) {
        (true, _) => notes.fine(format!("hooks that can run: {count}")),
        (false, true) => notes.fine(
            "the cluster's gates test the updates that the cluster asks for; with no health hook, \
             nothing would test the trial of an `install` or a rollback",
        ),
        (false, false) => notes.warn(
            "nothing would test an image in its trial: with no health hook and no cluster, any image that \
             runs until health.minUptime is confirmed",
            "put a hook into /etc/slotup/hooks/health.d; slotup's release has an example in \
             /usr/share/slotup/hooks/health.d",
        ),
    }
}
