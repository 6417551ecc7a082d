//! Tests that this build ("today's binary") works together with the released binary, both on one
//! board and in one cluster.

use serde_json::json;

use crate::rig::{Board, Cluster, Fleet, Image, Server, upgrade};

/// Whether the board runs this build. Only this build accepts the key `env.allowSingleCopy`.
fn runs_today(board: &Board) -> bool {
    let config = board.write("today.yaml", "env: {allowSingleCopy: true}");
    board.slotup(&["--config", &config, "manifests"]).status == Some(0)
}

#[test]
fn the_release_falls_back_from_todays_binary_then_updates_to_it_and_can_be_returned_to() {
    let board = Board::new().without_health_timeout();
    board.as_released();
    board.ask_for(&Image::unhealthy("v1.32.1"));
    board.run().exits(0, "rebooting");
    assert!(!runs_today(&board) && board.boot() == "b" && runs_today(&board));
    board.run().exits(1, "failed its trial");
    assert!(board.boot() == "a" && !runs_today(&board));
    board.untouched_by(|| board.run().exits(1, "the health hook 10-rig failed"));

    board.ask_for(&Image::new("v1.32.2"));
    board.run().exits(0, "rebooting");
    board.boot();
    board.run().exits(0, "up to date");
    assert!(runs_today(&board));

    board.slotup(&["rollback"]).ok();
    assert!(board.boot() == "a" && !runs_today(&board));
    board.run().exits(1, "rolled back by hand");
    assert_eq!(board.slot_states(), "running a, next a; a good, b bad");
}

#[test]
fn the_release_shares_a_cluster_and_todays_manifests_with_todays_binary() {
    let (cluster, old) = (Cluster::bare(), Board::new());
    cluster.apply_manifests(old.as_released());
    // This applies today's manifests over the release's.
    let fleet = Fleet::in_cluster(cluster, &["old-1", "old-2", "new-1", "new-2"]);
    for member in &fleet.members {
        member.board.configure(json!({"health": {"timeout": "0s"}}));
        if member.name.starts_with("old") {
            member.board.as_released();
        }
    }
    let cordons = fleet.watch_cordons();
    fleet.switch_on();

    // A failure under either binary halts the nodes that run the other.
    for (round, canary) in ["old-1", "new-1"].into_iter().enumerate() {
        let others = fleet.members.iter().filter(|member| member.name != canary);
        let hold = |switch| {
            others
                .clone()
                .for_each(|other| _ = other.board.slotup(&["hold", switch]).ok())
        };
        hold("on");
        fleet.ask_for(
            &[Image::unhealthy(&format!("v1.32.{}", round + 1))],
            json!({}),
        );
        let held = format!("{canary} reboot-0 failed");
        fleet.until(&held, |_| fleet.cluster.cordons_and_locks() == held);
        hold("off");
        for other in others.clone() {
            fleet.until_phase(&other.name, "Pending/RolloutHalted");
        }
    }
    assert_eq!(fleet.journal("boots").len(), 4);

    let good = [Image::new("v1.32.3")];
    for member in &fleet.members {
        member
            .board
            .configure(json!({"health": {"timeout": "60s"}}));
    }
    fleet.ask_for(
        &good,
        json!({"window": {"start": "00:00", "duration": "24h"}}),
    );
    fleet.completes(&good[0]);
    assert_eq!((fleet.journal("boots").len(), cordons.most()), (8, 1));
    assert!(fleet.members.iter().all(|member| runs_today(&member.board)));
}

#[test]
fn the_released_binary_refuses_an_image_of_several_parts_before_it_writes() {
    let (board, image) = (
        Board::new().with_boot_partitions(4096),
        Image::new("v1.32.1"),
    );
    let (root, packed) = (board.write("root", &image.bytes), board.path("packed"));
    let part = format!("--part=boot={}", board.write("part", [1; 512]));
    let pack = [
        "pack",
        &root,
        &part,
        "--version=v1.32.1",
        "--level=1",
        "--output",
        &packed,
    ];
    let mut entry: serde_json::Value =
        serde_norway::from_str(&board.slotup(&pack).ok().text()).unwrap();
    board.as_released().untouched_by(|| {
        board.slotup(&["install", &packed]).exits(2, "--version");
        let install = ["install", &packed, "--version=v1.32.1"];
        board.slotup(&install).exits(1, "the image is text");
        entry["url"] = Server::of(board.read("packed")).url("/").into();
        board.ask(&upgrade(&[entry]));
        board.run().exits(1, "the image is text");
    });
}
