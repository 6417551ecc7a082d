//! The ConfigMaps that kubeadm keeps in the cluster, and lets every node read.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use ureq::http::StatusCode;

use crate::cluster::{Client, Object};
use crate::release::Kubernetes;
use crate::text::Tree;

const COLLECTION: &str = "/api/v1/namespaces/kube-system/configmaps";
const NAME: &str = "kubeadm-config";

/// The settings that slotup uses from the ConfigMap `kubeadm-config`. A setting that cannot be read
/// is `None`, and kubeadm's preflight then says what is wrong with it.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(from = "ConfigMap")]
pub struct KubeadmConfig {
    /// The cluster's Kubernetes version. The last `upgrade apply` has set it, and `upgrade node`
    /// installs it.
    pub version: Option<Kubernetes>,
    /// The repository from which kubeadm pulls the container images.
    pub image_repository: Option<String>,
}

#[derive(Deserialize)]
struct ConfigMap {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl ConfigMap {
    /// Parses the YAML under `key`. The result is empty if that is missing or invalid.
    fn document(&self, key: &str) -> Tree {
        let parse = |text: &String| Tree::parse(text).ok();
        self.data.get(key).and_then(parse).unwrap_or_default()
    }
}

impl From<ConfigMap> for KubeadmConfig {
    fn from(map: ConfigMap) -> Self {
        let document = map.document("ClusterConfiguration");
        Self {
            version: document.get("kubernetesVersion").required().ok(),
            image_repository: document.get("imageRepository").required().ok(),
        }
    }
}

impl Object for KubeadmConfig {
    fn name(&self) -> &str {
        NAME
    }
}

impl KubeadmConfig {
    /// Reads `kubeadm-config`, or returns `None` if kubeadm did not make the cluster.
    ///
    /// In such a cluster a node gets a 403 for the ConfigMap, but it also gets one while an
    /// apiserver starts. So if the ConfigMap `is_expected`, a 403 or a 404 is a transient error.
    pub fn get(client: &Client, is_expected: bool) -> Result<Option<Self>> {
        let answer = client.get(&format!("{COLLECTION}/{NAME}"))?;
        match answer.status {
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND if !is_expected => Ok(None),
            _ => answer.json().map(Some),
        }
    }

    /// Returns the path with which to watch only `kubeadm-config`.
    pub fn watch_path() -> String {
        format!("{COLLECTION}?fieldSelector=metadata.name={NAME}")
    }
}

/// Returns the names of the feature gates in the configuration that kubeadm gives each kubelet at
/// its next upgrade.
pub fn kubelet_feature_gates(client: &Client) -> Result<Vec<String>> {
    let map: ConfigMap = client
        .get(&format!("{COLLECTION}/kubelet-config"))?
        .json()?;
    let gates = map.document("kubelet").get("featureGates");
    Ok(gates.keys().map(Into::into).collect())
}
