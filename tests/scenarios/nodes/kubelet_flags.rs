//! Tests upgrades to a kubelet that rejects some of the flags in kubeadm-flags.env.

use super::site::{SOON, Site};

const FILE: &str = "/var/lib/kubelet/kubeadm-flags.env";

/// A flag that kubeadm 1.34 writes, and that makes the kubelet of 1.35 exit.
const KUBEADM_FLAG: &str = "pod-infra-container-image";
/// A flag that an admin has added.
const ADMIN_FLAG: &str = "node-status-max-images";

fn site_with_both_flags(workers: &str) -> Site {
    let site = Site::up("1.34.0", &["--workers", workers]);
    let add = format!("sed -i 's/=\"/&--{ADMIN_FLAG}=40 /' {FILE}; /etc/init.d/S70kubelet restart");
    site.sh("cp1", &add);
    let flags = flags(&site, "cp1");
    assert!(
        flags.contains(KUBEADM_FLAG) && flags.contains(ADMIN_FLAG),
        "{flags}"
    );
    site
}

fn flags(site: &Site, node: &str) -> String {
    site.sh(node, &format!("cat {FILE}"))
}

/// Returns a script that makes an image's kubelet reject both flags. It renames them inside the
/// binary, to names of the same length.
fn drop_both_flags() -> String {
    let rename = |flag: &str| format!("s/{flag}/x{}/g", &flag[1..]);
    let (first, second) = (rename(KUBEADM_FLAG), rename(ADMIN_FLAG));
    format!("LC_ALL=C sed -i '{first}; {second}' usr/bin/kubelet")
}

#[test]
#[ignore = "needs root; tests/run field"]
fn flags_that_the_new_kubelet_has_dropped_do_not_block_the_upgrade() {
    let site = site_with_both_flags("1");
    site.roll_out("v1.34.3", &["--change", &drop_both_flags()]);
    site.completes("v1.34.3");

    for node in ["cp1", "w1"] {
        let flags = flags(&site, node);
        assert!(
            !flags.contains(KUBEADM_FLAG) && !flags.contains(ADMIN_FLAG),
            "{flags}"
        );
        assert!(flags.contains("--node-ip="), "{flags}");
        assert_eq!(site.reboots(node), 1);
    }
}

#[test]
#[ignore = "needs root; tests/run field"]
fn a_dropped_flag_is_put_back_after_a_fallback() {
    let site = site_with_both_flags("0");
    let hook = "ln -s /bin/false etc/slotup/hooks/health.d/false";
    let change = format!("{}; {hook}", drop_both_flags());
    site.roll_out("v1.34.3", &["--config", SOON, "--change", &change]);
    site.until("the new kubelet runs", |view| {
        view.node("cp1")["status"]["nodeInfo"]["kubeletVersion"] == "v1.34.3"
    });
    assert!(!flags(&site, "cp1").contains(ADMIN_FLAG));

    site.rolls_back_to("v1.34.0");
    let flag = format!("--{ADMIN_FLAG}=40");
    assert!(flags(&site, "cp1").contains(&flag));
    let arguments = site.sh("cp1", "cat /proc/$(pidof kubelet)/cmdline");
    assert!(arguments.contains(&flag), "{arguments}");
    site.run("workload", &[]);
}
