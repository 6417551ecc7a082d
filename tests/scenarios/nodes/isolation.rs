//! Tests the test cluster itself: its nodes cannot harm the host, and it leaves nothing behind.

use std::fs;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::process::Command;

use super::site::Site;
use crate::rig::{Running, eventually, tool};

/// CAP_SYS_MODULE, CAP_SYS_BOOT and CAP_SYS_TIME.
const DROPPED: u64 = 1 << 16 | 1 << 22 | 1 << 25;

#[test]
#[ignore = "needs root; tests/run field"]
fn a_cluster_is_confined_and_ends_with_its_owner() {
    let owner = Running::start(Command::new("sleep").arg("1h"));
    let options = ["--workers", "0", "--owner", &owner.child.id().to_string()];
    // The site is never dropped, so only the end of its owner's process can take the cluster down.
    let site = ManuallyDrop::new(Site::up("1.34.3", &options));

    let bounds = site.sh("cp1", "grep -hs CapBnd /proc/[0-9]*/status || true");
    assert!(bounds.lines().count() > 10, "{bounds}");
    for line in bounds.lines() {
        let bits = u64::from_str_radix(line.split('\t').nth(1).unwrap(), 16).unwrap();
        assert_eq!(bits & DROPPED, 0, "{line}");
    }
    let routes = site.sh("cp1", "ip route");
    let is_inside = |route: &str| route.starts_with("10.");
    assert!(routes.lines().all(is_inside), "{routes}");
    site.sh("cp1", "grep -q ' /proc/sys proc ro,' /proc/mounts");
    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    assert!(!mounts.contains(&site.directory), "{mounts}");

    // A cgroup can be removed only once its processes have ended.
    let groups = fs::read_to_string(format!("{}/cgroups", site.directory)).unwrap();
    let paths = || groups.lines().chain([&*site.directory]).map(Path::new);
    let has_loops = || tool("losetup", &["--list"]).contains(&format!("{}/", site.directory));
    assert!(paths().all(Path::exists) && has_loops());
    drop(owner);
    eventually("nothing is left", || {
        !paths().any(Path::exists) && !has_loops()
    });
}
