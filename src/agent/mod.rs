//! The agent, which is the one loop of `slotup run`: it observes, decides on one action, and acts.
//!
//! `rollout` makes every decision. The loop itself makes the requests to the apiserver. Longer
//! actions run on the `worker` thread, so that the loop can go on observing and deciding. If the
//! decision changes, the loop cancels the action, just as a signal would.
//!
//! - `driver` is the loop. `run` is the command around it, and `preview` is its dry run.
//! - `view` keeps the facts current, with `watches` and `calls`.
//! - `running` follows the action that is on the worker, and `effects` has the code of each action.
//! - `timeouts` says how long the agent waits for the cluster.

mod calls;
mod driver;
mod effects;
mod preview;
mod run;
mod running;
mod timeouts;
mod view;
mod watches;
mod worker;

pub use self::run::{Options, run, tell_cluster};
