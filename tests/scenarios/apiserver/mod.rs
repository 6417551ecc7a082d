//! Scenarios that need a real kube-apiserver, or another program that `tests/run` fetches or
//! builds.

pub mod compatibility;
pub mod kubeadm;
pub mod node;
pub mod publishing;
pub mod registries;
pub mod rollout;
pub mod status;
