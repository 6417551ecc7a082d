//! Tests whole updates with real reboots, from `kubectl apply` to the final status.

use super::appliance::{Member, image};
use crate::rig::{Server, eventually};

#[test]
#[ignore = "needs the QEMU board"]
fn kubectl_apply_leads_from_a_to_b_and_on_to_a() {
    let member = Member::new();
    let mut serial = member.appliance.power_on();
    serial.log_in();
    for (slot, version) in [("b", "v1.34.1"), ("a", "v1.34.2")] {
        let image = image(version, "");
        member.ask_for(&image, &Server::of(image.zstd()));
        member.live_until(&serial, "Completed", version);
        assert!(member.appliance.slot_holds(slot, &image));
        serial.log_in();
        assert!(
            serial
                .sh("cat /proc/cmdline")
                .contains(&format!("slotup.slot={slot}"))
        );
        assert!(serial.sh("cat /etc/os-release").ends_with(version));
        assert!(
            serial
                .sh("logread")
                .contains(&format!("slotup: confirmed {version}"))
        );
    }
    assert_eq!(serial.kernels_started(), 3);

    let report = serial.sh("slotup doctor");
    assert!(
        report.lines().all(|line| ["ok ", " ", "warn keys"]
            .iter()
            .any(|start| line.starts_with(start))),
        "{report}"
    );
    let lost = "cp -L /etc/kubernetes/* /tmp; echo 'cluster: {kubeconfig: /tmp/kubelet.conf}' >/tmp/c; ! slotup --config /tmp/c doctor";
    assert!(
        serial
            .sh(lost)
            .contains("FAIL node data   /tmp/kubelet.conf")
    );
    assert!(
        serial
            .sh("date -s 1971-01-01; ! slotup doctor")
            .contains("FAIL clock")
    );
}

/// Rolls out an image that the shell code `breakage` has broken. Checks that the board boots it
/// `tries` times, each time with `symptom` on the console, and then stays on the old image.
fn falls_back_and_stays(member: Member, breakage: &str, symptom: &str, tries: usize) {
    let image = image("v1.34.1", breakage);
    let server = Server::of(image.zstd());
    member.ask_for(&image, &server);
    let mut serial = member.appliance.power_on();
    for _ in 0..tries {
        serial.expect(symptom);
    }
    member.live_until(&serial, "Failed", "v1.34.0");
    assert_eq!(member.cluster.phase(), "Failed/RolledBack");
    assert_eq!(serial.transcript().matches(symptom).count(), tries);

    drop(serial);
    let mut serial = member.appliance.power_on();
    serial.log_in();
    serial.sh("until logread | grep -q 'is bad'; do sleep 1; done");
    assert_eq!(
        serial.settled(),
        "slot a  v1.34.0, good, running, boots next\nslot b  v1.34.1, bad"
    );
    assert_eq!((serial.kernels_started(), server.downloads()), (1, 1));
    assert_eq!(member.cluster.phase(), "Failed/RolledBack");
}

#[test]
#[ignore = "needs the QEMU board"]
fn an_image_with_no_kernel_is_rolled_back() {
    falls_back_and_stays(Member::new(), "rm boot/Image", "slot b does not boot", 3);
}

#[test]
#[ignore = "needs the QEMU board"]
fn an_image_whose_kernel_panics_is_rolled_back() {
    falls_back_and_stays(Member::new(), "rm bin/busybox", "Kernel panic", 3);
}

#[test]
#[ignore = "needs the QEMU board"]
fn an_image_that_hangs_is_rolled_back_by_the_watchdog() {
    let member = Member::new();
    member.appliance.files.fw_setenv("bootlimit", "1");
    let hang = r"rm sbin/init; printf '#!/bin/sh\necho init hangs\nsleep 9999\n' >sbin/init; chmod +x sbin/init";
    falls_back_and_stays(member, hang, "init hangs", 1);
}

/// The watchdog does not help here, since it is already being fed when the script hangs. Nor does
/// init react to `reboot`.
#[test]
#[ignore = "needs the QEMU board"]
fn an_image_whose_init_script_hangs_before_the_service_is_rolled_back() {
    let member = Member::new();
    member.appliance.files.fw_setenv("bootlimit", "1");
    let hang = r"echo 'TRIAL_LIMIT=10 REBOOT_WAIT=2' >>etc/default/slotup
        printf '#!/bin/sh\necho a script hangs\nsleep 9999\n' >etc/init.d/S50app; chmod +x etc/init.d/S50app";
    falls_back_and_stays(member, hang, "a script hangs", 1);
}

#[test]
#[ignore = "needs the QEMU board"]
fn an_image_whose_slotup_cannot_start_is_rolled_back() {
    let breakage = "truncate -s 5000 usr/sbin/slotup; sed -i '2i [ $1 = stop ] || echo a broken slotup' etc/init.d/S80kubelet";
    falls_back_and_stays(Member::new(), breakage, "a broken slotup", 3);
}

#[test]
#[ignore = "needs the QEMU board"]
fn an_image_whose_health_hook_fails_is_rolled_back() {
    let breakage = r"cd etc/slotup; echo 'health: {timeout: 0s}' >config.yaml; cd hooks/health.d
        printf '#!/bin/sh\necho a failing hook >/dev/console\nexit 1\n' >fail; chmod +x fail";
    falls_back_and_stays(Member::new(), breakage, "a failing hook", 1);
}

#[test]
#[ignore = "needs the QEMU board"]
fn power_cuts_during_the_write_and_the_trial_only_delay_the_update() {
    let (member, mut image) = (Member::new(), image("v1.34.1", ""));
    member.ask_for(&image, &Server::stalling(image.bytes.clone()));
    let (appliance, files) = (&member.appliance, &member.appliance.files);

    let serial = appliance.power_on();
    let rest = image.bytes.split_off(1 << 20);
    eventually("the first megabyte is written", || {
        appliance.slot_holds("b", &image)
    });
    drop(serial);
    assert!(files.fw_printenv("slotup_b").starts_with("v1 writing"));

    // Nothing reports the Node as Ready, so the trial goes on.
    let serial = appliance.power_on();
    eventually("the trial begins", || {
        std::thread::sleep(std::time::Duration::from_secs(1));
        member.cluster.phase() == "Confirming"
    });
    drop(serial);
    assert_eq!(
        ["slot", "bootcount"].map(|name| files.fw_printenv(name)),
        ["b", "1"]
    );

    member.live_until(&appliance.power_on(), "Completed", "v1.34.1");
    image.bytes.extend(rest);
    assert!(appliance.slot_holds("b", &image));
}
