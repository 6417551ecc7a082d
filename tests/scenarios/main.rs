//! Scenarios that drive the real binary, each on a board of its own. The folders group them by
//! what they need, and then by subject.

mod rig;

mod apiserver;
mod local;
mod nodes;
mod package;
mod qemu;
mod root;
