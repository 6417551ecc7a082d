//! A fleet in miniature. Each node's decisions, memory and slot records are the
//! real ones; this plays the part of `update`, of U-Boot and of the kubelets.

use std::cell::OnceCell;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use super::bugs::{self, Bug};
use super::cluster::{Cluster, Image, Offer};
use super::pods::Workload;
use super::promises::Witness;
use super::{decide, promises};
use crate::boot::{Boot, Record, SlotState, State, Why};
use crate::cluster::{Mode, Node, ProgressPhase};
use crate::fault::Reason;
use crate::host::OsRelease;
use crate::image::Verified;
use crate::release::{Tag, Version};
use crate::rollout::outcome::{self, Outcome};
use crate::rollout::{
    Action, Call, Fact, Facts, Hooks, Origin, Setup, Subject, status, still_holds, watched,
};
use crate::slot::{PerSlot, Slot};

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
    pub facts: Facts,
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
        let all = (&self.board, &self.facts, &self.idle, flags, &self.statuses);
        self.fingerprint
            .get_or_init(|| super::fingerprint(&all))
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
    /// Only that of a halt, since the others would multiply the states.
    pub message: String,
}

#[derive(Clone)]
pub struct Idle(pub Rc<Action>, Vec<Subject>, Option<Generations>);

type Generations = Vec<(Tag, i64)>;

fn generations(facts: &Facts) -> Option<Generations> {
    let all = facts.upgrades().ok()?.iter();
    Some(all.map(|one| (one.tag, one.generation)).collect())
}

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
            origin: Origin::Cluster,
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
            facts: Facts::new(setup, board.clone()),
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
        let mut facts = Facts::new(Setup::clone(&member.facts.setup), member.board.clone());
        (facts.has_kubeconfig, facts.refused) = (true, member.facts.refused);
        (member.facts, member.idle) = (facts, None);
    }

    /// Also a power cut. A kernel that panics uses up its boots, and U-Boot falls back.
    pub fn reboot(&mut self, node: usize) {
        let member = self.member(node);
        let next = member.board.next.unwrap();
        if member.image_in(next) == Some(Image::Dead) {
            (member.board.next, member.board.counting) = (Some(next.other()), false);
            promises::note_failure(self, node, next);
        }
        promises::note_reboot(self, node);
        let member = self.member(node);
        member.boots += 1;
        member.board.boot.running = member.board.next;
        member.board.boot.id = boot_id(member.boots);
        member.is_broken &= member.image_in(member.running()) == Some(Image::Brittle);
        member.facts.refused = None;
        self.cluster.node_mut(node).is_ready = false;
        Rc::make_mut(&mut self.cluster.pods[node]).end_evicted();
        self.restart(node);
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

    /// Ends the wait or the rest of a node whose watches have news. Returns whether
    /// they have.
    pub fn wake(&mut self, node: usize) -> bool {
        let Some(Idle(action, subjects, seen)) = self.members[node].idle.clone() else {
            return false;
        };
        let mut facts = self.members[node].facts.clone();
        for subject in &subjects {
            facts.learn(bugs::as_read(
                self,
                self.cluster.read(node, subject).unwrap(),
            ));
        }
        facts.notice(&action, Some(self.members[node].board.clone()), Vec::new());
        // In time a node that has failed, or waits and does not work, starts afresh.
        if facts.memory.trouble().is_some() {
            self.restart(node);
            return true;
        }
        let is_edited = seen.is_some() && seen != generations(&facts);
        let is_due = is_edited
            || facts.has_failed()
            || facts.has_given_up()
            || !action.is_like(&decide(&facts));
        match &*action {
            _ if !is_due => {}
            Action::Rest(_) => self.restart(node),
            _ => {
                outcome::finish(&mut facts, &action, Outcome::Cancelled);
                let member = self.member(node);
                (member.facts, member.idle) = (facts, None);
            }
        }
        is_due
    }

    /// An idle node reads a catalog's URL again within the hour.
    pub fn reread_catalog(&mut self, node: usize) {
        let facts = &self.members[node].facts;
        let mut fresh = facts.clone();
        facts
            .catalog_urls()
            .for_each(|subject| fresh.learn(self.cluster.read(node, &subject).unwrap()));
        if super::fingerprint(&fresh) != super::fingerprint(facts) {
            self.restart(node);
        }
    }

    pub fn pending(&self, node: usize) -> Option<Rc<Action>> {
        let member = &self.members[node];
        member.idle.is_none().then(|| {
            member
                .decision
                .get_or_init(|| decide(&member.facts))
                .clone()
        })
    }

    /// Makes up to so many reads. The action that they lead to is taken in a later
    /// move, when they may be stale.
    pub fn read(&mut self, node: usize, mut limit: usize) -> Result<(), String> {
        for _ in 0..super::MOST_STEPS {
            let Some(action) = self.pending(node).filter(|_| limit > 0) else {
                return Ok(());
            };
            match &*action {
                Action::Call(Call::Read(_)) | Action::TryCall(Call::Read(_)) => limit -= 1,
                // No other node can tell when these happen.
                Action::Recheck
                | Action::TryCall(Call::Publish(_))
                | Action::Announce(_)
                | Action::PullImages(..)
                | Action::Fail(_) => {}
                Action::TakeBaseline if self.cluster.version.is_none() => {}
                Action::Wait { .. } | Action::Rest(_) => {}
                _ => return Ok(()),
            }
            self.act(node, &action, None)?;
        }
        Err("7: a node reads for ever".into())
    }

    /// With an `instead`, that is all that the node learns of how it went.
    pub fn act(
        &mut self,
        node: usize,
        action: &Rc<Action>,
        instead: Option<Outcome>,
    ) -> Result<(), String> {
        outcome::begin(&mut self.member(node).facts, action);
        self.report(node, action);
        promises::check_action(self, node, action)?;
        if let Action::Wait { .. } | Action::Rest(_) = **action {
            let member = self.member(node);
            let (subjects, seen) = (watched(&member.facts, action), generations(&member.facts));
            member
                .facts
                .forget(|fact| subjects.contains(&fact.subject()));
            member.facts.memory.held.clear();
            member.idle = Some(Idle(action.clone(), subjects, seen));
            return Ok(());
        }
        let outcome = self.take(node, action);
        if **action == Action::Reboot {
            self.reboot(node);
        } else {
            let remembered = self.members[node].facts.clone();
            let member = self.member(node);
            outcome::finish(&mut member.facts, action, instead.unwrap_or(outcome));
            member.facts.board = member.board.clone();
            // Without the guard against loops, a loop shows as one.
            member.facts.memory.repeats.clear();
            member.facts.memory.held.clear();
            bugs::plant(self, node, action, &remembered);
        }
        promises::check_state(self, Some((node, action)))
    }

    /// Whether a person has made `action` the wrong one, which `update` notices.
    pub fn is_overtaken(&self, node: usize, action: &Action) -> bool {
        let member = &self.members[node];
        member.board != member.facts.board && {
            let mut now = member.facts.clone();
            now.board = member.board.clone();
            !still_holds(&now, action)
        }
    }

    fn take(&mut self, node: usize, action: &Action) -> Outcome {
        let member = self.members[node].clone();
        let (running, was_broken) = (member.image_in(member.running()), member.is_broken);
        match action {
            Action::Call(call) | Action::TryCall(call) => {
                let answer = self.cluster.call(node, call, member.facts.node().ok());
                answer.map_or(Outcome::Done, |fact: Fact| {
                    Outcome::Learnt(bugs::as_read(self, fact))
                })
            }
            _ if self.is_overtaken(node, action) => Outcome::Cancelled,
            Action::Record(change) => {
                let board = &mut self.member(node).board;
                change.apply(board).unwrap();
                Outcome::Recorded(board.clone().into())
            }
            Action::Stage(target) | Action::Verify(target) => {
                // The node forgets all pods here.
                Rc::make_mut(&mut self.cluster.pods[node]).renumber();
                let image = Verified::assumed(target.path[0].checksum, 1);
                let board = &mut self.member(node).board;
                if let Action::Stage(_) = action {
                    board.restage(target.slot, &target.request, &image).unwrap();
                }
                Outcome::Verified(Some(image))
            }
            Action::Evict(asked) => {
                let (cluster, is_all_or_none) = (
                    &mut self.cluster,
                    self.bug == Some(Bug::AsksEveryBudgetFirst),
                );
                let pods = Rc::make_mut(&mut cluster.pods[node]);
                let refusals = pods.evict(asked, cluster.is_budget_spent, is_all_or_none);
                cluster.were_pinned_let_go[node] |=
                    cluster.workload == Workload::Pinned && pods.are_pinned_leaving();
                // Pinned pods come back for ever, and each round takes its time.
                let is_endless = cluster.workload == Workload::Pinned && !refusals.is_empty();
                Outcome::Evicted(
                    Duration::from_secs(150 * u64::from(is_endless)),
                    bugs::as_refused(self, refusals),
                )
            }
            // Time passes, and so the drain's timeout comes, only while nothing else happens.
            Action::AwaitPods(_) => {
                let is_in_vain = !self.cluster.tend_pods(node);
                Outcome::Slept(Duration::from_secs(3600 * u64::from(is_in_vain)))
            }
            Action::RunHooks(Hooks::BeforeDrain | Hooks::PreReboot) if self.do_hooks_refuse => {
                Outcome::Failed(Reason::HookFailed.cause("no"))
            }
            Action::TakeBaseline if self.cluster.version.is_some() => {
                self.cluster.node_mut(node).baseline = Some(Box::default());
                Outcome::Learnt(self.cluster.read(node, &Subject::Node).unwrap())
            }
            Action::Preflight(_) | Action::Kubeadm(_) if self.is_kubeadm_broken => {
                Outcome::Failed(Reason::KubeadmFailed.cause("no"))
            }
            Action::RunHooks(Hooks::PostConfirm) | Action::Kubeadm(_) => {
                if let Action::Kubeadm(Some(upgrade)) = action {
                    self.cluster.upgrade(node, *upgrade);
                }
                self.member(node).is_broken = running == Some(Image::Brittle);
                Outcome::Done
            }
            Action::Soak(_) if running == Some(Image::Fading) => {
                self.member(node).is_broken = true;
                Outcome::Judged(Err((Why::hook("health"), String::new())))
            }
            Action::Judge | Action::Check | Action::Soak(_) => {
                self.report_kubelet(node);
                Outcome::Judged(match running == Some(Image::Sick) || was_broken {
                    true => Err((Why::hook("health"), String::new())),
                    false if self.cluster.nodes[node].is_ready => Ok(()),
                    // The gates of a person's install or rollback do not ask the cluster.
                    false
                        if *action == Action::Judge && !promises::is_by_cluster(&member.board) =>
                    {
                        Ok(())
                    }
                    false => Err((Why::NodeNotReady, String::new())),
                })
            }
            _ => Outcome::Done,
        }
    }

    fn report(&mut self, node: usize, action: &Action) {
        let member = self.member(node);
        // Only a status at rest is checked, and the others take time.
        let is_lasting = matches!(
            action,
            Action::Wait { .. } | Action::Rest(_) | Action::Stage(_)
        );
        let Some(status) = is_lasting
            .then(|| status::of(&member.facts, action))
            .flatten()
        else {
            return;
        };
        for report in status::reports(&member.facts, action, status) {
            let at = member
                .statuses
                .partition_point(|said| said.upgrade < report.upgrade);
            let old = member
                .statuses
                .get(at)
                .filter(|said| said.upgrade == report.upgrade);
            let is_written = match old {
                Some(old) => !old.phase.is_final() || report.outdates(old.generation),
                None => !matches!(report.mode, Mode::IfBegun(_)),
            };
            let (generation, target) = match report.status.planned {
                Some(plan) => (Some(plan.source_generation), plan.target_version),
                None => old.map_or((None, None), |old| (old.generation, old.target.clone())),
            };
            let is_halt = report.status.reason == Some(Reason::RolloutHalted);
            let said = Said {
                upgrade: report.upgrade,
                generation,
                phase: report.status.phase,
                reason: report.status.reason,
                target,
                message: Some(report.status.message)
                    .filter(|_| is_halt)
                    .unwrap_or_default(),
            };
            if is_written {
                member
                    .statuses
                    .splice(at..at + usize::from(old.is_some()), [said]);
            }
        }
    }
}

fn boot_id(number: u8) -> Tag {
    number.to_string().parse().unwrap()
}
