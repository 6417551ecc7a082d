//! What kubeadm keeps in the cluster, and lets every node read.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use ureq::http::StatusCode;

use crate::cluster::{Client, Object};
use crate::release::Kubernetes;
use crate::text::Tree;

const COLLECTION: &str = "/api/v1/namespaces/kube-system/configmaps";
const NAME: &str = "kubeadm-config";

/// What cannot be read is `None`; kubeadm's preflight says what is wrong with it.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(from = "ConfigMap")]
pub struct KubeadmConfig {
    /// That of the last `upgrade apply`, and the one that `upgrade node` installs.
    pub version: Option<Kubernetes>,
    pub image_repository: Option<String>,
}

#[derive(Deserialize)]
struct ConfigMap {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl ConfigMap {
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
    /// `None` if the cluster is not kubeadm's. A node is then refused even the answer,
    /// as it is while an apiserver starts; `is_expected` tells the two apart.
    pub fn get(client: &Client, is_expected: bool) -> Result<Option<Self>> {
        let answer = client.get(&format!("{COLLECTION}/{NAME}"))?;
        match answer.status {
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND if !is_expected => Ok(None),
            _ => answer.json().map(Some),
        }
    }

    /// The query for a watch.
    pub fn only() -> String {
        format!("{COLLECTION}?fieldSelector=metadata.name={NAME}")
    }
}

/// What kubeadm gives each kubelet at its next upgrade.
pub fn kubelet_config(client: &Client) -> Result<Tree> {
    let map: ConfigMap = client
        .get(&format!("{COLLECTION}/kubelet-config"))?
        .json()?;
    Ok(map.document("kubelet"))
}
