//! What this node has taken from the cluster: its cordon and its locks.
//!
//! A lock is taken before the cordon is set, and released after it is lifted,
//! so that a crash never leaves more nodes cordoned than there are locks.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use log::{debug, info};

use super::{Client, Lock, Node, Obstacle, Purpose, Turn};
use crate::fault::fail;
use crate::wait::{self, Deadline};

/// All the time that giving back gets, since a shutdown may be waiting.
const PATIENCE: Duration = Duration::from_secs(8);

pub struct Holdings {
    client: Arc<Client>,
    /// As the apiserver last showed them.
    cordon: bool,
    locks: Vec<Lock>,
    /// Also after a request whose outcome is unknown.
    may_hold: bool,
}

impl Holdings {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            cordon: false,
            locks: Vec::new(),
            may_hold: false,
        }
    }

    /// Finds out which locks are this node's, from whatever process or boot.
    pub fn own_locks(&mut self, node: &Node) -> Result<Vec<Lock>> {
        self.note(node, &Lock::list(&self.client)?);
        self.may_hold = false;
        Ok(self.locks.clone())
    }

    /// After a confirmation: what the boot before took is now due back, even
    /// if this pass is cut short before it has looked.
    pub fn inherit(&mut self) {
        self.may_hold = true;
    }

    /// Takes the locks that `turn` needs, or says what stands in the way.
    pub fn take(&mut self, turn: &Turn, purpose: &Purpose) -> Result<Option<Obstacle>> {
        // Each round lost is a lock that another node took.
        'round: for _ in 0..10 {
            wait::check_signal()?;
            let all = Lock::list(&self.client)?;
            self.note(&turn.node, &all);
            let names = match turn.locks_to_take(&all) {
                Ok(names) => names,
                Err(obstacle) => return Ok(Some(obstacle)),
            };
            for lock in &mut self.locks {
                lock.repurpose(&self.client, purpose)?;
            }
            for name in names {
                self.may_hold = true;
                let Some(lock) = Lock::take(&self.client, &name, &turn.node, purpose)? else {
                    continue 'round;
                };
                info!("took the lock {name}");
                self.locks.push(lock);
            }
            return Ok(None);
        }
        fail!(ApiserverUnavailable, "each lock that seemed free was taken")
    }

    pub fn cordon(&mut self) -> Result<()> {
        self.may_hold = true;
        let mut node = Node::get(&self.client)?;
        node.cordon(&self.client)?;
        self.cordon = node.has_our_cordon();
        Ok(())
    }

    /// After a rollback: the node serves again, and its locks halt the rollout.
    pub fn halt_rollout(&mut self, node: &mut Node, why: &str) -> Result<()> {
        for lock in self.locks.iter().filter(|lock| !lock.failed) {
            lock.mark_failed(&self.client, why)?;
        }
        node.uncordon(&self.client)?;
        self.cordon = false;
        Ok(())
    }

    /// Gives back what this pass took, if anything.
    pub fn give_back_taken(&mut self) -> Result<()> {
        match self.may_hold {
            true => self.give_back(),
            false => Ok(()),
        }
    }

    /// No signal cuts this short. The error names what is known to be left.
    pub fn give_back(&mut self) -> Result<()> {
        let deadline = Deadline::after(PATIENCE);
        let client = self.client.until(deadline);
        let mut first_error = None;
        self.may_hold = false;
        while !deadline.has_passed() {
            match self.try_to_give_back(&client) {
                Ok(()) => return Ok(()),
                Err(error) => _ = first_error.get_or_insert(error),
            }
            thread::sleep(deadline.left().min(Duration::from_millis(500)));
        }
        let locks = self
            .locks
            .iter()
            .map(|lock| format!("the lock {}", lock.name));
        let left: Vec<_> = self
            .cordon
            .then(|| "the cordon".into())
            .into_iter()
            .chain(locks)
            .collect();
        let outcome = first_error.map_or(Ok(()), Err);
        if left.is_empty() {
            debug!("nothing is known to be held: {outcome:?}");
            return Ok(());
        }
        outcome.with_context(|| {
            format!(
                "could not give back {}; the next pass will",
                left.join(" and ")
            )
        })
    }

    fn try_to_give_back(&mut self, client: &Client) -> Result<()> {
        let mut node = Node::get(client)?;
        self.cordon = node.has_our_cordon();
        let listed = Lock::list(client).map(|all| self.note(&node, &all));
        node.uncordon(client)?;
        if std::mem::take(&mut self.cordon) {
            info!("uncordoned {}", node.name);
        }
        listed?;
        // `control-plane` is listed first, and goes last.
        while let Some(lock) = self.locks.last() {
            lock.release(client)?;
            info!("released the lock {}", lock.name);
            self.locks.pop();
        }
        Ok(())
    }

    fn note(&mut self, node: &Node, all: &[Lock]) {
        self.locks = all
            .iter()
            .filter(|lock| lock.holder == node.name)
            .cloned()
            .collect();
    }
}
