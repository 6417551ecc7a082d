//! Tests the way back for a site whose nodes are all dead on a bad image, as in docs/recovery.md.

use super::shop::{self, NODES};
use super::site::wait_for;

#[test]
#[ignore = "needs root; tests/run field"]
fn setting_the_old_version_brings_a_dead_site_back() {
    let site = shop::site();
    site.run(
        "kubectl",
        &[
            "create",
            "poddisruptionbudget",
            "shop",
            "--selector=app=shop",
            "--min-available=2",
        ],
    );
    // No gate can see this fault, since it strikes only once the rollout is over.
    let change = "printf '%s\\n' '#!/bin/sh' '[ $1 != start ] || { until [ -e /data/strike ]; do sleep 1; done; \
        /etc/init.d/S70kubelet stop; } &' >etc/init.d/S80fault; chmod +x etc/init.d/S80fault";
    shop::make_image(&site, change);
    let wait = "waitFor: [{apiVersion: apps/v1, kind: Deployment, namespace: default, name: shop, for: condition=Available}]";
    let document = site.run("upgrade", &["v1.34.4", "soak: {canary: 0s}", wait]);
    site.apply(site.plan(&document)["rbac"].as_str().unwrap());
    site.apply(&document);
    site.completes_on(&NODES, "v1.34.3");

    for node in NODES {
        site.sh(node, "touch /data/strike");
    }
    site.watch("all nodes are NotReady", |view| {
        let is_dead = |node: &&str| {
            view.node(node)["spec"]["taints"]
                .to_string()
                .contains("unreachable")
        };
        (NODES.iter().all(is_dead) && !view.condition().starts_with("Ready")).then_some(())
    });

    let document = site.run(
        "upgrade",
        &[
            "v1.34.3",
            "allowDowngrade: true",
            "soak: {canary: 1h}",
            wait,
        ],
    );
    assert_eq!(site.plan(&document)["couldFinish"], true);
    site.apply(&document);
    site.completes_on(&NODES, "v1.34.3");
    wait_for("the shop answers", || site.ask("shop").ok());
    for node in NODES {
        assert_eq!(
            (site.reboots(node), site.status(node)["running"].clone()),
            (2, "a".into())
        );
        assert_eq!(
            site.logged(node, "soaking") + site.logged(node, "itself to be Ready"),
            0
        );
    }
}
