//! A node in a cluster of two, for the example tests of the phases.
//!
//! The node runs v1.32.0, and an OSUpgrade asks for v1.32.1. A test changes the public fields as it
//! likes, and the node reads them again before its next decision.

use serde_json::{Value, json};

use super::{Action, Call, Decision, Ending, Fact, Outcome, Pass, Phase, Setup, Subject, decide};
use crate::boot::{Boot, Record, SlotState, State, Why};
use crate::cluster::{Lock, Node, PeerStatus, Pod, Upgrade};
use crate::fault::{Cause, Reason};
use crate::health::GateFailure;
use crate::image::Verified;
use crate::kubeadm::KubeadmConfig;
use crate::release::{Catalog, Digest, Tag};
use crate::slot::{PerSlot, Slot};
use crate::source::UpgradeOrigin;

/// No example needs this many actions, so a test that gets there would go on for ever.
const MOST_ACTIONS: usize = 200;

/// Returns the first pass of a node in a cluster that runs the factory image `version` from slot a.
/// The nodes of `model` start from this too.
pub fn factory_pass(version: &str, boot: Tag, has_kubeadm: bool) -> Pass {
    let factory = Record {
        version: version.parse().ok(),
        ..Record::new(SlotState::Good)
    };
    let board = State {
        boot: Boot {
            running: Some(Slot::A),
            id: boot,
            os: Default::default(),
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
        has_kubernetes: true,
        was_joined_by_kubeadm: has_kubeadm,
        may_reboot: true,
    };
    Pass::new(setup, board)
}

/// One node with its pass, and the objects of its cluster.
pub struct Example {
    pub pass: Pass,
    pub node: Node,
    /// The cluster's other node, a Ready worker that does nothing.
    pub other: Node,
    pub locks: Vec<Lock>,
    pub upgrades: Vec<Upgrade>,
    /// The pods on the node. At first there is one, which a drain has to evict.
    pub pods: Vec<Pod>,
    pub kubeadm: KubeadmConfig,
    /// What the other node has reported.
    pub statuses: Vec<PeerStatus>,
    /// Whether the objects of `waitFor` are healthy, and what the hooks answer when they are asked.
    pub objects: Result<(), String>,
    pub hooks: Result<(), Cause>,
    /// How often the node has rebooted.
    pub boots: usize,
    actions_taken: usize,
}

impl Example {
    /// Returns a worker without kubeadm, which has not done anything yet.
    pub fn worker() -> Self {
        Self::new(false)
    }

    /// Returns the cluster's only control plane, which has kubeadm and has not done anything yet.
    pub fn control_plane() -> Self {
        let (mut example, role) = (Self::new(true), "node-role.kubernetes.io/control-plane");
        example.node.labels.insert(role.into(), String::new());
        example
    }

    fn new(has_kubeadm: bool) -> Self {
        let pass = factory_pass("v1.32.0", Tag::of("0"), has_kubeadm);
        let node = |name: &str| Node {
            name: name.into(),
            is_ready: true,
            boot: Some(pass.facts.board.boot.id),
            ..Node::default()
        };
        let example = Self {
            node: node("this-node"),
            other: node("other-node"),
            pass,
            locks: Vec::new(),
            upgrades: Vec::new(),
            pods: vec![Pod::default()],
            kubeadm: KubeadmConfig {
                version: "v1.32.0".parse().ok(),
                image_repository: None,
            },
            statuses: Vec::new(),
            objects: Ok(()),
            hooks: Ok(()),
            boots: 0,
            actions_taken: 0,
        };
        example.with_spec(json!({}))
    }

    /// Gives the OSUpgrade this `spec`, to which its catalog and its version are added. There is no
    /// soak unless the spec has that key.
    pub fn with_spec(mut self, mut spec: Value) -> Self {
        let checksum = Digest::of("new").to_string();
        let image = json!({"version": "v1.32.1", "url": "https://images/", "checksum": checksum});
        spec["catalog"] = json!({"inline": json!({"images": [image]}).to_string()});
        if spec.get("soak").is_none() {
            spec["soak"] = json!({"canary": "0s"});
        }
        spec["version"] = spec["version"].as_str().unwrap_or("v1.32.1").into();
        let object = json!({"metadata": {"name": "example", "uid": "example"}, "spec": spec});
        self.upgrades = vec![serde_json::from_value(object).unwrap()];
        self
    }

    /// Returns the example once its next action is the first of this `phase`.
    pub fn at(mut self, phase: Phase) -> Self {
        self.run_to(phase);
        self
    }

    /// Lets the other node take `reboot-0` for the new image, and returns that lock.
    pub fn lock_for_the_other_node(&mut self) -> &mut Lock {
        let mut lock = Lock {
            name: "reboot-0".into(),
            ..Lock::default()
        };
        (lock.spec.node_name, lock.spec.upgrade_uid) = (self.other.name.clone(), "example".into());
        lock.spec.checksum = Digest::of("new").to_string();
        self.locks.push(lock);
        self.locks.last_mut().unwrap()
    }

    /// Returns the outcome of gates of which this one has failed.
    pub fn failed_gate(why: Why) -> Outcome {
        let message = "it does not work".into();
        Outcome::Verdict(Err(GateFailure { why, message }))
    }

    /// Makes the reads and publishes the profile, and returns the decision that follows.
    pub fn next(&mut self) -> Decision {
        (self.pass.facts.has_kubeconfig, self.pass.facts.is_resident) = (true, true);
        self.pass.facts.forget(|_| true);
        loop {
            let decision = decide(&self.pass);
            match &decision.action {
                Action::Call(Call::Read(_)) | Action::TryCall(Call::Read(_) | Call::Publish(_)) => {
                    let outcome = self.succeed(&decision.action);
                    self.pass.finish(&decision.action, outcome);
                }
                _ => return decision,
            }
        }
    }

    /// Returns the reason for which the node waits next, if its next action is a wait.
    pub fn waits_for(&mut self) -> Option<Reason> {
        match self.next().action {
            Action::Wait { cause, .. } => Some(cause.reason),
            _ => None,
        }
    }

    /// Returns the reason for which the pass fails next, if its next action is to fail.
    pub fn fails_for(&mut self) -> Option<Reason> {
        match self.next().action {
            Action::Fail(cause) => Some(cause.reason),
            _ => None,
        }
    }

    /// Takes the next action, which succeeds, and returns it.
    pub fn take(&mut self) -> Decision {
        self.take_by(Self::succeed)
    }

    /// Takes the next action, which changes nothing and has this `outcome`, and returns it.
    pub fn take_with(&mut self, outcome: Outcome) -> Decision {
        self.take_by(|_, _| outcome)
    }

    /// Takes actions until the next is one of this `phase`.
    pub fn run_to(&mut self, phase: Phase) {
        while self.next().phase != phase {
            self.take();
        }
    }

    /// Takes actions, across reboots, until a pass ends. Returns how it ends.
    pub fn run_to_end(&mut self) -> Ending {
        loop {
            if let Action::End(ending) = self.take().action {
                return ending;
            }
        }
    }

    fn take_by(&mut self, act: impl FnOnce(&mut Self, &Action) -> Outcome) -> Decision {
        let decision = self.next();
        self.actions_taken += 1;
        assert!(
            self.actions_taken < MOST_ACTIONS,
            "the node does not get past {decision:?}"
        );
        self.pass.begin(&decision.action);
        let outcome = act(self, &decision.action);
        self.pass.finish(&decision.action, outcome);
        if self.pass.has_rebooted() {
            self.reboot();
        }
        decision
    }

    fn reboot(&mut self) {
        self.boots += 1;
        let mut board = self.pass.facts.board.clone();
        (board.boot.running, board.boot.id) = (board.next, Tag::of(&self.boots.to_string()));
        self.node.boot = Some(board.boot.id);
        self.pass = Pass::new(Setup::clone(&self.pass.facts.setup), board);
    }

    /// Gives `action` the effect and the outcome that it has when all goes well.
    fn succeed(&mut self, action: &Action) -> Outcome {
        let mut board = self.pass.facts.board.clone();
        match action {
            Action::Call(Call::Read(subject)) | Action::TryCall(Call::Read(subject)) => {
                return self.read(subject).map_or(Outcome::Done, Outcome::Learnt);
            }
            Action::Call(call) | Action::TryCall(call) => {
                call.apply_to(&mut self.node);
                call.apply_to_locks(&mut self.locks);
                return Outcome::Learnt(Fact::Node(self.node.clone()));
            }
            Action::Record(change) => {
                change.apply(&mut board).unwrap();
                return Outcome::Recorded(board.into());
            }
            Action::Stage(target) | Action::Verify(target) => {
                let image = Verified::assumed(target.path[0].checksum, 1);
                board.restage(target.slot, &target.request, &image).unwrap();
                self.pass.facts.board = board;
                return Outcome::Verified(Some(image));
            }
            Action::RunTrial | Action::FinalCheck | Action::Soak(_) => {
                return Outcome::Verdict(Ok(()));
            }
            Action::Evict(going) => {
                self.pods.retain(|pod| !going.contains(pod));
                let (time, refusals) = Default::default();
                return Outcome::Evicted { time, refusals };
            }
            Action::AwaitPods { pause, .. } | Action::AwaitUpdatedNodes { pause, .. } => {
                return Outcome::Slept(*pause);
            }
            Action::Kubeadm(upgrade) => self.kubeadm.version = upgrade.map(|it| it.version),
            _ => {}
        }
        Outcome::Done
    }

    fn read(&self, subject: &Subject) -> Option<Fact> {
        Some(match subject {
            Subject::Node => Fact::Node(self.node.clone()),
            Subject::Locks => Fact::Locks(self.locks.clone()),
            Subject::Upgrades => Fact::Upgrades(self.upgrades.clone(), Vec::new()),
            Subject::Statuses => Fact::Statuses(self.statuses.clone()),
            Subject::Objects(item) => Fact::Objects(item.clone(), self.objects.clone()),
            Subject::Hooks(point) => Fact::Hooks(*point, self.hooks.clone()),
            Subject::Catalog(source) => {
                let catalog = Catalog::parse(source.inline.as_ref()?).unwrap();
                Fact::Catalog(source.clone(), catalog.into())
            }
            Subject::Peers(which) => {
                Fact::Peers(which.clone(), which.among([&self.node, &self.other]))
            }
            Subject::Pods => Fact::Pods(self.pods.clone()),
            Subject::KubeadmConfig => Fact::KubeadmConfig(Some(self.kubeadm.clone())),
            Subject::Progress(_) => return None,
            Subject::Volume(_) | Subject::Zone(_) => panic!("no example has a {subject:?}"),
        })
    }
}
