//! Notices that what is asked of this board may have changed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::cluster::{Client, Mirror, Node, NodeLabels, Upgrade};
use crate::wait;

pub enum Lookout {
    /// Watches the OSUpgrades, and the labels that their selectors see.
    Cluster {
        client: Arc<Client>,
        upgrades: Mirror<Upgrade>,
        /// The node's name may be known only once it has joined.
        node: OnceLock<Mirror<NodeLabels>>,
    },
    /// Reads a document again and again.
    Document(Arc<AtomicU64>),
}

impl Lookout {
    pub fn on_cluster(client: Arc<Client>) -> Self {
        Self::Cluster {
            upgrades: Mirror::of_upgrades(client.clone()),
            node: OnceLock::new(),
            client,
        }
    }

    pub fn on_document(
        interval: Duration,
        read: impl Fn() -> Result<String> + Send + 'static,
    ) -> Self {
        let revision = Arc::new(AtomicU64::new(0));
        let counter = Arc::downgrade(&revision);
        thread::spawn(move || {
            let mut last = None;
            while let Some(counter) = counter.upgrade() {
                if let Ok(text) = read()
                    && last.replace(text.clone()) != Some(text)
                {
                    counter.fetch_add(1, Relaxed);
                }
                drop(counter);
                thread::sleep(wait::jittered(interval));
            }
        });
        Self::Document(revision)
    }

    /// Grows with each change, and with the first sight of anything.
    pub fn revision(&self) -> u64 {
        match self {
            Self::Document(revision) => revision.load(Relaxed),
            Self::Cluster {
                client,
                upgrades,
                node,
            } => {
                let seen = upgrades.revision();
                if seen > 0
                    && node.get().is_none()
                    && let Ok(name) = client.node_name()
                {
                    node.get_or_init(|| Mirror::start(client.clone(), Node::only(&name)));
                }
                seen + node.get().map_or(0, Mirror::revision)
            }
        }
    }
}
