//! Tests images that are numbered by a vendor's own scheme, and how slotup learns which Kubernetes
//! version they hold.

use serde_json::{Value, json};

use crate::apiserver::kubeadm::order::fleet_with_kubeadm;
use crate::rig::{Board, Cluster, Image, Server, UPGRADES, upgrade};

const INVALID: &str = "v latest 1..2 1.2. .1 1.2.x 3fa9c1 1.2.3- 1.2.3.4.5.6 1:2.3 1.2/3 -1";

const VALID: &str = "v1.34.3+rke2r10 v1.34.3+k3s1 v1.34.3-eks-5e0fdde v1.34.3-gke.1000 v1.2.3-rc- \
    2025.11.1 2026.02.1 2026.02 v2026.02-rc1 2026.02-123-gabcdef 2026-02-14 24.04 24.10 1.10 \
    20260214 20260214.1 42 41.20250105.3.0 1.2.3.4.5 1.0.0~rc1 3.21.0_alpha20240807 1.2rc1 \
    1.2.3.Final 1.2.3-01 1.2+git0+abc";

#[test]
fn each_valid_version_is_shown_as_written_passes_the_crd_and_makes_a_label() {
    let board = Board::new();
    let cluster = Cluster::with(&board);
    cluster.apply(&upgrade(&[Image::new("v1.32.0").entry("x")]));
    let is_accepted = |image: &Image| {
        let spec = upgrade(&[image.entry("http://127.0.0.1:9/")]);
        let path = format!("{UPGRADES}/december");
        cluster.api.send("PATCH", &path, &spec).is_some()
    };
    for version in VALID.split_whitespace() {
        let image = Image::sized(version, 5000);
        board.settle_on(&image);
        let status = board.status();
        let slot = &status["slots"][status["running"].as_str().unwrap()];
        assert_eq!(slot["version"], version);

        cluster.report_ready("node-1", &board.boot_id());
        assert!(is_accepted(&image), "{version}");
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
        assert!(!is_accepted(&Image::sized(version, 1)), "{version}");
    }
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
