//! Scenarios with nodes that have kubeadm and a kubelet.

pub mod cluster_config;
pub mod doctor;
pub mod kubelet_flags;
pub mod order;
pub mod versions;
