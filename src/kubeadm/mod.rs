//! All that slotup knows of kubeadm. docs/kubeadm.md describes it for users.
//!
//! - `versions` has kubeadm's rules about versions, as pure functions. `rollout` decides by them
//!   when kubeadm runs.
//! - `program` runs kubeadm, and `backups` limits the backups that each run leaves.
//! - `config` reads what kubeadm keeps in the cluster.
//! - `kubelet` reads and edits the files that kubeadm writes for the kubelet, and `flag_changes`
//!   keeps the flags in them fit for the slot that runs.

mod backups;
mod config;
pub mod flag_changes;
mod kubelet;
mod program;
pub mod versions;

pub use config::{KubeadmConfig, kubelet_config};
pub use kubelet::{Kubelet, OBSOLETE_FLAG, replace_file};
pub use program::{Kubeadm, NO_KUBEADM};
pub use versions::KubeadmUpgrade;
