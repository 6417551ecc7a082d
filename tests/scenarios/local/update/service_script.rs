//! Tests `board/common/slotup-service`, the script that every init system starts. The script gets
//! only the programs that Buildroot's BusyBox has. Shell code stands in for slotup where it has to
//! fail in a way that the real binary cannot be made to.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::rig::{Board, ENV_SIZE, Image, Running, busybox_path, eventually, full_pipe, tool};

const SERVICE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/common/slotup-service");
/// Shell code for [`service`] that runs the real slotup.
const REAL: &str = concat!("exec ", env!("CARGO_BIN_EXE_slotup"), " --root . \"$@\"");

/// A setting with which the service does not sleep between its polls. Each poll adds a byte to the
/// board's file `polls`.
const NO_PAUSES: &str =
    "sleep() { if [ $1 = 0.1 ]; then echo >>polls; else command sleep $1; fi; }";

/// Returns a command that runs the service with these `settings`, and with the shell code `script`
/// in place of slotup. The board's file `calls` gets a line for each call of slotup, and the file
/// `resets` gets one for each reboot.
fn service(board: &Board, script: &str, settings: &str) -> Command {
    board.program("slotup", &format!("echo $1 >>calls; {script}"));
    let defaults = format!(
        "SLOTUP=./slotup CMDLINE=proc/cmdline RUNTIME=run/slotup LOG_FILE=log INTERVAL=0\n\
         note() {{ echo >>resets; }}; REBOOT=note; logger() {{ false; }}\n{settings}"
    );
    let mut command = Command::new(SERVICE);
    command
        .current_dir(board.path(""))
        .env("PATH", busybox_path(board))
        .env("SLOTUP_DEFAULTS", board.write("defaults", defaults));
    command
}

/// Starts the [`service`], with its log going to the board's file `log`.
fn serve(board: &Board, script: &str, settings: &str) -> Running {
    Running::start(service(board, script, settings).arg("--log"))
}

fn booted_with(cmdline: &str) -> Board {
    let board = Board::new();
    board.start_with(cmdline);
    board
}

fn on_trial() -> Board {
    let board = Board::new();
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board
}

/// Waits until the service asks for a reboot, and then stops the service.
#[track_caller]
fn reboots(board: &Board, service: Running) {
    eventually("it reboots", || !board.read("resets").is_empty());
    service.terminate().ok();
}

/// Waits until the service has started slotup `runs` more times, and then stops the service.
/// Asserts that it has not asked for a reboot.
#[track_caller]
fn stays_up(board: &Board, service: Running, runs: usize) {
    let count = || board.text("calls").matches("run").count();
    let before = count();
    eventually("slotup is run again", || count() >= before + runs);
    service.terminate().ok();
    assert_eq!(board.text("resets"), "", "{}", board.text("log"));
}

#[test]
fn a_slotup_that_dies_hangs_or_does_nothing_in_a_trial_leads_to_a_reboot() {
    let answers = |status| format!("[ $1 = run ] || exit {status}; ");
    let (says_trial, is_lost) = (answers(10), answers(1));
    for (cmdline, script, settings) in [
        ("slotup.trial=1", "exit 127".into(), ""),
        ("slotup.trial=1", "exit 0".into(), ""),
        ("slotup.trial=1", "exit 2".into(), "DEVICE_WAIT=1"),
        ("slotup.trial=1", "exit 75".into(), "TRIAL_LIMIT=1"),
        (
            "slotup.trial=1",
            "exec sleep 60".into(),
            &format!("TRIAL_LIMIT=1; {NO_PAUSES}"),
        ),
        (
            "slotup.trial=1",
            format!("{is_lost}exit 1"),
            "DEVICE_WAIT=1",
        ),
        ("", format!("{says_trial}kill -SEGV $$"), ""),
        ("", format!("{says_trial}exec sleep 600"), "TRIAL_LIMIT=1"),
    ] {
        let board = booted_with(cmdline);
        // A file from an earlier boot is still there, as it is when /run is not a tmpfs.
        board.write("run/slotup/trial-over", "an earlier boot\n");
        reboots(&board, serve(&board, &script, settings));
    }
}

#[test]
fn slotup_tells_the_service_of_a_trial_by_an_exit_status_alone() {
    let board = on_trial();
    let check = || board.slotup(&["status", "--check-trial"]);
    assert_eq!(check().exits(10, "").log(), "");
    board.slotup(&["confirm"]).ok();
    assert_eq!(check().exits(11, "").log(), "");
    board.start_with("root=/dev/ram0");
    check().exits(1, "neither slot is running");
}

#[test]
fn a_mistake_in_the_settings_does_not_keep_the_service_from_guarding_a_trial() {
    for (script, settings) in [
        ("exit 75", "TRIAL_LIMIT=1\r\n"),
        ("exit 127", "LOG_FILE='unfinished\n"),
        ("exit 127", "set -eu; false; [ -r absent ] || return 0\n"),
        ("exit 2", "DEVICE_WAIT=1s\n"),
    ] {
        let board = booted_with("slotup.trial=1");
        reboots(&board, serve(&board, script, settings));
    }
    let board = booted_with("slotup.trial=1");
    stays_up(&board, serve(&board, "exit 75", "TRIAL_LIMIT=never"), 5);
}

#[test]
fn outside_a_trial_nothing_reboots_and_the_log_stays_bounded() {
    let ended_then_broke = "[ -e said ] || { [ $1 = run ] || { touch said; exit 11; }; exit; }; ";
    for (cmdline, start, status) in [
        ("slotup.trial=0", "", 127),
        ("slotup.trial=1", "", 75),
        ("slotup.trial=1", ended_then_broke, 127),
    ] {
        let board = booted_with(cmdline);
        let script = format!("{start}seq 7; exit {status}");
        stays_up(&board, serve(&board, &script, "LOG_LINES=10"), 20);
        let lines = |name| board.text(name).lines().count();
        assert!(lines("log") <= 10 && lines("log.old") <= 10);
        eventually("the log has been rotated", || lines("log.old") == 10);
    }
}

#[test]
fn a_confirmed_board_is_not_rebooted_whatever_breaks_afterwards() {
    // slotup breaks before the service can ask it about the trial. Each service that starts in this
    // boot learns from the file `trial-over` that the trial has ended.
    let board = on_trial();
    board.slotup(&["confirm"]).ok();
    for script in ["exit 127", "sleep 1; exit 1", "[ $1 = run ] || sleep 60"] {
        stays_up(&board, serve(&board, script, "TRIAL_LIMIT=0"), 3);
    }

    // The file `trial-over` cannot be written, so the service has to remember what slotup answered
    // before it broke.
    let board = on_trial();
    board.write("run", "not a folder");
    let script = format!("[ $1 = status ] && [ ! -e broken ] && {REAL}; sleep 1; exit 75");
    let service = serve(
        &board,
        &format!("[ ! -e broken ] || exit 127; {script}"),
        "",
    );
    board.slotup(&["confirm"]).ok();
    eventually("it has stopped asking", || {
        board.text("calls").ends_with(&"run\n".repeat(5))
    });
    board.write("broken", "");
    stays_up(&board, service, 3);

    // A person has ended the trial by hand, with U-Boot's tools.
    let board = on_trial();
    board.fw_setenv("upgrade_available", "0");
    let tool = "fw_printenv() { /usr/bin/fw_printenv -c etc/fw_env.config \"$@\"; }";
    stays_up(&board, serve(&board, "exit 127", tool), 3);
}

#[test]
fn the_trial_limit_passes_without_a_reboot_once_the_real_slotup_has_confirmed() {
    let board = on_trial();
    board.slotup(&["run", "--wait", "0s"]).exits(0, "confirmed");
    fs::remove_dir_all(board.path("run")).unwrap();
    let service = serve(&board, REAL, "TRIAL_LIMIT=1");
    eventually("slotup runs", || board.text("log").contains("kubeconfig"));
    sleep(Duration::from_secs(3));
    stays_up(&board, service, 0);
}

#[test]
fn a_stop_waits_for_a_slotup_that_does_not_end_only_while_kubeadm_runs() {
    let board = booted_with("slotup.slot=a");
    let ignores_sigterm =
        "[ $1 = run ] || exit; trap '' TERM; echo $$ >pid; while :; do sleep 0.1; done";
    board.write("run/slotup/kubeadm-runs", "");
    let service = serve(&board, ignores_sigterm, NO_PAUSES);
    eventually("slotup runs", || board.text("pid").ends_with('\n'));
    let is_alive = || fs::exists(format!("/proc/{}/exe", board.text("pid").trim())).unwrap();
    tool("kill", &[&service.child.id().to_string()]);
    eventually("a minute's polls have passed", || {
        board.read("polls").len() > 600
    });
    assert!(is_alive());
    fs::remove_file(board.path("run/slotup/kubeadm-runs")).unwrap();
    service.finish().exits(1, "");
    eventually("it is ended", || !is_alive());
}

#[test]
fn the_default_that_fw_printenv_shows_for_an_unreadable_environment_is_not_believed() {
    let board = on_trial();
    board.write("env", [0; 2 * ENV_SIZE]);
    board.write("default.env", "upgrade_available=0\n");
    let tool = "fw_printenv() { /usr/bin/fw_printenv -c etc/fw_env.config -f default.env \"$@\"; }";
    reboots(
        &board,
        serve(&board, REAL, &format!("{tool}; DEVICE_WAIT=1")),
    );
}

#[test]
fn a_status_that_hangs_is_asked_only_once() {
    let board = booted_with("slotup.trial=1");
    let service = serve(&board, "[ $1 = run ] || exec sleep 60; exit 75", NO_PAUSES);
    stays_up(&board, service, 3);
    assert_eq!(board.text("calls").matches("status").count(), 1);
}

#[test]
fn an_environment_that_appears_late_is_waited_for() {
    let board = on_trial();
    board.configure(json!({"health": {"minUptime": "0s"}}));
    fs::rename(board.path("env"), board.path("late")).unwrap();
    let service = serve(&board, REAL, "");
    eventually("slotup has missed it twice", || {
        board.text("log").matches("No such file").count() >= 2
    });
    fs::rename(board.path("late"), board.path("env")).unwrap();
    eventually("it confirms", || board.text("log").contains("confirmed"));
    stays_up(&board, service, 0);
}

#[test]
fn a_blocked_log_keeps_the_service_neither_from_rebooting_nor_from_stopping() {
    let board = booted_with("slotup.trial=1");
    let (_reader, writer) = full_pipe();
    let mut command = service(
        &board,
        "kill -SEGV $$",
        "note() { echo going down; echo >>resets; }",
    );
    command.stdout(writer.try_clone().unwrap()).stderr(writer);
    reboots(&board, Running::start_uncaptured(&mut command));
}
