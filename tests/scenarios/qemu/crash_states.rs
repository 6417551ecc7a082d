//! Tests that the real U-Boot does what the crash harness assumes, for the environments that a
//! crash can leave.

use std::collections::HashSet;

use super::appliance::{Appliance, COPIES};
use crate::local::crash::environment;
use crate::local::crash::life::{Kind, LIVES, record};
use crate::local::crash::medium::every_crash;
use crate::rig::{ENV_SIZE, stored, sweep};

#[test]
#[ignore = "needs the QEMU board"]
fn u_boot_chooses_and_saves_as_the_crash_harness_assumes() {
    let (mut seen, mut disks) = (HashSet::new(), Vec::new());
    for life in &LIVES {
        let (_, start, operations) = record(Kind::Stored, life);
        every_crash(&start, &operations, &mut |_, disk| {
            if seen.insert(stored::copies(disk.env())) {
                disks.push((life, disk));
            }
        });
    }
    let appliance = Appliance::new("");
    for (life, mut disk) in sweep::sample(disks, 6) {
        for (offset, copy) in COPIES.into_iter().zip(disk.env().chunks(ENV_SIZE)) {
            appliance.files.overwrite("disk.img", offset, copy);
        }
        let environment::Boot { slot, saves, .. } = environment::boot(disk.env()).unwrap();
        let mut serial = appliance.power_on();
        serial.expect("chose ");
        assert_eq!(serial.expect("."), slot, "{}", life.name);

        saves.iter().for_each(|save| disk.apply(save));
        let saved = COPIES
            .map(|offset| appliance.disk(offset, ENV_SIZE))
            .concat();
        let [ours, theirs] = [disk.env(), &saved].map(|env| environment::live(env).unwrap());
        // U-Boot adds variables of its own.
        assert!(
            ours.2
                .iter()
                .all(|(name, value)| theirs.2.get(name) == Some(value)),
            "{theirs:?}"
        );
        assert_eq!((ours.0, ours.1), (theirs.0, theirs.1));
    }
    assert!(seen.len() > 30);
    println!("{} environments", seen.len());
}
