//! A rollout on paper: each node makes its real decisions, against a copy of the
//! cluster in which every image works.

use std::collections::HashMap;
use std::sync::Arc;

use super::outcome::{self, Outcome};
use super::{Action, Call, Change, Fact, Facts, Origin, Rest, Setup, Subject, decide, target};
use crate::boot::{Boot, Record, SlotState, State};
use crate::cluster::{
    Budget, KubeadmConfig, Lock, Node, Peer, Phase, Pod, Profile, Upgrade, VERSION_LABEL,
};
use crate::fault::{Cause, Reason};
use crate::host::OsRelease;
use crate::image::Verified;
use crate::release::{Catalog, Image, Plan, Spec, Tag, Version};
use crate::slot::{PerSlot, Slot};

/// The cluster as it would be with `upgrade` applied.
pub struct Snapshot {
    pub upgrade: Upgrade,
    pub spec: Arc<Spec>,
    pub catalog: Arc<Catalog>,
    pub others: Vec<Upgrade>,
    pub nodes: Vec<Node>,
    pub locks: Vec<Lock>,
    /// Of the selected nodes, by their names.
    pub pods: HashMap<String, Vec<Pod>>,
    pub budgets: Vec<Budget>,
    pub kubeadm: Option<KubeadmConfig>,
}

/// What would become of one selected node.
pub struct Outlook {
    pub node: String,
    pub version: Option<Version>,
    pub board: Option<String>,
    pub path: Vec<Image>,
    /// One for each time that it would go down. Nodes may share a turn.
    pub turns: Vec<usize>,
    pub end: Rest,
}

struct Member {
    /// Its place in the snapshot's nodes.
    index: usize,
    facts: Facts,
    outlook: Outlook,
    is_open: bool,
}

/// In the order in which they would go. It takes no account of a pause or a window.
pub fn forecast(mut cluster: Snapshot) -> Vec<Outlook> {
    let spec = Arc::make_mut(&mut cluster.spec);
    (spec.paused, spec.window) = (false, None);
    (cluster.upgrade.soak, cluster.upgrade.selector) =
        (spec.soak.clone(), Ok(spec.node_selector.clone()));
    cluster.upgrade.spec = Ok(cluster.spec.clone());
    // A node that is being updated now is taken to start again.
    let nodes = &mut cluster.nodes;
    let is_down = |name: &str| nodes.iter().any(|node| node.name == name && !node.is_ready);
    cluster
        .locks
        .retain(|lock| lock.spec.failed || is_down(&lock.spec.node_name));
    // They are listed by name. Control planes go first.
    let (first, rest): (Vec<_>, Vec<_>) = nodes.drain(..).partition(Node::is_in_quorum);
    nodes.extend(first.into_iter().chain(rest));

    let selected = (0..nodes.len()).filter(|&index| {
        cluster
            .spec
            .node_selector
            .matches(&cluster.nodes[index].labels)
    });
    let mut members: Vec<_> = selected.map(|index| cluster.member(index)).collect();
    let (mut down, mut turn) = (Vec::new(), 1);
    loop {
        let coming_up = std::mem::take(&mut down);
        let others = (0..members.len()).filter(|at| !coming_up.contains(at));
        for at in coming_up.iter().copied().chain(others) {
            let member = &mut members[at];
            if member.is_open && cluster.takes_turn(member) {
                member.outlook.turns.push(turn);
                down.push(at);
            } else if member.is_open
                && !coming_up.contains(&at)
                && !down.is_empty()
                && cluster.is_full(member)
            {
                break;
            }
        }
        if coming_up.is_empty() && down.is_empty() {
            break;
        }
        turn += usize::from(!down.is_empty());
    }
    let place = |member: &Member| {
        (
            *member.outlook.turns.first().unwrap_or(&usize::MAX),
            member.index,
        )
    };
    members.sort_unstable_by_key(place);
    members.into_iter().map(|member| member.outlook).collect()
}

impl Snapshot {
    fn member(&self, index: usize) -> Member {
        let node = &self.nodes[index];
        let profile = profile_of(node, self.kubeadm.is_some());
        let mut facts = facts_of(node, &profile);
        for subject in [
            Subject::Node,
            Subject::Upgrades,
            Subject::Catalog(self.spec.catalog.clone()),
        ] {
            self.read(index, &subject)
                .into_iter()
                .for_each(|fact| facts.learn(fact));
        }
        let plan = target::plan(&facts, &self.upgrade).map(|planned| planned.plan);
        let counting = target::newest_selecting(&facts, &node.labels)
            .ok()
            .flatten();
        let failed = |reason: Reason, why| Some(Rest::Failed(reason.cause(why)));
        let end = match counting.filter(|counting| counting.uid != self.upgrade.uid) {
            Some(newer) => {
                let why = format!("OSUpgrade {} is newer", newer.name);
                Some(Rest::Fine(Phase::Skipped, Some(Reason::Superseded), why))
            }
            None if profile.version.is_none() && node.profile.is_none() => failed(
                Reason::UnknownVersion,
                "it has published no version, so `slotup run` has not run there, or is of the first release",
            ),
            None if !node.is_ready && plan != Ok(Plan::Reached) => {
                failed(Reason::NodesNotReady, "it is NotReady")
            }
            None if !node.is_ready => Some(Rest::Fine(
                Phase::Completed,
                None,
                "up to date, but NotReady".into(),
            )),
            None => None,
        };
        let path = match (plan, &end) {
            (Ok(Plan::Path(path)), None | Some(Rest::Failed(_))) => path,
            _ => Vec::new(),
        };
        Member {
            index,
            facts,
            is_open: end.is_none(),
            outlook: Outlook {
                node: node.name.clone(),
                version: profile.version,
                board: profile.compatible,
                path,
                turns: Vec::new(),
                end: end.unwrap_or(Rest::Fine(Phase::Pending, None, String::new())),
            },
        }
    }

    /// Whether the workers after this one need not be asked in this turn.
    fn is_full(&self, member: &Member) -> bool {
        matches!(&member.outlook.end, Rest::Failed(cause) if cause.reason == Reason::WaitingForLock)
            && !self.nodes[member.index].is_in_quorum()
    }

    /// One pass. Returns whether the node has gone down, and so comes up in the next.
    fn takes_turn(&mut self, member: &mut Member) -> bool {
        let (index, outlook) = (member.index, &mut member.outlook);
        let facts = &mut member.facts;
        *facts = Facts::new(Setup::clone(&facts.setup), facts.board.clone());
        facts.has_kubeconfig = true;
        let node = &mut self.nodes[index];
        node.boot = Some(facts.board.boot.id);
        if !outlook.turns.is_empty() {
            node.kubelet = facts
                .board
                .running_record()
                .and_then(Record::kubernetes_inside);
        }
        let finished = || Rest::Fine(Phase::Completed, None, "would be updated".into());
        outlook.end = loop {
            let action = decide(facts);
            outcome::begin(facts, &action);
            let mut board = facts.board.clone();
            let outcome = match &action {
                Action::Wait { cause, .. } => {
                    outlook.end = Rest::Failed(cause.clone());
                    return false;
                }
                Action::Rest(Rest::Fine(Phase::Completed | Phase::Skipped, None, _))
                    if !outlook.turns.is_empty() =>
                {
                    break finished();
                }
                Action::Rest(rest) => break rest.clone(),
                // Its new labels have handed the node to another OSUpgrade.
                Action::Call(Call::Read(Subject::Progress(other)))
                    if other.uid != self.upgrade.uid =>
                {
                    break finished();
                }
                Action::Reboot => {
                    let boot = &mut facts.board.boot;
                    (boot.running, boot.id) = (facts.board.next, Tag::of(&boot.id.to_string()));
                    return true;
                }
                _ => self.take(index, &mut board, &action),
            };
            outcome::finish(facts, &action, outcome.unwrap_or_else(Outcome::Failed));
            facts.board = board;
            if let Action::Record(Change::OweKubeadm(_)) = action {
                return true;
            }
        };
        member.is_open = false;
        false
    }

    fn take(&mut self, index: usize, board: &mut State, action: &Action) -> Result<Outcome, Cause> {
        let pods = self.pods.entry(self.nodes[index].name.clone()).or_default();
        Ok(match action {
            Action::Call(call) | Action::TryCall(call) => self.call(index, call)?,
            Action::Record(change) => {
                change.apply(board)?;
                Outcome::Recorded(board.clone().into())
            }
            Action::Stage(target) | Action::Verify(target) => {
                let image = Verified::assumed(target.path[0].checksum, 0);
                board.restage(target.slot, &target.request, &image)?;
                Outcome::Verified(Some(image))
            }
            Action::Evict { pods: going, .. } => {
                if let Some(why) = going
                    .iter()
                    .find_map(|pod| Budget::refusal(&self.budgets, pod))
                {
                    return Err(Reason::DrainBlocked.cause(why));
                }
                Outcome::Evicted(Default::default(), None)
            }
            Action::AwaitPods(_) => {
                pods.retain(|pod| pod.belongs_here);
                self.nodes[index].volumes_in_use.clear();
                Outcome::Slept(Default::default())
            }
            Action::Judge | Action::Check | Action::Soak(_) => Outcome::Judged(Ok(())),
            Action::Kubeadm(Some(upgrade)) => {
                if let Some(config) = &mut self.kubeadm {
                    config.version = upgrade
                        .is_apply
                        .then_some(upgrade.version)
                        .or(config.version);
                    for pod in pods {
                        pod.control_plane_version = pod.control_plane_version.and(config.version);
                    }
                }
                Outcome::Done
            }
            _ => Outcome::Done,
        })
    }

    fn call(&mut self, index: usize, call: &Call) -> Result<Outcome, Cause> {
        match call {
            Call::Read(Subject::Progress(_)) => {}
            Call::Read(subject) => {
                let unread = || Reason::Error.cause("another OSUpgrade's catalog is not read");
                return self
                    .read(index, subject)
                    .map(Outcome::Learnt)
                    .ok_or_else(unread);
            }
            Call::StoreLock(lock) => {
                self.locks.retain(|old| old.name != lock.name);
                let uid = Some(lock.name.clone());
                let at = self.locks.partition_point(|old| old.name < lock.name);
                self.locks.insert(
                    at,
                    Lock {
                        uid,
                        ..Lock::clone(lock)
                    },
                );
            }
            Call::ReleaseLock(lock) => self.locks.retain(|old| old.name != lock.name),
            _ => {
                call.apply_to(&mut self.nodes[index]);
                return Ok(Outcome::Learnt(Fact::Node(self.nodes[index].clone())));
            }
        }
        Ok(Outcome::Done)
    }

    fn read(&self, index: usize, subject: &Subject) -> Option<Fact> {
        let node = &self.nodes[index];
        Some(match subject {
            Subject::Node => Fact::Node(node.clone()),
            Subject::Locks => Fact::Locks(self.locks.clone()),
            Subject::Upgrades => {
                Fact::Upgrades(self.others.iter().chain([&self.upgrade]).cloned().collect())
            }
            Subject::Catalog(source) if *source == self.spec.catalog => {
                Fact::Catalog(source.clone(), self.catalog.clone())
            }
            Subject::Peers(which) => {
                let nodes = self.nodes.iter().filter(|node| which.includes(node));
                Fact::Peers(which.clone(), nodes.map(Peer::from).collect())
            }
            Subject::Pods => Fact::Pods(self.pods.get(&node.name).cloned().unwrap_or_default()),
            Subject::KubeadmConfig => Fact::KubeadmConfig(self.kubeadm.clone()),
            Subject::Catalog(_) | Subject::Progress(_) | Subject::Zone(_) => return None,
        })
    }
}

/// The first release publishes none, but labels a node that has finished an update.
fn profile_of(node: &Node, is_kubeadms: bool) -> Profile {
    let label = node.labels.get(VERSION_LABEL);
    let labelled = label.and_then(|label| label.replace('_', "+").parse().ok());
    match node.profile.as_deref() {
        Some(its)
            if labelled.is_none()
                || labelled == its.version
                || its.boot.parse().ok() == node.boot =>
        {
            its.clone()
        }
        old => Profile {
            version: labelled,
            compatible: old.and_then(|old| old.compatible.clone()),
            kubeadm: old.map_or(is_kubeadms, |old| old.kubeadm),
            ..Profile::default()
        },
    }
}

fn facts_of(node: &Node, profile: &Profile) -> Facts {
    let parse = |line: &Option<String>| Record::parse(line.as_ref()?.as_bytes());
    let running = parse(&profile.running).unwrap_or(Record::new(SlotState::Good));
    let running = Record {
        state: SlotState::Good,
        version: profile.version.clone(),
        ..running
    };
    let board = State {
        boot: Boot {
            running: Some(Slot::A),
            id: node.boot.unwrap_or(Tag::of("")),
            os: OsRelease::default(),
        },
        next: Some(Slot::A),
        counting: false,
        hold: profile.hold,
        records: PerSlot([
            Some(running),
            parse(&profile.spare).filter(|spare| spare.state == SlotState::Bad),
        ]),
        failure: None,
    };
    let setup = Setup {
        origin: Origin::Cluster,
        board_name: profile.compatible.clone(),
        has_kubeadm: profile.kubeadm,
        was_joined_by_kubeadm: false,
        may_reboot: true,
        is_dry_run: false,
    };
    Facts::new(setup, board)
}
