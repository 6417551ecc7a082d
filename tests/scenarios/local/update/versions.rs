//! Tests how slotup reads and compares versions in the forms in which vendors write them.

use serde_json::{Value, json};

use crate::local::images::packed::pack;
use crate::local::images::signatures::trusted_key;
use crate::rig::{Board, Image, upgrade};
#[test]
fn a_later_version_is_installed_and_an_earlier_one_is_not() {
    for (earlier, later) in [
        ("v1.34.3+rke2r9", "v1.34.3+rke2r10"),
        ("v1.34.3-r9", "v1.34.3-r10"),
        ("2025.11.1", "2026.02.1"),
        ("1.9", "1.10"),
    ] {
        for (running, wanted, words) in [(earlier, later, "rebooting"), (later, earlier, "newer")] {
            let (board, image) = (Board::new(), Image::new(wanted));
            board.write("etc/os-release", format!("IMAGE_VERSION={running}"));
            board.write("image", &image.bytes);
            // The version has no quotes, because that is how people type it.
            let text = format!(
                "apiVersion: monok8s.io/v1alpha1\nkind: OSUpgrade\nspec:\n  version: {wanted}\n  \
                 catalog:\n    inline: 'images: [{{version: {wanted}, url: image, checksum: {}}}]'",
                image.sha256()
            );
            board.write("upgrade.yaml", text);
            board.run().exits(0, words);
        }
    }
}

#[test]
fn a_distributions_own_version_is_named_as_the_likely_cause() {
    for (version_id, status) in [("5.0.12", 0), ("2026.02", 1), ("12", 1)] {
        let board = Board::new();
        board.write("etc/os-release", format!("VERSION_ID={version_id}"));
        board.ask_for(&Image::new("v1.34.3"));
        board.untouched_by(|| board.run().exits(status, "IMAGE_VERSION"));
    }
}

#[test]
fn a_signature_holds_however_the_catalog_spells_the_version() {
    let (board, image) = (Board::new(), Image::new("2026.10"));
    let key = trusted_key(&board, "vendor");
    let (_, mut entry) = pack(&board, &image, &["--key", &key]);
    assert_eq!(entry["version"], "2026.10");
    (entry["version"], entry["signature"]) = (json!("v2026.10.0"), Value::Null);
    board.ask(&upgrade(&[entry]));
    board.run().exits(0, "rebooting");
}

#[test]
fn an_entry_that_cannot_be_read_is_passed_over_with_a_warning() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let later = json!({"version": "v2.0.0", "url": {"mirrors": []}, "checksum": "blake3:00"});
    let entry = image.entry(&board.write("image", &image.bytes));
    board.ask(&upgrade(&[entry.clone(), later.clone()]));
    board.run().exits(1, "images[1].url: expected text");

    board.ask(&upgrade(&[later, entry]));
    let outcome = board.run().exits(0, "rebooting");
    assert_eq!(outcome.log().matches("skipping").count(), 1);
}
