//! The requests that `rollout` asks for.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;

use super::Board;
use super::keeper::Keeper;
use crate::cluster::{
    Client, KubeadmConfig, Listing, Lock, Node, Pod, ProgressObject, Reporter, Upgrade,
};
use crate::config::{Config, Download};
use crate::fault::{Because, Reason, fail};
use crate::host::{Host, clock};
use crate::release::{Catalog, CatalogSource, Spec};
use crate::rollout::{Call, Fact, Facts, Origin, Subject};
use crate::source::Location;
use crate::wait::{self, Deadline};

/// A fact, and a number that is greater for each later one about its subject.
pub type Dated = (Fact, u64);

/// Where facts come from and requests go to, for as long as `run` lasts.
pub struct Remote {
    pub client: Client,
    pub reporter: Arc<Reporter>,
    pub keeper: Keeper,
    pub config: Config,
    host: Host,
    pub from: Option<Location>,
    /// The settings for fetching a catalog or an OSUpgrade.
    documents: Download,
    /// What has come through each pipe, since a pipe can be read only once.
    pipes: RefCell<Vec<(Location, String)>>,
}

impl Remote {
    pub fn new(
        client: Client,
        board: &Board,
        keeper: Keeper,
        from: Option<Location>,
        wait: Option<Duration>,
    ) -> Self {
        let (config, listener) = (&board.config, keeper.clone());
        let mut documents = config.download.clone();
        documents.give_up_after.0 = documents.give_up_after.0.min(wait.unwrap_or(Duration::MAX));
        let on_change = move |upgrade| listener.note_report(upgrade);
        Self {
            reporter: Reporter::spawn(client.clone(), config.cluster.namespace.clone(), on_change)
                .into(),
            keeper,
            client,
            config: config.clone(),
            host: board.host.clone(),
            from,
            documents,
            pipes: RefCell::default(),
        }
    }

    /// Returns what the answer has taught, if anything.
    pub fn call(&self, call: &Call, facts: &Facts, limit: Deadline) -> Result<Option<Dated>> {
        let client = &self.client.until(limit);
        let node = || facts.node().ok().context("the Node has not been read");
        let changed = match call {
            Call::Read(subject) => return self.read(client, subject, facts, limit),
            Call::StoreLock(lock) => {
                let mut upgrades = facts.upgrades().unwrap_or_default().iter();
                let upgrade = upgrades.find(|upgrade| upgrade.uid == lock.spec.upgrade_uid);
                match (
                    lock.store(client, node()?, upgrade)?,
                    lock.spec.failed,
                    &lock.uid,
                ) {
                    (false, ..) => return self.read(client, &Subject::Locks, facts, limit),
                    (_, true, _) => info!("the lock {} halts {}", lock.name, lock.spec.version),
                    (.., None) => info!("took the lock {}", lock.name),
                    _ => {}
                }
                None
            }
            Call::ReleaseLock(lock) => {
                lock.release(client)?;
                info!("released the lock {}", lock.name);
                None
            }
            Call::Cordon => node()?.set_cordon(client, true)?,
            Call::Uncordon => {
                let node = node()?.set_cordon(client, false)?;
                node.inspect(|node| info!("uncordoned {}", node.name))
            }
            Call::Label(changes) => Some(node()?.label(client, changes)?),
            Call::Publish(profile) => Some(node()?.publish(client, profile)?),
            Call::DropBaseline => Some(node()?.set_baseline(client, None)?),
        };
        Ok(changed.map(date_node))
    }

    fn read(
        &self,
        client: &Client,
        subject: &Subject,
        facts: &Facts,
        limit: Deadline,
    ) -> Result<Option<Dated>> {
        let (origin, now) = (&facts.setup.origin, now());
        Ok(Some(match (subject, &self.from) {
            (Subject::Node, _) => date_node(Node::get(client)?),
            (Subject::Locks, _) => date(client.list(Lock::COLLECTION)?, Fact::Locks),
            (Subject::Upgrades, None) => date(client.list(Upgrade::COLLECTION)?, |all| {
                Fact::Upgrades(self.keeper.see(all))
            }),
            (Subject::Upgrades, Some(from)) => {
                (parse_upgrade(from, &self.read_text(from, limit)?), now)
            }
            (Subject::Pods, _) => date(client.list(&Pod::on(&client.node_name()?))?, Fact::Pods),
            (Subject::Volume(claim), _) => {
                (Fact::Volume(claim.clone(), claim.name_in_use(client)?), now)
            }
            // With no date, a watch always has the last word.
            (Subject::KubeadmConfig, _) => {
                let config = KubeadmConfig::get(client, facts.setup.was_joined_by_kubeadm)?;
                (Fact::KubeadmConfig(config), 0)
            }
            (Subject::Peers(which), _) => date(client.list(&which.query())?, |peers| {
                Fact::Peers(which.clone(), peers)
            }),
            (Subject::Catalog(source), _) => {
                let read = |location: &Location| self.read_text(location, limit);
                (
                    Fact::Catalog(source.clone(), read_catalog(origin, source, read)?.into()),
                    now,
                )
            }
            (Subject::Zone(name), _) => (Fact::Zone(name.clone(), self.host.zone(name)), now),
            (Subject::Progress(upgrade), _) => {
                match ProgressObject::open(client, &self.config.cluster.namespace, upgrade) {
                    Ok(object) => self.reporter.adopt(upgrade.tag, object),
                    Err(error) if Reason::of(&error) == Reason::ProgressConflict => {
                        return Err(error);
                    }
                    // The reporter tries again, and logs what it meets.
                    Err(_) => {}
                }
                return Ok(None);
            }
        }))
    }

    fn read_text(&self, location: &Location, limit: Deadline) -> Result<String> {
        let mut pipes = self.pipes.borrow_mut();
        if let Some((_, text)) = pipes.iter().find(|(its, _)| its == location) {
            return Ok(text.clone());
        }
        let (from, settings) = (location.clone(), self.documents.clone());
        let text = wait::on_thread(
            move || from.read_text(&settings),
            || match limit.has_passed() {
                true => fail!(DownloadFailed, "{location} does not answer"),
                false => Ok(()),
            },
        )?;
        if is_pipe(location) {
            pipes.push((location.clone(), text.clone()));
        }
        Ok(text)
    }
}

pub fn is_pipe(location: &Location) -> bool {
    match location {
        Location::File(path) => path.exists() && !path.is_file(),
        _ => *location == Location::Stdin,
    }
}

pub fn locate(origin: &Origin, source: &CatalogSource) -> Result<Option<Location>> {
    let located = source
        .url
        .as_ref()
        .map(|url| origin.locate(url))
        .transpose();
    located.context("catalog.url").because(Reason::InvalidSpec)
}

pub fn read_catalog(
    origin: &Origin,
    source: &CatalogSource,
    read: impl FnOnce(&Location) -> Result<String>,
) -> Result<Catalog> {
    let catalog = match (&source.inline, locate(origin, source)?) {
        (Some(text), None) => Catalog::parse(text).context("catalog.inline"),
        (None, Some(location)) => {
            Catalog::parse(&read(&location)?).with_context(|| location.to_string())
        }
        _ => fail!(InvalidSpec, "the catalog needs either `inline` or `url`"),
    };
    catalog.inspect(warn_of_flaws)
}

/// A catalog is read again and again, so this says only what is new.
fn warn_of_flaws(catalog: &Catalog) {
    static LAST: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let flaws: Vec<_> = catalog.flaws().take(10).map(String::from).collect();
    let last = std::mem::replace(&mut *wait::locked(&LAST), flaws.clone());
    for flaw in flaws.iter().filter(|flaw| !last.contains(flaw)) {
        log::warn!("passing over an entry of the catalog: {flaw}");
    }
}

pub fn parse_upgrade(from: &Location, text: &str) -> Fact {
    let spec = Spec::from_document(text).map_err(|error| format!("{from}: {error:#}"));
    Fact::Upgrades(vec![Upgrade::of(spec)])
}

/// A `resourceVersion` is a number, which grows with each write.
pub fn date<T, F>(all: Listing<T>, fact: impl FnOnce(Vec<T>) -> F) -> (F, u64) {
    (fact(all.items), all.version.parse().unwrap_or_default())
}

pub fn date_node(node: Node) -> Dated {
    let version = node.version.parse().unwrap_or_default();
    (Fact::Node(node), version)
}

pub fn now() -> u64 {
    clock::uptime().as_micros() as u64
}
