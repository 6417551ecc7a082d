//! Records what the released binary stores: `cargo test --test record-released`. Each release has
//! a folder here, which never changes afterwards. `local::stored_by_releases` and
//! `apiserver::compatibility` read them all.

#[allow(dead_code, unused_imports)]
#[path = "../scenarios/rig/mod.rs"]
mod rig;

use std::fs;

use rig::{Board, Cluster, Image, LOCKS, PROGRESS, Server, tool, upgrade};
use serde_json::{Map, Value, json};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0cba12c");

/// Each state to record has a name, and the steps that lead to it from a factory board.
const LIVES: [(&str, &str); 16] = [
    ("factory", ""),
    ("held", "hold"),
    ("writing", "cut-short"),
    ("wrong-checksum", "wrong-checksum"),
    ("staged", "stage"),
    ("armed", "run"),
    ("trial", "run boot"),
    ("settled", "run boot run"),
    ("rolling-back", "run boot fail"),
    ("rolled-back", "run boot fail boot"),
    ("fell-back", "run boot boot boot boot"),
    ("bootloader-ignored", "run start-a"),
    ("stray-flag", "run boot clear-flag"),
    ("diverted", "run boot rollback"),
    ("unconfirmed", "run boot fail choose-b start-b"),
    ("rescue", "run boot run start-rescue"),
];

fn released_board() -> Board {
    let board = Board::new().without_health_timeout();
    board.as_released();
    board.make_environment(
        &fs::read_to_string(format!("{HERE}/boot.env")).unwrap(),
        0x1000,
        2,
    );
    board
}

/// Runs slotup with these `arguments`, while the board has a failing hook of this name.
fn run_against(board: &Board, hook: &str, arguments: &[&str]) {
    board.hook(hook, "exit 1");
    board.slotup(arguments).exits(1, "");
    fs::remove_file(board.path(&format!("etc/slotup/hooks/{hook}"))).unwrap();
}

fn take(board: &Board, step: &str) {
    let image = Image::new("v1.32.1").released();
    board.ask_for(&image);
    let run = ["run", "--from", &board.path("upgrade.yaml")];
    match step {
        "hold" => _ = board.slotup(&["hold", "on"]).ok(),
        "cut-short" => {
            let server = Server::stalling(image.bytes.clone());
            board.ask(&upgrade(&[image.entry(&server.url("/"))]));
            let _killed = board.spawn(&run);
            rig::eventually("it writes", || board.slot_states().ends_with("writing"));
        }
        "wrong-checksum" => {
            let wrong = ["--sha256", &"0".repeat(64)];
            board.install_with(&image, &wrong).exits(1, "checksum");
        }
        "stage" => run_against(board, "pre-reboot.d/veto", &run),
        "run" => _ = board.slotup(&run).ok(),
        "fail" => run_against(board, "health.d/20-network", &run),
        "rollback" => _ = board.slotup(&["rollback"]).ok(),
        "boot" => _ = board.boot(),
        "clear-flag" => board.fw_setenv("upgrade_available", "0"),
        "choose-b" => board.fw_setenv("slot", "b"),
        "start-rescue" => board.start_with("root=/dev/ram0"),
        _ => board.start_kernel(step.strip_prefix("start-").unwrap()),
    }
}

/// Stores the environment, and returns what else makes up the board's state.
fn snapshot(board: &Board, name: &str) -> Value {
    fs::write(format!("{HERE}/environments/{name}.bin"), board.read("env")).unwrap();
    let names = [
        "proc/cmdline",
        "proc/sys/kernel/random/boot_id",
        "etc/os-release",
    ];
    let files: Map<_, _> = names
        .map(|name| (name.into(), board.text(name).into()))
        .into_iter()
        .collect();
    let mut status = board.status();
    for slot in ["a", "b"] {
        status["slots"][slot]
            .as_object_mut()
            .unwrap()
            .remove("device");
    }
    json!({"files": files, "status": status})
}

fn boards() -> Map<String, Value> {
    let record = |(name, steps): (&str, &str)| {
        let board = released_board();
        steps.split_whitespace().for_each(|step| take(&board, step));
        let mut entry = snapshot(&board, name);
        let exit = board.slotup(&["run", "--wait", "0s", "--no-reboot"]).status;
        let records = ["slotup_a", "slotup_b"].map(|name| board.fw_printenv(name));
        entry["afterRun"] =
            json!({"exit": exit, "summary": board.slot_states(), "records": records});
        (name.to_owned(), entry)
    };
    LIVES.into_iter().map(record).collect()
}

/// Records the objects of a node that has gone down for an image, and those after its rollback.
fn clusters() -> Map<String, Value> {
    let (board, image) = (released_board(), Image::unhealthy("v1.32.1").released());
    let cluster = Cluster::with(&board);
    cluster.join(&Board::new(), "node-2");
    cluster.apply(&upgrade(&[image.entry(&Server::of(image.zstd()).url("/"))]));
    let record = |name: &str| {
        let mut entry = snapshot(&board, name);
        for (key, path) in [
            ("node", "/api/v1/nodes/node-1"),
            ("upgrade", "/apis/monok8s.io/v1alpha1/osupgrades/december"),
            ("lock", &format!("{LOCKS}/reboot-0")),
            ("progress", &format!("{PROGRESS}/december-node-1")),
        ] {
            entry[key] = cluster.api.get(path);
            entry[key]["metadata"]
                .as_object_mut()
                .unwrap()
                .remove("managedFields");
        }
        (name.to_owned(), entry)
    };
    board.slotup(&["run"]).ok();
    let down = record("cluster-down");
    for _ in 0..2 {
        cluster.boot(&board);
        board.slotup(&["run"]).exits(1, "");
    }
    [down, record("cluster-halted")].into_iter().collect()
}

/// Packs an image for the board `gateway`, with a delta. Of its key only the public half is kept.
fn packed_image() {
    let board = released_board();
    let mut bytes = b"IMAGE_VERSION=v1.32.1\n".to_vec();
    bytes.extend((0..70_000_u32).flat_map(|number| (number / 100).to_le_bytes()));
    bytes.resize(600_001, 0);
    // Noise keeps the packed image large enough for a delta to pay.
    fastrand::Rng::with_seed(1).fill(&mut bytes[300_000..340_000]);
    let old = [&b"IMAGE_VERSION=v1.32.0\n..."[..], &bytes[22..]].concat();
    let (old, old_packed) = (board.write("old", old), format!("{HERE}/old.img.zst"));
    board
        .slotup(&["pack", &old, "--version=v1.32.0", "--output", &old_packed])
        .ok();
    let (raw, key) = (board.write("raw", bytes), board.path("key"));
    tool(
        "openssl",
        &["genpkey", "-algorithm", "ed25519", "-out", &key],
    );
    tool(
        "openssl",
        &[
            "pkey",
            "-in",
            &key,
            "-pubout",
            "-out",
            &format!("{HERE}/vendor.pem"),
        ],
    );
    let output = format!("--output={HERE}/packed.img.zst");
    let entry = board.slotup(&[
        "pack",
        &raw,
        "--version=v1.32.1",
        "--compatible=gateway",
        "--key",
        &key,
        &output,
        "--from",
        &old_packed,
    ]);
    fs::write(format!("{HERE}/packed.yaml"), entry.ok().text() + "\n").unwrap();
}

fn main() {
    fs::create_dir_all(format!("{HERE}/environments")).unwrap();
    for (name, entries) in [("boards", boards()), ("clusters", clusters())] {
        fs::write(
            format!("{HERE}/{name}.json"),
            format!("{:#}\n", json!(entries)),
        )
        .unwrap();
    }
    packed_image();
}
