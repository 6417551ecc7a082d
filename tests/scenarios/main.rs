//! Scenarios that drive the real binary, each on a board of its own.

mod rig;

mod api_faults;
mod block_devices;
mod cluster;
mod concurrency;
mod console;
mod credentials;
mod doctor;
mod download;
mod environment;
mod hooks;
mod images;
mod lifecycle;
mod qemu;
mod recovery;
mod refusals;
mod service;
