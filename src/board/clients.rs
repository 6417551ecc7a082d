//! The board's handles for the parts of Kubernetes.

use anyhow::Result;

use crate::cluster::Client;
use crate::config::Config;
use crate::host::Host;
use crate::kubeadm::{Kubeadm, KubeadmConfig, Kubelet};

/// Makes the handles for the apiserver, the kubelet and kubeadm, as the configuration names them.
pub struct Clients {
    host: Host,
    config: Config,
}

impl Clients {
    pub(super) fn new(host: &Host, config: &Config) -> Self {
        let (host, config) = (host.clone(), config.clone());
        Self { host, config }
    }

    /// Returns a new client of the apiserver, with the node's own credentials.
    pub fn apiserver(&self) -> Client {
        let (host, cluster) = (&self.host, &self.config.cluster);
        let kubeconfig = cluster.kubeconfig.as_deref();
        let kubeconfig = host.path_or(kubeconfig, "/etc/kubernetes/kubelet.conf");
        Client::new(vec![kubeconfig], cluster.node_name.clone(), host.name())
    }

    pub fn kubelet(&self) -> Kubelet {
        Kubelet::of(&self.host, &self.config)
    }

    /// Returns kubeadm, or `None` if the running image has none.
    pub fn kubeadm(&self) -> Option<Kubeadm> {
        Kubeadm::find(&self.host, &self.config)
    }

    /// Whether the board has any sign of Kubernetes: kubeadm, a kubelet or a kubeconfig.
    pub fn has_kubernetes(&self) -> bool {
        self.kubeadm().is_some() || self.kubelet().is_present() || self.apiserver().has_kubeconfig()
    }

    /// Reads the cluster's kubeadm-config, or returns `None` if kubeadm did not make the cluster.
    pub fn kubeadm_config(&self, client: &Client) -> Result<Option<KubeadmConfig>> {
        KubeadmConfig::get(client, self.kubelet().was_joined_by_kubeadm())
    }
}
