//! Tests `slotup inspect`.

use std::fs;

use serde_json::{Value, json};

use crate::local::images::signatures::trusted_key;
use crate::rig::{Board, Image, Releases, Server};

fn inspect(board: &Board, source: &str) -> Value {
    serde_json::from_str(&board.slotup(&["inspect", source, "--json"]).ok().text()).unwrap()
}

#[test]
fn an_image_and_a_delta_by_itself_show_the_version_board_parts_digest_and_signatures() {
    let releases = Releases::new();
    let board = &releases.files;
    let (key, part) = (
        trusted_key(board, "vendor"),
        format!("boot={}", board.write("boot", [7; 5000])),
    );
    let options = ["--key", &key, "--compatible", "a,b", "--part", &part];
    let old = releases
        .publish("v1.0.0", &options)
        .with_boot_part(&[7; 5000]);
    let new = releases
        .publish("v1.0.1", &options)
        .with_boot_part(&[7; 5000]);
    let public = board.text("etc/slotup/keys/vendor.pem");
    let signature = &releases.parsed()["images"][1]["signature"];
    let mut expected = json!({
        "kind": "packed", "version": "v1.0.1", "compatible": "a,b", "from": null, "fromSha256": null,
        "size": new.bytes.len(), "sha256": new.sha256(),
        "parts": [{"name": "boot", "size": 5000}, {"name": "rootfs", "size": 600_000}],
        "signatures": [{"signature": signature, "key": public.lines().nth(1)}],
    });
    let packed = releases.file("a-b-v1.0.1.img.zst");
    assert_eq!(inspect(board, &packed), expected);
    let text = board.slotup(&["inspect", &packed]).ok().text();
    assert!(
        ["v1.0.1", "a,b", "boot", &new.sha256()]
            .iter()
            .all(|it| text.contains(it)),
        "{text}"
    );

    (expected["kind"], expected["from"]) = ("delta".into(), "v1.0.0".into());
    expected["fromSha256"] = old.sha256().into();
    let server = Server::of(fs::read(packed + ".from-v1.0.0.delta").unwrap());
    assert_eq!(inspect(board, &server.url("/file")), expected);
}

#[test]
fn a_plain_image_and_the_delta_of_an_earlier_release_show_what_they_have() {
    let (board, image) = (Board::new(), Image::new("v1.0.0"));
    let plain = inspect(&board, &board.write("image", image.zstd()));
    assert_eq!(
        [&plain["kind"], &plain["sha256"]],
        ["plain", &image.sha256()]
    );

    let stored = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/released/0cba12c/packed.img.zst"
    );
    let (packed, delta) = (
        inspect(&board, stored),
        inspect(&board, &format!("{stored}.from-v1.32.0.delta")),
    );
    assert_eq!(
        (&delta["sha256"], &delta["version"]),
        (&packed["sha256"], &Value::Null)
    );
    assert_eq!(packed["signatures"].as_array().unwrap().len(), 1);
}

#[test]
fn a_file_that_is_cut_short_or_is_no_image_is_refused() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &[]);
    releases.publish("v1.0.1", &[]);
    let board = &releases.files;
    for name in ["v1.0.1.img.zst", "v1.0.1.img.zst.from-v1.0.0.delta"] {
        let bytes = fs::read(releases.file(name)).unwrap();
        for length in [0, 20, 120, bytes.len() - 1] {
            let cut = board.write("cut", &bytes[..length]);
            board.slotup(&["inspect", &cut]).exits(1, &cut);
        }
    }
    let catalog = releases.file("catalog.yaml");
    board.slotup(&["inspect", &catalog]).exits(1, "text");
    board
        .slotup(&["inspect", &catalog, "--raw"])
        .exits(0, "plain image");
    let refused = board.slotup(&["inspect", &trusted_key(board, "vendor")]);
    assert!(!refused.exits(1, "a private key").log().contains("BEGIN"));
}
