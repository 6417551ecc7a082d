//! Tests upgrades in a cluster that has a kubeadm-config, the ConfigMap that says which version the
//! control plane runs.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::apiserver::kubeadm::order::fleet_with_kubeadm;
use crate::rig::bootloader::Faults;
use crate::rig::{Fleet, Image, RUN_WITHOUT_WAITING, Running, kubelet};

fn kubeadm_config(version: &str) -> Value {
    let text = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration",
        "kubernetesVersion": version, "imageRepository": "site.test/k8s",
    });
    json!({
        "apiVersion": "v1", "kind": "ConfigMap", "data": {"ClusterConfiguration": text.to_string()},
        "metadata": {"name": "kubeadm-config", "namespace": "kube-system"},
    })
}

/// Returns a fleet whose kubeadm-config has this `version`. The nodes have a fake kubeadm, whose
/// `upgrade apply` changes that version as the real one does.
pub fn made_by_kubeadm(names: &[&str], version: &str) -> Fleet {
    let fleet = fleet_with_kubeadm(names);
    fleet.cluster.apply(&kubeadm_config(version));
    let (config, kubectl) = (kubeadm_config("VERSION"), fleet.cluster.path("kubectl"));
    for member in &fleet.members {
        member.board.write("config", config.to_string());
        let script = format!("sed s/VERSION/$1/ config | {kubectl} apply -f -");
        member.board.program("on-apply", &script);
    }
    fleet
}

/// Returns each `kubeadm upgrade` that has run, as the node's name and the arguments. Runs of a
/// single phase and of `--help` are left out.
fn upgrades(fleet: &Fleet) -> Vec<String> {
    let mut all = fleet.journal("kubeadm upgrade");
    all.retain(|line| !line.contains("phase") && !line.contains("--help"));
    let brief = |line: &String| {
        line.replace(" kubeadm upgrade", "")
            .replace(" --ignore-preflight-errors=CreateJob", "")
    };
    all.iter().map(brief).collect()
}

#[test]
fn nodes_that_joined_from_a_newer_image_bring_the_cluster_along_without_a_reboot() {
    let fleet = made_by_kubeadm(&["cp-1", "node-1"], "v1.31.9");
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    fleet.ask_for(&[Image::new("v1.32.0")], json!({"paused": true}));
    fleet.members[1]
        .is_on
        .store(true, std::sync::atomic::Ordering::Relaxed);
    let message = fleet.until_phase("node-1", "Pending/VersionSkew");
    assert!(
        message.contains("the control plane runs v1.31.9"),
        "{message}"
    );
    board.untouched_by(|| board.slotup(&["run"]).exits(0, "paused"));

    cluster.edit_spec(json!({"paused": false}));
    board.untouched_by(|| board.slotup(&["run", "--dry-run"]).exits(0, "would run"));
    board.write(
        "refused",
        "\t[ERROR ImagePull]: no such image\nTo see the stack trace\n",
    );
    board.untouched_by(|| {
        board
            .slotup(&["run"])
            .exits(1, ": [ERROR ImagePull]: no such image")
    });
    assert_eq!(
        (cluster.cordons_and_locks(), upgrades(&fleet).len()),
        ("".into(), 0)
    );

    fs::remove_file(board.path("refused")).unwrap();
    board.slotup(&["run"]).exits(0, "up to date");
    fleet.until_phase("node-1", "Completed");
    assert_eq!(upgrades(&fleet), ["cp-1 apply -y v1.32.0"]);
    assert_eq!(
        (cluster.cordons_and_locks(), board.reboots()),
        ("".into(), 0)
    );
}

#[test]
fn a_worker_lets_a_selected_control_plane_go_first_unless_it_is_down() {
    let fleet = made_by_kubeadm(&["cp-1", "node-1", "node-2"], "v1.32.0");
    let (image, worker) = ([Image::new("v1.32.1")], &fleet.members[1]);
    fleet.ask_for(&image, json!({"maxUnavailable": 2}));
    let waiting = "the control plane runs Kubernetes v1.32.0; waiting";
    worker.board.slotup(&RUN_WITHOUT_WAITING).exits(75, waiting);

    let alone = json!({"matchExpressions": [{"key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist"}]});
    fleet.cluster.edit_spec(json!({"nodeSelector": alone}));
    worker.board.slotup(&["run"]).exits(0, "rebooting");
    worker.boot(&fleet.cluster.api);
    worker
        .board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "but the control plane runs v1.32.0");
    assert_eq!(fleet.cluster.cordons_and_locks(), "");

    fleet.cluster.edit_spec(json!({"nodeSelector": null}));
    let down = &fleet.members[2];
    down.board.configure(json!({"health": {"timeout": "0s"}}));
    down.report(&fleet.cluster.api, "False").unwrap();
    down.board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(0, "rebooting");
    assert_eq!(fleet.journal("images pull"), [""; 0]);
}

#[test]
fn a_control_plane_that_is_ahead_of_its_image_goes_back_only_if_that_is_allowed() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.32.3");
    let board = &fleet.members[0].board;
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    board
        .slotup(&["run"])
        .exits(0, "the control plane runs v1.32.3");
    assert_eq!(fleet.cluster.phase_of("cp-1"), "Skipped/AlreadyNewer");

    fleet.cluster.edit_spec(json!({"allowDowngrade": true}));
    let script = board.text("on-apply");
    board.program("on-apply", "true");
    board
        .slotup(&["run"])
        .exits(1, "though kubeadm has succeeded");
    board.program("on-apply", &script);
    board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(upgrades(&fleet), ["cp-1 apply -y v1.32.0"; 2]);
}

#[test]
fn a_sites_arguments_reach_kubeadm_and_are_checked_while_a_rollback_is_possible() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.32.0");
    let (api, member) = (&fleet.cluster.api, &fleet.members[0]);
    let (board, patches) = (&member.board, member.board.path("my patches"));
    let arguments = ["--patches", &patches, "--ignore-preflight-errors", "Swap"];
    symlink(kubelet::real_program("kubeadm"), board.path("real-kubeadm")).unwrap();
    for (arguments, words) in [
        (&["--patch", "x"][..], "unknown flag: --patch"),
        (&["--etcd-upgrade", "false"], "`false` is the value of no"),
        (
            &["--config", "/", "--patches", "/"],
            "cannot mix --config with --patches",
        ),
        (&arguments, "cluster.kubeadmArgs: there is no"),
    ] {
        // First the running image has the faulty arguments, and then only the new image has them.
        let configure = |arguments: &[&str]| {
            let cluster = json!({"kubeadmArgs": arguments});
            board.configure(json!({"cluster": cluster, "health": {"timeout": "0s"}}));
        };
        configure(arguments);
        fleet.ask_for(&[Image::new("v1.32.1")], json!({"retryNonce": words}));
        board.untouched_by(|| board.slotup(&["run"]).exits(1, words));
        configure(&[]);
        board.slotup(&["run"]).exits(0, "rebooting");
        configure(arguments);
        for _ in ["the trial", "the fallback"] {
            member.boot(api);
            board.slotup(&["run"]).exits(1, words);
        }
    }
    assert_eq!(
        (board.fw_printenv("slot"), upgrades(&fleet).len()),
        ("a".into(), 0)
    );

    board.write("my patches/etcd.yaml", "");
    fleet.cluster.edit_spec(json!({"retryNonce": "2"}));
    member.update_by_hand(api);
    assert!(fleet.journal("preflight -y")[0].ends_with("CreateJob --ignore-preflight-errors=Swap"));
    assert_eq!(
        upgrades(&fleet),
        [format!("cp-1 apply -y v1.32.1 {}", arguments.join(" "))]
    );
}

#[test]
fn slotup_and_the_real_kubeadm_refuse_the_same_flags_together_with_config() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.32.0");
    let (board, real) = (&fleet.members[0].board, kubelet::real_program("kubeadm"));
    // This file is invalid, so kubeadm stops before it changes anything, even if it accepts the
    // flags.
    let config = format!("--config={}", board.write("upgrade.conf", "not: [valid"));
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    let mut refused = 0;
    for flag in [
        "--patches=/",
        "--etcd-upgrade=false",
        "--force",
        "-f",
        "--print-config",
        "--skip-phases=addon",
        "--ignore-preflight-errors=Swap",
        "--yes",
        "-v=2",
        "--kubeconfig=/absent",
    ] {
        let mut kubeadm = Command::new(&real);
        kubeadm.args(["upgrade", "apply", "-y", "v1.32.1", &config, flag]);
        let theirs = Running::start(&mut kubeadm).finish().stderr;
        board.configure(json!({"cluster": {"kubeadmArgs": [config, flag]}}));
        let ours = board.slotup(&["run", "--dry-run"]).stderr;
        assert_eq!(
            ours.contains("cannot mix"),
            theirs.contains("can not mix"),
            "{flag}: {ours}{theirs}"
        );
        refused += usize::from(ours.contains("cannot mix"));
    }
    assert_eq!(refused, 5);

    board.configure(json!({"cluster": null}));
    board.write("etc/kubernetes/patches/etcd.yaml", "");
    board.untouched_by(|| board.slotup(&["run"]).exits(1, "would drop the patches"));
}

#[test]
fn retries_of_kubeadm_keep_the_backup_from_before_the_upgrade_and_all_that_others_made() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.31.9");
    let board = &fleet.members[0].board;
    let backup = "etc/kubernetes/tmp/kubeadm-backup-etcd-";
    for year in [2020, 2021, 2099] {
        board.write(&format!("{backup}{year}/etcd"), "an admin's");
    }
    // Each attempt's backup has an earlier time in its name, as if the clock had gone back.
    let make = format!(
        "echo >>tries; n=$((10 - $(wc -l <tries))); mkdir {backup}2030$n; echo data >{backup}2030$n/etcd"
    );
    board.program("on-apply", &format!("{make}\nkill $PPID"));
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    for _ in 0..4 {
        board.slotup(&["run"]).exits(1, "kubeadm failed");
    }
    let left = fs::read_dir(board.path("etc/kubernetes/tmp"))
        .unwrap()
        .flatten();
    let mut left: Vec<_> = left
        .map(|it| it.file_name().to_str().unwrap()[20..].to_owned())
        .collect();
    left.sort();
    assert_eq!(left, ["2020", "2021", "20306", "20309", "2099"]);
}

#[test]
fn the_backups_of_older_upgrades_are_deleted_before_a_full_disk_blocks_the_next() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.31.9");
    let board = &fleet.members[0].board;
    // These files are sparse, and larger than any disk's free space.
    let enormous = |name: &str| {
        let file = fs::File::create(board.write(name, ""));
        file.unwrap().set_len(15 << 40).unwrap();
    };
    let backup = |number| format!("etc/kubernetes/tmp/kubeadm-backup-etcd-{number}");
    enormous("var/lib/etcd/member/db");
    for number in [1, 2] {
        enormous(&format!("{}/etcd", backup(number)));
        let mark = format!("{number} v1.31.{number}\n");
        board.write(&format!("{}/made-by-slotup", backup(number)), mark);
    }
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    board.slotup(&["run"]).exits(0, "up to date");
    let is_there = |number| fs::exists(board.path(&backup(number))).unwrap();
    assert_eq!([1, 2].map(is_there), [false, true]);

    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    board.untouched_by(|| board.slotup(&["run"]).exits(1, "make room there"));
}

#[test]
fn a_staged_image_that_a_load_error_has_booted_waits_for_its_turn_to_run_kubeadm() {
    let fleet = made_by_kubeadm(&["cp-1", "node-1"], "v1.32.0");
    let (cluster, [control_plane, worker]) = (&fleet.cluster, &fleet.members[..]) else {
        unreachable!()
    };
    let (board, waiting) = (&worker.board, "the control plane runs");
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    board.slotup(&RUN_WITHOUT_WAITING).exits(75, waiting);
    let a_fails = Faults {
        unloadable: "a",
        ..Faults::default()
    };
    while board.boot_with(a_fails).is_none() {}
    worker.report(&cluster.api, "True").unwrap();
    assert!(
        board
            .slotup(&RUN_WITHOUT_WAITING)
            .exits(75, waiting)
            .log()
            .contains("confirmed")
    );
    board.untouched_by(|| board.slotup(&["run", "--dry-run"]).exits(75, "would wait"));

    control_plane.board.slotup(&["run"]).exits(0, "rebooting");
    cluster.apply(&kubeadm_config("v1.32.1"));
    board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "waiting for a lock");
    assert_eq!(upgrades(&fleet), [""; 0]);
    control_plane.boot(&cluster.api);
    control_plane.board.slotup(&["run"]).ok();
    board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(upgrades(&fleet), ["cp-1 node", "node-1 node"]);
    assert_eq!(cluster.cordons_and_locks(), "");
}

#[test]
fn a_kubelet_that_is_not_restarted_after_kubeadm_keeps_the_node_from_finishing() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.31.9");
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    board.program("etc/init.d/S80kubelet", "exit 1");
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    board
        .slotup(&["run"])
        .exits(1, "cannot see that the kubelet was restarted");
    assert_eq!(
        cluster.cordons_and_locks(),
        "cp-1 control-plane, cp-1 reboot-0"
    );
    board.program("etc/init.d/S80kubelet", "true");
    board.slotup(&["run"]).exits(0, "up to date");
}

#[test]
fn after_kubeadm_a_failed_hook_counts_unless_the_kubelet_runs_in_a_new_process() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.31.9");
    let board = &fleet.members[0].board;
    board.program("usr/bin/kubelet", "true");
    board.write("proc/77/comm", "kubelet");
    std::os::unix::fs::symlink(board.path("usr/bin/kubelet"), board.path("proc/77/exe")).unwrap();
    board.hook("post-confirm.d/10-notify", "false");
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    board
        .slotup(&["run"])
        .exits(1, "cannot see that the kubelet was restarted");

    // The kubelet is stopped, and does not start again.
    board.hook(
        "post-confirm.d/90-services",
        "mv $SLOTUP_ROOT/proc/77 $SLOTUP_ROOT/stopped",
    );
    board
        .slotup(&["run"])
        .exits(1, "cannot see that the kubelet was restarted");

    fs::rename(board.path("stopped"), board.path("proc/77")).unwrap();
    board.hook(
        "post-confirm.d/90-services",
        "mv $SLOTUP_ROOT/proc/77 $SLOTUP_ROOT/proc/78",
    );
    let outcome = board.slotup(&["run"]).exits(0, "up to date");
    assert!(outcome.log().contains("10-notify failed"));
    assert_eq!(fleet.cluster.cordons_and_locks(), "");
}

#[test]
fn a_node_that_kubeadm_has_joined_does_not_skip_the_upgrade_if_its_image_lacks_kubeadm() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.32.0");
    let (api, member) = (&fleet.cluster.api, &fleet.members[0]);
    let board = &member.board;
    board.configure(json!({"health": {"timeout": "0s"}}));
    board.write("var/lib/kubelet/kubeadm-flags.env", "");
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    fs::remove_file(board.path("usr/bin/kubeadm")).unwrap();
    for _ in ["the trial", "the fallback"] {
        member.boot(api);
        board.slotup(&["run"]).exits(1, "this image has no kubeadm");
    }

    // If the old image had no kubeadm either, the trial passes. But the node does not complete
    // until an admin has upgraded the cluster.
    fleet.cluster.edit_spec(json!({"retryNonce": "2"}));
    board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(api);
    board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "this node has no kubeadm");
    assert_eq!(fleet.cluster.phase_of("cp-1"), "Pending/VersionSkew");
    fleet.cluster.apply(&kubeadm_config("v1.32.1"));
    board.slotup(&["run"]).exits(0, "up to date");
}

#[test]
fn a_stop_lets_kubeadm_finish() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.31.9");
    let board = &fleet.members[0].board;
    let slow = "echo begun; until [ -e go ]; do sleep 0.1; done; touch finished";
    board.program("on-apply", slow);
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    let run = board.spawn(&["run"]).until("begun");
    crate::rig::tool("kill", &[&run.child.id().to_string()]);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(fs::exists(board.path("run/slotup/kubeadm-runs")).unwrap());
    board.write("go", "");
    run.finish().exits(75, "stopped by a signal");
    assert!(fs::exists(board.path("finished")).unwrap());
    assert!(!fs::exists(board.path("run/slotup/kubeadm-runs")).unwrap());
}

#[test]
fn a_new_retry_nonce_runs_kubeadm_again_on_a_node_that_it_has_broken() {
    let fleet = made_by_kubeadm(&["node-1"], "v1.32.1");
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let board = &member.board;
    board.configure(json!({"health": {"timeout": "0s"}}));
    board.hook(
        "health.d/50-kubelet",
        "! grep removed $SLOTUP_ROOT/kubelet-config",
    );
    board.hook(
        "post-confirm.d/10-config",
        "cd $SLOTUP_ROOT; cp config-map kubelet-config",
    );
    board.write("config-map", "a removed feature gate");
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(&cluster.api);
    board.slotup(&["run"]).exits(1, "does not work");
    board.write("config-map", "");
    board.slotup(&RUN_WITHOUT_WAITING).exits(1, "does not work");
    assert_eq!(upgrades(&fleet), ["node-1 node"]);

    cluster.edit_spec(json!({"retryNonce": "2"}));
    board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(upgrades(&fleet), ["node-1 node"; 2]);
    assert!(!cluster.cordons_and_locks().contains("cordoned"));
}
