//! The checks of `slotup doctor`. They cover all that an update needs, and change nothing.

mod bootloader;
mod cluster;
mod environment;
mod fallback;
mod hooks;
mod kubeadm;
mod kubelet;
mod notes;
mod system;
mod watchdog;

use self::notes::Notes;
pub use self::notes::{Finding, Level};
use crate::board::Board;

/// Runs all checks, and passes each finding to `found` as soon as it is made, because the checks
/// that use the network may take a while.
pub fn examine(board: &Board, found: &mut dyn FnMut(Finding)) {
    type Check = fn(&Board, &mut Notes);
    let checks: [(&str, Check); 15] = [
        ("slots", system::slots),
        ("environment", environment::check),
        ("fallback", fallback::check),
        ("bootloader", bootloader::check),
        ("watchdog", watchdog::check),
        ("state", system::state),
        ("keys", system::keys),
        ("logins", system::logins),
        ("hooks", hooks::check),
        ("programs", system::reboot),
        ("clock", system::clock),
        ("node data", cluster::node_data),
        ("cluster", cluster::access),
        ("kubelet", kubelet::check),
        ("kubeadm", kubeadm::check),
    ];
    for (topic, check) in checks {
        check(board, &mut Notes { topic, found });
    }
}
