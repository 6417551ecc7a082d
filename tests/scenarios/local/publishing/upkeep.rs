//! Tests `slotup catalog DIR stable`, `block` and `prune`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::rig::{Board, Image, Releases};

#[test]
fn stable_and_block_take_only_versions_that_the_catalog_has() {
    let releases = Releases::new();
    releases
        .catalog(&["stable", "v1.0.0"])
        .exits(1, "catalog.yaml");
    releases.publish("v1.0.0", &[]);
    releases.publish("v1.0.1", &["--stable"]);
    let blocked = releases.catalog(&["block", "1.0.1"]).ok();
    assert!(blocked.log().contains("still the stable version"));
    releases.untouched_by(|| {
        releases.catalog(&["block", "v1.0.1"]).exits(0, "already");
        releases
            .catalog(&["block", "v1.0.11"])
            .exits(1, "no image of v1.0.11");
        releases
            .catalog(&["stable", "v1.0.11"])
            .exits(1, "no image of v1.0.11");
        releases
            .catalog(&["stable", "v1.0.1"])
            .exits(1, "blocks v1.0.1");
    });
    let board = Board::new();
    board.untouched_by(|| {
        let install = ["install", &releases.path, "--version", "v1.0.1"];
        board.slotup(&install).exits(1, "blocks v1.0.1")
    });
    releases.catalog(&["stable", "v1.0.0"]).ok();
    releases.catalog(&["check"]).ok();
}

#[test]
fn a_change_that_cuts_an_upgrade_path_is_warned_of() {
    let releases = Releases::new();
    releases.publish("v1.32.0", &[]);
    releases.publish("v1.33.0", &[]);
    releases.publish("v1.34.0", &["--required"]);
    let log = |version| releases.catalog(&["block", version]).ok().log().to_owned();
    let cut = log("v1.33.0");
    assert!(cut.contains("goes through Kubernetes 1.33") && cut.contains("`stepping: direct`"));
    assert!(log("v1.34.0").contains("--required"));
    releases.publish("v1.33.1", &[]);
    let published = releases
        .spawn(&Releases::image("v1.34.1"), &[])
        .finish()
        .ok();
    assert!(published.log().contains("required and blocked"));
}

#[test]
fn a_new_catalog_keeps_its_permissions_and_never_looks_like_the_old_one_to_a_mirror() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &[]);
    releases.publish("v1.0.1", &["--stable"]);
    let path = releases.file("catalog.yaml");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    for version in ["v1.0.0", "v1.0.1", "v1.0.0"] {
        let before = fs::metadata(&path).unwrap();
        releases.catalog(&["stable", version]).ok();
        let after = fs::metadata(&path).unwrap();
        assert_eq!((after.len(), after.mode()), (before.len(), before.mode()));
        assert!(after.mtime() > before.mtime());
    }
}

#[test]
fn after_a_prune_an_old_board_still_has_its_path_and_its_delta() {
    let releases = Releases::new();
    let numbered = [
        ("5.0.0", "1.32.0"),
        ("5.0.1", "1.32.1"),
        ("6.0.0", "1.33.0"),
        ("6.0.1", "1.33.1"),
        ("7.0.0", "1.34.0"),
    ];
    for (version, kubernetes) in numbered {
        releases.publish(version, &["--kubernetes", kubernetes, "--stable"]);
    }
    releases
        .catalog(&["prune", "--keep", "1"])
        .exits(0, "kept 3 of 5");
    let names = releases.names();
    assert!(
        !names.contains("v5.0.0.img") && !names.contains("v6.0.0.img"),
        "{names}"
    );
    assert!(!releases.catalog(&["check"]).ok().text().contains("warn"));
    releases.untouched_by(|| {
        releases
            .catalog(&["prune", "--keep", "1"])
            .exits(0, "kept 3 of 3");
        let again = releases.spawn(&Image::new("v5.0.0"), &[]).finish();
        again.exits(1, "another image");
        let same = releases.spawn(&Releases::image("5.0.0"), &[]).finish();
        same.exits(0, "has been pruned");
        for option in ["--required", "--stable"] {
            let same = releases.spawn(&Releases::image("5.0.0"), &[option]);
            same.finish().exits(1, "has been pruned");
        }
    });

    // Only the catalog knows which Kubernetes this factory image holds.
    let board = Board::new();
    board.overwrite("slot-a", 0, &Releases::image("5.0.0").bytes);
    board.start_kernel("a");
    let installed = board
        .slotup(&["install", &releases.path])
        .exits(0, "v6.0.1");
    assert!(
        installed.log().contains("using the delta from v5.0.0"),
        "{}",
        installed.log()
    );
}

#[test]
fn prune_deletes_only_the_files_that_were_published_for_the_release() {
    let releases = Releases::new();
    for version in ["v1.0.0", "v1.0.1", "v1.0.2", "v1.0.3"] {
        releases.publish(version, &["--deltas", "0"]);
    }
    fs::rename(
        releases.file("v1.0.0.img.zst"),
        releases.files.path("outside.zst"),
    )
    .unwrap();
    releases.edit("v1.0.0.img.zst", "../outside.zst");
    releases.edit("v1.0.1.img.zst", "catalog.yaml");
    releases.edit("v1.0.2.img.zst", "./v1.0.3.img.zst");
    releases
        .catalog(&["prune", "--keep", "1"])
        .exits(0, "kept 1 of 4");
    assert!(!releases.files.read("outside.zst").is_empty());
    releases
        .catalog(&["check"])
        .exits(0, "does not list v1.0.1.img.zst");
}
