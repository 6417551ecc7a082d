//! The flags in kubeadm-flags.env, held against the real kubelet.

use serde_json::json;

use crate::rig::{Board, Image, kubelet};

const FILE: &str = "var/lib/kubelet/kubeadm-flags.env";

fn line(flags: &str) -> String {
    format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n")
}

fn board_with(flags: &str) -> Board {
    let board = Board::new().impatient();
    board.configure(json!({"cluster": {"kubelet": kubelet::real()}}));
    board.write(FILE, line(flags));
    board
}

#[test]
fn a_flag_that_the_new_kubelet_refuses_goes_for_good_only_with_a_confirmed_image() {
    let (all, known) = (
        "--node-ip=10.0.0.2 --dropped on --fail-swap-on",
        "--node-ip=10.0.0.2 --fail-swap-on",
    );
    let board = board_with(all);
    board.hook(
        "health.d/00-note",
        &format!("cd $SLOTUP_ROOT; cp {FILE} seen"),
    );
    board.install(&Image::sick("v1.32.1")).ok();
    board.boot();
    board.slotup(&["run"]).exits(1, "failed its trial");
    assert_eq!(
        (board.text("seen"), board.text(FILE)),
        (line(known), line(all))
    );

    // U-Boot falls back from a trial that was never judged.
    board.boot();
    board.install(&Image::new("v1.32.2")).ok();
    board.boot();
    board.hook("health.d/01-hang", "echo hanging; sleep 600");
    board.configure(json!({"health": {"timeout": "10m"}}));
    let run = board.spawn(&["run"]).until("hanging");
    run.terminate().exits(75, "");
    while board.boot() != "a" {}
    assert_eq!(board.text(FILE), line(known));
    board.slotup(&["run"]).exits(1, "fell back");
    assert_eq!(board.text(FILE), line(all));

    board.hook("health.d/01-hang", "true");
    board.install(&Image::new("v1.32.3")).ok();
    board.boot();
    board.slotup(&["run"]).exits(0, "confirmed");
    let files = std::fs::read_dir(board.path("var/lib/kubelet")).unwrap();
    assert_eq!((board.text(FILE), files.count()), (line(known), 1));
}

#[test]
fn the_flag_that_1_35_exits_on_goes_before_the_reboot_and_leaves_one_that_does_nothing() {
    let board = board_with("--pod-infra-container-image=site.test/pause:3.10.1");
    board.install(&Image::new("v1.35.0")).ok();
    assert_eq!(board.text(FILE), line("--version=false"));
    board.boot();
    board.slotup(&["run"]).exits(0, "confirmed");
    assert_eq!(board.text(FILE), line("--version=false"));
}
