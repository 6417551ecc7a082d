//! Real kubeadm clusters, started by board/nodes/cluster. `tests/run nodes` runs
//! those in `rollout`, and `tests/run field` runs all.

mod demo;
mod health;
mod isolation;
mod kubeadm;
mod kubelet_flags;
mod operator;
mod rollout;
mod site;
mod versions;
mod view;
