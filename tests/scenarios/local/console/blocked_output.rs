//! Tests that slotup goes on working while its standard output and standard error are blocked,
//! either by a terminal that has been stopped with XOFF or by a full pipe.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Action, tcflow};
use serde_json::json;

use crate::rig::{Board, Image, Running, eventually, full_pipe};

/// The two ends of a blocked output. The test keeps the first end open, and a write to the second
/// end blocks.
type Blocked = (OwnedFd, OwnedFd);

/// Returns the two ends of a pseudo-terminal whose output is stopped, as it is after Ctrl-S.
pub fn stopped_terminal() -> Blocked {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = openpt(flags).unwrap();
    unlockpt(&keyboard).unwrap();
    let terminal = ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    tcflow(&terminal, Action::OOff).unwrap();
    (keyboard, terminal)
}

/// Starts slotup with its standard output and standard error both sent to `output`.
pub fn spawn(board: &Board, arguments: &[&str], output: &OwnedFd) -> Running {
    let [stdout, stderr] = [(); 2].map(|()| output.try_clone().unwrap());
    Running::start_uncaptured(board.command(arguments).stdout(stdout).stderr(stderr))
}

#[test]
fn a_failing_trial_is_rolled_back() {
    for (_reader, output) in [stopped_terminal(), full_pipe()] {
        let board = Board::new().without_health_timeout();
        board.install(&Image::new("v1.32.1")).ok();
        board.hook("health.d/talkative", "seq 100000; exit 1");
        board.boot();
        spawn(&board, &["run"], &output).finish().exits(1, "");
        assert_eq!(board.slot_states(), "running b, next a; a good, b bad");
        assert_eq!(board.reboots(), 1);
    }
}

#[test]
fn a_signal_ends_slotup_and_frees_its_file_locks() {
    for (_reader, output) in [stopped_terminal(), full_pipe()] {
        let board = Board::new();
        board.install(&Image::unhealthy("v1.32.1")).ok();
        board.hook("health.d/0-note", "touch $SLOTUP_ROOT/probing");
        board.boot();
        let run = spawn(&board, &["run", "--watch"], &output);
        eventually("the gates run", || {
            std::fs::exists(board.path("probing")).unwrap()
        });
        run.terminate().ok();
        board.slotup(&["confirm"]).ok();
    }
}

#[test]
fn an_unblocked_log_has_the_newest_lines_and_says_that_it_lost_some() {
    let (board, (reader, output)) = (Board::new(), full_pipe());
    board.configure(json!({"health": {"timeout": "10m"}}));
    board.install(&Image::new("v1.32.1")).ok();
    let flood =
        "seq -f %0900.0f 999; echo >>$SLOTUP_ROOT/tries; [ $(wc -l <$SLOTUP_ROOT/tries) = 3 ]";
    board.hook("health.d/flood", flood);
    board.boot();
    let run = spawn(&board, &["run", "--watch"], &output);
    drop(output);
    eventually("it confirms", || board.slot_states().ends_with("b good"));

    let (mut reader, mut log) = (File::from(reader), String::new());
    eventually("the log catches up", || {
        let mut bytes = [0; 1 << 16];
        let length = reader.read(&mut bytes).unwrap();
        log += std::str::from_utf8(&bytes[..length]).unwrap();
        log.contains("confirmed v1.32.1")
    });
    assert!(log.contains("the log was blocked, and lost") && log.len() < 1_300_000);
    run.terminate().ok();
}

#[test]
fn a_slow_reader_gets_the_final_error_and_does_not_keep_the_command_from_ending() {
    let (board, (reader, output)) = (Board::new().without_health_timeout(), full_pipe());
    board.install(&Image::new("v1.32.1")).ok();
    board.hook("health.d/flood", "seq -f %0900.0f 999; exit 1");
    board.boot();
    let run = spawn(&board, &["run"], &output);
    drop(output);
    let (mut reader, mut log) = (File::from(reader), String::new());
    while (&mut reader).take(4096).read_to_string(&mut log).unwrap() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    run.finish().exits(1, "");
    assert!(log.contains("error: v1.32.1 in slot b failed its trial") && log.len() < 600_000);
}
