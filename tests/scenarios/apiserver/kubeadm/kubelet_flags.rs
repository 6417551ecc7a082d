//! Tests that slotup removes from kubeadm-flags.env the flags that a real kubelet rejects.

use serde_json::json;

use crate::rig::{Board, Image, kubelet};

const FILE: &str = "var/lib/kubelet/kubeadm-flags.env";

fn line(flags: &str) -> String {
    format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n")
}

fn board_with(flags: &str) -> Board {
    let board = Board::new().without_health_timeout();
    board.configure(json!({"cluster": {"kubelet": kubelet::real()}}));
    board.write(FILE, line(flags));
    board
}

#[test]
fn a_flag_that_the_new_kubelet_refuses_stays_removed_only_if_the_image_is_confirmed() {
    let (all, known) = (
        "--node-ip=10.0.0.2 --dropped on --fail-swap-on",
        "--node-ip=10.0.0.2 --fail-swap-on",
    );
    let board = board_with(all);
    board.hook(
        "health.d/00-note",
        &format!("cd $SLOTUP_ROOT; cp {FILE} seen"),
    );
    board.install(&Image::unhealthy("v1.32.1")).ok();
    board.boot();
    board.slotup(&["run"]).exits(1, "failed its trial");
    assert_eq!(
        (board.text("seen"), board.text(FILE)),
        (line(known), line(all))
    );

    // The flags are also restored if U-Boot falls back before the trial has a verdict.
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
fn the_flag_that_kubelet_1_35_exits_on_is_replaced_by_a_harmless_one_before_the_reboot() {
    let board = board_with("--pod-infra-container-image=site.test/pause:3.10.1");
    board.install(&Image::new("v1.35.0")).ok();
    assert_eq!(board.text(FILE), line("--version=false"));
    board.boot();
    board.slotup(&["run"]).exits(0, "confirmed");
    assert_eq!(board.text(FILE), line("--version=false"));
}
