//! Finds out whether the running image works. docs/how-it-works.md describes the gates.
//!
//! The probes do the I/O, and say only what they saw:
//! - `gates` runs them in order, once. That is one round.
//! - `kubelet` probes a real kubelet, `traffic` the pod network, and `next_update` whether the image
//!   could install another.
//!
//! The decisions are pure functions of those results and the time:
//! - `verdict` decides a trial and a final check, and `soak` decides a soak.
//! - `pods` decides whether the node's own pods have come back, and `workloads` whether the site's
//!   pods run on it.
//!
//! `rounds` joins the two halves. It runs a round, asks for the verdict, and sleeps.

mod gates;
mod kubelet;
pub mod next_update;
mod pods;
mod rounds;
mod soak;
mod traffic;
mod verdict;
mod workloads;

pub use gates::Gates;
pub use kubelet::{KubeletProbes, remove_pause_pod};
pub use rounds::{Note, restart_final_check, run_gates, run_soak};
pub use verdict::GateFailure;
pub use workloads::{PodClock, explain_unproven};
#[cfg(test)]
pub use {
    soak::{SoakClock, SoakRound},
    verdict::{TrialLimits, Verdict},
};
