//! Runs the commands of docs/your-own-board.md as they are printed, with the release's tarballs.
//! `tests/run release` makes those, and asks for this scenario by name.

use std::os::unix::fs::symlink;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use crate::qemu::serial::Serial;
use crate::rig::{Board, tool};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// Opens a terminal in `folder`. All that runs in it ends when the result is dropped.
fn terminal(folder: &str) -> Serial {
    let mut shell = Command::new("unshare");
    shell.args([
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        "exec bash 2>&1",
    ]);
    Serial::of(shell.current_dir(folder))
}

/// Types a block of commands on the workstation. Each of them has to succeed.
#[track_caller]
fn type_in(terminal: &mut Serial, block: &str) -> String {
    let commands = block.strip_prefix("sh\n").unwrap();
    terminal.send(&format!(
        "trap 'echo \"<end FAILED>\"' ERR\n{{\n{commands}\n}} </dev/null; echo '<end ok>'\n"
    ));
    let output = terminal.expect("<end ");
    assert_eq!(terminal.expect(">"), "ok", "{commands}\n{output}");
    output
}

/// Returns the commands of a block that is for the board.
fn on_board(block: &str) -> Vec<&str> {
    block
        .trim()
        .lines()
        .map(|line| line.strip_prefix("# ").unwrap())
        .collect()
}

#[test]
#[ignore = "needs the release, Debian's U-Boot and kernel, and root for a network namespace"]
fn the_tutorial_leads_from_a_root_file_system_to_an_update_by_delta_and_a_fallback() {
    let page = include_str!("../../docs/your-own-board.md");
    let blocks = Vec::from_iter(page.split("```").skip(1).step_by(2));
    let [
        build,
        tools,
        root,
        key,
        first,
        serve,
        boot,
        doctor,
        second,
        status,
        broken,
        install,
        fallen_back,
        finish,
    ] = blocks[..]
    else {
        panic!("the page has other blocks than this scenario knows");
    };

    // tests/run has built the release in the same way as the page does.
    assert!(build.contains("board/release/make ../tutorial\n"));
    let files = Board::new();
    let folder = files.path("tutorial");
    symlink(CHECKOUT, files.path("slotup")).unwrap();
    tool(
        "cp",
        &["-r", &std::env::var("SLOTUP_DIST").unwrap(), &folder],
    );
    // The page uses a fixed port, so this thread gets a network of its own, with no way out.
    tool(&format!("{CHECKOUT}/board/debian-qemu/parts"), &[]);
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    tool("ip", &["link", "set", "lo", "up"]);

    let workstation = &mut terminal(&folder);
    for block in [tools, root, key, first, serve] {
        type_in(workstation, block);
    }
    let mut board = terminal(&folder);
    board.send(boot.strip_prefix("sh\n").unwrap());
    board.log_in();
    let [doctor, follow_log] = on_board(doctor)[..] else {
        panic!("{doctor}");
    };
    let report = board.sh(doctor);
    let warnings = Vec::from_iter(report.lines().filter(|line| line.starts_with("warn")));
    assert!(
        matches!(warnings[..], [only] if only.contains("watchdog")),
        "{report}"
    );
    board.send(&format!("{follow_log}\n"));

    type_in(workstation, second);
    board.expect("using the delta from v1.0.0");
    type_in(workstation, broken);
    board.log_in();
    board.settled();
    assert!(
        board
            .sh(on_board(status)[0])
            .contains("slot b  v1.0.1, good, running")
    );
    assert_eq!(board.sh("cat /etc/motd"), "Hello from the second release");

    board.send(&format!("{}\n", on_board(install)[0]));
    let failed_boots = board.expect("falling back to slot b");
    assert_eq!(
        failed_boots.matches("Kernel panic - not syncing").count(),
        3
    );
    board.log_in();
    board.settled();
    assert!(board.sh(on_board(fallen_back)[0]).contains("v1.0.2, bad"));
    drop(board);
    assert!(type_in(workstation, finish).contains("ok: checked 3 images"));
}
