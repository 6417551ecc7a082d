//! What has really happened in the fleet, which no node can know in full.

use super::cluster::{Image, Offer};
use crate::release::Tag;

/// What only an observer of the whole history knows.
#[derive(Clone, Hash)]
pub struct Witness {
    /// The greatest that any OSUpgrade allows.
    pub max_unavailable: usize,
    pub nodes: Vec<History>,
    pub failures: Vec<Failure>,
    pub completed: Vec<Image>,
    pub soaked: Vec<Image>,
    /// A board or a catalog has changed, of which no status can know at once.
    pub is_changed_unseen: bool,
}

#[derive(Clone, Default, Hash)]
pub struct History {
    pub since_lock: Objections,
    pub since_step: Objections,
    /// What it last armed, under which OSUpgrade and nonce, and whether it was Ready.
    pub armed: Option<(Image, (Tag, Tag), Option<bool>)>,
    pub is_down: bool,
    /// `None` if that changed as it took the lock, or if it has recovered since.
    pub was_ready_at_lock: Option<bool>,
    /// slotup has changed it since its gates last passed.
    pub is_unchecked: bool,
    /// What it armed is still asked for with a soak, which it has not lasted.
    pub owes_soak: bool,
    /// The hooks have refused it after a drain, and have not passed since.
    pub is_refused: bool,
}

#[derive(Clone, Copy, Hash)]
pub struct Failure {
    pub node: usize,
    pub image: Image,
    pub attempt: (Tag, Tag),
    /// The node has been in touch with the cluster since.
    pub is_known: bool,
}

/// The sets are of nodes, a bit each.
#[derive(Clone, Copy, Default, Hash)]
pub struct Objections {
    pub not_ready: u8,
    pub holders: u8,
    pub others: u8,
}

pub const WAS_READY: u8 = 1;
pub const PAUSED: u8 = 2;
pub const UNWANTED: u8 = 4;
pub const HALTED: u8 = 8;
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

    pub fn lift(&mut self, is_lifted: impl Fn(Image) -> bool) {
        self.failures.retain(|failure| !is_lifted(failure.image));
        for history in &mut self.nodes {
            history.owes_soak &= !history.armed.is_some_and(|(image, ..)| is_lifted(image));
        }
    }
}
