//! Tests that a board boots from every disk that a power cut can leave, and then ends up on the
//! right image.

use super::environment;
use super::life::{Kind, LIVES, Life, Subject, record};
use super::medium::{Disk, Operation, Part, every_crash};
use crate::rig::{ENV_SIZE, sweep};

/// Checks that each disk which a power cut can leave boots, and that its environment is no older
/// than the last one that was flushed. Calls `see` with each disk and the result of its check.
fn check_each(
    subject: &Subject,
    start: &Disk,
    operations: &[Operation],
    see: &mut dyn FnMut(Disk, Result<(), String>),
) {
    every_crash(start, operations, &mut |durable, disk| {
        let flag = |disk: &Disk| environment::live(disk.env()).map_or(0, |live| live.1);
        let verdict = subject.check_bootable(&disk).and_then(|()| {
            match flag(&disk).wrapping_sub(flag(durable)) {
                ..128 => Ok(()),
                _ => Err("a flushed state is lost".into()),
            }
        });
        see(disk, verdict);
    });
}

fn survives(kind: Kind, life: &Life) {
    let (subject, start, operations) = record(kind, life);
    let mut disks = 0;
    check_each(&subject, &start, &operations, &mut |disk, verdict| {
        disks += 1;
        let verdict = verdict.and_then(|()| subject.check_recovery(life, &disk));
        assert_eq!(verdict, Ok(()), "{kind:?}, {}, disk {disks}", life.name);
    });
    let (name, count, distinct) = (
        life.name,
        operations.len(),
        subject.recovered.borrow().len(),
    );
    println!(
        "{kind:?}, {name}: {count} writes and flushes, {disks} disks, {distinct} of them run again"
    );
}

#[test]
fn every_life_survives_a_power_cut_at_every_point() {
    for life in sweep::sample(&LIVES, LIVES.len()) {
        survives(Kind::Stored, life);
    }
}

#[test]
fn so_does_every_life_with_boot_scr_and_two_parts() {
    for life in sweep::sample(&LIVES, LIVES.len()) {
        survives(Kind::BootScr, life);
    }
}

/// Plants a bug: every write to the environment goes to the copy that is in use at the start.
fn write_in_place(start: &Disk, operations: &mut [Operation]) {
    for operation in operations {
        if let Operation::Write(Part::Env, offset, _) = operation {
            *offset = environment::live(start.env()).unwrap().0 * ENV_SIZE;
        }
    }
}

/// Tests the harness itself, by planting bugs in the recorded operations.
#[test]
fn a_missing_flush_or_a_write_to_the_live_copy_is_caught() {
    type Bug = fn(&Disk, &mut Vec<Operation>);
    let bugs: [(Bug, usize, &str); 4] = [
        (
            |_, all| all.retain(|one| !matches!(one, Operation::Flush(Part::SlotB))),
            0,
            "no whole image",
        ),
        (
            |_, all| all.retain(|one| !matches!(one, Operation::Flush(Part::Env))),
            3,
            "no valid environment",
        ),
        // This removes the flush that slotup makes in case an earlier process was killed before it
        // could flush its own write.
        (
            |_, all| assert!(matches!(all.remove(2), Operation::Flush(Part::Env))),
            5,
            "no whole image",
        ),
        (
            |start, all| write_in_place(start, all),
            4,
            "a flushed state is lost",
        ),
    ];
    let no_flush_of_a_part: Bug =
        |_, all| all.retain(|one| !matches!(one, Operation::Flush(Part::BootB)));
    let bugs = bugs.map(|bug| (Kind::Stored, bug)).into_iter();
    let bugs = bugs.chain([(Kind::BootScr, (no_flush_of_a_part, 0, "no whole image"))]);
    for (kind, (bug, life, words)) in sweep::sample(bugs, 5) {
        let (subject, start, mut operations) = record(kind, &LIVES[life]);
        bug(&start, &mut operations);
        let mut faults = Vec::new();
        check_each(&subject, &start, &operations, &mut |_, verdict| {
            faults.extend(verdict.err())
        });
        assert!(
            faults.iter().any(|fault| fault.contains(words)),
            "{words}: {faults:?}"
        );
    }
}
