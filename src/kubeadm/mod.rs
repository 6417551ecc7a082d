//! All that slotup knows about kubeadm. docs/how-it-works.md describes it for users.
//!
//! - `versions` has kubeadm's rules about versions, as pure functions. `rollout` uses them to
//!   decide when kubeadm runs.
//! - `program` runs kubeadm, and `backups` limits the backups that each run leaves.
//! - `config` reads what kubeadm keeps in the cluster.
//! - `kubelet` reads and edits the files that kubeadm writes for the kubelet.
//! - `flag_changes` decides when flags are removed from those files, and when they are put back.

mod backups;
mod config;
pub mod flag_changes;
mod kubelet;
mod program;
pub mod versions;

pub use backups::ETCD_FOLDER;
pub use config::{KubeadmConfig, kubelet_feature_gates};
pub use kubelet::{KUBELET_FOLDER, Kubelet, OBSOLETE_FLAG, replace_file};
pub use program::{Kubeadm, NO_KUBEADM};
pub use versions::KubeadmUpgrade;
