//! All that a decision rests on, apart from what each phase remembers for itself.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::fact::{Fact, Known, Subject, Unknown};
use super::findings::Findings;
use super::records;
use super::setbacks::Setbacks;
use crate::boot::{Record, Requester, State};
use crate::cluster::{Claim, Lock, Node, Peer, PeerStatus, Peers, Pod, Upgrade};
use crate::fault::Cause;
use crate::health::PodClock;
use crate::host::hooks::HookPoint;
use crate::kubeadm::KubeadmConfig;
use crate::release::{BoardNames, Catalog, CatalogSource, Labels, Tag, WaitFor, Zone};
use crate::slot::Slot;
use crate::source::UpgradeOrigin;

/// The facts that hold for a whole pass.
#[derive(Clone, Hash)]
pub struct Setup {
    pub origin: UpgradeOrigin,
    pub board_names: BoardNames,
    /// The running image has the kubeadm program.
    pub has_kubeadm: bool,
    /// The board has programs or files of Kubernetes, whether or not it follows a cluster.
    pub has_kubernetes: bool,
    /// kubeadm has joined this node to its cluster, so that cluster has to have a kubeadm-config.
    pub was_joined_by_kubeadm: bool,
    /// This is false under `run --no-reboot`.
    pub may_reboot: bool,
}

/// What the node knows of its board and of the cluster.
#[derive(Clone, Hash)]
pub struct Facts {
    pub setup: Arc<Setup>,
    /// The slot records, and which slots run and boot next.
    pub board: State,
    /// The time since 1970 by the apiserver's clock or, until that has answered, by the board's. It
    /// is `None` if that clock has not been set.
    pub now: Option<Duration>,
    pub uptime: Duration,
    pub pod_clock: PodClock,
    /// The value of `health.timeout`.
    pub health_timeout: Duration,
    /// `run` was given `--watch`, so the node can go on looking after an image that it has
    /// completed.
    pub is_resident: bool,
    pub has_kubeconfig: bool,
    /// A person is running `slotup install`.
    pub is_installing: bool,
    /// A tag of the image and the `retryNonce` that the `pre-reboot` hooks last refused in this
    /// boot.
    pub refused: Option<Tag>,
    pub findings: Findings,
    pub setbacks: Setbacks,
    /// The answers to earlier reads that are not stale yet.
    cache: Vec<Arc<Fact>>,
}

/// Returns the value in the first cached fact that matches, or else asks for `subject` to be read.
macro_rules! look_up {
    ($facts:ident, $subject:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        $facts.cached().find_map(|fact| match fact {
            $pattern $(if $guard)? => Some($value),
            _ => None,
        }).ok_or_else(|| Unknown::Unread($subject))
    };
}

impl Facts {
    pub(super) fn new(setup: Setup, board: State) -> Self {
        Self {
            setup: setup.into(),
            board,
            now: None,
            uptime: Duration::ZERO,
            pod_clock: PodClock {
                now: SystemTime::UNIX_EPOCH,
                min_uptime: Duration::ZERO,
            },
            health_timeout: Duration::ZERO,
            is_resident: false,
            has_kubeconfig: false,
            is_installing: false,
            refused: None,
            findings: Findings::default(),
            setbacks: Setbacks::default(),
            cache: Vec::new(),
        }
    }

    /// Returns the node's own Node.
    pub fn node(&self) -> Known<&Node> {
        look_up!(self, Subject::Node, Fact::Node(node) => node)
    }

    /// Returns the labels by which an OSUpgrade selects this board, which need not be in a cluster.
    pub fn labels(&self) -> Known<Labels> {
        Ok(match &self.setup.origin {
            UpgradeOrigin::Cluster => self.node()?.labels.clone(),
            UpgradeOrigin::Document { host_name, .. } => {
                [("kubernetes.io/hostname".into(), host_name.clone())].into()
            }
        })
    }

    /// Returns the locks of all nodes, sorted by name.
    pub fn locks(&self) -> Known<&[Lock]> {
        look_up!(self, Subject::Locks, Fact::Locks(locks) => &locks[..])
    }

    /// Returns the locks that this node holds, including those that have failed.
    pub fn own_locks(&self) -> Known<Vec<&Lock>> {
        let me = &self.node()?.name;
        let locks = self.locks()?.iter();
        Ok(locks.filter(|lock| lock.spec.node_name == *me).collect())
    }

    /// Returns the OSUpgrades that are not being deleted, the oldest first.
    pub fn upgrades(&self) -> Known<&[Upgrade]> {
        look_up!(self, Subject::Upgrades, Fact::Upgrades(all, _) => &all[..])
    }

    /// Returns the OSUpgrade of `lock`, unless that is gone or has another `retryNonce` by now.
    pub(super) fn upgrade_of(&self, lock: &Lock) -> Known<Option<&Upgrade>> {
        // A stored lock may lack the annotation. The nonce is then only in its holder's slot
        // record.
        let is_own = self.node()?.name == lock.spec.node_name;
        let slot = records::slot_of(&self.board, lock).filter(|_| is_own);
        let record = slot.and_then(|slot| self.board.records[slot].as_ref());
        let nonce = lock.nonce.or(record.and_then(|record| record.nonce));
        let mut upgrades = self.upgrades()?.iter();
        Ok(upgrades.find(|it| it.is_same_attempt(&lock.spec.upgrade_uid, nonce)))
    }

    /// Whether the summary of `upgrade` says that no node has yet to go.
    pub(super) fn is_finished(&self, upgrade: &Upgrade) -> Known<bool> {
        look_up!(self, Subject::Upgrades, Fact::Upgrades(_, finished) => finished.contains(&upgrade.tag))
    }

    /// Returns what the other nodes have reported about the present spec of `upgrade`.
    pub(super) fn statuses(&self, upgrade: &Upgrade) -> Known<Vec<&PeerStatus>> {
        let me = &self.node()?.name;
        let all = look_up!(self, Subject::Statuses, Fact::Statuses(all) => all)?.iter();
        let is_current = |it: &&PeerStatus| {
            (&it.upgrade_uid, it.generation) == (&upgrade.uid, upgrade.generation)
        };
        Ok(all.filter(is_current).filter(|it| it.node != *me).collect())
    }

    pub(super) fn objects(&self, item: &WaitFor) -> Known<&Result<(), String>> {
        let subject = || Subject::Objects(item.clone());
        look_up!(self, subject(), Fact::Objects(its, health) if its == item => health)
    }

    pub(super) fn hooks(&self, point: HookPoint) -> Known<&Result<(), Cause>> {
        look_up!(self, Subject::Hooks(point), Fact::Hooks(its, answer) if *its == point => answer)
    }

    pub(super) fn catalog(&self, source: &CatalogSource) -> Known<&Catalog> {
        let subject = || Subject::Catalog(source.clone());
        look_up!(self, subject(), Fact::Catalog(its, catalog) if its == source => &**catalog)
    }

    pub(super) fn peers(&self, which: &Peers) -> Known<&[Peer]> {
        let subject = || Subject::Peers(which.clone());
        look_up!(self, subject(), Fact::Peers(its, peers) if its == which => &peers[..])
    }

    /// Returns the pods on this node.
    pub(super) fn pods(&self) -> Known<&[Pod]> {
        look_up!(self, Subject::Pods, Fact::Pods(pods) => &pods[..])
    }

    /// Returns the name that a claim's volume has in `volumesInUse`, if it is ever listed there.
    pub(super) fn claimed_volume(&self, claim: &Claim) -> Known<Option<&String>> {
        let subject = || Subject::Volume(claim.clone());
        look_up!(self, subject(), Fact::Volume(its, name) if its == claim => name.as_ref())
    }

    pub fn kubeadm_config(&self) -> Known<Option<&KubeadmConfig>> {
        look_up!(self, Subject::KubeadmConfig, Fact::KubeadmConfig(config) => config.as_ref())
    }

    pub(super) fn zone(&self, name: &str) -> Known<&Zone> {
        look_up!(self, Subject::Zone(name.into()), Fact::Zone(its, zone) if its == name => zone)
    }

    /// Returns the facts that have been read and are not stale.
    pub fn cached(&self) -> impl Iterator<Item = &Fact> {
        self.cache.iter().map(|fact| &**fact)
    }

    /// Whether `subject` has been read, and the answer is not stale.
    pub(super) fn is_cached(&self, subject: &Subject) -> bool {
        self.cached().any(|fact| fact.answers(subject))
    }

    /// Returns the cached catalogs that came from a URL, and so can change without an OSUpgrade.
    pub fn remote_catalogs(&self) -> impl Iterator<Item = &Fact> {
        let is_remote = |fact: &&Fact| matches!(fact, Fact::Catalog(at, _) if at.url.is_some());
        self.cached().filter(is_remote)
    }

    /// Caches `fact` in place of the last answer about its subject.
    pub fn learn(&mut self, mut fact: Fact) {
        if let Fact::Upgrades(all, _) = &mut fact {
            all.retain(|upgrade| !upgrade.is_deleted);
            all.sort_unstable_by(|a, b| (&a.created, &a.name).cmp(&(&b.created, &b.name)));
        }
        let subject = fact.subject();
        match self.cache.iter_mut().find(|old| old.answers(&subject)) {
            Some(old) => *old = fact.into(),
            None => self.cache.push(fact.into()),
        }
    }

    /// Removes the stale facts from the cache, so that they are read again if a rule needs them.
    pub fn forget(&mut self, is_stale: impl Fn(&Fact) -> bool) {
        self.cache.retain(|fact| !is_stale(fact));
    }

    pub fn has_same_board_and_upgrades(&self, other: &Self) -> bool {
        self.board == other.board && self.upgrades().ok() == other.upgrades().ok()
    }

    /// Returns the running slot. On a rescue system, where no phase acts on a slot, it returns `a`.
    pub fn running(&self) -> Slot {
        self.board.boot.running.unwrap_or(Slot::A)
    }

    pub fn spare(&self) -> Slot {
        self.running().other()
    }

    /// Whether the OSUpgrade comes from a cluster. Only then does the node take locks, drain,
    /// label itself and run kubeadm.
    pub fn follows_cluster(&self) -> bool {
        matches!(self.setup.origin, UpgradeOrigin::Cluster)
    }

    /// Whether the node is to follow a cluster, but has not joined one yet.
    pub(super) fn lacks_kubeconfig(&self) -> bool {
        self.follows_cluster() && !self.has_kubeconfig
    }

    /// Whether the node is between the arming and the end of an update, or does not work after one.
    pub fn is_down(&self) -> bool {
        self.board.is_down_for_update()
            || self.findings.problem().is_some()
            || matches!(self.condemning_lock(), Ok(Some(_)))
    }

    /// Returns the lock by which this node has halted the very image that a rollout has given it,
    /// and that lock's OSUpgrade. A new `retryNonce` gives the image another chance.
    pub(super) fn condemning_lock(&self) -> Known<Option<(&Lock, &Upgrade)>> {
        let is_by_cluster = |record: &&Record| record.by == Some(Requester::Cluster);
        let record = records::kept_record(&self.board).filter(is_by_cluster);
        let Some(record) = record.filter(|_| self.follows_cluster()) else {
            return Ok(None);
        };
        for lock in self.own_locks()? {
            if lock.spec.failed
                && records::is_for(lock, record)
                && let Some(upgrade) = self.upgrade_of(lock)?
            {
                return Ok(Some((lock, upgrade)));
            }
        }
        Ok(None)
    }

    /// Whether this pass has failed.
    pub fn has_failed(&self) -> bool {
        self.setbacks.failure.is_some()
    }
}
