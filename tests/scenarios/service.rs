//! The script that every init system starts, with stand-ins for a slotup that
//! fails in ways that the real one cannot be made to.

use std::process::Command;

use crate::rig::{Board, Running, eventually};

/// Runs the service until `is_done`. Its slotup is the shell code `script`.
fn serve(cmdline: &str, script: &str, settings: &str, is_done: impl Fn(&Board) -> bool) -> Board {
    let board = Board::new();
    board.hook("slotup", script);
    board.write("cmdline", cmdline);
    let defaults = format!(
        "SLOTUP=etc/slotup/hooks/slotup CMDLINE=cmdline RUNTIME=run LOG_FILE=log INTERVAL=0\n\
         note() {{ echo >>reboots; }}; REBOOT=note; logger() {{ false; }}\n{settings}"
    );
    let mut command = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/board/common/slotup-service"
    ));
    command
        .arg("--log")
        .current_dir(board.path(""))
        .env("SLOTUP_DEFAULTS", board.write("defaults", defaults));
    let service = Running::start(&mut command);
    eventually("the service gets there", || is_done(&board));
    service.terminate().ok();
    board
}

#[test]
fn a_slotup_that_dies_hangs_or_does_nothing_in_a_trial_leads_to_a_reboot() {
    let says_trial = "[ $1 = run ] || exec echo '\"trial\": true'; ";
    for (cmdline, script, settings) in [
        ("slotup.trial=1", "exit 127".into(), ""),
        ("slotup.trial=1", "exit 0".into(), ""),
        ("", format!("{says_trial}kill -SEGV $$"), ""),
        ("", format!("{says_trial}exec sleep 600"), "TRIAL_LIMIT=1"),
    ] {
        serve(cmdline, &script, settings, |board| board.reboots() > 0);
    }
}

#[test]
fn outside_a_trial_nothing_reboots_and_the_log_stays_bounded() {
    let ended_then_broke =
        "[ -e said ] || { [ $1 = run ] || { touch said; echo '\"trial\": false'; }; exit; }; ";
    for (cmdline, start, status) in [
        ("slotup.trial=0", "", 127),
        ("slotup.trial=1", "", 75),
        ("slotup.trial=1", ended_then_broke, 127),
    ] {
        let script = format!("{start}echo >>passes; seq 7; exit {status}");
        let board = serve(cmdline, &script, "LOG_LINES=10", |board| {
            board.read("passes").len() > 20 && !board.read("log.old").is_empty()
        });
        assert_eq!(board.reboots(), 0);
        let lines = |name| {
            board
                .read(name)
                .iter()
                .filter(|&&byte| byte == b'\n')
                .count()
        };
        assert!(lines("log") <= 10 && lines("log.old") == 10);
    }
}
