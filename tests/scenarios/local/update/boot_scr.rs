//! Tests a board that boots with `boot.scr`, and so keeps its state in a state partition.

use serde_json::json;

use crate::rig::bootloader::Faults;
use crate::rig::{Board, Image, Server, state_partition, upgrade};

const RUN: [&str; 2] = ["run", "--wait=0s"];

/// Returns a board that has updated from slot a to slot b, so that both are good.
fn updated() -> Board {
    let board = Board::new().with_boot_scr();
    board.settle_on(&Image::new("v1.32.1"));
    board
}

fn boot_times(board: &Board, count: usize) -> String {
    (0..count).map(|_| board.boot()).collect()
}

#[test]
fn an_image_gets_three_tries_whatever_slotup_writes_meanwhile() {
    let board = Board::new().with_boot_scr();
    board.ask_for(&Image::new("v1.32.1"));
    board.run().ok();
    for switch in ["on", "off", "on"] {
        assert_eq!(board.boot(), "b");
        board.slotup(&["hold", switch]).ok();
    }
    assert_eq!(board.boot(), "a");
    assert_eq!(board.status()["situation"], "fell-back");
    board.run().exits(1, "fell back");
    assert_eq!(board.slot_states(), "running a, next a; a good, b bad");
    assert_eq!(boot_times(&board, 25), "a".repeat(25));
}

#[test]
fn each_run_starts_the_ten_boots_again_without_a_write_to_the_state() {
    let board = updated();
    let copies = state_partition::copies(&board.read("env"));
    for _ in 0..3 {
        assert_eq!(boot_times(&board, 10), "bbbbbbbbbb");
        _ = board.slotup(&RUN);
    }
    assert!(state_partition::copies(&board.read("env")) == copies);

    // A mistake in the configuration is no reason to leave the slot either.
    boot_times(&board, 10);
    board.configure(json!({"helth": 1}));
    board.slotup(&RUN).exits(2, "helth");
    assert_eq!(board.boot(), "b");
}

#[test]
fn a_good_slot_that_stops_working_is_left_and_then_repaired() {
    let (board, image) = (updated(), Image::new("v1.32.1"));
    board.overwrite("slot-b", 5000, b"decay");
    for _ in 0..10 {
        assert_eq!(board.boot(), "b");
        for command in [
            &["status"][..],
            &["doctor"],
            &["run", "--dry-run", "--wait=0s"],
        ] {
            _ = board.untouched_by(|| board.slotup(command));
        }
    }
    assert_eq!(board.boot(), "a");
    board.ask_for(&image);
    assert!(board.run().ok().log().contains("has left slot b"));
    assert!(board.holds("b", &image));
    assert_eq!(board.slot_states(), "running a, next b; a good, b trial");
}

#[test]
fn a_board_that_cannot_count_boots_no_new_image_and_doctor_says_why() {
    let board = Board::new().with_boot_scr();
    board.install(&Image::new("v1.32.1")).ok();
    let read_only = Faults {
        read_only: true,
        ..Faults::default()
    };
    assert_eq!(board.boot_with(read_only).unwrap(), "a");
    let report = String::from_utf8(board.slotup(&["doctor"]).stdout).unwrap();
    assert!(
        report.contains("FAIL bootloader  boot.scr could not store"),
        "{report}"
    );
}

#[test]
fn a_lost_state_is_rebuilt_and_nothing_is_installed_until_the_script_has_read_it() {
    let (board, image) = (updated(), Image::new("v1.32.2"));
    board.slotup(&["env", "init"]).exits(1, "valid already");
    board.write("env", [0x55; state_partition::SIZE]);
    board.start_with("slotup.slot=b slotup.read=0 slotup.boots=0");
    board.slotup(&["status"]).exits(1, "slotup env init");
    board.slotup(&["env", "init"]).exits(0, "slot b boots next");
    board.untouched_by(|| {
        board
            .install(&image)
            .exits(1, "could not read the A/B state")
    });
    assert_eq!(board.boot(), "b");
    board.install(&image).ok();
}

#[test]
fn the_state_partition_goes_before_a_stray_fw_env_config_and_takes_no_script() {
    let board = updated();
    board.write("etc/fw_env.config", "/dev/absent 0 0x4000\n");
    board.boot();
    assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    let file = board.write("script", "bootcmd=x\n");
    for command in ["import", "init"] {
        board.untouched_by(|| board.slotup(&["env", command, &file]).exits(2, "board.env"));
    }
    board.configure(json!({"env": {"slotVariable": "side"}}));
    board.slotup(&["status"]).exits(2, "slotVariable");
}

/// Returns a board on trial with an image that came by the `from` of its configuration.
fn following() -> Board {
    let (board, image) = (Board::new().without_health_timeout(), Image::new("v1.32.1"));
    let document = upgrade(&[image.entry(&Server::of(image.zstd()).url("/"))]);
    board.configure(json!({"from": Server::of(document.to_string().into()).url("/")}));
    board.slotup(&["run"]).ok();
    assert_eq!(board.boot(), "b");
    board
}

#[test]
fn from_in_the_configuration_lets_run_follow_a_document_with_no_cluster() {
    let board = following();
    board.slotup(&["run"]).exits(0, "up to date");
    let report = String::from_utf8(board.slotup(&["doctor"]).stdout).unwrap();
    assert!(
        report.contains("ok   cluster     the board follows"),
        "{report}"
    );
    board
        .slotup(&["run", "--from", &board.path("absent")])
        .exits(1, "absent");
    board.configure(json!({"from": "upgrade.yaml"}));
    board.slotup(&["run"]).exits(2, "absolute path");
}

#[test]
fn an_image_that_would_hear_of_no_further_update_fails_its_trial() {
    let gone = Server::new(|_, reply| reply.whole(404, b""));
    for from in [json!(null), json!(gone.url("/")), json!("/absent/upgrade")] {
        let board = following();
        board.configure(json!({"from": from}));
        board.slotup(&["run"]).exits(1, "next update would fail");
        assert_eq!(board.boot(), "a");
    }
}

#[test]
fn a_trial_asks_for_the_data_partition_if_that_was_mounted_when_the_slot_was_armed() {
    for is_lost_before_arming in [true, false] {
        let (board, image) = (Board::new().without_health_timeout(), Image::new("v1.32.1"));
        let set_data_lost = |is_lost: bool| {
            let marker = board.write("run/slotup-data.not-mounted", "it is damaged");
            if !is_lost {
                std::fs::remove_file(marker).unwrap();
            }
        };
        let document = upgrade(&[image.entry(&Server::of(image.zstd()).url("/"))]);
        board.configure(json!({"from": board.write("upgrade.json", document.to_string())}));
        board.hook("pre-drain.d/wait", "exit 75");
        set_data_lost(!is_lost_before_arming);
        _ = board.slotup(&["run", "--wait", "0s"]);
        assert!(board.fw_printenv("slotup_b").contains("staged"));

        board.hook("pre-drain.d/wait", "exit 0");
        set_data_lost(is_lost_before_arming);
        board.slotup(&["run"]).ok();
        assert_eq!(board.boot(), "b");
        set_data_lost(true);
        let outcome = board.slotup(&["run"]);
        match is_lost_before_arming {
            true => outcome.exits(0, "up to date: running v1.32.1"),
            false => outcome.exits(1, "it is damaged"),
        };
    }
}

#[test]
fn doctor_warns_of_a_from_that_takes_a_node_out_of_its_clusters_rollouts() {
    let board = following();
    board.write("etc/kubernetes/kubelet.conf", "");
    let report = String::from_utf8(board.slotup(&["doctor"]).stdout).unwrap();
    assert!(report.contains("with no lock and no drain"), "{report}");
}

/// A Mono Gateway that was set up with `state.env` has a partition `ab-state` too.
#[test]
fn a_partition_of_the_states_label_that_a_stored_script_reads_is_never_taken_for_it() {
    let board = Board::new();
    board.make_environment("slot=a\nbootcmd=x\naltbootcmd=y\n", 0x2000, 2);
    let copy = &board.read("env")[..0x2000];
    let partition = [copy, &[0; 0x7e000], copy].concat();
    board.write("ab-state", &partition);
    std::fs::remove_file(board.path("etc/fw_env.config")).unwrap();
    board
        .slotup(&["env", "init"])
        .exits(2, "no state partition");
    board.slotup(&["status"]).exits(2, "fw_env.config");

    // A rescue system finds that environment, and makes no other even if a copy is lost.
    board.start_with("console=ttyS0");
    assert_eq!(board.slotup(&["env", "get", "altbootcmd"]).ok().text(), "y");
    board.overwrite("ab-state", 0x80000, &[0; 4]);
    let damaged = board.read("ab-state");
    board.write("boot", "");
    board
        .slotup(&["env", "init"])
        .exits(2, "no state partition");
    assert!(board.read("ab-state") == damaged);

    board.write("ab-state", [0; state_partition::SIZE]);
    board.slotup(&["env", "init"]).exits(0, "slot a boots next");

    // That also works in a slot whose kernel a person has started at U-Boot's prompt.
    board.write("ab-state", [0; state_partition::SIZE]);
    board.start_with("slotup.slot=b");
    board.slotup(&["env", "init"]).exits(0, "slot b boots next");
}
