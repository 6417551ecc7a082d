//! The other nodes. They are listed as the table that `kubectl get nodes`
//! prints, whose rows are a twentieth of the objects' size.

use serde::Deserialize;

use super::client::escape;
use super::node::{IMAGE_LABEL, KUBERNETES_LABEL, Node, QUORUM_ROLES, ROLE_PREFIX, SOAKED_LABEL};
use super::object::{Metadata, Object};
use crate::release::{Digest, Kubernetes, Selector};

#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Peer {
    pub name: String,
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub is_in_quorum: bool,
    pub kubelet: Option<Kubernetes>,
    /// Known only of [`Peers::ControlPlanes`].
    pub labelled: Option<Kubernetes>,
}

/// Which nodes are asked for.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Peers {
    All,
    ControlPlanes,
    Selected(Selector),
    /// Those that have completed this image.
    Running(Digest),
    /// Those that have also lasted a soak with it.
    Soaked(Digest),
}

impl Peers {
    pub fn selected_by(selector: Selector) -> Self {
        match selector == Selector::default() {
            true => Self::All,
            false => Self::Selected(selector),
        }
    }

    pub fn selector(&self) -> Selector {
        let having = |key, image: &Digest| Selector::of_label(key, Node::image_label(*image));
        match self {
            Self::All => Selector::default(),
            Self::ControlPlanes => Selector::of_key(format!("{ROLE_PREFIX}control-plane")),
            Self::Selected(selector) => selector.clone(),
            Self::Running(image) => having(IMAGE_LABEL, image),
            Self::Soaked(image) => having(SOAKED_LABEL, image),
        }
    }

    /// Returns those of these `nodes` that are in the set, as the apiserver would list them.
    #[cfg(any(test, feature = "workstation"))]
    pub fn among<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) -> Vec<Peer> {
        let selector = self.selector();
        let nodes = nodes.into_iter();
        nodes
            .filter(|node| selector.matches(&node.labels))
            .map(Peer::from)
            .collect()
    }

    pub fn query(&self) -> String {
        let labels = self.selector().query();
        let include = if *self == Self::ControlPlanes {
            "Metadata"
        } else {
            "None"
        };
        let (path, labels) = (Node::COLLECTION, escape(&labels));
        format!("{path}?includeObject={include}&labelSelector={labels}")
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Row(Row),
    /// A watch sends a table for each event.
    Table {
        rows: [Row; 1],
    },
    /// A proxy may drop the header that asks for a table.
    Whole(Node),
}

#[derive(Deserialize)]
struct Row {
    /// Name, status, roles, age and version; the rest is for `-o wide`.
    cells: Vec<String>,
    object: Option<Partial>,
}

#[derive(Deserialize)]
struct Partial {
    metadata: Metadata,
}

impl From<Stored> for Peer {
    fn from(stored: Stored) -> Self {
        let row = match stored {
            Stored::Row(row) | Stored::Table { rows: [row] } => row,
            Stored::Whole(node) => return Self::from(&node),
        };
        let cell = |index: usize| row.cells.get(index).map_or("", String::as_str);
        let has = |index, word: &str| cell(index).split(',').any(|part| part == word);
        let labels = row.object.as_ref().map(|object| &object.metadata.labels);
        Self {
            name: cell(0).into(),
            is_ready: has(1, "Ready"),
            is_cordoned: has(1, "SchedulingDisabled"),
            is_in_quorum: QUORUM_ROLES.iter().any(|role| has(2, role)),
            kubelet: cell(4).parse().ok(),
            labelled: labels.and_then(|labels| labels.get(KUBERNETES_LABEL)?.parse().ok()),
        }
    }
}

impl Peer {
    /// Returns the last Kubernetes version to which the node has been fully upgraded. A kubelet
    /// reports its new version before kubeadm has run, so slotup's label counts if there is one.
    pub fn finished_version(&self) -> Option<Kubernetes> {
        self.labelled.or(self.kubelet)
    }
}

impl From<&Node> for Peer {
    fn from(node: &Node) -> Self {
        let label = node.labels.get(KUBERNETES_LABEL);
        Self {
            name: node.name.clone(),
            is_ready: node.is_ready,
            is_cordoned: node.is_cordoned,
            is_in_quorum: node.is_in_quorum(),
            kubelet: node.kubelet,
            labelled: label.and_then(|label| label.parse().ok()),
        }
    }
}

impl Object for Peer {
    const ACCEPT: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
    const PAGE_SIZE: usize = 500;

    fn name(&self) -> &str {
        &self.name
    }
}
