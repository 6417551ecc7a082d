//! Makes the requests that `rollout` asks for.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;

use crate::board::Board;
use crate::cluster::{
    Client, Doubts, Listing, Lock, Node, PeerStatus, Pod, ProgressObject, Reporter, Resource,
    Upgrade, UpgradeWithSummary,
};
use crate::config::{Config, DownloadSettings};
use crate::fault::{Reason, fail};
use crate::host::clock;
use crate::host::hooks::HookPoint;
use crate::kubeadm::KubeadmConfig;
use crate::release::WaitFor;
use crate::rollout::{Call, Fact, Facts, Subject};
use crate::source::{Location, read_catalog, read_spec};
use crate::status::SummaryWriter;
use crate::status::election::Observation;
use crate::wait::{self, Deadline, Task};

/// A fact with a number that is greater for each later fact about the same subject. The number
/// tells whether a watch is behind a direct read.
#[derive(Clone)]
pub struct Versioned {
    pub fact: Fact,
    pub version: u64,
}

impl Versioned {
    /// The number of objects from the apiserver is their `resourceVersion`, which grows with each
    /// write.
    pub fn of_listing<T>(all: Listing<T>, fact: impl FnOnce(Vec<T>) -> Fact) -> Self {
        let (fact, version) = (fact(all.items), all.version.parse().unwrap_or_default());
        Self { fact, version }
    }

    pub fn of_node(node: Node) -> Self {
        let version = node.resource_version.parse().unwrap_or_default();
        let fact = Fact::Node(node);
        Self { fact, version }
    }

    /// The number of any other fact is the uptime at which its read began.
    pub fn read_at(uptime: Duration, fact: Fact) -> Self {
        let version = uptime.as_micros() as u64;
        Self { fact, version }
    }
}

/// Where facts come from and requests go to, for as long as `run` lasts.
pub struct Remote {
    pub client: Client,
    pub reporter: Arc<Reporter>,
    pub writer: SummaryWriter,
    pub config: Config,
    /// The board as it was when `run` began. Whoever needs its devices opens it again.
    pub board: Board,
    /// The document that `run --from` names, if it names one.
    pub from: Option<Location>,
    /// The settings for fetching a catalog or an OSUpgrade.
    documents: DownloadSettings,
    /// The text that has come through each pipe, since a pipe can be read only once.
    pipes: RefCell<Vec<(Location, String)>>,
}

impl Remote {
    /// `wait` is the value of `--wait`, which also limits the download of a document.
    pub fn new(
        client: Client,
        board: &Board,
        writer: SummaryWriter,
        from: Option<Location>,
        wait: Option<Duration>,
    ) -> Self {
        let (config, listener) = (&board.config, writer.clone());
        let mut documents = config.download.clone();
        documents.give_up_after.0 = documents.give_up_after.0.min(wait.unwrap_or(Duration::MAX));
        let on_change = move |upgrade| listener.observe(Observation::Reported(upgrade));
        let reporter = Reporter::spawn(client.clone(), config.cluster.namespace.clone(), on_change);
        Self {
            reporter: reporter.into(),
            writer,
            client,
            config: config.clone(),
            board: board.reopen(),
            from,
            documents,
            pipes: RefCell::default(),
        }
    }

    /// Makes one call, and returns the fact that its answer holds, if it holds one.
    pub fn call(
        &self,
        call: &Call,
        facts: &Facts,
        deadline: Deadline,
    ) -> Result<Option<Versioned>> {
        let client = &self.client.until(deadline);
        let node = || facts.node().ok().context("the Node has not been read");
        let changed_node = match call {
            Call::Read(subject) => return self.read(subject, facts, deadline),
            Call::StoreLock(lock) => {
                let mut upgrades = facts.upgrades().unwrap_or_default().iter();
                let upgrade = upgrades.find(|upgrade| upgrade.uid == lock.spec.upgrade_uid);
                if !lock.store(client, node()?, upgrade)? {
                    // Another node was first, so the locks are not what this node has read.
                    return self.read(&Subject::Locks, facts, deadline);
                } else if lock.spec.failed {
                    info!("the lock {} halts {}", lock.name, lock.spec.version);
                } else if lock.uid.is_none() {
                    info!("took the lock {}", lock.name);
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
            Call::DropBaseline => Some(node()?.drop_baseline(client)?),
            Call::Doubt(doubts) => {
                let had_any = node()?.doubts.as_deref().is_some_and(Doubts::has_any);
                match (had_any, doubts.as_deref().is_some_and(Doubts::has_any)) {
                    (false, true) => info!(
                        "other nodes have to wait until all gates pass here, and all new pods run"
                    ),
                    (true, false) => info!("other nodes no longer have to wait for this one"),
                    _ => {}
                }
                Some(node()?.set_doubts(client, doubts.as_deref())?)
            }
        };
        Ok(changed_node.map(Versioned::of_node))
    }

    fn read(
        &self,
        subject: &Subject,
        facts: &Facts,
        deadline: Deadline,
    ) -> Result<Option<Versioned>> {
        let (client, began) = (&self.client.until(deadline), clock::uptime());
        let read_text = |location: &Location| self.read_text(location, deadline);
        let read_now = |fact| Versioned::read_at(began, fact);
        Ok(Some(match (subject, &self.from) {
            (Subject::Node, _) => Versioned::of_node(Node::get(client)?),
            (Subject::Locks, _) => {
                Versioned::of_listing(client.list(Lock::COLLECTION)?, Fact::Locks)
            }
            (Subject::Upgrades, None) => {
                Versioned::of_listing(client.list(Upgrade::COLLECTION)?, |all| {
                    upgrades_fact(&self.writer, all)
                })
            }
            (Subject::Upgrades, Some(from)) => read_now(upgrades_in(from, &read_text(from)?)),
            (Subject::Catalog(source), _) => {
                let catalog = read_catalog(&facts.setup.origin, source, read_text)?;
                read_now(Fact::Catalog(source.clone(), catalog.into()))
            }
            (Subject::Peers(which), _) => {
                Versioned::of_listing(client.list(&which.query())?, |peers| {
                    Fact::Peers(which.clone(), peers)
                })
            }
            (Subject::Statuses, _) => {
                let path = PeerStatus::all_in(&self.config.cluster.namespace);
                Versioned::of_listing(client.list(&path)?, Fact::Statuses)
            }
            (Subject::Objects(item), _) => read_now(check_objects(client, item, &mut None)),
            (Subject::Hooks(point), _) => read_now(ask_hooks(&self.board.reopen(), *point)?),
            (Subject::Pods, _) => Versioned::of_listing(
                client.list(&Pod::path_on_node(&client.node_name()?))?,
                Fact::Pods,
            ),
            (Subject::Volume(claim), _) => {
                read_now(Fact::Volume(claim.clone(), claim.name_in_use(client)?))
            }
            (Subject::KubeadmConfig, _) => {
                let config = KubeadmConfig::get(client, facts.setup.was_joined_by_kubeadm)?;
                // This read yields no `resourceVersion`, so whatever a watch sends counts as later.
                Versioned::read_at(Duration::ZERO, Fact::KubeadmConfig(config))
            }
            (Subject::Zone(name), _) => {
                read_now(Fact::Zone(name.clone(), self.board.host.zone(name)))
            }
            (Subject::Progress(upgrade), _) => {
                return self.open_progress(client, upgrade).map(|()| None);
            }
        }))
    }

    /// Fails only if the object belongs to another node or OSUpgrade. After any other error the
    /// reporter tries again, and logs what it meets.
    fn open_progress(&self, client: &Client, upgrade: &Upgrade) -> Result<()> {
        match ProgressObject::open(client, &self.config.cluster.namespace, upgrade) {
            Ok(object) => self.reporter.adopt(upgrade.tag, object),
            Err(error) if Reason::of(&error) == Reason::ProgressConflict => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    fn read_text(&self, location: &Location, deadline: Deadline) -> Result<String> {
        let mut pipes = self.pipes.borrow_mut();
        if let Some((_, text)) = pipes.iter().find(|(its, _)| its == location) {
            return Ok(text.clone());
        }
        let (from, settings) = (location.clone(), self.documents.clone());
        let download = Task::spawn(move || from.read_text(&settings));
        let Some(text) = download.wait(deadline.left())?.transpose()? else {
            fail!(DownloadFailed, "{location} does not answer");
        };
        if location.is_pipe() {
            pipes.push((location.clone(), text.clone()));
        }
        Ok(text)
    }
}

/// Returns the one OSUpgrade in the `text` of the document at `from`.
pub fn upgrades_in(from: &Location, text: &str) -> Fact {
    Fact::Upgrades(vec![Upgrade::of(read_spec(from, text))], Vec::new())
}

/// Returns the fact that `all` OSUpgrades amount to, and passes their summaries on to the `writer`.
pub fn upgrades_fact(writer: &SummaryWriter, all: Vec<UpgradeWithSummary>) -> Fact {
    let finished = all.iter().filter(|one| one.is_finished());
    let finished = finished.map(|one| one.upgrade.tag).collect();
    Fact::Upgrades(writer.observe_upgrades(all), finished)
}

/// Reads the objects of `item`. Any error means that they do not count as healthy. `resource` keeps
/// where they are served, for the next call.
pub fn check_objects(client: &Client, item: &WaitFor, resource: &mut Option<Resource>) -> Fact {
    let known = resource
        .take()
        .map_or_else(|| Resource::of(client, item), Ok);
    let checked = known.and_then(|known| resource.insert(known).check(client, item));
    Fact::Objects(item.clone(), checked.map_err(|error| format!("{error:#}")))
}

/// Runs the `health` hooks for the running image, or those of another `point` for the staged one.
pub fn ask_hooks(board: &Board, point: HookPoint) -> Result<Fact> {
    let (state, running) = (board.store.read()?, board.layout.running()?);
    let running = running.context("neither slot is running")?;
    let slot = if point == HookPoint::Health {
        running
    } else {
        running.other()
    };
    let answer = board.hooks.run(point, slot, state.records[slot].as_ref());
    wait::check_cancelled()?;
    Ok(Fact::Hooks(point, answer.map_err(Into::into)))
}
