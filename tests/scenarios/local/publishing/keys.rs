//! Tests a board over the years: several signatures, required releases and `minVersion`.

use serde_json::json;

use crate::local::images::signatures::{new_key, sign, trusted_key};
use crate::rig::{Board, Image, Releases, tool};

#[test]
fn any_one_good_signature_will_do_in_the_catalog_or_in_the_image() {
    let (releases, board) = (Releases::new(), Board::new());
    let (old, new) = (
        new_key(&board, "old", "ed25519"),
        trusted_key(&board, "new"),
    );
    releases.publish("v1.32.1", &["--key", &old, "--key", &new]);
    let install = |source: &str| board.slotup(&["install", source]);
    install(&releases.file("v1.32.1.img.zst")).ok();
    install(&releases.path).ok();

    let entry = releases.parsed()["images"][0].take();
    let [first, second] =
        [&entry["signature"], &entry["otherSignatures"][0]].map(|it| it.as_str().unwrap());
    releases.edit(second, "damaged");
    releases.edit(first, &("A".repeat(86) + "=="));
    install(&releases.path).ok();
}

#[test]
fn a_release_that_lacks_a_boards_key_is_warned_of_and_can_get_that_signature_later() {
    let (releases, board) = (Releases::new(), Board::new());
    let (old, new) = (
        trusted_key(&board, "old"),
        new_key(&board, "new", "ed25519"),
    );
    releases.publish("v1.32.0", &["--key", &old]);
    let image = Releases::image("v1.32.1");
    let published = releases.spawn(&image, &["--key", &new]).finish().ok();
    assert!(published.log().contains("will refuse it"));
    board.untouched_by(|| {
        board
            .slotup(&["install", &releases.path])
            .exits(1, "no key in")
    });

    let file = releases.listing()["v1.32.1.img.zst"];
    releases
        .spawn(&image, &["--key", &old])
        .finish()
        .exits(0, "added a signature");
    assert_eq!(releases.listing()["v1.32.1.img.zst"], file);
    releases.catalog(&["check"]).ok();
    board.slotup(&["install", &releases.path]).ok();
}

#[test]
fn a_board_that_missed_the_release_with_the_new_key_goes_through_it() {
    let (releases, board) = (Releases::new(), Board::new());
    let (old, new) = (
        trusted_key(&board, "old"),
        new_key(&board, "new", "ed25519"),
    );
    let with_new_key = releases.publish("v1.32.1", &["--key", &old, "--key", &new, "--required"]);
    releases.publish("v1.32.2", &["--key", &new]);
    let last = releases.publish("v1.32.3", &["--key", &new, "--stable"]);
    releases.catalog(&["prune", "--keep", "1"]).ok();

    board.configure(json!({"from": releases.path, "health": {"minUptime": "0s"}}));
    board.slotup(&["run"]).ok();
    assert!(board.holds("b", &with_new_key));
    board.boot();
    board.write(
        "etc/slotup/keys/old.pem",
        tool("openssl", &["pkey", "-in", &new, "-pubout"]),
    );
    board.slotup(&["run"]).ok();
    assert!(board.holds("a", &last));
}

#[test]
fn a_key_change_without_a_required_release_is_named_and_survives_a_prune() {
    let (releases, board) = (Releases::new(), Board::new());
    let (old, new) = (
        trusted_key(&board, "old"),
        new_key(&board, "new", "ed25519"),
    );
    releases.publish("v1.32.0", &["--key", &old]);
    releases.publish("v1.32.1", &["--key", &old, "--key", &new]);
    let published = releases.spawn(&Releases::image("v1.32.2"), &["--key", &new]);
    let cure = "v1.32.1 has both signatures";
    assert!(published.finish().ok().log().contains(cure));
    releases
        .catalog(&["prune", "--keep", "1"])
        .exits(0, "kept 2 of 3");
    releases.catalog(&["check"]).exits(0, cure);

    releases.edit(
        "- version: v1.32.1",
        "- required: true\n    version: v1.32.1",
    );
    assert!(!releases.catalog(&["check"]).ok().text().contains("warn"));
    board
        .slotup(&["install", &releases.path])
        .exits(0, "armed v1.32.1");
}

#[test]
fn min_version_keeps_out_older_images_whoever_signed_them_but_not_a_rollback() {
    let (releases, board) = (Releases::new(), Board::new());
    let key = trusted_key(&board, "vendor");
    releases.publish("v1.32.1", &["--key", &key]);
    releases.publish("v1.32.2", &["--key", &key]);
    board.slotup(&["install", &releases.path]).ok();
    board.boot();
    board.configure(json!({"minVersion": "v1.32.2"}));
    board.slotup(&["confirm"]).ok();

    let old = releases.file("v1.32.1.img.zst");
    let spec =
        json!({"version": "v1.32.1", "allowDowngrade": true, "catalog": {"url": releases.path}});
    board.ask(&json!({"apiVersion": "monok8s.io/v1alpha1", "kind": "OSUpgrade", "spec": spec}));
    board.untouched_by(|| {
        board.run().exits(1, "minVersion");
        for arguments in [
            &["install", &old][..],
            &["install", &old, "--allow-unsigned", "--version", "v9.0.0"],
            &["install", &releases.path, "--version", "v1.32.1"],
        ] {
            board.slotup(arguments).exits(1, "minVersion");
        }
    });
    board.slotup(&["rollback"]).ok();
    assert_eq!(board.boot(), "a");
    board.configure(json!({"health": {"minUptime": "0s"}}));
    board.run().exits(1, "minVersion");
    assert_eq!(board.slot_states(), "running a, next a; a good, b bad");
}

#[test]
fn an_image_whose_min_version_is_above_its_own_version_falls_back() {
    let board = Board::new().without_health_timeout();
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board.configure(json!({"minVersion": "v13.2.1"}));
    board.slotup(&["run"]).exits(1, "failed its trial");
    assert!(board.slotup(&["status"]).ok().text().contains("minVersion"));
    assert_eq!(board.boot(), "a");
}

#[test]
fn a_key_change_with_signatures_from_elsewhere_survives_a_prune_and_shows_in_a_check() {
    let (releases, board) = (Releases::new(), Board::new());
    let keys = ["old", "new"].map(|name| trusted_key(&board, name));
    let [old, new] = &keys;
    for (version, keys) in [
        ("v1.0.0", &[old][..]),
        ("v1.0.1", &[old, new]),
        ("v1.0.2", &[new]),
    ] {
        let image = Releases::image(version);
        let option = |key: &&String| format!("--signature={}", sign(&board, key, &image, ""));
        let options = Vec::from_iter(keys.iter().map(option));
        releases.publish(version, &Vec::from_iter(options.iter().map(|it| &**it)));
    }
    let [old, new] = ["old", "new"].map(|it| board.path(&format!("etc/slotup/keys/{it}.pem")));
    releases
        .catalog(&["check", "--key", &old, "--key", &new])
        .exits(0, "v1.0.1 has both signatures");
    releases
        .catalog(&["prune", "--keep", "1"])
        .exits(0, "kept 2 of 3");
}

#[test]
fn a_wrong_signature_from_elsewhere_is_cured_by_adding_the_right_one() {
    let (releases, board) = (Releases::new(), Board::new());
    let key = trusted_key(&board, "vendor");
    let check = ["check", "--key", &board.path("etc/slotup/keys/vendor.pem")];
    let [wrong, right] =
        ["v1.0.1", "v1.0.0"].map(|it| sign(&board, &key, &Releases::image(it), ""));
    releases.publish("v1.0.0", &["--signature", &wrong]);
    releases.catalog(&check).exits(1, "1 fault");
    releases.publish("v1.0.0", &["--signature", &right]);
    releases.catalog(&check).exits(0, "is wrong");
    board.slotup(&["install", &releases.path]).ok();
}

#[test]
fn signing_an_old_release_with_the_new_key_is_said_not_to_bring_that_key() {
    let releases = Releases::new();
    let [old, new] = ["old", "new"].map(|name| new_key(&releases.files, name, "ed25519"));
    let log = |version, key| {
        let publish = releases.spawn(&Releases::image(version), &["--key", key]);
        publish.finish().ok().log().to_owned()
    };
    log("v1.0.0", &old);
    assert!(log("v1.0.1", &new).contains("publish v1.0.1 again"));
    assert!(!log("v1.0.1", &old).contains("gives no board a key"));
    assert!(log("v1.0.0", &new).contains("gives no board a key"));
}

#[test]
fn a_release_that_is_required_for_only_some_boards_is_warned_of() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &["--compatible=a", "--required"]);
    let log = |options| {
        let publish = releases.spawn(&Releases::image("v1.0.0"), options);
        publish.finish().ok().log().to_owned()
    };
    assert!(log(&["--compatible=b"]).contains(r#"v1.0.0 for "b" can be skipped"#));
    assert!(!log(&["--compatible=b", "--required"]).contains("can be skipped"));
    releases.publish("v1.0.1", &["--compatible=b"]);
    let blocked = releases.catalog(&["block", "v1.0.0"]).ok();
    assert!(blocked.log().contains("replaces it with --required"));
}
