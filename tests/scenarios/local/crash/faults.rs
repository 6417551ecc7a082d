//! Tests that a board survives an I/O error in each read, write and flush, and a disk that silently
//! drops any one write.

use super::life::{Kind, Life, Step, Subject, all_lives};
use super::medium::{Disk, Operation, Part};
use super::trace::traced;
use crate::rig::sweep;

/// Injects each possible fault into each step of `life`, one at a time, and asserts that the board
/// still boots and recovers. Returns how many faults were injected.
fn check_each_fault(kind: Kind, life: &Life) -> usize {
    let (subject, mut count) = (Subject::new(kind, life), 0);
    let board = &subject.board;
    for &step in life.steps {
        let before = (
            Disk::of(board),
            board.read("proc/cmdline"),
            board.boot_id(),
            board.read("etc/os-release"),
        );
        let restore = || {
            before.0.put_into(board);
            board.start_with(String::from_utf8_lossy(&before.1).trim());
            board.write("proc/sys/kernel/random/boot_id", &before.2);
            board.write("etc/os-release", &before.3);
        };
        let (operations, arguments) = (subject.take(step), subject.prepare(step));
        if matches!(step, Step::Boot | Step::KilledInstall(_)) {
            continue;
        }
        // Repeats the step with `fault` injected into call number `when`, and checks the disk.
        // Returns `false` if slotup made fewer calls than that.
        let mut inject = |part: Part, call: &str, fault: &str, when: usize| {
            restore();
            let (trace, inject) = (
                format!("trace={call}"),
                format!("inject={call}:{fault}:when={when}"),
            );
            let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
            let is_reached = traced(
                board,
                &[part],
                &["-s0", "-e", &trace, "-e", &inject],
                &arguments,
            )
            .contains("(INJECTED)");
            if is_reached {
                count += 1;
                let disk = Disk::of(board);
                let verdict = subject
                    .check_bootable(&disk)
                    .and_then(|()| subject.check_recovery(life, &disk));
                assert_eq!(
                    verdict,
                    Ok(()),
                    "{kind:?}, {}, {step:?}: {inject} on {part:?}",
                    life.name
                );
            }
            is_reached
        };
        for part in [Part::Env, Part::SlotB, Part::BootB] {
            let read = if part == Part::Env { "read" } else { "pread64" };
            for call in [read, "pwrite64", "fsync"] {
                (1..).find(|&when| !inject(part, call, "error=EIO", when));
            }
            let lengths = operations.iter().filter_map(|operation| match operation {
                Operation::Write(written, _, bytes) if *written == part => Some(bytes.len()),
                _ => None,
            });
            for (when, length) in (1..).zip(lengths) {
                assert!(inject(part, "pwrite64", &format!("retval={length}"), when));
            }
        }
        restore();
        subject.take(step);
    }
    count
}

#[test]
fn every_life_survives_an_error_in_each_operation_and_each_dropped_write() {
    let all = all_lives();
    let samples = all.chunk_by(|one, next| one.0 == next.0);
    for &(kind, life) in samples.flat_map(|lives| sweep::sample(lives, 1)) {
        let count = check_each_fault(kind, life);
        assert!(count > 3);
        println!("{kind:?}, {}: {count} faults", life.name);
    }
}
