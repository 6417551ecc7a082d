//! Scenarios are tests that drive the real slotup binary, each on a board of its own. The folders
//! group them first by what they need in order to run, and then by subject. `rig` holds the helpers
//! that they share.

mod rig;

mod apiserver;
mod local;
mod nodes;
mod package;
mod qemu;
mod root;
mod tutorial;
