//! Tests that a board with a key installs only what the vendor has signed. OpenSSL makes the keys.

use std::fs;

use serde_json::{Value, json};

use crate::local::images::packed::pack;
use crate::rig::{Board, Image, Server, tool, upgrade};

/// Generates a private key that the board does not trust, and returns the path of its file.
pub fn new_key(board: &Board, name: &str, algorithm: &str) -> String {
    let key = board.path(&format!("{name}.key"));
    tool(
        "openssl",
        &["genpkey", "-algorithm", algorithm, "-out", &key],
    );
    key
}

fn public(key: &str) -> String {
    tool("openssl", &["pkey", "-in", key, "-pubout"])
}

/// Generates a key pair, and installs its public key on the board. Returns the path of the private
/// key.
pub fn trusted_key(board: &Board, name: &str) -> String {
    let key = new_key(board, name, "ed25519");
    board.write(&format!("etc/slotup/keys/{name}.pem"), public(&key));
    key
}

/// Returns a signature for `image`. It is made by the commands in docs/images.md, without slotup.
pub fn sign(board: &Board, key: &str, image: &Image, compatible: &str) -> String {
    let manual = include_str!("../../../../docs/images.md");
    let recipe = manual.split("```").find(|block| block.contains("pkeyutl"));
    let recipe = recipe
        .unwrap()
        .trim_start_matches("sh")
        .replace("vendor.key", key);
    let recipe = recipe
        .replace("v1.34.3", &image.version)
        .replace("gateway", &format!("'{compatible}'"));
    board.write("rootfs.ext4", &image.bytes);
    tool("sh", &["-ec", &format!("cd {}{recipe}", board.path(""))])
}

/// Returns a catalog entry for `image` that also has its size and this `signature`.
pub fn signed_entry(image: &Image, url: &str, signature: &str) -> Value {
    let mut entry = image.entry(url);
    (entry["size"], entry["signature"]) = (image.bytes.len().into(), signature.into());
    entry
}

#[test]
fn other_bytes_behind_a_good_signature_never_boot() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let signature = sign(&board, &trusted_key(&board, "vendor"), &image, "");
    let file = board.write("image", Image::unhealthy("v1.32.1").bytes);
    board.ask(&upgrade(&[signed_entry(&image, &file, &signature)]));
    board.run().exits(1, "checksum mismatch");
    assert_eq!(board.boot(), "a");
}

#[test]
fn a_packed_image_carries_its_signature_and_any_of_several_keys_will_do() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let keys = ["old", "new"].map(|name| trusted_key(&board, name));
    let path = board.path("packed.zst");
    for key in &keys {
        // Ed25519 is deterministic, so OpenSSL and `pack` have to agree.
        let signature = sign(&board, key, &image, "gateway");
        board.write("proc/device-tree/compatible", "gateway\0");
        for [option, value] in [["--key", key], ["--signature", &signature]] {
            let (_, entry) = pack(&board, &image, &["--compatible=gateway", option, value]);
            assert_eq!(entry["signature"], signature);
            board.slotup(&["install", &path]).exits(0, "armed v1.32.1");
        }
    }

    let file = board.read("packed.zst");
    let relabelled = |from: &str, to: &str| {
        let at = file
            .windows(from.len())
            .position(|part| part == from.as_bytes())
            .unwrap();
        board.write(
            "forged",
            [&file[..at], to.as_bytes(), &file[at + to.len()..]].concat(),
        )
    };
    board.configure(json!({"compatible": "toaster"}));
    board.untouched_by(|| {
        board
            .slotup(&["install", &path])
            .exits(1, "is for the board");
        board
            .slotup(&["install", &relabelled("gateway", "toaster")])
            .exits(1, "no key");
        board.configure(json!({"compatible": "gateway"}));
        board
            .slotup(&["install", &relabelled("v1.32.1", "v1.32.9")])
            .exits(1, "no key");
        board
            .slotup(&["install", &path, "--version=1.32.9"])
            .exits(1, "no key");
        board
            .slotup(&["install", &relabelled("signature", "nonsense-")])
            .exits(1, "not signed");
    });

    // The catalog entry need not repeat the signature that the packed image carries.
    let board = Board::new();
    board.configure(json!({"compatible": "gateway"}));
    board.write("etc/slotup/keys/new.pem", public(&keys[1]));
    board.ask(&upgrade(&[image.entry(&Server::of(file.clone()).url("/"))]));
    board.run().exits(0, "rebooting");
}

#[test]
fn the_console_and_a_rescue_system_need_a_signature_or_the_explicit_flag() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let signature = sign(&board, &trusted_key(&board, "vendor"), &image, "");
    board.untouched_by(|| board.install(&image).exits(1, "not signed"));
    board
        .install_with(&image, &["--signature", &signature])
        .ok();
    board
        .install_with(&Image::new("v1.32.2"), &["--allow-unsigned"])
        .ok();

    board.start_with("rescue");
    board.write("env", [0; 0x8000]);
    board.untouched_by(|| {
        board
            .install_with(&image, &["--slot=a"])
            .exits(1, "not signed")
    });
}

#[test]
fn an_image_that_was_staged_before_the_key_came_is_not_armed() {
    let board = Board::new();
    board.hook("pre-reboot.d/no", "test -e $SLOTUP_ROOT/etc/slotup/keys");
    board.ask_for(&Image::new("v1.32.1"));
    board.run().exits(1, "hook");
    trusted_key(&board, "vendor");
    board.untouched_by(|| board.run().exits(1, "not signed"));
}

#[test]
fn an_unreadable_key_fails_closed_even_beside_a_good_one() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let key = trusted_key(&board, "vendor");
    let signature = sign(&board, &key, &image, "");
    let install = || board.install_with(&image, &["--signature", &signature]);
    let (pem, other) = (public(&key), "etc/slotup/keys/other.pem");
    for (text, words) in [
        (String::new(), "no PEM public key"),
        (pem[..50].into(), "not valid PEM"),
        (public(&new_key(&board, "wrong", "x25519")), "not Ed25519"),
        (fs::read_to_string(&key).unwrap(), "a private key"),
    ] {
        board.write(other, text);
        board.untouched_by(|| install().exits(2, words));
    }
    board.write(other, format!("\u{feff}{}", pem.replace('\n', "\r\n")));
    fs::remove_file(board.path("etc/slotup/keys/vendor.pem")).unwrap();
    install().ok();

    // The folder of keys is missing, as it is when its partition is not mounted.
    fs::remove_dir_all(board.path("etc/slotup/keys")).unwrap();
    std::os::unix::fs::symlink("absent", board.path("etc/slotup/keys")).unwrap();
    board.untouched_by(|| board.install(&image).exits(2, "cannot list"));
    board.configure(json!({"keys": board.path("data/keys")}));
    board.untouched_by(|| board.install(&image).exits(2, "data/keys"));
}
