//! Tests who owns a lock or a cordon, and when it is released.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::json;

use crate::rig::{
    Board, Fleet, Image, LOCKS, Outcome, PROGRESS, RUN_WITHOUT_WAITING, Server, eventually, upgrade,
};

#[test]
fn killed_between_any_two_clean_up_steps_our_cordon_goes_and_an_admins_stays() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let board = &member.board;
    let [stalls_after_step, has_taken_step] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let flags = (stalls_after_step.clone(), has_taken_step.clone());
    let _proxy = cluster.proxy(board, move |request, reply, forward| {
        let is_step = request.method == "DELETE"
            || request.method == "PATCH" && request.path.contains("/nodes/");
        let (status, body) = forward();
        if is_step && flags.0.load(Relaxed) {
            flags.1.store(true, Relaxed);
            return reply.stall();
        }
        reply.whole(status, &body);
    });

    let (nothing, unmark) = ("get nodes", "annotate node node-1 monok8s.io/cordoned-");
    for (version, before, after, steps, left) in [
        ("v1.32.1", nothing, nothing, 4, ""),
        ("v1.32.2", "cordon node-1", nothing, 3, "node-1 cordoned"),
        ("v1.32.3", "uncordon node-1", unmark, 3, "node-1 cordoned"),
    ] {
        cluster.admin(before);
        fleet.ask_for(&[Image::new(version)], json!({}));
        board.slotup(&["run"]).exits(0, "rebooting");
        assert_eq!(
            cluster.cordons_and_locks(),
            "node-1 cordoned, node-1 reboot-0"
        );
        cluster.admin(after);
        member.boot(&cluster.api);
        stalls_after_step.store(true, Relaxed);
        for _ in 0..steps {
            let _killed = board.spawn(&["run"]);
            eventually("a step is taken", || has_taken_step.swap(false, Relaxed));
        }
        stalls_after_step.store(false, Relaxed);
        assert_eq!(cluster.cordons_and_locks(), left);
        board.slotup(&["run"]).exits(0, "up to date");
        assert_eq!(cluster.cordons_and_locks(), left);
    }
}

#[test]
fn a_lock_outlives_its_upgrade_but_not_its_node_and_a_reimaged_node_clears_its_own() {
    let fleet = Fleet::of(&["node-1", "node-2", "node-3"]);
    let cluster = &fleet.cluster;
    let [first, second, third] = [0, 1, 2].map(|index| &fleet.members[index].board);
    let image = [Image::new("v1.32.1")];
    fleet.ask_for(&image, json!({}));
    first.slotup(&["run"]).exits(0, "rebooting");
    cluster.kubectl(&["delete", "osupgrade", "december"]).ok();
    fleet.until("the garbage is collected", |api| {
        api.list(PROGRESS) == Some(vec![])
    });
    fleet.ask_for(&image, json!({}));
    second
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "reboot-0 with node-1");

    let waiting = second.spawn(&["run"]).until("waiting for a lock");
    cluster.kubectl(&["delete", "node", "node-1"]).ok();
    waiting.finish().exits(0, "rebooting");
    assert_eq!(
        cluster.cordons_and_locks(),
        "node-2 cordoned, node-2 reboot-0"
    );

    let reimaged = Board::new();
    let kubeconfig = "etc/kubernetes/kubelet.conf";
    reimaged.write(kubeconfig, second.read(kubeconfig));
    reimaged.slotup(&["hold", "on"]).ok();
    reimaged.slotup(&["run"]).exits(0, "on hold");
    assert_eq!(cluster.cordons_and_locks(), "");
    third.slotup(&RUN_WITHOUT_WAITING).exits(0, "rebooting");
}

#[test]
fn a_failed_lock_goes_with_a_new_nonce_or_with_its_upgrade() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let fails = || {
        member.board.slotup(&["run"]).exits(0, "rebooting");
        // The image uses up its boots without ever starting slotup, so U-Boot falls back.
        (0..4).for_each(|_| member.boot(&cluster.api));
        member.board.slotup(&["run"]).exits(1, "is bad");
        assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0 failed");
    };
    fleet.ask_for(&[Image::new("v1.32.1")], json!({"maxUnavailable": 2}));
    fails();
    fleet.members[1]
        .board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "node-1, which rolled back");

    // The halt stays if the OSUpgrade is paused or deselects the node, or if another one takes the
    // node over. None of that shows that the image works.
    let mut older = upgrade(&[Image::new("v1.32.0").entry("http://127.0.0.1/unused")]);
    older["metadata"]["name"] = "august".into();
    older["spec"]["nodeSelector"] = json!({"matchLabels": {"ring": "none"}});
    cluster.apply(&older);
    let relabel = |label| _ = cluster.kubectl(&["label", "node", "node-1", label]).ok();
    let others = json!({"matchLabels": {"ring": "late"}});
    for spec in [json!({"paused": true}), json!({"nodeSelector": others})] {
        cluster.edit_spec(spec);
        _ = member.board.slotup(&["run"]);
        assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0 failed");
    }
    relabel("ring=none");
    member.board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0 failed");
    relabel("ring-");
    cluster.edit_spec(json!({"nodeSelector": null, "retryNonce": "2"}));
    member.board.slotup(&["run"]).exits(0, "paused");
    assert_eq!(cluster.cordons_and_locks(), "");

    cluster.edit_spec(json!({"paused": false}));
    fails();
    cluster.kubectl(&["delete", "osupgrade", "december"]).ok();
    member.board.slotup(&["run"]).exits(0, "no OSUpgrade");
    assert_eq!(cluster.cordons_and_locks(), "");
}

#[test]
fn a_waiting_node_does_not_boot_an_image_that_the_catalog_has_withdrawn() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, first, second) = (&fleet.cluster, &fleet.members[0], &fleet.members[1].board);
    let images = [Image::unhealthy("v1.32.1"), Image::new("v1.32.1")];
    let entry = |image: &Image| image.entry(&Server::of(image.zstd()).url("/"));
    let (entries, is_corrected) = (
        images.each_ref().map(entry),
        Arc::new(AtomicBool::new(false)),
    );
    let flag = is_corrected.clone();
    let catalog = Server::new(move |_, reply| {
        let catalog = json!({"images": [entries[usize::from(flag.load(Relaxed))]]});
        reply.whole(200, catalog.to_string().as_bytes());
    });
    fleet.ask_for(&images, json!({"catalog": {"url": catalog.url("/")}}));
    first.board.slotup(&["run"]).exits(0, "rebooting");
    let waiting = second.spawn(&["run"]).until("waiting for a lock");

    is_corrected.store(true, Relaxed);
    (0..4).for_each(|_| first.boot(&cluster.api));
    first.board.slotup(&["hold", "on"]).ok();
    first.board.slotup(&["run"]).exits(0, "on hold");
    waiting.finish().exits(0, "rebooting");
    assert!(second.holds("b", &images[1]));

    // If slotup is stopped just after it has confirmed the image, it still releases the cordon and
    // the lock that it took in the previous boot.
    second.hook("post-confirm.d/slow", "echo lingering; sleep 600");
    fleet.members[1].boot(&cluster.api);
    let run = second.spawn(&["run"]).until("lingering");
    run.terminate().exits(75, "signal");
    assert_eq!(cluster.cordons_and_locks(), "");
}

#[test]
fn a_node_may_not_write_anothers_lock_or_progress() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    let forge = |name: &str, path: String, node: &str| {
        let mut object = cluster.api.get(&path);
        object["metadata"]["name"] = name.into();
        object["metadata"]["resourceVersion"].take();
        object["spec"]["nodeName"] = node.into();
        format!("create -f {}", board.write(name, object.to_string()))
    };
    let (lock, progress) = (
        format!("{LOCKS}/reboot-0"),
        format!("{PROGRESS}/december-node-1"),
    );
    let as_node = |node: &str, words: &str| -> Outcome {
        let words =
            format!("{words} -n mono-system --as=system:node:{node} --as-group=system:nodes");
        cluster.kubectl(&words.split(' ').collect::<Vec<_>>())
    };
    let status = r#"patch osup december-node-1 --subresource=status --type=merge -p {"status":{"percent":1}}"#;
    for (words, refusal) in [
        (format!("delete --raw {lock}"), "only its own"),
        (forge("reboot-1", lock.clone(), "node-1"), "only its own"),
        (forge("reboot-2", lock, "node-2"), "its holder's Node alone"),
        (forge("december-node-3", progress, "node-2"), "is named"),
        (status.replace("--subresource=status ", ""), "only its own"),
        (
            r#"patch osup december-node-1 --type=merge -p {"spec":{"nodeName":"node-2"}}"#.into(),
            "only its own",
        ),
    ] {
        as_node("node-2", &words).exits(1, refusal);
    }

    // kubectl reads the status before it patches it, which a node may not do without this role.
    cluster.admin("create clusterrole status --verb=get --resource=osupgradeprogresses/status");
    cluster.admin("create clusterrolebinding status --clusterrole=status --group=system:nodes");
    eventually("a node can write its own status", || {
        as_node("node-1", status).status == Some(0)
    });
    as_node("node-2", &status.replace(":1}", ":2}")).exits(1, "only its own");
    cluster.admin("delete clusterrolebinding/status clusterrole/status");
}
