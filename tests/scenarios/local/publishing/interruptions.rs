//! Tests that a folder's catalog stays true through kills, full disks and two publishers at once.

use std::fs::File;

use rustix::fs::{FlockOperation, flock};

use crate::rig::Releases;

/// Runs `arguments` again and again on a folder that holds v1.0.0 and v1.0.1. strace gives the
/// first of these system `calls` the `fault`, then the second, and so on until the command
/// succeeds. Returns how many runs have failed.
fn at_each_call(calls: &str, fault: &str, arguments: &[&str]) -> usize {
    let original = Releases::new();
    original.publish("v1.0.0", &[]);
    original.publish("v1.0.1", &["--stable"]);
    let raw = original.files.write("raw", Releases::image("v1.0.2").bytes);
    for number in 1.. {
        let releases = Releases::new();
        crate::rig::tool("cp", &["-r", &original.path, &releases.path]);
        let arguments = arguments.iter().map(|&it| match it {
            "DIR" => &*releases.path,
            "IMAGE" => &raw,
            other => other,
        });
        let arguments = Vec::from_iter(arguments);
        let inject = format!("inject={calls}:{fault}:when={number}");
        let outcome = releases
            .files
            .under(&["strace", "-o/dev/null", "-e", &inject], &arguments);
        releases.catalog(&["check"]).ok();
        if outcome.status == Some(0) {
            return number - 1;
        }
        if outcome.status.is_some() {
            assert!(
                outcome.stderr.contains("No space left"),
                "{}",
                outcome.stderr
            );
            assert!(
                !releases.names().contains(".slotup"),
                "{}",
                releases.names()
            );
        }
        releases.files.slotup(&arguments).ok();
        releases.catalog(&["check"]).ok();
        assert!(
            !releases.names().contains(".slotup"),
            "{}",
            releases.names()
        );
    }
    unreachable!()
}

const PUBLISH: [&str; 11] = [
    "publish",
    "IMAGE",
    "--version",
    "v1.0.2",
    "--to",
    "DIR",
    "--level",
    "1",
    "--deltas",
    "1",
    "--stable",
];
const RENAMES: &str = "?rename,?renameat,?renameat2";

#[test]
fn a_kill_at_any_rename_leaves_a_true_catalog_and_the_next_run_finishes() {
    assert_eq!(at_each_call(RENAMES, "signal=KILL", &PUBLISH), 3);
    let prune = ["catalog", "DIR", "prune", "--keep", "1"];
    assert_eq!(at_each_call(RENAMES, "signal=KILL", &prune), 1);
}

#[test]
fn a_full_disk_at_any_flush_leaves_a_true_catalog_and_no_draft() {
    assert_eq!(at_each_call("fsync", "error=ENOSPC", &PUBLISH), 5);
}

#[test]
fn publishers_at_once_lose_nothing() {
    let releases = Releases::new();
    let start =
        |(version, board)| releases.spawn(&Releases::image(version), &["--compatible", board]);
    let all = [
        ("v1.0.0", "a"),
        ("v1.0.0", "b"),
        ("v1.0.1", "a"),
        ("v1.0.2", "b"),
    ];
    for publisher in all.map(start) {
        publisher.finish().ok();
    }
    releases.catalog(&["check"]).exits(0, "4 images");
}

#[test]
fn a_version_can_be_blocked_while_another_is_being_published() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &[]);
    let other_publisher = File::open(releases.file(".publish.lock")).unwrap();
    flock(&other_publisher, FlockOperation::LockExclusive).unwrap();
    let waiting = releases
        .spawn(&Releases::image("v1.0.1"), &[])
        .until("waiting for another");
    releases.catalog(&["block", "v1.0.0"]).ok();
    flock(&other_publisher, FlockOperation::Unlock).unwrap();
    waiting.finish().ok();
    let catalog = releases.parsed();
    assert_eq!(
        [&catalog["blocked"][0], &catalog["images"][1]["version"]],
        ["v1.0.0", "v1.0.1"]
    );
}
