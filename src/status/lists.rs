//! The lists of objects that the status of an OSUpgrade is made from, read once or watched.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;

use super::summary::Census;
use crate::cluster::watch::watch;
use crate::cluster::{Client, Lock, Object, Peer, PeerStatus, Upgrade};
use crate::wait::Latest;

/// The progress objects, the locks and the nodes. All OSUpgrades share these lists.
pub struct Lists {
    client: Client,
    namespace: String,
    /// Each list is kept current by a watch. Otherwise it is read once, when it is first needed.
    pub is_watched: bool,
    statuses: ByQuery<PeerStatus>,
    locks: ByQuery<Lock>,
    peers: ByQuery<Peer>,
}

type ByQuery<T> = HashMap<String, List<T>>;

struct List<T> {
    items: Option<Vec<T>>,
    watch: Option<Latest<Vec<T>>>,
}

impl Lists {
    pub fn new(client: &Client, namespace: &str, is_watched: bool) -> Self {
        Self {
            client: client.clone(),
            namespace: namespace.into(),
            is_watched,
            statuses: HashMap::new(),
            locks: HashMap::new(),
            peers: HashMap::new(),
        }
    }

    /// Returns the census for `upgrade`, or `None` until each watch has had its first answer.
    pub fn census(&mut self, upgrade: &Upgrade, timeout: Duration) -> Result<Option<Census<'_>>> {
        let (client, is_watched) = (&self.client, self.is_watched);
        let (statuses, locks) = (PeerStatus::all_in(&self.namespace), Lock::COLLECTION);
        let [selected, concerned] = Census::peers_of(upgrade).map(|peers| peers.query());
        // A node changes its locks before it reports, so the locks are read after the reports.
        refresh(&mut self.statuses, client, &statuses, is_watched)?;
        refresh(&mut self.locks, client, locks, is_watched)?;
        refresh(&mut self.peers, client, &selected, is_watched)?;
        refresh(&mut self.peers, client, &concerned, is_watched)?;
        let census = || {
            Some(Census {
                selected: self.peers[&selected].items.as_deref()?,
                concerned: self.peers[&concerned].items.as_deref()?,
                locks: self.locks[locks].items.as_deref()?,
                statuses: self.statuses[&statuses].items.as_deref()?,
                now: client.now(),
                timeout,
            })
        };
        Ok(census())
    }
}

fn refresh<T: Object>(
    lists: &mut ByQuery<T>,
    client: &Client,
    query: &str,
    is_watched: bool,
) -> Result<()> {
    let list = lists.entry(query.into()).or_insert_with(|| {
        let (client, query) = (client.clone(), query.to_owned());
        let follow = || Latest::spawn(move |send| watch(&client, &query, |all| send(all.items)));
        List {
            items: None,
            watch: is_watched.then(follow),
        }
    });
    match &list.watch {
        Some(watch) => list.items = watch.take().or(list.items.take()),
        None if list.items.is_none() => list.items = Some(client.list(query)?.items),
        None => {}
    }
    Ok(())
}
