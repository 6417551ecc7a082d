//! The state of the simulated fleet. Each node's pass and slot records have the product's own
//! types.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use super::bugs::{self, Bug};
use super::cluster::{Cluster, Image, Offer, SiteRequest};
use super::common::{TIMEOUT, fingerprint};
use super::pods::{Fate, Workload};
use super::witness::Witness;
use crate::boot::State;
use crate::cluster::{Node, PeerStatus, ProgressPhase};
use crate::fault::Reason;
use crate::host::hooks::HookPoint;
use crate::release::{Tag, Version};
use crate::rollout::examples::factory_pass;
use crate::rollout::{self, Action, Fact, Pass, Setup, Subject, still_holds};
use crate::slot::Slot;

/// Returns the action that `rollout::decide` chooses. That function is pure, so its results are
/// cached.
pub fn decide(pass: &Pass) -> Rc<Action> {
    thread_local!(static KNOWN: RefCell<HashMap<u64, Rc<Action>>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        let entry = known.entry(fingerprint(pass));
        entry
            .or_insert_with(|| rollout::decide(pass).action.into())
            .clone()
    })
}

/// One state of the model. Everywhere in the model, a node is identified by its index in `members`.
#[derive(Clone, Hash)]
pub struct World {
    pub cluster: Cluster,
    pub members: Vec<Rc<Member>>,
    pub witness: Witness,
    /// Whether kubeadm and its preflight checks fail, on every node.
    pub is_kubeadm_broken: bool,
    /// Whether the `pre-reboot` hooks fail, on every node.
    pub do_hooks_refuse: bool,
    /// Whether `Image::Good` has turned out to kill the kubelet. What the site asks for, and the
    /// budgets, then stay in the way for as long as any node runs that image.
    pub is_outage: bool,
    /// The node that had none of the site's pods when all nodes had staged the image, if there was
    /// one.
    pub empty_node: Option<usize>,
    /// Whether no fault or edit has happened yet.
    pub is_undisturbed: bool,
    /// How many more faults and edits may happen.
    pub faults_left: u8,
    /// The node that is in the middle of a stride. No other node takes a step until that has ended.
    pub in_stride: Option<usize>,
    /// Whether the nodes act in strides, which leaves fewer orders of steps to explore. A *stride*
    /// is a series of steps of one node. It ends when the node becomes idle or reboots, or is about
    /// to create a lock or to soak.
    pub takes_strides: bool,
    /// The planted bug, which all nodes have.
    pub bug: Option<Bug>,
}

/// One node's board, and the slotup process on it. Its Node object is in `Cluster::nodes`.
#[derive(Clone)]
pub struct Member {
    /// The true state of the board. The copy in the facts of `pass` may be stale.
    pub board: State,
    pub pass: Pass,
    /// What the node is watching, if it is waiting or has ended its pass.
    pub idle: Option<Idle>,
    /// How often the board has rebooted.
    pub boots: u8,
    /// Whether the kubelet is down, so that the Node is NotReady whichever image the board boots.
    pub is_dead: bool,
    /// Whether slotup is not running, while the kubelet is.
    pub is_stopped: bool,
    /// Whether the running image, which is `Brittle`, `Fading` or `Late`, has begun to fail its
    /// gates.
    pub is_broken: bool,
    /// What the node has last reported for each OSUpgrade, sorted by the OSUpgrade's tag.
    pub statuses: Vec<ReportedStatus>,
    /// The cached hash of this member. Most moves leave a member as it is.
    fingerprint: OnceCell<u64>,
    /// The cached decision for `pass`.
    decision: OnceCell<Rc<Action>>,
}

impl Hash for Member {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let flags = (self.boots, self.is_dead, self.is_stopped, self.is_broken);
        let all = (&self.board, &self.pass, &self.idle, flags, &self.statuses);
        self.fingerprint
            .get_or_init(|| fingerprint(&all))
            .hash(state);
    }
}

/// The fields of a progress object that the summary depends on.
#[derive(Clone, Hash)]
pub struct ReportedStatus {
    pub upgrade: Tag,
    /// The generation of the OSUpgrade that this status is about.
    pub generation: Option<i64>,
    pub phase: ProgressPhase,
    pub reason: Option<Reason>,
    /// The version that the node is to reach in the end.
    pub target: Option<Version>,
    /// The next version on the upgrade path.
    pub next: Option<Version>,
    /// The running version, if the node waits because of a halt. It is left out in other cases,
    /// where it would only multiply the states.
    pub current: Option<Version>,
}

/// The state of an idle node: the `Wait` or `End` action that made it idle, the subjects that it
/// watches, and the generations of the OSUpgrades that it had read by then. The node forgets the
/// watched facts, and reads them afresh in `agent::wake`.
#[derive(Clone)]
pub struct Idle(pub Rc<Action>, pub Vec<Subject>, pub Option<Generations>);

/// The generation of each OSUpgrade.
pub type Generations = Vec<(Tag, i64)>;

impl Hash for Idle {
    /// Leaves out the message of a wait. That may name the nodes that held the locks when the wait
    /// began, which has no effect on what happens next.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.2.hash(state);
        match &*self.0 {
            Action::Wait { cause, on } => (cause.reason, on).hash(state),
            _ => 0.hash(state),
        }
    }
}

impl Member {
    /// Returns the image in `slot`, or `None` if the slot is empty or holds the factory image.
    pub fn image_in(&self, slot: Slot) -> Option<Image> {
        Image::of(self.board.records[slot].as_ref()?.digest?)
    }

    pub fn running(&self) -> Slot {
        self.board.boot.running.unwrap()
    }
}

impl World {
    /// Returns a fleet whose nodes all run the factory image from slot a. A node whose name begins
    /// with `cp` is a control plane.
    pub fn new(names: &[&str], offer: Offer, has_kubeadm: bool) -> Self {
        let pass = factory_pass(Image::Old.version(), boot_id(0), has_kubeadm);
        let old = Image::Old.version().parse().ok();
        let node = |name: &&str| {
            let role = name.starts_with("cp").then(|| {
                (
                    "node-role.kubernetes.io/control-plane".into(),
                    String::new(),
                )
            });
            Rc::new(Node {
                name: name.to_string(),
                labels: role
                    .into_iter()
                    .chain([("name".into(), name.to_string())])
                    .collect(),
                is_ready: true,
                boot: Some(boot_id(0)),
                kubelet: old,
                ..Node::default()
            })
        };
        let member = Member {
            board: pass.facts.board.clone(),
            pass,
            idle: None,
            boots: 0,
            is_dead: false,
            is_stopped: false,
            is_broken: false,
            statuses: Vec::new(),
            fingerprint: OnceCell::new(),
            decision: OnceCell::new(),
        };
        let mut world = Self {
            cluster: Cluster {
                nodes: names.iter().map(node).collect(),
                workload: Workload::Single,
                pods: vec![Rc::default(); names.len()],
                were_pinned_evicted: vec![false; names.len()],
                locks: Rc::default(),
                offers: vec![offer.clone()],
                request: None,
                is_budget_spent: false,
                version: old.filter(|_| has_kubeadm),
                control_planes: names
                    .iter()
                    .map(|name| old.filter(|_| has_kubeadm && name.starts_with("cp")))
                    .collect(),
            },
            members: vec![member.into(); names.len()],
            witness: Witness::new(names.len(), &offer),
            is_kubeadm_broken: false,
            do_hooks_refuse: false,
            is_outage: false,
            empty_node: None,
            is_undisturbed: true,
            faults_left: 0,
            in_stride: None,
            takes_strides: false,
            bug: None,
        };
        for node in 0..names.len() {
            world.cluster.start_pods(node);
            world.restart(node);
        }
        world
    }

    /// Replaces the pods of every node with those of `workload`.
    pub fn with_workload(mut self, workload: Workload) -> Self {
        self.cluster.workload = workload;
        (0..self.members.len()).for_each(|node| self.cluster.start_pods(node));
        self
    }

    /// Gives the node a factory image with the version of `image`, as if it had joined the cluster
    /// from that. The cluster's own version stays as it is.
    pub fn joined_from(mut self, node: usize, image: Image) -> Self {
        let record = self.member(node).board.records[Slot::A].as_mut().unwrap();
        record.version = image.version().parse().ok();
        self.cluster.node_mut(node).kubelet = image.version().parse().ok();
        self.restart(node);
        self
    }

    /// Returns a member so that it can be changed, and clears its cached hash and decision.
    pub fn member(&mut self, node: usize) -> &mut Member {
        let member = Rc::make_mut(&mut self.members[node]);
        (member.fingerprint, member.decision) = Default::default();
        member
    }

    /// Starts a new pass on the node. Of the old pass it keeps only the setup, and which image the
    /// hooks have refused.
    pub fn restart(&mut self, node: usize) {
        let (uptime, member) = (self.uptime(node), self.member(node));
        let mut pass = Pass::new(Setup::clone(&member.pass.facts.setup), member.board.clone());
        (
            pass.facts.is_resident,
            pass.facts.health_timeout,
            pass.facts.uptime,
        ) = (true, TIMEOUT, uptime);
        (pass.facts.has_kubeconfig, pass.facts.refused) = (true, member.pass.facts.refused);
        (member.pass, member.idle) = (pass, None);
    }

    /// Returns the node's uptime. It is past `health.timeout`, so no node waits for its own
    /// kubelet. Once the node has shown a doubt, another `health.timeout` has passed at its next
    /// look.
    pub fn uptime(&self, node: usize) -> Duration {
        let doubts = self.cluster.nodes[node].doubts.iter();
        let since = doubts
            .flat_map(|doubts| doubts.since.values().flatten())
            .min();
        TIMEOUT + Duration::from_secs(since.copied().unwrap_or(0))
    }

    /// Whether the node's `health` hooks fail, apart from the first moments of a trial.
    pub fn do_hooks_fail(&self, node: usize) -> bool {
        let member = &self.members[node];
        member.is_broken
            || member
                .image_in(member.running())
                .is_some_and(Image::fails_its_gates)
    }

    /// Returns the node's progress object for `offer`, as other nodes read it.
    pub fn status_of(&self, node: usize, offer: &Offer) -> Option<PeerStatus> {
        let mut statuses = self.members[node].statuses.iter();
        let reported = statuses.find(|reported| reported.upgrade == offer.upgrade.tag)?;
        Some(PeerStatus {
            node: self.cluster.nodes[node].name.clone(),
            upgrade_uid: offer.upgrade.uid.clone(),
            generation: reported.generation?,
            phase: Some(reported.phase),
            reason: reported
                .reason
                .map(|it| format!("{it:?}"))
                .unwrap_or_default(),
            target: reported.target.clone(),
            next: reported.next.clone(),
            current: reported.current.clone(),
            ..PeerStatus::default()
        })
    }

    /// Returns what the node reads about `subject`, or `None` if the model does not simulate that.
    /// No summary is stored, so every node that has completed an image stays on probation.
    pub fn read(&self, node: usize, subject: &Subject) -> Option<Fact> {
        let fact = match subject {
            Subject::Statuses => {
                let of_offer = |offer| {
                    (0..self.members.len()).filter_map(move |node| self.status_of(node, offer))
                };
                Fact::Statuses(self.cluster.offers.iter().flat_map(of_offer).collect())
            }
            Subject::Hooks(point) => {
                let reason = match point {
                    HookPoint::Health => self.do_hooks_fail(node).then_some(Reason::HookFailed),
                    _ => (self.cluster.request == Some(SiteRequest::Hook))
                        .then_some(Reason::WaitingForHook),
                };
                Fact::Hooks(*point, reason.map_or(Ok(()), |it| Err(it.cause("no"))))
            }
            _ => self.cluster.read(node, subject)?,
        };
        Some(self.as_read(node, fact))
    }

    /// Updates the status of the Node, as its kubelet does some time after a boot. If the kubelet
    /// is down, the Node becomes NotReady.
    pub fn report_kubelet(&mut self, node: usize) {
        let member = &self.members[node];
        let (is_ready, boot) = (!member.is_dead, Some(member.board.boot.id));
        let kubelet = member
            .board
            .running_version()
            .and_then(|version| version.kubernetes());
        let object = &self.cluster.nodes[node];
        if object.is_ready != is_ready || is_ready && object.boot != boot {
            let object = self.cluster.node_mut(node);
            (object.is_ready, object.boot, object.kubelet) = (is_ready, boot, kubelet);
        }
    }

    /// Starts the pod that the node has received from another's drain, if it has one.
    pub fn start_received_pod(&mut self, node: usize) {
        let (member, cluster) = (&self.members[node], &mut self.cluster);
        let lacks_database = cluster.workload == Workload::Dependent
            && cluster.nodes.iter().any(|it| it.is_cordoned);
        let fate = match member.image_in(member.running()) {
            Some(Image::Refusing) => Fate::IsRefused,
            image if lacks_database || image == Some(Image::Toxic) => Fate::Crashes,
            _ => Fate::Runs,
        };
        Rc::make_mut(&mut cluster.pods[node]).start_received(fate);
    }

    /// Returns `fact` as the node reads it, which differs if a bug is planted.
    pub fn as_read(&self, node: usize, fact: Fact) -> Fact {
        let has_rebooted = self.members.iter().any(|it| it.boots > 0);
        bugs::as_read(self.bug, &self.cluster, node, has_rebooted, fact)
    }

    /// Returns the action that the node has decided on, unless it is idle.
    pub fn pending(&self, node: usize) -> Option<Rc<Action>> {
        let member = &self.members[node];
        member
            .idle
            .is_none()
            .then(|| member.decision.get_or_init(|| decide(&member.pass)).clone())
    }

    /// Whether the board has changed since the node decided on `action`, so that the real agent
    /// would cancel that action.
    pub fn is_overtaken(&self, node: usize, action: &Action) -> bool {
        let member = &self.members[node];
        member.board != member.pass.facts.board && {
            let mut now = member.pass.clone();
            now.facts.board = member.board.clone();
            !still_holds(&now, action)
        }
    }
}

/// Returns the boot ID of a board that has rebooted `number` times.
pub fn boot_id(number: u8) -> Tag {
    number.to_string().parse().unwrap()
}
