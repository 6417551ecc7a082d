//! Tests which images a node in a cluster fetches, accepts and confirms.

use std::fs;

use serde_json::{Value, json};

use crate::apiserver::node::update::asked_for;
use crate::local::images::signatures::{new_key, sign, signed_entry, trusted_key};
use crate::local::update::next_update::Flaw;
use crate::rig::{Image, Server, upgrade};

#[test]
fn a_cluster_goes_back_to_the_previous_image_with_its_server_gone() {
    let (old, new) = (Image::new("v1.32.1"), Image::new("v1.32.2"));
    let (board, cluster, _) = asked_for(&new);
    board.settle_on(&old);
    let update = || {
        board.slotup(&["run"]).exits(0, "rebooting");
        cluster.boot(&board);
        board.slotup(&["run"]).exits(0, "up to date");
    };
    update();
    let gone = Server::new(|_, reply| reply.whole(404, b""));
    let mut document = upgrade(&[old.entry(&gone.url("/"))]);
    document["spec"]["allowDowngrade"] = true.into();
    cluster.apply(&document);
    board.untouched_by(|| {
        board
            .slotup(&["run", "--dry-run"])
            .exits(0, "would verify and arm v1.32.1")
    });
    update();
    assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    assert_eq!(cluster.status()["currentVersion"], json!("v1.32.1"));
    assert!(gone.requests().is_empty());
}

#[test]
fn not_even_a_cluster_admin_gets_an_unsigned_relabelled_or_foreign_image_written() {
    let image = Image::new("v1.32.1");
    let (board, cluster, server) = asked_for(&image);
    let (key, url) = (trusted_key(&board, "vendor"), server.url("/image"));
    board.configure(json!({"compatible": "gateway"}));
    let signature = sign(&board, &key, &image, "gateway");
    let stranger = sign(
        &board,
        &new_key(&board, "stranger", "ed25519"),
        &image,
        "gateway",
    );
    for (field, value, reason) in [
        ("signature", Value::Null, "SignatureMissing"),
        ("signature", stranger.into(), "SignatureInvalid"),
        ("signature", "$(reboot)".into(), "SignatureInvalid"),
        (
            "signature",
            sign(&board, &key, &image, "toaster").into(),
            "SignatureInvalid",
        ),
        ("version", "v1.32.2".into(), "SignatureInvalid"),
        (
            "checksum",
            Image::unhealthy("v1.32.1").sha256().into(),
            "SignatureInvalid",
        ),
        ("size", 7.into(), "SignatureInvalid"),
        ("size", Value::Null, "SignatureInvalid"),
        ("compatible", "toaster".into(), "IncompatibleImage"),
    ] {
        let mut entry = signed_entry(&image, &url, &signature);
        entry[field] = value;
        cluster.apply(&upgrade(&[entry]));
        board.untouched_by(|| board.slotup(&["run"]).exits(1, ""));
        assert_eq!(cluster.phase(), format!("Failed/{reason}"), "{field}");
    }
    cluster.apply(&upgrade(&[signed_entry(&image, &url, &signature)]));
    board.slotup(&["run"]).exits(0, "rebooting");
}

#[test]
fn the_status_names_what_keeps_an_image_from_installing_the_next_update() {
    let (board, cluster, _server) = asked_for(&Image::new("v1.32.1"));
    let board = board.without_health_timeout();
    let flaws: [(Flaw, &str); 2] = [
        (
            |b| b.configure(json!({"cluster": {"namespace": "other"}})),
            "cluster.namespace",
        ),
        (
            |b| _ = b.write("etc/slotup/keys/vendor.pem", "no key"),
            "vendor.pem",
        ),
    ];
    for (flaw, words) in flaws {
        cluster.edit_spec(json!({"retryNonce": words}));
        board.slotup(&["run"]).exits(0, "rebooting");
        cluster.boot(&board);
        flaw(&board);
        board.slotup(&["run"]).exits(1, words);
        assert_eq!(cluster.boot(&board), "a");
        board.configure(json!({"cluster": null}));
        _ = fs::remove_dir_all(board.path("etc/slotup/keys"));
        board
            .slotup(&["run"])
            .exits(1, "could not have installed the next update");
        assert_eq!(cluster.phase(), "Failed/RolledBack");
        assert!(cluster.status()["message"].to_string().contains(words));
    }
}
