//! Runs five boards under random faults and actions of an operator, and checks the promises from
//! outside. The environment variable `SEED` chooses other faults, and `ROUNDS` makes the test
//! longer.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use crate::rig::{Fleet, Image, Member, pods};

const MAX_UNAVAILABLE: usize = 2;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

struct Scenario {
    fleet: Fleet,
    random: Rng,
}

impl Scenario {
    fn random_member(&mut self) -> std::sync::Arc<Member> {
        self.random.choice(&self.fleet.members).unwrap().clone()
    }

    fn boots(&self, image: &Image) -> usize {
        self.fleet
            .journal(&format!("boots {}", image.version))
            .len()
    }

    fn ask_for(&self, image: &Image) {
        let spec = json!({"maxUnavailable": MAX_UNAVAILABLE});
        self.fleet.ask_for(std::slice::from_ref(image), spec);
    }

    /// Causes this many random disturbances. None of them may change how the rollout ends.
    fn disturb(&mut self, times: u8) {
        for _ in 0..times {
            let (member, pause) = (self.random_member(), self.random.u64(..1500));
            let (cluster, name) = (&self.fleet.cluster, &member.name);
            let for_a_while = |set: &dyn Fn(bool)| {
                set(true);
                std::thread::sleep(Duration::from_millis(pause));
                set(false);
            };
            match self.random.u8(..12) {
                0..3 => for_a_while(&|_| member.kill()),
                3..5 => for_a_while(&|on| cluster.edit_spec(json!({"paused": on}))),
                5..7 => for_a_while(&|on| {
                    member
                        .board
                        .slotup(&["hold", if on { "on" } else { "off" }])
                        .ok();
                }),
                7..9 => cluster.admin("delete osup --all -n mono-system --wait=false"),
                9..11 => cluster.admin(&format!("label node {name} monok8s.io/version-")),
                _ => {
                    cluster.script("stop-apiserver", &[]);
                    cluster.script("start-apiserver", &[]);
                }
            }
        }
    }

    fn until_all_but_one_are_halted(&self) {
        self.fleet.until("the rollout is halted", |_| {
            let (cluster, members) = (&self.fleet.cluster, self.fleet.members.iter());
            let mut phases: Vec<_> = members
                .map(|member| cluster.phase_of(&member.name))
                .collect();
            phases.retain(|phase| !matches!(&**phase, "Pending/RolloutHalted" | "Completed"));
            phases == ["Failed/RolledBack"] && !cluster.cordons_and_locks().contains("cordoned")
        });
    }

    /// Rolls out a bad image. Only one node may boot it, whatever the disturbances are.
    fn bad_image(&mut self, image: &Image) {
        self.ask_for(image);
        self.disturb(3);
        self.until_all_but_one_are_halted();
        self.disturb(3);
        self.until_all_but_one_are_halted();
        assert_eq!(self.boots(image), 1);
    }

    /// Rolls out an image while one node is down, so that the others have to update one at a time.
    fn node_down(&mut self, image: &Image) {
        let (down, api) = (self.random_member(), self.fleet.cluster.api.clone());
        down.is_on.store(false, Relaxed);
        down.kill();
        down.report(&api, "Unknown").unwrap();
        let cordons = self.fleet.watch_cordons();
        self.ask_for(image);
        self.disturb(4);
        self.fleet.until("the others are done", |_| {
            self.boots(image) == 4 && !self.fleet.cluster.cordons_and_locks().contains("cordoned")
        });
        assert_eq!(cordons.most(), MAX_UNAVAILABLE - 1);
        down.report(&api, "True").unwrap();
        down.is_on.store(true, Relaxed);
        self.fleet.completes(image);
    }

    /// Rolls out an image, rolls back by hand the first node that has finished, and then ends the
    /// halt with a new `retryNonce`.
    fn rolled_back(&mut self, image: &Image) {
        self.ask_for(image);
        let label = format!(
            "/api/v1/nodes?labelSelector=monok8s.io/version={}",
            image.version
        );
        let mut finished = Vec::new();
        self.fleet.until("one has finished", |api| {
            finished = api.list(&label).unwrap_or_default();
            !finished.is_empty()
        });
        let mut members = self.fleet.members.iter();
        let first = members.find(|member| finished[0]["metadata"]["name"] == member.name);
        first.unwrap().board.slotup(&["rollback", "--reboot"]).ok();
        let on_their_way = self.boots(image) + MAX_UNAVAILABLE;
        self.disturb(2);
        self.until_all_but_one_are_halted();
        assert!(self.boots(image) <= on_their_way);
        self.fleet
            .cluster
            .edit_spec(json!({"retryNonce": image.version}));
        self.disturb(3);
        self.fleet.completes(image);
    }
}

#[test]
fn the_promises_hold_under_random_faults() {
    let fleet = Fleet::of(&["node-1", "node-2", "node-3", "node-4", "node-5"]);
    fleet.run_pods(5, 4);
    let cordons = fleet.watch_cordons();
    let serving = fleet.watch("/api/v1/pods", pods::is_serving);
    fleet.switch_on();
    let mut scenario = Scenario {
        fleet,
        random: Rng::with_seed(setting("SEED", 1)),
    };
    for round in 0..setting("ROUNDS", 1) {
        let version = |step| format!("v1.32.{}{step}", round + 1);
        scenario.bad_image(&Image::dead(&version(0)));
        scenario.rolled_back(&Image::new(&version(1)));
        scenario.node_down(&Image::new(&version(2)));
    }
    assert!(cordons.most() <= MAX_UNAVAILABLE);
    assert_eq!(serving.fewest(), 4);
    assert_eq!(scenario.fleet.journal("under a pod"), [""; 0]);
}
