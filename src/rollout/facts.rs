//! All that a decision rests on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::action::{Action, Next, Rest, Subject};
use super::{drain, target};
use crate::boot::{State, Why};
use crate::cluster::{Claim, KubeadmConfig, Lock, Node, Peer, Peers, Pod, Upgrade};
use crate::fault::Cause;
use crate::image::Verified;
use crate::release::{BoardNames, Catalog, CatalogSource, Kubernetes, Tag, Zone};
use crate::slot::Slot;

/// What holds for a whole pass.
#[derive(Clone, Hash)]
pub struct Setup {
    pub origin: Origin,
    pub board_names: BoardNames,
    pub has_kubeadm: bool,
    /// So its cluster has to have a kubeadm-config.
    pub was_joined_by_kubeadm: bool,
    pub may_reboot: bool,
}

#[derive(Clone, Hash)]
pub enum Origin {
    Cluster,
    /// `--from`. It has a path unless it came over the network.
    Document {
        path: Option<PathBuf>,
        host_name: String,
    },
}

#[derive(Clone, Hash)]
pub struct Facts {
    pub setup: Arc<Setup>,
    pub board: State,
    /// Since 1970, unless the clock is unset.
    pub now: Option<Duration>,
    pub uptime: Duration,
    /// The boot is younger than `health.timeout`, so its kubelet may be yet to come.
    pub is_starting: bool,
    pub has_kubeconfig: bool,
    /// A person runs `slotup install`.
    pub is_installing: bool,
    /// The attempt that the `pre-reboot` hooks last refused, in this boot.
    pub refused: Option<Tag>,
    pub(super) memory: Memory,
    read: Vec<Arc<Fact>>,
}

/// The answer to a read.
#[derive(Clone, PartialEq, Hash)]
pub enum Fact {
    Node(Node),
    Locks(Vec<Lock>),
    Upgrades(Vec<Upgrade>),
    Catalog(CatalogSource, Arc<Catalog>),
    Peers(Peers, Vec<Peer>),
    Pods(Vec<Pod>),
    /// The name that the claim's volume has in `volumesInUse`, if it is ever listed there.
    Volume(Claim, Option<String>),
    KubeadmConfig(Option<KubeadmConfig>),
    Zone(String, Zone),
}

/// What this pass has done. A crash loses it, so safety never rests on it.
#[derive(Clone, Default, Hash)]
pub struct Memory {
    /// The OSUpgrade whose progress object is open.
    pub progress: Option<Tag>,
    pub pulled: Option<Kubernetes>,
    pub verified: Option<Verified>,
    pub drain: drain::Progress,
    pub has_baseline: bool,
    /// kubeadm would upgrade the running image's Kubernetes.
    pub is_preflighted: bool,
    pub have_hooks_passed: bool,
    /// Nothing but reads has happened since [`Action::Recheck`].
    pub is_rechecked: bool,
    pub is_announced: bool,
    pub has_rebooted: bool,
    pub verdict: Option<Result<(), (Why, String)>>,
    /// How a trial or a fallback ended.
    pub news: Option<Rest>,
    pub owes_hooks: bool,
    pub kubeadm: Option<Result<(), Cause>>,
    /// Whether the node has worked since it was last changed.
    pub evidence: Option<Result<(), Cause>>,
    pub has_soaked: bool,
    /// The node has asked for a lock or a cordon, whatever the answer.
    pub may_hold: bool,
    /// On the apiserver, for this pass.
    pub has_given_up: bool,
    /// The cordon and the locks in words, as they were last known.
    pub held: Vec<String>,
    /// An OSUpgrade has changed during the rest, so each status is about an earlier spec.
    pub is_outdated: bool,
    pub cannot_publish: bool,
    /// Catalogs that a halt depends on, and that did not answer.
    pub unreadable: Vec<CatalogSource>,
    pub repeats: BTreeMap<&'static str, u8>,
    pub failure: Option<Cause>,
}

impl Memory {
    /// What keeps the node from coming up on a confirmed image.
    pub fn trouble(&self) -> Option<&Cause> {
        let outcomes = [&self.kubeadm, &self.evidence];
        outcomes
            .into_iter()
            .flatten()
            .find_map(|outcome| outcome.as_ref().err())
    }
}

impl Fact {
    fn answers(&self, subject: &Subject) -> bool {
        match (self, subject) {
            (Self::Node(_), Subject::Node)
            | (Self::Locks(_), Subject::Locks)
            | (Self::Upgrades(_), Subject::Upgrades)
            | (Self::KubeadmConfig(_), Subject::KubeadmConfig)
            | (Self::Pods(_), Subject::Pods) => true,
            (Self::Catalog(a, _), Subject::Catalog(b)) => a == b,
            (Self::Peers(a, _), Subject::Peers(b)) => a == b,
            (Self::Volume(a, _), Subject::Volume(b)) => a == b,
            (Self::Zone(a, _), Subject::Zone(b)) => a == b,
            _ => false,
        }
    }

    pub fn subject(&self) -> Subject {
        match self {
            Self::Node(_) => Subject::Node,
            Self::Locks(_) => Subject::Locks,
            Self::Upgrades(_) => Subject::Upgrades,
            Self::Catalog(source, _) => Subject::Catalog(source.clone()),
            Self::Peers(which, _) => Subject::Peers(which.clone()),
            Self::Pods(_) => Subject::Pods,
            Self::Volume(claim, _) => Subject::Volume(claim.clone()),
            Self::KubeadmConfig(_) => Subject::KubeadmConfig,
            Self::Zone(name, _) => Subject::Zone(name.clone()),
        }
    }
}

/// The fact that matches, or else the action that reads `subject`.
macro_rules! look_up {
    ($facts:ident, $subject:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        $facts.read.iter().find_map(|fact| match &**fact {
            $pattern $(if $guard)? => Some($value),
            _ => None,
        }).ok_or_else(|| Action::read($subject))
    };
}

impl Facts {
    pub fn new(setup: Setup, board: State) -> Self {
        Self {
            setup: setup.into(),
            board,
            now: None,
            uptime: Duration::ZERO,
            is_starting: false,
            has_kubeconfig: false,
            is_installing: false,
            refused: None,
            memory: Memory::default(),
            read: Vec::new(),
        }
    }

    pub fn node(&self) -> Next<&Node> {
        look_up!(self, Subject::Node, Fact::Node(node) => node)
    }

    pub(super) fn locks(&self) -> Next<&[Lock]> {
        look_up!(self, Subject::Locks, Fact::Locks(locks) => &locks[..])
    }

    pub fn upgrades(&self) -> Next<&[Upgrade]> {
        look_up!(self, Subject::Upgrades, Fact::Upgrades(all) => &all[..])
    }

    pub(super) fn catalog(&self, source: &CatalogSource) -> Next<&Catalog> {
        let subject = || Subject::Catalog(source.clone());
        look_up!(self, subject(), Fact::Catalog(its, catalog) if its == source => &**catalog)
    }

    pub(super) fn peers(&self, which: &Peers) -> Next<&[Peer]> {
        let subject = || Subject::Peers(which.clone());
        look_up!(self, subject(), Fact::Peers(its, peers) if its == which => &peers[..])
    }

    pub(super) fn pods(&self) -> Next<&[Pod]> {
        look_up!(self, Subject::Pods, Fact::Pods(pods) => &pods[..])
    }

    pub(super) fn claimed_volume(&self, claim: &Claim) -> Next<Option<&String>> {
        let subject = || Subject::Volume(claim.clone());
        look_up!(self, subject(), Fact::Volume(its, name) if its == claim => name.as_ref())
    }

    pub fn kubeadm_config(&self) -> Next<Option<&KubeadmConfig>> {
        look_up!(self, Subject::KubeadmConfig, Fact::KubeadmConfig(config) => config.as_ref())
    }

    pub(super) fn zone(&self, name: &str) -> Next<&Zone> {
        look_up!(self, Subject::Zone(name.into()), Fact::Zone(its, zone) if its == name => zone)
    }

    pub(super) fn own_locks(&self) -> Next<Vec<&Lock>> {
        let me = &self.node()?.name;
        let locks = self.locks()?.iter();
        Ok(locks.filter(|lock| lock.spec.node_name == *me).collect())
    }

    pub(super) fn catalog_urls(&self) -> impl Iterator<Item = Subject> {
        let is_url =
            |fact: &&Arc<Fact>| matches!(&***fact, Fact::Catalog(at, _) if at.url.is_some());
        self.read.iter().filter(is_url).map(|fact| fact.subject())
    }

    pub(super) fn knows(&self, subject: &Subject) -> bool {
        self.read.iter().any(|fact| fact.answers(subject))
    }

    pub fn learn(&mut self, mut fact: Fact) {
        if let Fact::Upgrades(all) = &mut fact {
            all.retain(|upgrade| !upgrade.is_deleted);
            all.sort_unstable_by(|a, b| (&a.created, &a.name).cmp(&(&b.created, &b.name)));
        }
        let subject = fact.subject();
        match self.read.iter_mut().find(|old| old.answers(&subject)) {
            Some(old) => *old = fact.into(),
            None => self.read.push(fact.into()),
        }
    }

    pub(super) fn forget(&mut self, is_stale: impl Fn(&Fact) -> bool) {
        self.read.retain(|fact| !is_stale(fact));
    }

    /// Takes in what has changed during `action`. A pass that has ended is worth another
    /// if the board has changed, or the OSUpgrades, or which of them counts.
    pub fn notice(&mut self, action: &Action, board: Option<State>, news: Vec<Fact>) {
        let before = self.clone();
        self.board = board.unwrap_or_else(|| self.board.clone());
        news.into_iter().for_each(|fact| self.learn(fact));
        let is_edited = self.upgrades().ok() != before.upgrades().ok();
        if is_edited {
            self.forget(|fact| matches!(fact, Fact::Catalog(..)));
        }
        let tag = |facts| {
            Some(
                target::newest_selecting(facts, &target::labels(facts).ok()?)
                    .ok()??
                    .tag,
            )
        };
        // News from the cluster is no reason to ask for the same reboot again.
        let is_worth_a_retry = self.has_failed() && (is_edited || tag(self) != tag(&before));
        if matches!(action, Action::Rest(_)) && (is_worth_a_retry || self.board != before.board) {
            self.memory = Memory::default();
        }
        self.memory.is_outdated |=
            is_edited && matches!(action, Action::Rest(_)) && !self.has_rebooted();
    }

    pub fn has_same_board_and_upgrades(&self, other: &Self) -> bool {
        self.board == other.board && self.upgrades().ok() == other.upgrades().ok()
    }

    pub fn running(&self) -> Slot {
        self.board.boot.running.unwrap_or(Slot::A)
    }

    pub fn spare(&self) -> Slot {
        self.running().other()
    }

    /// Whether the node takes and gives back locks, and labels itself.
    pub(super) fn takes_turns(&self) -> bool {
        matches!(self.setup.origin, Origin::Cluster)
    }

    pub(super) fn awaits_kubeconfig(&self) -> bool {
        matches!(self.setup.origin, Origin::Cluster) && !self.has_kubeconfig
    }

    pub(super) fn may_hold_something(&self) -> bool {
        self.memory.may_hold || self.own_locks().is_ok()
    }

    pub fn has_failed(&self) -> bool {
        self.memory.failure.is_some()
    }

    pub fn has_rebooted(&self) -> bool {
        self.memory.has_rebooted
    }

    /// Whether the apiserver went away before the node had given everything back.
    pub fn has_left_something(&self) -> bool {
        self.has_failed()
            && self.has_given_up()
            && !self.memory.held.is_empty()
            && !self.board.is_down_for_update()
    }

    pub fn has_given_up(&self) -> bool {
        self.memory.has_given_up
    }

    /// While it is, nobody else may write the spare slot.
    pub fn is_verified(&self) -> bool {
        self.memory.verified.is_some()
    }
}
