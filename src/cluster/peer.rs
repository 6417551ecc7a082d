//! The other nodes of the cluster. They are listed in the form of the table that
//! `kubectl get nodes` prints, because a row of it is a twentieth of the size of a Node.

use serde::Deserialize;

use super::client::escape;
use super::node::{
    CANARY_LABEL, DOUBTED_LABEL, IMAGE_LABEL, KUBERNETES_LABEL, Node, OWN_LABELS, QUORUM_ROLES,
    ROLE_PREFIX, SOAKED_LABEL, TESTER_LABEL, VERSION_LABEL, WATCHING_LABEL,
};
use super::object::{Metadata, Object};
use crate::release::{Digest, Kubernetes, Selector, Tag, Version};

/// The little that slotup needs to know about another node.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(from = "StoredPeer")]
pub struct Peer {
    pub name: String,
    pub is_ready: bool,
    pub is_cordoned: bool,
    /// Whether the node has a role with which it may hold a vote in etcd.
    pub is_in_quorum: bool,
    /// The version that the node's kubelet reports.
    pub kubelet: Option<Kubernetes>,
    /// The version in the node's [`KUBERNETES_LABEL`]. Only a list of [`Peers::ControlPlanes`] asks
    /// for the labels, so this is usually `None` in other lists.
    pub kubernetes_label: Option<Kubernetes>,
}

/// A set of nodes that can be listed or watched.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Peers {
    All,
    ControlPlanes,
    /// The nodes that match this selector.
    Selected(Selector),
    /// The nodes that have completed the image with this checksum.
    Completed(Digest),
    /// The nodes that have completed the image with this checksum, and passed a soak with it.
    Soaked(Digest),
    /// The nodes that match this selector, and have yet to finish a canary's soak with this image.
    Canaries(Selector, Digest),
    /// The nodes that have completed this image, but have doubts about it now.
    Doubting(Digest),
    /// The canaries of this image that are on probation, and do not know of the turns with this
    /// tag.
    Unaware(Digest, Tag),
    /// The nodes that want this image for the OSUpgrade with this tag, and have pods to test it
    /// with.
    Testers(Digest, Tag),
    /// The nodes that ran this version when they last became idle.
    Running(Version),
}

impl Peers {
    /// Returns the set of nodes that match `selector`. An empty selector gives [`Self::All`].
    pub fn selected_by(selector: Selector) -> Self {
        match selector == Selector::default() {
            true => Self::All,
            false => Self::Selected(selector),
        }
    }

    pub fn selector(&self) -> Selector {
        let having =
            |key, image: &Digest| Selector::default().and_label(key, Node::image_label(*image));
        match self {
            Self::All => Selector::default(),
            Self::ControlPlanes => Selector::of_key(format!("{ROLE_PREFIX}control-plane")),
            Self::Selected(selector) => selector.clone(),
            Self::Completed(image) => having(IMAGE_LABEL, image),
            Self::Soaked(image) => having(SOAKED_LABEL, image),
            Self::Canaries(selector, image) => {
                let selector = selector.without(&OWN_LABELS);
                selector.and_label(CANARY_LABEL, Node::image_label(*image))
            }
            Self::Doubting(image) => having(DOUBTED_LABEL, image),
            Self::Unaware(image, turns) => {
                having(IMAGE_LABEL, image).and_other_value(WATCHING_LABEL, turns.to_string())
            }
            Self::Testers(image, upgrade) => {
                Selector::default().and_label(TESTER_LABEL, Node::tester_label(*image, *upgrade))
            }
            Self::Running(version) => {
                Selector::default().and_label(VERSION_LABEL, version.as_label())
            }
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

    /// Returns the path with which to list or watch this set of nodes.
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

/// The forms in which the apiserver may send a node when it is asked for a table.
#[derive(Deserialize)]
#[serde(untagged)]
enum StoredPeer {
    /// A list has one row for each node.
    Row(Row),
    /// A watch sends a table of one row for each event.
    Table { rows: [Row; 1] },
    /// A whole Node arrives if a proxy has dropped the header that asks for a table.
    Whole(Node),
}

#[derive(Deserialize)]
struct Row {
    /// The first five cells are the name, status, roles, age and version. The others are those that
    /// `kubectl get -o wide` adds.
    cells: Vec<String>,
    object: Option<PartialObject>,
}

#[derive(Deserialize)]
struct PartialObject {
    metadata: Metadata,
}

impl From<StoredPeer> for Peer {
    fn from(stored: StoredPeer) -> Self {
        let row = match stored {
            StoredPeer::Row(row) | StoredPeer::Table { rows: [row] } => row,
            StoredPeer::Whole(node) => return Self::from(&node),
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
            kubernetes_label: labels.and_then(|labels| labels.get(KUBERNETES_LABEL)?.parse().ok()),
        }
    }
}

impl Peer {
    /// Whether the node is a worker that an admin has taken out of service. Only its lock tells
    /// such a node from one that slotup has cordoned.
    pub fn is_set_aside(&self) -> bool {
        self.is_cordoned && !self.is_in_quorum
    }

    /// Whether the node is Ready and not cordoned, so that the scheduler may give it pods.
    pub fn can_get_pods(&self) -> bool {
        self.is_ready && !self.is_cordoned
    }

    /// Returns the last Kubernetes version to which the node has been fully upgraded. A kubelet
    /// reports its new version before kubeadm has run, so slotup's label counts if there is one.
    pub fn finished_version(&self) -> Option<Kubernetes> {
        self.kubernetes_label.or(self.kubelet)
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
            kubernetes_label: label.and_then(|label| label.parse().ok()),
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
