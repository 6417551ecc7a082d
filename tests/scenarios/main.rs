//! Scenarios that drive the real binary, each on a board of its own.

mod rig;

mod api_faults;
mod block_devices;
mod blocked_log;
mod cluster;
mod concurrency;
mod console;
mod crash;
mod credentials;
mod doctor;
mod download;
mod drain;
mod environment;
mod hooks;
mod images;
mod import;
mod init_systems;
mod kubeadm;
mod kubeadm_preflight;
mod later;
mod lifecycle;
mod limits;
mod locks;
mod ordinary_files;
mod packed;
mod qemu;
mod recovery;
mod refusals;
mod released;
mod resident;
mod rollout;
mod service;
mod signatures;
mod trial;
mod writing;
