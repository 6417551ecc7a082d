//! Keeps the Nodes of a simulated cluster, and lists a few of them in place of all.
//!
//! Each node reads its peers several times in an update. With whole lists, the time for a forecast
//! would grow with the square of the number of nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use crate::cluster::{Node, OWN_LABELS, Peer, Peers};
use crate::release::{Kubernetes, Selector, Spec};

/// A list has this many Ready workers of each class, so one is left if the reader leaves itself
/// out.
const READY_LISTED: usize = 2;
/// The most NotReady nodes that a rule names in its message.
const NOT_READY_NAMED: usize = 5;

/// All Nodes of the cluster. The workers come first and the cordoned nodes last, since that is
/// their order where there is a choice.
pub struct Fleet {
    nodes: Vec<Node>,
    /// The positions in `nodes` of the members of each class.
    classes: BTreeMap<Class, BTreeSet<usize>>,
    /// The spec's selector, without its terms about slotup's own labels.
    selector: Selector,
    max_unavailable: usize,
}

/// All that a rule can learn about a peer, apart from its name. The members of a class are in the
/// same sets of [`Peers`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    is_ready: bool,
    is_cordoned: bool,
    is_in_quorum: bool,
    is_selected: bool,
    kubelet: Option<Kubernetes>,
    own_labels: [Option<String>; OWN_LABELS.len()],
}

impl Fleet {
    /// Takes the `nodes` in order of name, as the apiserver lists them.
    pub fn new(mut nodes: Vec<Node>, spec: &Spec) -> Self {
        nodes.sort_by_cached_key(|node| (node.is_cordoned, node.is_in_quorum()));
        let mut fleet = Self {
            nodes,
            classes: BTreeMap::new(),
            selector: spec.node_selector.without(&OWN_LABELS),
            max_unavailable: spec.max_unavailable(),
        };
        for index in 0..fleet.nodes.len() {
            fleet.class_of(index).insert(index);
        }
        fleet
    }

    /// Applies `change` to the node at `index`, and moves the node to its new class.
    pub fn change(&mut self, index: usize, change: impl FnOnce(&mut Node)) {
        self.class_of(index).remove(&index);
        change(&mut self.nodes[index]);
        self.class_of(index).insert(index);
    }

    /// Returns enough nodes of the set `which` that the rules decide as they would for all of them.
    ///
    /// The rules look for the first peer of some kind, so the first members of each class will do.
    /// Only NotReady nodes are counted. That count ends at `maxUnavailable`, and leaves out the
    /// holders of the cluster's `locks`.
    pub fn peers(&self, which: &Peers, locks: usize) -> Vec<Peer> {
        let mut listed = Vec::<usize>::new();
        for (class, members) in &self.classes {
            listed.extend(members.iter().take(match class {
                _ if class.is_in_quorum => members.len(),
                _ if class.is_ready => READY_LISTED,
                _ => locks + self.max_unavailable.max(NOT_READY_NAMED),
            }));
        }
        listed.sort_unstable();
        which.among(listed.into_iter().map(|index| &self.nodes[index]))
    }

    /// Returns the members of the class to which the node at `index` belongs.
    fn class_of(&mut self, index: usize) -> &mut BTreeSet<usize> {
        let node = &self.nodes[index];
        let class = Class {
            is_ready: node.is_ready,
            is_cordoned: node.is_cordoned,
            is_in_quorum: node.is_in_quorum(),
            is_selected: self.selector.matches(&node.labels),
            kubelet: node.kubelet,
            own_labels: OWN_LABELS.map(|key| node.labels.get(key).cloned()),
        };
        self.classes.entry(class).or_default()
    }
}

impl Deref for Fleet {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        &self.nodes
    }
}
