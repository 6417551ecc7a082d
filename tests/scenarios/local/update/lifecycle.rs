//! Tests the course of an update under `run --from`: the install, the reboot and the trial, and
//! then the confirmation, rollback or fallback.

use serde_json::json;

use crate::rig::bootloader::Faults;
use crate::rig::{Board, Image, Server, upgrade};

#[test]
fn a_good_image_is_installed_booted_and_confirmed() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.ask_for(&image);
    board.run().exits(0, "rebooting into v1.32.1 in slot b");
    assert!(board.holds("b", &image));
    assert_eq!(board.reboots(), 1);
    let names = [
        "slot",
        "upgrade_available",
        "bootcount",
        "bootlimit",
        "bootcmd",
    ];
    assert_eq!(
        names.map(|name| board.fw_printenv(name)),
        ["b", "1", "0", "3", "run boot_$slot"]
    );

    assert_eq!(board.boot(), "b");
    assert_eq!(board.status()["trial"], true);
    board.run().exits(0, "up to date: running v1.32.1");
    assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    assert_eq!(board.fw_printenv("upgrade_available"), "0");
    assert_eq!(board.status()["slots"]["b"]["sha256"], image.sha256());
    board.untouched_by(|| board.run().ok());
}

#[test]
fn an_unhealthy_image_is_rolled_back_and_tried_again_only_with_a_new_nonce() {
    let board = Board::new().without_health_timeout();
    let mut document = board.ask_for(&Image::unhealthy("v1.32.1"));
    board.run().ok();
    board.boot();
    board.run().exits(1, "health hook 10-rig failed");
    assert_eq!(board.reboots(), 2);
    assert_eq!(board.boot(), "a");
    board.untouched_by(|| board.run().exits(1, "the health hook 10-rig failed"));

    document["spec"]["retryNonce"] = "again".into();
    board.ask(&document);
    board.run().ok();
    assert_eq!(board.slot_states(), "running a, next b; a good, b trial");
}

#[test]
fn more_power_cuts_than_the_boot_limit_end_on_the_old_slot_for_good() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    board.run().ok();
    assert_eq!([(); 5].map(|()| board.boot()), ["b", "b", "b", "a", "a"]);
    for _ in 0..5 {
        board.run().exits(1, "fell back");
        assert_eq!(board.boot(), "a");
    }
    assert_eq!(
        (board.slot_states().as_str(), board.reboots()),
        ("running a, next a; a good, b bad", 1)
    );
}

#[test]
fn a_restart_without_a_reboot_confirms_nothing() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    board.spawn_run(&["--no-reboot"]).finish().exits(0, "armed");
    board.untouched_by(|| {
        board.spawn_run(&["--no-reboot"]).finish().exits(0, "armed");
        board.slotup(&["confirm"]).exits(1, "nothing is on trial");
    });
    board.run().exits(0, "rebooting");
    assert_eq!(
        (board.slot_states().as_str(), board.reboots()),
        ("running a, next b; a good, b trial", 1)
    );
}

#[test]
fn a_bootloader_that_ignores_the_slot_causes_no_reboot_loop() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    board.run().ok();
    board.start_kernel("a");
    board.run().exits(1, "the bootloader did not start it");
    assert_eq!(
        (board.slot_states().as_str(), board.reboots()),
        ("running a, next a; a good, b bad", 1)
    );
    assert_eq!(board.status()["slots"]["b"]["reason"], "BootloaderIgnored");
}

#[test]
fn a_slot_chosen_by_hand_is_left_alone() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    board.fw_setenv("slot", "b");
    board.untouched_by(|| board.run().exits(0, "chosen by hand"));
}

#[test]
fn a_staged_slot_is_read_again_and_rewritten_only_if_it_changed() {
    for (is_damaged, downloads) in [(false, 1), (true, 2)] {
        let (board, image) = (Board::new(), Image::new("v1.32.1"));
        let server = Server::of(image.zstd());
        board.ask(&upgrade(&[image.entry(&server.url("/image"))]));
        board.hook("pre-reboot.d/veto", "exit 1");
        board.run().exits(1, "pre-reboot hook veto failed");
        assert_eq!(board.slot_states(), "running a, next a; a good, b staged");

        if is_damaged {
            board.overwrite("slot-b", 1_000_000, b"?");
        }
        board.hook("pre-reboot.d/veto", "true");
        board.run().ok();
        assert!(board.holds("b", &image));
        assert_eq!(server.downloads(), downloads);
    }
}

#[test]
fn an_older_version_needs_allow_downgrade() {
    let (board, image) = (Board::new(), Image::new("v1.31.9"));
    let mut document = board.ask_for(&image);
    board.untouched_by(|| board.run().exits(0, "allowDowngrade"));
    document["spec"]["allowDowngrade"] = true.into();
    board.ask(&document);
    board.run().ok();
    assert!(board.holds("b", &image));
}

#[test]
fn pause_hold_and_dry_run_change_nothing() {
    let board = Board::new();
    let mut document = board.ask_for(&Image::new("v1.32.1"));
    board.untouched_by(|| {
        board
            .spawn_run(&["--dry-run"])
            .finish()
            .exits(0, "would install v1.32.1 in slot b")
    });

    board.slotup(&["hold", "on"]).ok();
    board.boot();
    board.untouched_by(|| board.run().exits(0, "on hold"));
    board.slotup(&["hold", "off"]).ok();

    document["spec"]["paused"] = true.into();
    board.ask(&document);
    board.untouched_by(|| board.run().exits(0, "paused"));
}

#[test]
fn an_os_release_that_is_spelled_differently_causes_no_second_install() {
    let (board, mut image) = (Board::new(), Image::new("nightly-7"));
    image.version = "v1.32.1".into();
    board.ask_for(&image);
    board.run().ok();
    board.boot();
    board.run().ok();
    board.untouched_by(|| board.run().exits(0, "running v1.32.1"));
}

#[test]
fn after_load_errors_a_bad_slot_is_only_tried_and_the_good_one_is_kept() {
    let board = Board::new().without_health_timeout();
    board.ask_for(&Image::unhealthy("v1.32.1"));
    board.run().ok();
    while board.boot() == "b" {}
    board.run().exits(1, "fell back");
    let a_fails = Faults {
        unloadable: "a",
        ..Faults::default()
    };

    assert_eq!(board.boot_with(a_fails), None);
    assert_eq!(board.boot(), "a");
    board.run().exits(1, "is bad");
    assert_eq!(board.fw_printenv("upgrade_available"), "0");

    let boots = [(); 4].map(|()| board.boot_with(a_fails));
    assert_eq!(boots, [None, None, None, Some("b".into())]);
    board.run().exits(1, "failed its trial");
    assert_eq!(board.boot(), "a");
    board.untouched_by(|| board.run().exits(1, "is bad"));
}

#[test]
fn a_reflashed_slot_loses_its_record() {
    let board = Board::new();
    board.settle_on(&Image::new("v1.32.1"));
    board.overwrite("slot-b", 0, &Image::new("v1.32.0").bytes);
    board.boot();
    let slot = &board.status()["slots"]["b"];
    assert_eq!(
        (&slot["version"], &slot["sha256"]),
        (&json!("v1.32.0"), &json!(null))
    );
}

#[test]
fn records_from_a_newer_binary_stop_nothing_and_lose_nothing() {
    let board = Board::new();
    board.fw_setenv("slotup_a", "v1 good ver=v1.32.0 colour=red");
    board.fw_setenv("slotup_b", "v7 {\"state\": \"new\"}");
    board.slotup(&["hold", "on"]).ok();
    assert_eq!(board.slot_states(), "running a, next a; a good, b unknown");
    assert_eq!(board.fw_printenv("slotup_b"), "v7 {\"state\": \"new\"}");

    board.settle_on(&Image::new("v1.32.1"));
    board.slotup(&["rollback"]).ok();
    let record = board.fw_printenv("slotup_a");
    assert!(
        record.starts_with("v1 trial") && record.ends_with("colour=red"),
        "{record}"
    );
}

#[test]
fn the_document_and_its_catalog_may_be_urls() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let images = Server::of(image.zstd());
    let catalog = json!({"stable": "1.32.1", "images": [image.entry(&images.url("/i"))]});
    let catalog = Server::of(catalog.to_string().into());
    let mut document = upgrade(&[image.entry("")]);
    document["spec"] = json!({"version": "stable", "catalog": {"url": catalog.url("/c")}});
    let documents = Server::of(document.to_string().into());
    board.slotup(&["run", "--from", &documents.url("/d")]).ok();
    assert!(board.holds("b", &image));
}

#[test]
fn a_trial_reaches_its_verdict_although_the_document_is_gone() {
    let board = Board::new().without_health_timeout();
    board.ask_for(&Image::unhealthy("v1.32.1"));
    board.run().ok();
    board.boot();
    board
        .slotup(&["run", "--from", "absent.yaml"])
        .exits(1, "failed its trial");
    assert_eq!((board.reboots(), board.boot().as_str()), (2, "a"));
}
