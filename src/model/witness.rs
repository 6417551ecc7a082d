//! A record of what has really happened in the fleet. The checks use it, and no node can read it.

use super::cluster::{Image, Offer};
use crate::release::Tag;

/// What the checks have to remember of the moves that have led to a state.
#[derive(Clone, Hash)]
pub struct Witness {
    /// The greatest `maxUnavailable` of any OSUpgrade.
    pub max_unavailable: usize,
    /// The history of each node, by its index.
    pub nodes: Vec<History>,
    /// The failures that should halt an image. One is dropped when its halt ends.
    pub failures: Vec<Failure>,
    /// The images that some node has completed, as shown by its image label.
    pub completed: Vec<Image>,
    /// The images that have passed a soak on some node.
    pub soaked: Vec<Image>,
    /// Whether a board, a catalog or the set of OSUpgrades has changed in a way that the statuses
    /// cannot show at once. From then on, `summary::check_ready` checks nothing.
    pub is_changed_unseen: bool,
}

/// What the checks remember of one node.
#[derive(Clone, Default, Hash)]
pub struct History {
    /// The objections that have held without a break since the node last wrote a lock.
    pub since_lock: Objections,
    /// The objections that have held without a break since the node's last action, not counting
    /// reads and reports.
    pub since_step: Objections,
    /// The image that the node has last armed or begun to soak, the tags of the OSUpgrade and the
    /// `retryNonce` that asked for it, and `was_ready_at_lock` at that time. A node that soaks
    /// counts as having been Ready.
    pub armed: Option<(Image, (Tag, Tag), Option<bool>)>,
    /// Whether the node has armed a slot or begun a soak, and has not finished that update yet.
    pub is_down: bool,
    /// Whether the Node was Ready when the node took its lock. It is `None` if the node holds no
    /// lock, if its readiness changed just as it took the lock, or if it has become Ready since.
    pub was_ready_at_lock: Option<bool>,
    /// Whether the node has been changed since its gates last passed, so that it needs a final
    /// check.
    pub is_unchecked: bool,
    /// Whether the OSUpgrade still asks for the armed image with a soak, and the node has not
    /// passed that soak yet.
    pub is_soak_pending: bool,
    /// Whether the `pre-reboot` hooks have failed for a verified image, and have not passed since.
    pub is_refused: bool,
    /// Whether a pod that the node has evicted has gone to a node on whose image it crashes.
    pub has_sent_pod_in_vain: bool,
    /// Whether another node had decayed on `Image::Late`, and shown that, when this one took its
    /// lock.
    pub was_doubted_at_lock: bool,
    /// Whether kubeadm has run on the node since it last armed a slot.
    pub has_run_kubeadm: bool,
}

/// An image has failed on a node, or a person has rolled it back there.
#[derive(Clone, Copy, Hash)]
pub struct Failure {
    pub node: usize,
    pub image: Image,
    /// The tags of the OSUpgrade and the `retryNonce` that asked for the image.
    pub attempt: (Tag, Tag),
    /// Whether the node has reached the cluster since the failure, and so should have reported it.
    pub is_known: bool,
}

/// The facts that speak against taking a node down. In a set of nodes, bit `n` stands for node `n`.
#[derive(Clone, Copy, Default, Hash)]
pub struct Objections {
    /// The set of other nodes that are NotReady, and count as down for this node.
    pub not_ready: u8,
    /// The set of other nodes that hold a lock.
    pub holders: u8,
    /// A combination of `WAS_READY`, `PAUSED`, `UNWANTED`, `HALTED` and `NOT_EMPTY`.
    pub others: u8,
}

/// The node is Ready, so taking it down adds to the nodes that are down.
pub const WAS_READY: u8 = 1;
/// The node's OSUpgrade is paused, or no OSUpgrade selects the node.
pub const PAUSED: u8 = 2;
/// No OSUpgrade asks the node for the image in its spare slot, or the one that does is paused.
pub const UNWANTED: u8 = 4;
/// The image in the node's spare slot has failed, and should be halted.
pub const HALTED: u8 = 8;
/// The node is Ready, and has not been both cordoned and drained.
pub const NOT_EMPTY: u8 = 16;

impl Witness {
    pub fn new(size: usize, offer: &Offer) -> Self {
        Self {
            max_unavailable: offer.upgrade.spec.as_ref().unwrap().max_unavailable(),
            nodes: vec![History::default(); size],
            failures: Vec::new(),
            completed: Vec::new(),
            soaked: Vec::new(),
            is_changed_unseen: false,
        }
    }

    /// Forgets the failures and the pending soaks of the images whose halt an admin has ended.
    pub fn end_halts(&mut self, has_ended: impl Fn(Image) -> bool) {
        self.failures.retain(|failure| !has_ended(failure.image));
        for history in &mut self.nodes {
            history.is_soak_pending &= !history.armed.is_some_and(|(image, ..)| has_ended(image));
        }
    }
}
