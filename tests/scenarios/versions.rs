//! Versions as vendors write them.

use serde_json::{Value, json};

use crate::kubeadm::fleet_with_kubeadm;
use crate::packed::pack;
use crate::rig::{Board, Cluster, Image, Server, upgrade};
use crate::signatures::trusted_key;

const VALID: &str = "v1.34.3+rke2r10 v1.34.3+k3s1 v1.34.3-eks-5e0fdde v1.34.3-gke.1000 v1.2.3-rc- \
    2025.11.1 2026.02.1 2026.02 v2026.02-rc1 2026.02-123-gabcdef 2026-02-14 24.04 24.10 1.10 \
    20260214 20260214.1 42 41.20250105.3.0 1.2.3.4.5 1.0.0~rc1 3.21.0_alpha20240807 1.2rc1 \
    1.2.3.Final 1.2.3-01 1.2+git0+abc";
const INVALID: &str = "v latest 1..2 1.2. .1 1.2.x 3fa9c1 1.2.3- 1.2.3.4.5.6 1:2.3 1.2/3 -1";

#[test]
fn each_is_shown_as_written_passes_the_crd_and_makes_a_label() {
    let board = Board::new();
    let cluster = Cluster::with(&board);
    for version in VALID.split_whitespace() {
        let image = Image::sized(version, 5000);
        board.settle_on(&image);
        let status = board.status();
        let slot = &status["slots"][status["running"].as_str().unwrap()];
        assert_eq!(slot["version"], version);

        let node = json!({"status": {"nodeInfo": {"bootID": board.boot_id()}}});
        let path = "/api/v1/nodes/node-1/status";
        cluster.api.send("PATCH", path, &node).unwrap();
        cluster.apply(&upgrade(&[image.entry("http://127.0.0.1:9/")]));
        board.slotup(&["run"]).exits(0, "up to date");
        assert_eq!(cluster.status()["targetVersion"], version);
        let node = cluster.get("node", "node-1");
        let label = node["metadata"]["labels"]["monok8s.io/version"].as_str();
        let digits = |text: &str| text.replace(|c: char| !c.is_ascii_digit(), "");
        assert_eq!(digits(label.unwrap()), digits(version));
    }
    for version in INVALID.split(' ') {
        let install = ["install", "x", &format!("--version={version}")];
        board.slotup(&install).exits(2, "--help");
        let document = upgrade(&[Image::sized(version, 1).entry("x")]).to_string();
        assert_eq!(cluster.apply_text(&document).status, Some(1), "{version}");
    }
}

#[test]
fn a_later_one_is_installed_and_an_earlier_one_is_not() {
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
            // Unquoted, as people type it.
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
    assert_eq!(outcome.log().matches("passing over").count(), 1);
}

#[test]
fn with_kubeadm_a_calendar_version_needs_to_say_its_kubernetes() {
    let fleet = fleet_with_kubeadm(&["cp-1"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let (board, image) = (&member.board, Image::new("2026.02"));
    board.write("etc/os-release", "IMAGE_VERSION=2025.11");
    let server = Server::of(image.zstd());
    let mut entry = image.entry(&server.url("/"));
    let is_refused = |entry: &Value, words| {
        cluster.apply(&upgrade(std::slice::from_ref(entry)));
        board.untouched_by(|| board.slotup(&["run"]).exits(1, words));
    };
    is_refused(&entry, "needs the key `kubernetes`");
    // Only the kubelet knows what the factory's image holds.
    entry["kubernetes"] = json!("v1.34.3");
    is_refused(&entry, "through Kubernetes 1.33");

    entry["kubernetes"] = json!("v1.33.4");
    cluster.apply(&upgrade(&[entry]));
    board.write("kubelet-version", "v1.33.4");
    fleet.switch_on();
    fleet.completes(&image);
    let upgrades = fleet.journal("kubeadm upgrade");
    assert!(upgrades.len() == 1 && upgrades[0].contains("apply -y v1.33.4"));
}
