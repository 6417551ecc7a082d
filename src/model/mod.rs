//! The model of a rollout. It runs the real `rollout::decide`, the real verdicts of `health`, and
//! the real summary and election of `status` on a small simulated fleet. In every state it checks
//! the promises of docs/how-it-works.md.
//!
//! A *move* leads from one state to the next. It is a step of one node, a fault on one node, or an
//! edit in the cluster. The nodes take their steps in every order, so what a node has read may be
//! stale by the time it acts. Each test allows a number of faults and edits, which may happen at
//! any moment.
//!
//! If a test allows at most one fault or edit, `tests/run full` explores every state. If it allows
//! more, and in all other runs, the model takes *walks*: seeded, random sequences of moves.
//!
//! - `world`, `cluster` and `pods` hold the state, and `moves` says what can happen next.
//! - `agent` takes a node's actions, and `gates` simulates its probes.
//! - `witness` records what has really happened, whether or not a node knows of it.
//! - `promises`, `site`, `summary`, `settling` and `leaders` are the checks.
//! - `bugs` has the planted bugs, which show that each check can fail.

mod agent;
mod bugs;
mod cluster;
mod common;
mod gates;
mod leaders;
mod moves;
mod pods;
mod promises;
mod settling;
mod site;
mod summary;
mod witness;
mod world;

use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;

use serde_json::json;

use self::bugs::Bug;
use self::cluster::Image::{
    Brittle, Dead, Fading, Good, Late, Old, Refusing, ShortLived, Sick, Toxic,
};
use self::cluster::{Image, Offer, SiteRequest};
use self::common::fingerprint;
use self::leaders::Leaders;
use self::moves::{Edit, Fault, Move};
use self::pods::Workload::{self, Dependent, Movable, Pinned, Siblings, Single, Stateful, Storage};
use self::settling::settle;
use self::world::World;
use crate::boot::SlotState;
use crate::rollout::{Action, Call};
use crate::slot::Slot;
use crate::sweep;

/// The faults that delay or interrupt a node's requests. `REQUESTS[5..]` leaves out the slow reads.
const REQUESTS: [Fault; 8] = [
    Fault::SlowRead(1),
    Fault::SlowRead(2),
    Fault::SlowRead(3),
    Fault::SlowRead(4),
    Fault::SlowRead(5),
    Fault::LostAnswer,
    Fault::Unreachable,
    Fault::Crash,
];
/// The faults of a board or its kubelet.
const BOARDS: [Fault; 3] = [Fault::PowerCut, Fault::LoadErrors, Fault::Dies];
/// What a person can do to one node, at its console or with kubectl.
const PEOPLE: [Fault; 7] = [
    Fault::Hold,
    Fault::Confirm,
    Fault::Rollback,
    Fault::Install,
    Fault::Cordon,
    Fault::LabelsRemoved,
    Fault::FailedLockDeleted,
];
const EDITS: [Edit; 11] = [
    Edit::Catalog(Good),
    Edit::Catalog(Sick),
    Edit::Nonce,
    Edit::Pause,
    Edit::Typo,
    Edit::Delete,
    Edit::Rival,
    Edit::Circle,
    Edit::Kubeadm,
    Edit::Hooks,
    Edit::Budget,
];

/// How many walks a test takes when it does not explore every state.
const SAMPLE_WALKS: usize = 24;

/// A test that does not explore every state has to find its planted bug within this many walks.
const WALKS_TO_A_BUG: usize = 2000;

/// Returns a fleet with one OSUpgrade, which asks for `image`. Up to `faults` faults and edits may
/// happen to it. If the first node is a control plane, all nodes have kubeadm.
fn fleet(names: &[&str], image: Image, max_unavailable: usize, faults: u8) -> World {
    let offer = Offer::new("first", image, json!({"maxUnavailable": max_unavailable}));
    let mut world = World::new(names, offer, names[0].starts_with("cp"));
    (world.faults_left, world.takes_strides) = (faults, faults == 1);
    world
}

/// Changes the first OSUpgrade so that it asks every node to soak.
fn with_soak(mut world: World) -> World {
    let soak = json!({"canary": "1h", "others": "1m"});
    Rc::make_mut(&mut world.cluster.offers[0].upgrade).soak = serde_json::from_value(soak).unwrap();
    world
}

/// Lets an admin cordon the first node before the rollout.
fn with_cordon(mut world: World) -> World {
    world.cluster.node_mut(0).is_cordoned = true;
    world
}

/// Returns a fleet whose nodes have all staged `image`. All but the second run the site's pods.
fn with_empty_node(names: &[&str], image: Image, max_unavailable: usize) -> World {
    let mut world = fleet(names, image, max_unavailable, 0).with_workload(Movable);
    (world.cluster.pods[1], world.empty_node) = (Rc::default(), Some(1));
    for node in 0..names.len() {
        while world.members[node].board.state_of(Slot::B) != Some(SlotState::Staged) {
            world = moves::make(&world, Move::Step(node)).unwrap().unwrap();
        }
    }
    (world.faults_left, world.takes_strides) = (1, true);
    world
}

/// Makes the site ask the nodes to wait in this way, until `Edit::SiteAgrees`.
fn with_request(mut world: World, request: SiteRequest) -> World {
    let (image, spec) = (world.cluster.offers[0].image, json!({"waitFor": true}));
    (world.cluster.offers[0], world.cluster.request) =
        (Offer::new("first", image, spec), Some(request));
    world
}

/// Returns a fleet whose nodes have all completed `Image::Good` and then died on it. The OSUpgrade
/// asks for the old version, and all that can stand in the way does so.
fn outage(names: &[&str], request: SiteRequest) -> World {
    let mut world = settle(fleet(names, Good, 1, 1), &mut HashSet::new()).unwrap();
    let spec = json!({"waitFor": true, "allowDowngrade": true});
    world.cluster.offers[0] = Offer::new("first", Old, spec);
    Rc::make_mut(&mut world.cluster.offers[0].upgrade).generation += 1;
    (world.cluster.request, world.cluster.is_budget_spent) = (Some(request), true);
    (world.is_outage, world.do_hooks_refuse, world.faults_left) = (true, true, 1);
    for node in 0..names.len() {
        world.cluster.start_pods(node);
        world.member(node).is_dead = true;
        world.report_kubelet(node);
    }
    with_soak(world)
}

/// Returns the moves to try in each state: a step and the `faults` for each node, and the `edits`.
fn all_moves(world: &World, faults: &[Fault], edits: &[Edit]) -> Vec<Move> {
    let of_node = |node| {
        faults
            .iter()
            .map(move |&fault| Move::Fault(node, fault))
            .chain([Move::Step(node)])
    };
    let edits = edits.iter().map(|&edit| Move::Edit(edit));
    (0..world.members.len())
        .flat_map(of_node)
        .chain(edits)
        .collect()
}

/// Replays the `path` that has led from `world` to a `broken` promise, and returns a failure
/// message with one line for each move.
fn describe_path(mut world: World, path: &[Move], broken: &str) -> String {
    let mut text = format!("promise {broken}, after:\n");
    for &which in path {
        let action = match which {
            Move::Step(node) | Move::Fault(node, _) => world.pending(node),
            Move::Edit(_) => None,
        };
        let action = action.map_or("its watches".into(), |action| match &*action {
            Action::Call(Call::StoreLock(lock)) | Action::TryCall(Call::StoreLock(lock)) => {
                format!("store {}, failed: {}", lock.name, lock.spec.failed)
            }
            action => format!("{:.60}", format!("{action:?}")),
        });
        text += &format!("{which:?} at {action}\n");
        if let Ok(Some(next)) = moves::make(&world, which) {
            world = next;
        }
    }
    text
}

/// Visits every state that can be reached from `start`, breadth first. Returns how many states
/// there are, or describes the shortest path to a broken promise.
fn explore(start: World, faults: &[Fault], edits: &[Edit]) -> Result<usize, String> {
    let moves = all_moves(&start, faults, edits);
    let mut came_from: HashMap<u64, Option<(u64, Move)>> = [(fingerprint(&start), None)].into();
    let mut open = VecDeque::from([(fingerprint(&start), start.clone())]);
    let mut settled = HashSet::new();
    while let Some((here, world)) = open.pop_front() {
        for &which in &moves {
            let next = moves::make(&world, which).and_then(|next| {
                let new = next.map(|next| (fingerprint(&next), next));
                let new = new.filter(|(there, _)| !came_from.contains_key(there));
                new.iter()
                    .try_for_each(|(_, next)| settle(next.clone(), &mut settled).map(drop))?;
                Ok(new)
            });
            let next = next.map_err(|broken| {
                let back = std::iter::successors(Some((here, which)), |(from, _)| came_from[from]);
                let mut path: Vec<_> = back.map(|(_, which)| which).collect();
                path.reverse();
                describe_path(start.clone(), &path, &broken)
            })?;
            if let Some((there, next)) = next {
                came_from.insert(there, Some((here, which)));
                open.push_back((there, next));
            }
        }
    }
    Ok(came_from.len())
}

/// Makes random moves, and then checks that the fleet becomes idle.
fn walk(start: &World, moves: &[Move], random: &mut fastrand::Rng) -> Result<(), String> {
    let (mut world, mut path, rarity) = (start.clone(), Vec::new(), random.u8(2..20));
    for _ in 0..300 {
        let which = match random.u8(..rarity) {
            0 => *random.choice(moves).unwrap(),
            _ => Move::Step(random.usize(..start.members.len())),
        };
        path.push(which);
        let next = moves::make(&world, which)
            .map_err(|broken| describe_path(start.clone(), &path, &broken))?;
        match next {
            Some(next) => world = next,
            None => _ = path.pop(),
        }
    }
    settle(world, &mut HashSet::new())
        .map(drop)
        .map_err(|broken| describe_path(start.clone(), &path, &broken))
}

/// Checks the promises: in every state in a full sweep, and otherwise on a number of seeded
/// `walks`.
fn check(start: World, faults: &[Fault], edits: &[Edit], walks: usize) -> Result<(), String> {
    if sweep::is_full() {
        return explore(start, faults, edits).map(|count| println!("explored {count} states"));
    }
    let (moves, mut random) = (all_moves(&start, faults, edits), sweep::random());
    (0..sweep::size(walks)).try_for_each(|_| walk(&start, &moves, &mut random))
}

/// Takes one walk with many faults. The `seed` also chooses the fleet, its image and its workload.
fn walk_random_fleet(seed: u64) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let names = [
        ["a", "b", "c", "d", "e"],
        ["cp-1", "cp-2", "cp-3", "d", "e"],
    ][random.usize(..2)];
    let image = random
        .choice([
            Good, Good, Good, Sick, ShortLived, Dead, Brittle, Fading, Late,
        ])
        .unwrap();
    let start = fleet(
        &names[..random.usize(3..=5)],
        image,
        random.usize(1..=3),
        12,
    );
    let start = match names[0] == "cp-1" && random.u8(..3) == 0 {
        true => start.joined_from(random.usize(..3), Good),
        false => start,
    };
    let start = if image == Fading || random.bool() {
        with_soak(start)
    } else {
        start
    };
    let start = start.with_workload(random.choice([Single, Storage, Siblings, Pinned]).unwrap());
    let faults = [&REQUESTS[..], &BOARDS, &PEOPLE, &[Fault::Decays]].concat();
    let moves = all_moves(&start, &faults, &EDITS);
    walk(&start, &moves, &mut random)
}

#[track_caller]
fn assert_promises(world: World, faults: &[Fault], edits: &[Edit]) {
    check(world, faults, edits, SAMPLE_WALKS).unwrap_or_else(|broken| panic!("{broken}"));
}

/// Plants `bug`, and asserts that it breaks the promise whose text begins with `promise`.
#[track_caller]
fn assert_breaks(promise: &str, bug: Bug, mut world: World, faults: &[Fault], edits: &[Edit]) {
    world.bug = Some(bug);
    let broken =
        check(world, faults, edits, WALKS_TO_A_BUG).expect_err(&format!("{bug:?} went unseen"));
    assert!(
        broken.starts_with(&format!("promise {promise}")),
        "{bug:?}: {broken}"
    );
}

#[test]
fn the_promises_hold_in_whatever_order_the_nodes_act() {
    assert_promises(fleet(&["a", "b", "c"], Good, 2, 0), &[], &[]);
}

#[test]
fn the_promises_hold_whichever_request_is_slow_lost_or_cut_short() {
    assert_promises(fleet(&["a", "b", "c"], Good, 2, 1), &REQUESTS, &[]);
}

#[test]
fn the_promises_hold_whatever_befalls_a_board() {
    assert_promises(
        fleet(&["a", "b", "c"], Good, 2, 1),
        &[&BOARDS[..], &PEOPLE].concat(),
        &[],
    );
}

#[test]
fn the_promises_hold_among_control_planes_whatever_is_edited() {
    assert_promises(fleet(&["cp-1", "cp-2", "c"], Good, 1, 1), &BOARDS, &EDITS);
}

#[test]
fn the_promises_hold_where_the_control_planes_have_joined_from_a_newer_image() {
    let world = fleet(&["cp-1", "cp-2", "c"], Good, 1, 1);
    let world = world.joined_from(0, Good).joined_from(1, Good);
    assert_promises(world, &[&REQUESTS[5..], &BOARDS].concat(), &EDITS[2..]);
}

#[test]
fn the_promises_hold_with_an_image_that_fails_its_trial() {
    assert_promises(
        fleet(&["a", "b", "c"], Sick, 2, 1),
        &[&REQUESTS[..], &BOARDS, &PEOPLE].concat(),
        &EDITS,
    );
}

#[test]
fn the_promises_hold_with_an_image_that_never_boots_or_breaks_after_its_trial() {
    for image in [Dead, Brittle] {
        let faults = [&REQUESTS[5..], &BOARDS, &PEOPLE].concat();
        assert_promises(
            fleet(&["a", "b", "c"], image, 2, 1),
            &faults,
            &[Edit::Nonce, Edit::Delete],
        );
    }
}

#[test]
fn the_promises_hold_with_an_image_that_passes_its_gates_only_just_after_its_boot() {
    let faults = [&REQUESTS[5..], &BOARDS].concat();
    assert_promises(
        fleet(&["a", "b"], ShortLived, 2, 1),
        &faults,
        &[Edit::Nonce],
    );
}

#[test]
fn the_promises_hold_while_nodes_soak() {
    for image in [Good, Fading] {
        let faults = [&REQUESTS[5..], &BOARDS, &PEOPLE].concat();
        assert_promises(with_soak(fleet(&["a", "b"], image, 3, 1)), &faults, &EDITS);
    }
    assert_promises(
        with_soak(fleet(&["cp-1", "b", "c"], Good, 3, 1)),
        &BOARDS,
        &[Edit::Replace],
    );
}

#[test]
fn the_promises_hold_whatever_pods_and_budgets_the_nodes_have() {
    let faults = [&REQUESTS[5..], &BOARDS, &[Fault::Cordon]].concat();
    for workload in [Storage, Siblings, Pinned] {
        let mut world = fleet(&["a", "b"], Good, 2, 1).with_workload(workload);
        assert_promises(
            world.clone(),
            &faults,
            &[Edit::Budget, Edit::Pause, Edit::Hooks],
        );
        world.cluster.is_budget_spent = true;
        assert_promises(world, &faults, &[Edit::Budget]);
    }
}

#[test]
fn the_promises_hold_while_pods_move_to_an_image_that_runs_them_or_does_not() {
    let faults = [&REQUESTS[..], &[Fault::Stops]].concat();
    for (image, workload) in [
        (Good, Movable),
        (Good, Dependent),
        (Toxic, Movable),
        (Refusing, Movable),
        (Refusing, Stateful),
    ] {
        let world = with_soak(fleet(&["a", "b"], image, 1, 1).with_workload(workload));
        assert_promises(world, &faults, &[Edit::Pause, Edit::Budget]);
    }
    assert_promises(
        fleet(&["a", "b", "c"], Toxic, 2, 1).with_workload(Movable),
        &REQUESTS[5..],
        &[],
    );
}

#[test]
fn the_promises_hold_with_an_image_that_fails_after_a_node_has_completed_it() {
    for names in [["a", "b", "c"], ["cp-1", "b", "c"]] {
        assert_promises(fleet(&names, Late, 2, 1), &[Fault::Decays], &[]);
    }
}

#[test]
fn the_promises_hold_where_the_workers_go_before_the_control_planes() {
    let faults = [&BOARDS[..], &[Fault::Hold, Fault::Cordon]].concat();
    assert_promises(
        fleet(&["a", "cp-1", "cp-2"], Good, 2, 1),
        &faults,
        &[Edit::Pause, Edit::Hooks],
    );
}

#[test]
fn the_promises_hold_where_an_admin_has_cordoned_a_node() {
    let world = with_cordon(fleet(&["a", "cp-1"], Good, 1, 1));
    assert_promises(world, &[Fault::Hold, Fault::Dies], &[Edit::Pause]);
}

#[test]
fn the_promises_hold_where_a_node_has_none_of_the_sites_pods() {
    let faults = [Fault::Crash, Fault::Hold, Fault::Cordon, Fault::Dies];
    for (names, max_unavailable) in [(["a", "b", "c"], 2), (["a", "b", "cp-1"], 1)] {
        let world = with_empty_node(&names, Good, max_unavailable);
        assert_promises(world, &faults, &[Edit::Pause]);
    }
    assert_promises(with_empty_node(&["a", "b", "c"], Toxic, 2), &[], &[]);
    // With a new Kubernetes, the canary is a control plane, and a node of either kind may be empty.
    for names in [["cp-1", "cp-2", "c"], ["cp-1", "b", "cp-2"]] {
        assert_promises(with_empty_node(&names, Good, 1), &[], &[]);
    }
}

const SITE_REQUESTS: [SiteRequest; 3] =
    [SiteRequest::Objects, SiteRequest::Hook, SiteRequest::Pods];

#[test]
fn the_promises_hold_while_the_site_asks_the_nodes_to_wait() {
    for request in SITE_REQUESTS {
        assert_promises(
            with_request(fleet(&["a", "b"], Good, 1, 1), request),
            &[],
            &[Edit::SiteAgrees],
        );
    }
}

#[test]
fn a_site_whose_nodes_are_all_dead_comes_back_to_the_old_version() {
    for request in SITE_REQUESTS {
        for names in [&["a", "b"][..], &["cp-1", "cp-2", "c"]] {
            assert_promises(
                outage(names, request),
                &[Fault::Crash, Fault::PowerCut],
                &[],
            );
        }
    }
}

#[test]
fn a_planted_bug_breaks_each_promise_to_the_site() {
    let pair = |image| fleet(&["a", "b"], image, 1, 1);
    let waiting = SITE_REQUESTS.map(|it| {
        (
            "5: a node goes down while",
            Bug::OverlooksTheSite,
            with_request(pair(Good), it),
        )
    });
    for (promise, bug, world) in waiting.into_iter().chain([
        (
            "6: a good image is halted",
            Bug::OverlooksOtherTurns,
            pair(Good).with_workload(Dependent),
        ),
        (
            "6: a control plane goes before",
            Bug::OverlooksWhoCanGo,
            fleet(&["a", "cp-1"], Good, 1, 1),
        ),
        (
            "6: a node that can get no pods",
            Bug::OverlooksWhoCanGo,
            with_cordon(pair(Good)),
        ),
        (
            "6: a node with no pods to test",
            Bug::OverlooksTesters,
            with_empty_node(&["a", "b", "c"], Good, 1),
        ),
        (
            "7: the nodes never become idle",
            Bug::ForgetsRefusals,
            pair(Refusing).with_workload(Stateful),
        ),
        (
            "6: a node goes back by itself",
            Bug::ForgetsKubeadm,
            fleet(&["cp-1", "b"], Brittle, 1, 1),
        ),
        (
            "6: a node stays on an image",
            Bug::NeverGoesBack,
            with_soak(pair(Fading)),
        ),
        (
            "8: the OSUpgrade is Ready while",
            Bug::SumsUpAllAsReady,
            pair(Good),
        ),
        (
            "9: a node stays dead",
            Bug::TakesItselfForReady,
            outage(&["a", "b"], SiteRequest::Hook),
        ),
    ]) {
        let faults = Vec::from_iter((bug == Bug::SumsUpAllAsReady).then_some(Fault::Dies));
        assert_breaks(promise, bug, world, &faults, &[]);
    }
}

#[test]
fn a_planted_bug_of_the_handover_lets_a_second_node_boot_the_image() {
    let promise = "6: a second node boots";
    let pair = |image, workload| fleet(&["a", "b"], image, 1, 1).with_workload(workload);
    for (bug, image, workload) in [
        (Bug::OverlooksDoubts, Toxic, Movable),
        (Bug::OverlooksWorkloads, Toxic, Movable),
        (Bug::OverlooksRefusedPods, Refusing, Movable),
        (Bug::ForgetsReplacedPods, Refusing, Stateful),
    ] {
        assert_breaks(promise, bug, pair(image, workload), &[], &[]);
    }
    for bug in [
        Bug::OverlooksAStoppedCanary,
        Bug::AsksTheCanaryOnlyOnce,
        Bug::ForgetsWhatWasSent,
    ] {
        let world = with_soak(pair(Toxic, Movable));
        assert_breaks(promise, bug, world, &[Fault::Stops], &[]);
    }
}

#[test]
fn a_planted_bug_of_the_drain_shows_with_the_workload_that_it_needs() {
    let pair = |workload: Workload| fleet(&["a", "b"], Good, 1, 1).with_workload(workload);
    for (promise, bug, workload) in [
        (5, Bug::CountsVolumes, Storage),
        (5, Bug::OverlooksRefusals, Pinned),
        (7, Bug::AsksEveryBudgetFirst, Storage),
        (7, Bug::WaitsForFinalizers, Siblings),
    ] {
        let (mut harmless, edits) = (pair(Single), &[Edit::Budget]);
        harmless.bug = Some(bug);
        assert!(check(harmless, &[], edits, SAMPLE_WALKS).is_ok(), "{bug:?}");
        assert_breaks(&format!("{promise}:"), bug, pair(workload), &[], edits);
    }
}

/// The environment variable `WALKS` sets the number of walks. With it, `SEED` sets the first seed.
#[test]
fn the_promises_hold_on_random_walks_with_many_faults() {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().unwrap())
    };
    let seeds = match setting("WALKS") {
        Some(count) => Vec::from_iter((setting("SEED").unwrap_or(0)..).take(count as usize)),
        None => sweep::sample(0..1500, 90),
    };
    let failure_of = |seed| Some(format!("seed {seed}: {}", walk_random_fleet(seed).err()?));
    let broken: Vec<_> = seeds.into_iter().filter_map(failure_of).collect();
    assert!(broken.is_empty(), "{}", broken.concat());
}

#[test]
fn a_planted_bug_breaks_each_promise() {
    for (promise, bug, image, faults, edits) in [
        (1, Bug::TakesAllForReady, Good, &[Fault::Dies][..], &[][..]),
        (2, Bug::ForgetsThatItWasDown, Good, &[Fault::Dies], &[]),
        (3, Bug::OverlooksFailedLocks, Sick, &[], &[]),
        (
            4,
            Bug::ReadsTheCatalogOnce,
            Good,
            &[],
            &[Edit::Catalog(Sick)],
        ),
        (5, Bug::OverlooksVolumes, Good, &[], &[]),
        (6, Bug::SkipsTheFinalCheck, Brittle, &[], &[]),
        (6, Bug::OverlooksTheSoak, Good, &[], &[]),
        (6, Bug::SkipsTheMinimumUptime, ShortLived, &[], &[]),
        (6, Bug::EndsTheSoakEarly, Fading, &[], &[]),
        (7, Bug::GivesUpAtTheFirstRound, Good, &[], &[]),
        (7, Bug::OverlooksItsCordon, Good, &[], &[]),
    ] {
        let mut world = fleet(&["a", "b", "c"], image, if promise == 7 { 3 } else { 1 }, 1);
        if matches!(bug, Bug::OverlooksTheSoak | Bug::EndsTheSoakEarly) {
            world = with_soak(world);
        }
        assert_breaks(&format!("{promise}:"), bug, world, faults, edits);
    }
}

/// Takes a walk with an election on each node. Half of the walks end with the leader's death.
fn walk_with_leaders(seed: u64, bug: Option<Bug>) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let image = random.choice([Good, Good, Sick]).unwrap();
    let mut world = fleet(&["a", "b", "c"], image, random.usize(1..=2), 4);
    world.bug = bug;
    let faults = [&REQUESTS[5..], &BOARDS].concat();
    let moves = all_moves(
        &world,
        &faults,
        &[Edit::Nonce, Edit::Pause, Edit::Catalog(Good)],
    );
    let mut leaders = Leaders::new(&world, random.fork());
    for _ in 0..random.usize(20..150) {
        let which = match random.u8(..10) {
            0 => *random.choice(&moves).unwrap(),
            _ => Move::Step(random.usize(..3)),
        };
        if let Some(next) = moves::make(&world, which)? {
            leaders.follow(&world, &next, matches!(which, Move::Step(_)))?;
            world = next;
        }
    }
    if random.bool() {
        leaders.kill_leader();
    }
    leaders.check_end(&settle(world, &mut HashSet::new())?)
}

#[test]
fn some_node_keeps_the_status_true_whichever_leader_reboots_or_dies() {
    for seed in sweep::sample(0..1000, 30) {
        assert_eq!(walk_with_leaders(seed, None), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_planted_bug_of_the_election_shows() {
    for (bug, broken) in [
        (
            Bug::NeverChecksTheLeader,
            "7: the stored status stays false",
        ),
        (
            Bug::LeadsWithItsLock,
            "7: a node that may never come back takes the lead",
        ),
    ] {
        let mut results = (0..100).map(|seed| walk_with_leaders(seed, Some(bug)));
        assert!(
            results.any(|result| result == Err(broken.into())),
            "{bug:?} went unseen"
        );
    }
}
