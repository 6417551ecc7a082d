//! Tests what happens to a `run` that is under way when a second command starts, its OSUpgrade
//! changes, or it gets a signal.

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Board, Image, Running, Server, upgrade};

/// Starts a `run` whose download stalls, and returns once it has begun to write `image`.
fn stuck_run(board: &Board, image: &Image) -> Running {
    let server = Server::stalling(image.bytes.clone());
    board.ask(&upgrade(&[image.entry(&server.url("/image"))]));
    board.spawn_run(&[]).until("writing v1.32.1")
}

#[test]
fn a_second_run_says_what_the_first_is_doing() {
    let board = Board::new();
    let first = stuck_run(&board, &Image::new("v1.32.1"));
    board.run().exits(
        75,
        &format!(
            "installing v1.32.1 in slot b (process {})",
            first.child.id()
        ),
    );
    assert_eq!(board.slot_states(), "running a, next a; a good, b writing");
}

#[test]
fn run_gives_way_to_install() {
    let (board, rescue) = (Board::new(), Image::new("v1.32.7"));
    let run = stuck_run(&board, &Image::new("v1.32.1"));
    board.install(&rescue).exits(0, "armed v1.32.7");
    run.finish().exits(75, "gave way");
    assert!(board.holds("b", &rescue));
}

#[test]
fn run_gives_way_to_the_hold() {
    let board = Board::new();
    let run = stuck_run(&board, &Image::new("v1.32.1"));
    board.slotup(&["hold", "on"]).ok();
    run.finish().exits(0, "on hold");
    assert_eq!(
        (board.slot_states().as_str(), board.reboots()),
        ("running a, next a; a good, b writing", 0)
    );
}

#[test]
fn a_person_can_end_a_trial_while_run_is_checking_the_gates() {
    for (command, words, summary) in [
        ("confirm", "up to date", "running b, next b; a good, b good"),
        (
            "rollback",
            "chosen by hand",
            "running b, next a; a good, b bad",
        ),
    ] {
        let board = Board::new();
        board.ask_for(&Image::unhealthy("v1.32.1"));
        board.run().ok();
        board.boot();
        let run = board.spawn_run(&[]).until("not healthy yet");
        board.slotup(&[command]).ok();
        run.finish().exits(0, words);
        assert_eq!(
            (board.slot_states().as_str(), board.reboots()),
            (summary, 1)
        );
    }
}

#[test]
fn a_changed_spec_is_noticed_while_the_download_is_stuck() {
    let (board, corrected) = (Board::new(), Image::new("v1.32.2"));
    let run = stuck_run(&board, &Image::new("v1.32.1"));
    board.ask_for(&corrected);
    run.finish().exits(0, "rebooting into v1.32.2");
    assert!(board.holds("b", &corrected));
}

#[test]
fn a_run_that_is_stopped_or_killed_in_mid_write_boots_the_old_slot_and_finishes_later() {
    for (signal, status) in [(Signal::TERM, Some(75)), (Signal::KILL, None)] {
        let (board, image) = (Board::new(), Image::new("v1.32.1"));
        let run = stuck_run(&board, &image);
        kill_process(Pid::from_child(&run.child), signal).unwrap();
        assert_eq!(run.finish().status, status);
        assert_eq!(board.boot(), "a");
        board.run().ok();
        assert!(board.holds("b", &image));
    }
}

#[test]
fn a_signal_during_a_trial_leaves_the_trial_open() {
    let board = Board::new().without_health_timeout();
    board.hook("health.d/slow", "echo started; sleep 600");
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    let run = board.spawn(&["run"]).until("started");
    kill_process(Pid::from_child(&run.child), Signal::TERM).unwrap();
    run.finish().exits(75, "signal");
    assert_eq!(board.status()["trial"], true);
}
