//! Simulates one selected node, from what its Node object says about it.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::snapshot::Snapshot;
use crate::boot::{Boot, Record, SlotState, State};
use crate::cluster::{Node, Profile, ProgressPhase, TESTER_LABEL};
use crate::fault::Reason;
use crate::host::OsRelease;
use crate::release::{BoardNames, CatalogEntry, Tag, UpgradePath, Version};
use crate::rollout::testers::is_of_the_site;
use crate::rollout::{
    Action, Call, Change, Ending, Outcome, Pass, Setup, Subject, decide, selection,
};
use crate::slot::{PerSlot, Slot};
use crate::source::UpgradeOrigin;

/// An obstacle or a warning names at most this many nodes.
const MOST_NODES_NAMED: usize = 5;

/// Returns the names of the first few `nodes`, and says how many more there are.
pub fn name_some(nodes: &[String]) -> String {
    let mut names = nodes[..nodes.len().min(MOST_NODES_NAMED)].join(", ");
    if nodes.len() > MOST_NODES_NAMED {
        names += &format!(" and {} more", nodes.len() - MOST_NODES_NAMED);
    }
    names
}

/// What the rollout would do to one selected node.
pub struct NodeForecast {
    pub node: String,
    /// The version that the node runs now.
    pub version: Option<Version>,
    /// The board's name, if the node has one configured.
    pub board: Option<String>,
    /// The node's upgrade path, which is the images that it would install.
    pub path: Vec<CatalogEntry>,
    /// The number of each turn in which the node would go down. Several nodes may share a turn.
    pub turns: Vec<usize>,
    /// How the node's last pass would end.
    pub end: Ending,
}

/// One selected node in the simulation of a rollout.
pub struct SimulatedNode {
    /// The position of the node in the snapshot's `nodes`.
    pub index: usize,
    pub forecast: NodeForecast,
    setup: Setup,
    /// The state of the node's slots. Nothing else is kept from one pass to the next.
    board: State,
    /// A hash of how far the node has come and of what it waits for, if it is a worker whose last
    /// pass ended in a wait. Workers with the same hash can go on at the same time.
    pub wait: Option<u64>,
    /// Whether the node has yet to reach its end, and so may still go down.
    pub is_unfinished: bool,
}

impl SimulatedNode {
    pub fn new(cluster: &Snapshot, index: usize) -> Self {
        let node = &cluster.nodes[index];
        let profile = node.profile.as_deref().cloned().unwrap_or_default();
        let mut pass = pass_of(node, &profile);
        let facts = &mut pass.facts;
        for subject in [
            Subject::Node,
            Subject::Upgrades,
            Subject::Catalog(cluster.spec.catalog.clone()),
        ] {
            cluster
                .read(index, &subject)
                .into_iter()
                .for_each(|fact| facts.learn(fact));
        }
        let path = selection::resolve(facts, &cluster.upgrade).map(|resolved| resolved.path);
        let goes_back = matches!(&path, Ok(UpgradePath::Images(path)) if Some(&path[0].version) < profile.version.as_ref());
        let applicable = selection::current(facts).ok().flatten();
        let failed = |reason: Reason, why| Some(Ending::Failed(reason.cause(why)));
        let end = match applicable.filter(|applicable| applicable.uid != cluster.upgrade.uid) {
            Some(newer) => {
                let why = format!("OSUpgrade {} is newer", newer.name);
                Some(Ending::Fine(
                    ProgressPhase::Skipped,
                    Some(Reason::Superseded),
                    why,
                ))
            }
            None if node.profile.is_none() => failed(
                Reason::UnknownVersion,
                "it has published no version, so `slotup run` has not run there",
            ),
            // The image may be why the node is NotReady, so going back is expected to repair it.
            None if !node.is_ready && !goes_back => failed(Reason::NodesNotReady, "it is NotReady"),
            None => None,
        };
        let path = match (path, &end) {
            (Ok(UpgradePath::Images(path)), None | Some(Ending::Failed(_))) => path,
            _ => Vec::new(),
        };
        Self {
            index,
            setup: Setup::clone(&pass.facts.setup),
            board: pass.facts.board,
            wait: None,
            is_unfinished: end.is_none(),
            forecast: NodeForecast {
                node: node.name.clone(),
                version: profile.version,
                board: profile.compatible,
                path,
                turns: Vec::new(),
                end: end.unwrap_or(Ending::Fine(ProgressPhase::Pending, None, String::new())),
            },
        }
    }

    /// Labels the node if it is a tester. Real nodes all do that before the first of them has a
    /// turn.
    pub fn announce(&self, cluster: &mut Snapshot) {
        let mut pods = cluster.pods.get(&self.forecast.node).into_iter().flatten();
        let is_tester = self.is_unfinished && pods.any(is_of_the_site);
        let image = self.forecast.path.first().filter(|_| is_tester);
        let label = image.map(|it| Node::tester_label(it.checksum, cluster.upgrade.tag));
        let call = Call::Label(vec![(TESTER_LABEL, label)]);
        cluster.nodes.change(self.index, |node| call.apply_to(node));
    }

    /// Whether the node waits because all reboot locks are taken. This is never said of a control
    /// plane, which may be waiting for the `control-plane` lock while a reboot lock is free.
    pub fn waits_for_reboot_lock(&self, cluster: &Snapshot) -> bool {
        let end = &self.forecast.end;
        matches!(end, Ending::Failed(cause) if cause.reason == Reason::WaitingForLock)
            && !cluster.nodes[self.index].is_in_quorum()
    }

    /// Runs one pass of the node. Returns whether the node has gone down, in which case it comes up
    /// in its next pass.
    pub fn run_pass(&mut self, cluster: &mut Snapshot, is_coming_up: bool) -> bool {
        if !self.is_unfinished {
            return false;
        }
        let mut pass = Pass::new(self.setup.clone(), self.board.clone());
        pass.facts.has_kubeconfig = true;
        cluster.nodes.change(self.index, |node| {
            node.boot = Some(self.board.boot.id);
            if !self.forecast.turns.is_empty() {
                let running = self.board.running_record();
                node.is_ready = true;
                node.kubelet = running.and_then(Record::kubernetes_inside);
            }
        });
        let is_down = self.take_actions(&mut pass, cluster, is_coming_up);
        self.board = pass.facts.board;
        if let Ending::Failed(cause) = &mut self.forecast.end {
            // A Node does not say which slot it runs from, so the simulation's slots are made up.
            for slot in [Slot::A, Slot::B] {
                cause.message = cause.message.replace(&format!(" in slot {slot}"), "");
            }
        }
        let is_waiting = self.is_unfinished && !is_down && !is_coming_up;
        self.wait = (is_waiting && !cluster.nodes[self.index].is_in_quorum()).then(|| {
            let (forecast, mut hasher) = (&self.forecast, DefaultHasher::new());
            (&forecast.path, forecast.turns.len(), &forecast.end).hash(&mut hasher);
            hasher.finish()
        });
        is_down
    }

    /// Takes the actions of `pass` until the node waits, ends or goes down. A node that
    /// `is_coming_up` also stops before it downloads its next image. Returns whether it has gone
    /// down.
    fn take_actions(
        &mut self,
        pass: &mut Pass,
        cluster: &mut Snapshot,
        is_coming_up: bool,
    ) -> bool {
        let (index, forecast) = (self.index, &mut self.forecast);
        let finished = || Ending::Fine(ProgressPhase::Completed, None, "would be updated".into());
        forecast.end = loop {
            let action = decide(pass).action;
            pass.begin(&action);
            let mut board = pass.facts.board.clone();
            let outcome = match &action {
                Action::Wait { cause, .. } => {
                    forecast.end = Ending::Failed(cause.clone());
                    return false;
                }
                Action::End(Ending::Fine(
                    ProgressPhase::Completed | ProgressPhase::Skipped,
                    None,
                    _,
                )) if !forecast.turns.is_empty() => {
                    break finished();
                }
                Action::End(rest) => break rest.clone(),
                // The node's new labels have handed it to another OSUpgrade.
                Action::Call(Call::Read(Subject::Progress(other)))
                    if other.uid != cluster.upgrade.uid =>
                {
                    break finished();
                }
                // A download takes time, in which the nodes that are waiting take the free lock.
                Action::Stage(_) if is_coming_up => return false,
                Action::Reboot => {
                    let boot = &mut pass.facts.board.boot;
                    (boot.running, boot.id) = (board.next, Tag::of(&boot.id.to_string()));
                    return true;
                }
                _ => cluster.take(index, &mut board, &action),
            };
            pass.finish(&action, outcome.unwrap_or_else(Outcome::Failed));
            pass.facts.board = board;
            if let Action::Record(Change::ScheduleKubeadm(_)) = action {
                return true;
            }
        };
        self.is_unfinished = false;
        false
    }
}

/// Returns the first pass of a board that runs, from a good slot `a`, what the node has published.
fn pass_of(node: &Node, profile: &Profile) -> Pass {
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
        origin: UpgradeOrigin::Cluster,
        board_names: BoardNames {
            configured: profile.compatible.clone(),
            device_tree: profile.device_tree.clone(),
        },
        has_kubeadm: profile.kubeadm,
        has_kubernetes: true,
        was_joined_by_kubeadm: false,
        may_reboot: true,
    };
    Pass::new(setup, board)
}
