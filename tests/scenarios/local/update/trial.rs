//! Tests what an image has to do to pass its trial: reach `health.minUptime`, and pass the health
//! hooks that slotup ships.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::rig::{Board, ENV_SIZE, Image, Running, busybox_path};

fn uptime() -> u64 {
    let text = fs::read_to_string("/proc/uptime").unwrap();
    text.split('.').next().unwrap().parse().unwrap()
}

/// Returns a board that is on trial with a `health.timeout` of zero. Also returns its
/// `health.minUptime`, which this host reaches in `seconds` from now.
fn on_trial(seconds: u64) -> (Board, u64) {
    let board = Board::new();
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    let min_uptime = uptime() + seconds;
    board.configure(json!({"health": {"timeout": "0s", "minUptime": format!("{min_uptime}s")}}));
    (board, min_uptime)
}

#[test]
fn an_image_is_not_confirmed_before_min_uptime_even_with_no_hook() {
    let (board, min_uptime) = on_trial(4);
    fs::remove_dir_all(board.path("etc/slotup/hooks")).unwrap();
    board.slotup(&["run", "--wait", "0s"]).exits(0, "confirmed");
    assert!(uptime() >= min_uptime);
}

#[test]
fn the_gates_have_to_pass_again_at_min_uptime() {
    let (board, min_uptime) = on_trial(15);
    board.hook("health.d/once", "mkdir $SLOTUP_ROOT/passed");
    board.slotup(&["run"]).exits(1, "failed its trial");
    assert!(uptime() >= min_uptime);
    assert_eq!(board.slot_states(), "running b, next a; a good, b bad");
}

#[test]
fn a_slow_hook_gets_its_whole_time_when_min_uptime_is_past_the_timeout() {
    let (board, _) = on_trial(15);
    board.hook("health.d/slow", "mkdir $SLOTUP_ROOT/passed || sleep 6");
    board.slotup(&["run"]).exits(0, "confirmed");
}

#[test]
fn neither_a_failure_nor_a_person_nor_a_signal_waits_for_min_uptime() {
    let (board, _) = on_trial(100_000);
    let run = board.spawn(&["run"]).until("healthy so far");
    run.terminate().exits(75, "signal");
    assert_eq!(board.slot_states(), "running b, next b; a good, b trial");

    let run = board.spawn(&["run", "--watch"]).until("healthy so far");
    board.slotup(&["confirm"]).exits(0, "confirmed");
    run.until("no kubeconfig").terminate().ok();

    let (board, _) = on_trial(100_000);
    board.hook("health.d/fails", "exit 1");
    board.slotup(&["run"]).exits(1, "failed its trial");
}

/// Returns whether the shipped `hook` passes on a board with these files.
fn passes(hook: &str, files: &[(&str, &str)]) -> bool {
    let board = Board::new();
    for (name, text) in files {
        board.write(name, text);
    }
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/board/common/health.d");
    let mut command = Command::new(format!("{folder}/{hook}"));
    command
        .env("PATH", busybox_path(&board))
        .env("SLOTUP_ROOT", board.path(""));
    let outcome = Running::start(&mut command).finish();
    assert_eq!(outcome.stderr, "");
    assert_eq!(outcome.stdout.is_empty(), outcome.status == Some(0));
    outcome.status == Some(0)
}

#[test]
fn the_route_hook_wants_a_default_route_that_leads_somewhere() {
    let v4 =
        |device, mask| format!("{device}\t00000000\t0202000A\t0003\t0\t0\t0\t{mask}\t0\t0\t0\n");
    let v6 = |device| {
        format!(
            "{0:032} 00 {0:032} 00 {0:032} 00000400 00000001 00000000 00000003 {device}\n",
            0
        )
    };
    let subnet = "eth0\t0002000A\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0\n";
    for (route, ipv6_route, expected) in [
        (v4("eth0", "00000000"), v6("lo"), true),
        (subnet.into(), v6("eth0"), true),
        (subnet.into(), v6("lo"), false),
        (v4("*", "00000000"), String::new(), false),
        (v4("tun0", "00000080"), String::new(), false),
    ] {
        let files = [
            ("proc/net/route", &*route),
            ("proc/net/ipv6_route", &ipv6_route),
        ];
        assert_eq!(passes("20-default-route", &files), expected, "{files:?}");
    }
}

/// `root::init_systems` also runs this hook under systemd and OpenRC, and the QEMU board runs it
/// under BusyBox.
#[test]
fn the_init_hook_waits_for_the_init_scripts_and_not_for_what_they_leave_running() {
    for (stat, expected) in [
        ("61 (rcS) S 1 61 61 0 -1", false),
        ("61 (rc) S 1 61 61 0 -1", false),
        ("75 (rcS) S 1 61 61 0 -1", true),
        ("61 (rcu_sched) S 1 61 61 0 -1", true),
    ] {
        let files = [("proc/61/stat", stat)];
        assert_eq!(passes("10-init-finished", &files), expected, "{stat}");
    }
}

#[test]
fn what_a_gate_said_is_kept_as_text_and_only_where_there_is_room_for_it() {
    for has_room in [true, false] {
        let board = Board::new().without_health_timeout();
        let said = r#"no "route" \033[2J $(reset); done"#;
        board.hook("health.d/50-net", &format!("printf '{said}%0200d'; false"));
        if !has_room {
            let used = board.slotup(&["env", "list"]).ok().text().len();
            board.fw_setenv("filler", &"x".repeat(ENV_SIZE - used - 600));
        }
        board.install(&Image::new("v1.32.1")).ok();
        board.boot();
        board.slotup(&["run"]).exits(1, "failed its trial");
        assert_eq!(board.boot(), "a");
        let detail = board.status()["slots"]["b"]["detail"].to_string();
        assert_eq!(
            detail.contains("u{1b}[2J $(reset); done"),
            has_room,
            "{detail}"
        );
        assert!(!board.fw_printenv("slotup_failure").contains(['\\', '\x1b']));
        board.install(&Image::new("v1.32.2")).ok();
        assert_eq!(board.fw_printenv("slotup_failure"), "");
    }
}
