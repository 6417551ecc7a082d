//! The state of a fleet in miniature. Each node's pass and slot records are the real ones.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use super::bugs::{self, Bug};
use super::cluster::{Cluster, Image, Offer};
use super::common::fingerprint;
use super::pods::Workload;
use super::witness::Witness;
use crate::boot::{Boot, Record, SlotState, State};
use crate::cluster::{Node, ProgressPhase};
use crate::fault::Reason;
use crate::host::OsRelease;
use crate::release::{Tag, Version};
use crate::rollout::{self, Action, Fact, Pass, Setup, Subject, still_holds};
use crate::slot::{PerSlot, Slot};
use crate::source::UpgradeOrigin;

/// Returns the real decision. That is pure, so the model remembers it for each pass.
pub fn decide(pass: &Pass) -> Rc<Action> {
    thread_local!(static KNOWN: RefCell<HashMap<u64, Rc<Action>>> = RefCell::default());
    KNOWN.with_borrow_mut(|known| {
        let entry = known.entry(fingerprint(pass));
        entry
            .or_insert_with(|| rollout::decide(pass).action.into())
            .clone()
    })
}

#[derive(Clone, Hash)]
pub struct World {
    pub cluster: Cluster,
    pub members: Vec<Rc<Member>>,
    pub witness: Witness,
    pub is_kubeadm_broken: bool,
    pub do_hooks_refuse: bool,
    pub faults_left: u8,
    /// No other node acts until this one waits, reboots or reaches for a lock.
    pub in_stride: Option<usize>,
    pub takes_strides: bool,
    pub bug: Option<Bug>,
}

#[derive(Clone)]
pub struct Member {
    pub board: State,
    pub pass: Pass,
    /// It waits or rests, and watches what it has forgotten for that.
    pub idle: Option<Idle>,
    pub boots: u8,
    /// Its kubelet does not report, whatever it boots.
    pub is_dead: bool,
    /// A brittle image has broken.
    pub is_broken: bool,
    /// What each OSUpgrade was last told.
    pub statuses: Vec<Said>,
    /// Most moves leave a member as it is, so these are worked out once.
    fingerprint: OnceCell<u64>,
    decision: OnceCell<Rc<Action>>,
}

impl Hash for Member {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let flags = (self.boots, self.is_dead, self.is_broken);
        let all = (&self.board, &self.pass, &self.idle, flags, &self.statuses);
        self.fingerprint
            .get_or_init(|| fingerprint(&all))
            .hash(state);
    }
}

/// As much of a progress object as a summary goes by.
#[derive(Clone, Hash)]
pub struct Said {
    pub upgrade: Tag,
    pub generation: Option<i64>,
    pub phase: ProgressPhase,
    pub reason: Option<Reason>,
    pub target: Option<Version>,
    /// The next version and the running one. Only a node that waits for a halt gives these, since
    /// the others would multiply the states.
    pub halted: Option<(Option<Version>, Option<Version>)>,
}

#[derive(Clone)]
pub struct Idle(pub Rc<Action>, pub Vec<Subject>, pub Option<Generations>);

/// The generation of each OSUpgrade.
pub type Generations = Vec<(Tag, i64)>;

impl Hash for Idle {
    /// A message names who held the locks at first, which changes nothing.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.2.hash(state);
        match &*self.0 {
            Action::Wait { cause, on } => (cause.reason, on).hash(state),
            _ => 0.hash(state),
        }
    }
}

impl Member {
    pub fn image_in(&self, slot: Slot) -> Option<Image> {
        Image::of(self.board.records[slot].as_ref()?.digest?)
    }

    pub fn running(&self) -> Slot {
        self.board.boot.running.unwrap()
    }
}

impl World {
    /// A node whose name begins with `cp` is a control plane.
    pub fn new(names: &[&str], offer: Offer, has_kubeadm: bool) -> Self {
        let factory = Record {
            version: Image::Old.version().parse().ok(),
            ..Record::new(SlotState::Good)
        };
        let board = State {
            boot: Boot {
                running: Some(Slot::A),
                id: boot_id(0),
                os: OsRelease::default(),
            },
            next: Some(Slot::A),
            counting: false,
            hold: false,
            records: PerSlot([Some(factory), None]),
            failure: None,
        };
        let setup = Setup {
            origin: UpgradeOrigin::Cluster,
            board_names: Default::default(),
            has_kubeadm,
            was_joined_by_kubeadm: has_kubeadm,
            may_reboot: true,
        };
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
            pass: Pass::new(setup, board.clone()),
            board,
            idle: None,
            boots: 0,
            is_dead: false,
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
                were_pinned_let_go: vec![false; names.len()],
                locks: Rc::default(),
                offers: vec![offer.clone()],
                is_budget_spent: false,
                version: old.filter(|_| has_kubeadm),
                control_planes: names
                    .iter()
                    .map(|name| old.filter(|_| name.starts_with("cp")))
                    .collect(),
            },
            members: vec![member.into(); names.len()],
            witness: Witness::new(names.len(), &offer),
            is_kubeadm_broken: false,
            do_hooks_refuse: false,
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

    pub fn running(mut self, workload: Workload) -> Self {
        self.cluster.workload = workload;
        (0..self.members.len()).for_each(|node| self.cluster.start_pods(node));
        self
    }

    /// The node has joined from a factory image of another version than the cluster's.
    pub fn joined_from(mut self, node: usize, image: Image) -> Self {
        let record = self.member(node).board.records[Slot::A].as_mut().unwrap();
        record.version = image.version().parse().ok();
        self.cluster.node_mut(node).kubelet = image.version().parse().ok();
        self.restart(node);
        self
    }

    pub fn member(&mut self, node: usize) -> &mut Member {
        let member = Rc::make_mut(&mut self.members[node]);
        (member.fingerprint, member.decision) = Default::default();
        member
    }

    /// A new pass, in this process or another.
    pub fn restart(&mut self, node: usize) {
        let member = self.member(node);
        let mut pass = Pass::new(Setup::clone(&member.pass.facts.setup), member.board.clone());
        (pass.facts.has_kubeconfig, pass.facts.refused) = (true, member.pass.facts.refused);
        (member.pass, member.idle) = (pass, None);
    }

    /// What the kubelet of this boot says, sooner or later.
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

    /// Returns `fact` as the nodes read it, which differs if a bug is planted.
    pub fn as_read(&self, fact: Fact) -> Fact {
        bugs::as_read(self.bug, self.members.iter().any(|it| it.boots > 0), fact)
    }

    /// Returns the action that the node has decided on, unless it is idle.
    pub fn pending(&self, node: usize) -> Option<Rc<Action>> {
        let member = &self.members[node];
        member
            .idle
            .is_none()
            .then(|| member.decision.get_or_init(|| decide(&member.pass)).clone())
    }

    /// Whether a person has made `action` the wrong one, which the agent notices.
    pub fn is_overtaken(&self, node: usize, action: &Action) -> bool {
        let member = &self.members[node];
        member.board != member.pass.facts.board && {
            let mut now = member.pass.clone();
            now.facts.board = member.board.clone();
            !still_holds(&now, action)
        }
    }
}

pub fn boot_id(number: u8) -> Tag {
    number.to_string().parse().unwrap()
}
