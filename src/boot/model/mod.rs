//! A model check of one board. It explores the states that commands, reboots and crashes can reach,
//! and checks three properties in each:
//!
//! - **The board boots.** After a power cut in this state, the board comes up in a complete image,
//!   even if kernels fail to load for a while.
//! - **`run` stops.** If nobody interferes, `run` stops after at most one install, and no reboot
//!   makes it start again.
//! - **The board can be updated.** A new, healthy image can still be installed.
//!
//! With `boot.scr` there is a fourth: if a good slot stops working, the board comes up in the other
//! good slot.

mod board;

use std::collections::{HashMap, HashSet, VecDeque};

use self::board::Bootloader::{EarlyResets, LoadErrors, TornCounter};
use self::board::ImageKind::{Corrupt, Healthy, Panicking, Unhealthy};
use self::board::{
    Bootloader, ImageKind, InstallProgress, ModelBoard, StopReason, WantedImage, next_slot,
};
use super::record::{SlotState, Why};
use super::state::Situation;
use crate::slot::Slot;
use crate::sweep;

/// The number of states that are checked when the sweep is a sample.
const SAMPLE_STATES: usize = 2400;

/// The settings of one exploration: how the board starts, and what may happen to it.
#[derive(Clone, Copy)]
struct Exploration {
    /// The environment that the board starts with, in its stored form.
    env: &'static [u8],
    /// Whether the board boots with `boot.scr`, and not with the stored script.
    has_boot_scr: bool,
    /// Whether the board has to leave a good slot whose kernel has begun to panic.
    must_leave_broken_slot: bool,
    /// The images that the cluster may ask for.
    targets: &'static [WantedImage],
    /// The images that a person may install.
    installs: &'static [ImageKind],
    /// How the bootloader behaves in a reboot that has no fault.
    bootloader: Bootloader,
    /// The ways in which the bootloader may fail in any one reboot.
    faults: &'static [Bootloader],
    /// Whether the moves include `--force`, `fw_setenv`, a rescue system and a bootloader that
    /// sometimes ignores the environment. After those, a person may have to repair the state.
    has_overrides: bool,
    /// A deliberate bug that is applied after each step of `run`, to show that the checks can fail.
    planted_bug: fn(ModelBoard) -> ModelBoard,
}

/// The exploration of ordinary use, in which nobody overrides slotup.
const ORDINARY: Exploration = Exploration {
    env: b"slot=a",
    has_boot_scr: false,
    must_leave_broken_slot: false,
    targets: &[
        WantedImage(Healthy, Some("1")),
        WantedImage(Healthy, Some("2")),
        WantedImage(Unhealthy, Some("1")),
        WantedImage(Unhealthy, Some("2")),
        WantedImage(Panicking, Some("1")),
        WantedImage(Panicking, Some("2")),
        WantedImage(Corrupt, Some("1")),
        WantedImage(Corrupt, Some("2")),
    ],
    installs: &[Healthy, Unhealthy, Panicking, Corrupt],
    bootloader: Bootloader::UBoot,
    faults: &[
        LoadErrors("a", 1),
        LoadErrors("b", 1),
        LoadErrors("a", 4),
        LoadErrors("b", 4),
        LoadErrors("a", 9),
        LoadErrors("b", 9),
        LoadErrors("ab", 5),
        Bootloader::ReadOnly,
    ],
    has_overrides: false,
    planted_bug: |board| board,
};

/// The same, on a board that boots with `boot.scr`.
const WITH_BOOT_SCR: Exploration = Exploration {
    env: b"bootcount=0\0bootlimit=3\0slot=a\0upgrade_available=0",
    has_boot_scr: true,
    must_leave_broken_slot: true,
    faults: &[
        LoadErrors("a", 1),
        LoadErrors("b", 1),
        LoadErrors("a", 9),
        LoadErrors("b", 9),
        LoadErrors("ab", 5),
        Bootloader::ReadOnly,
        EarlyResets(10),
        EarlyResets(13),
        TornCounter(0),
        TornCounter(3),
    ],
    ..ORDINARY
};

impl Exploration {
    /// Takes one step of `run` as [`ModelBoard::run`] does, and then applies the planted bug.
    fn run(
        self,
        board: &ModelBoard,
        target: WantedImage,
        bootloader: Bootloader,
    ) -> Result<Result<ModelBoard, StopReason>, String> {
        Ok(board.run(target, bootloader)?.map(self.planted_bug))
    }

    /// Returns each move that is possible on `board`, by its name and the board that it leads to.
    fn successors(self, board: &ModelBoard) -> Result<Vec<(String, ModelBoard)>, String> {
        let mut moves = Vec::new();
        let mut add =
            |name: String, next: Option<ModelBoard>| moves.extend(next.map(|next| (name, next)));
        let state = board.state();

        add("crash".into(), Some(board.crash()));
        for &target in self.targets {
            add(
                format!("run {target:?}"),
                self.run(board, target, self.bootloader)?.ok(),
            );
        }
        for force in [false]
            .into_iter()
            .chain(self.has_overrides.then_some(true))
        {
            add(
                format!("confirm force={force}"),
                board.change(|state| state.confirm(force)),
            );
            add(
                format!("rollback force={force}"),
                board.change(|state| state.roll_back(force)),
            );
        }
        add(
            "condemn the running image".into(),
            board.change(|state| {
                state.revert(Why::Soak, state.running_record().and_then(|it| it.nonce))
            }),
        );
        // An interruption first ends any install that is under way. It is therefore enough to try
        // it on the board that the move "crash" leads to.
        if board.install.is_none() {
            for (name, next) in self.interruptions(board)? {
                add(name, Some(next));
            }
        }
        if !self.has_overrides {
            let held =
                board.change(|state| Ok(std::mem::replace(&mut state.hold, !board.state().hold)));
            add("toggle the hold".into(), held);
            return Ok(moves);
        }

        add("rescue system".into(), Some(board.power_off()));
        add(
            "reboot that ignores the environment".into(),
            Some(board.reboot(Bootloader::IgnoresEnvironment)?),
        );
        if board.slots.0.iter().all(|image| image.boots()) && board.install.is_none() {
            let switch =
                board.edit(|env| env.set("slot", next_slot(env).other().to_string()).unwrap());
            let flag = board.edit(|env| {
                env.set("upgrade_available", if state.counting { "0" } else { "1" })
                    .unwrap()
            });
            add("fw_setenv slot".into(), Some(switch));
            add("fw_setenv upgrade_available".into(), Some(flag));
        }
        Ok(moves)
    }

    /// Returns the moves that interrupt `run`: power cuts, installs by hand, and the decay of a
    /// staged image on its medium.
    fn interruptions(self, board: &ModelBoard) -> Result<Vec<(String, ModelBoard)>, String> {
        let state = board.state();
        let mut moves = vec![("power cut".into(), board.reboot(self.bootloader)?)];
        for &fault in self.faults {
            let next = board.reboot(fault);
            let next = next.map_err(|violation| format!("{violation}, with {fault:?}"))?;
            moves.push((format!("power cut, and {fault:?}"), next));
        }
        for slot in Slot::BOTH {
            for &image in self.installs {
                // On a rescue system, a person can overwrite the only image that boots. No updater
                // survives that, so the model assumes that nobody does it.
                let other = slot.other();
                let is_safe = board.running.is_some()
                    || state.state_of(other) == Some(SlotState::Good)
                    || image.boots()
                        && board.slots[other].boots()
                        && state.state_of(other) != Some(SlotState::Writing);
                let begun = is_safe.then(|| board.begin_write(slot, WantedImage(image, None)));
                let name = format!("install {image:?} to {slot}");
                moves.extend(begun.flatten().map(|next| (name, next)));
            }
            if state.state_of(slot) == Some(SlotState::Staged)
                && board.running != Some(slot)
                && !self.has_overrides
            {
                let mut decayed = board.clone();
                decayed.slots[slot] = Panicking;
                moves.push((format!("staged slot {slot} decays"), decayed));
            }
        }
        Ok(moves)
    }

    /// Takes steps of `run` until it stops. Returns the board at that point, the reason for the
    /// stop, and the number of installs on the way.
    fn run_until_stopped(
        self,
        board: &ModelBoard,
        target: WantedImage,
        bootloader: Bootloader,
    ) -> Result<(ModelBoard, StopReason, u32), String> {
        let mut board = board.crash();
        let mut installs = 0;
        for _ in 0..40 {
            match self.run(&board, target, bootloader)? {
                Err(reason) => return Ok((board, reason, installs)),
                Ok(next) => {
                    installs +=
                        u32::from(matches!(next.install, Some(InstallProgress::Writing(..))));
                    board = next;
                }
            }
        }
        Err(format!("loop: run never stops for {target:?}"))
    }

    /// Checks that `run` stops after at most one install, and installs nothing after a reboot.
    fn check_run_stops(self, board: &ModelBoard) -> Result<(), String> {
        for &target in self.targets {
            for bootloader in [self.bootloader, Bootloader::IgnoresEnvironment] {
                let (end, reason, installs) = self.run_until_stopped(board, target, bootloader)?;
                let again = match reason {
                    StopReason::Console => 0,
                    _ => {
                        self.run_until_stopped(&end.reboot(bootloader)?, target, bootloader)?
                            .2
                    }
                };
                if installs > 1 || again > 0 {
                    return Err(format!("loop: {target:?} is installed again"));
                }
            }
        }
        Ok(())
    }

    /// Checks that a new, healthy image can be installed, with a person's help where `run` needs
    /// it.
    fn check_can_update(self, board: &ModelBoard) -> Result<(), String> {
        let mut board = board
            .change(|state| Ok(std::mem::take(&mut state.hold)))
            .unwrap();
        for _ in 0..4 {
            let (end, reason, _) = self.run_until_stopped(
                &board,
                WantedImage(ImageKind::Unseen, Some("1")),
                self.bootloader,
            )?;
            board = match (reason, end.state().situation()) {
                (StopReason::Done, _)
                    if end.running.map(|slot| end.slots[slot]) == Some(ImageKind::Unseen) =>
                {
                    return Ok(());
                }
                (StopReason::Console, Situation::Unconfirmed) if self.has_overrides => {
                    end.change(|state| state.confirm(true)).unwrap()
                }
                // `run` waits for a person to reboot the board.
                (StopReason::Console, _) => end.reboot(self.bootloader)?,
                _ => break,
            };
        }
        Err("dead end: a healthy image cannot be installed".into())
    }

    /// Checks that a board with two good slots still comes up if either one begins to panic.
    fn check_leaves_broken_slot(self, board: &ModelBoard) -> Result<(), String> {
        // The script sees only the stored records, and a running slot may not have one yet.
        let stored = board.power_off().state();
        let is_good = |&slot: &Slot| stored.state_of(slot) == Some(SlotState::Good);
        if !self.must_leave_broken_slot || !Slot::BOTH.iter().all(is_good) {
            return Ok(());
        }
        Slot::BOTH.into_iter().try_for_each(|slot| {
            let mut broken = board.clone();
            broken.slots[slot] = Panicking;
            broken.reboot(self.bootloader).map(drop)
        })
    }

    /// Checks one state. That the board boots is checked by the reboots among its successors.
    fn check(self, board: &ModelBoard) -> Result<(), String> {
        let state = board.state();
        if let Some(slot) = board.running.filter(|&slot| !board.slots[slot].boots()) {
            return Err(format!("the running slot {slot} was overwritten"));
        }
        let is_wrongly_good = |&slot: &Slot| {
            state.state_of(slot) == Some(SlotState::Good) && !board.slots[slot].boots()
        };
        if Slot::BOTH.iter().any(is_wrongly_good) {
            return Err("a slot that cannot boot is marked good".into());
        }
        // If an install is under way, these properties are checked in the state after its crash.
        if board.install.is_none() {
            self.check_run_stops(board)?;
            self.check_can_update(board)?;
            self.check_leaves_broken_slot(board)?;
        }
        Ok(())
    }

    /// Explores the states, and returns the situations that occurred. If a check fails, the error
    /// lists the moves that led there. A full sweep checks every state, the nearest first. A sample
    /// mostly goes on from the states that it has just found.
    fn explore(self) -> Result<HashSet<Situation>, String> {
        let mut boards = vec![
            ModelBoard::new(Panicking, self.env, self.has_boot_scr),
            ModelBoard::new(ImageKind::Factory, self.env, self.has_boot_scr),
        ];
        let mut came_from: HashMap<ModelBoard, Option<(usize, String)>> =
            boards.iter().map(|board| (board.clone(), None)).collect();
        let (mut open, mut random) = (VecDeque::from([0, 1]), sweep::random());
        for _ in 0..sweep::size(SAMPLE_STATES) {
            let reach = if random.u8(..20) == 0 { usize::MAX } else { 12 };
            let next = match sweep::is_full() || open.is_empty() {
                true => open.pop_front(),
                false => open.remove(random.usize(open.len().saturating_sub(reach)..open.len())),
            };
            let Some(index) = next else {
                break;
            };
            let board = &boards[index];
            let moves = self
                .successors(board)
                .and_then(|moves| self.check(board).map(|()| moves));
            let moves = moves.map_err(|violation| {
                let back = std::iter::successors(came_from[board].as_ref(), |(from, _)| {
                    came_from[&boards[*from]].as_ref()
                });
                let mut path: Vec<_> = back.map(|(_, name)| name.as_str()).collect();
                path.reverse();
                format!(
                    "{violation}\nafter: {path:#?}\n{:?}\n{:?}",
                    board.slots,
                    board.state()
                )
            })?;
            for (name, next) in moves {
                came_from.entry(next).or_insert_with_key(|next| {
                    open.push_back(boards.len());
                    boards.push(next.clone());
                    Some((index, name))
                });
            }
        }
        println!("found {} states", boards.len());
        Ok(boards
            .iter()
            .map(|board| board.state().situation())
            .collect())
    }
}

fn check_ordinary_use(exploration: Exploration) {
    let situations = exploration
        .explore()
        .unwrap_or_else(|violation| panic!("{violation}"));
    assert!(
        situations.contains(&Situation::FellBack) && situations.contains(&Situation::RollingBack)
    );
    assert!(!situations.contains(&Situation::Unconfirmed));
}

#[test]
fn ordinary_use_never_bricks_loops_or_needs_a_console() {
    check_ordinary_use(ORDINARY);
}

#[test]
fn nor_does_it_with_boot_scr() {
    check_ordinary_use(WITH_BOOT_SCR);
}

#[test]
fn nor_does_it_on_a_u_boot_that_counts_no_boots() {
    check_ordinary_use(Exploration {
        targets: &[
            WantedImage(Healthy, Some("1")),
            WantedImage(Unhealthy, Some("1")),
            WantedImage(Panicking, Some("1")),
        ],
        installs: &[Panicking],
        bootloader: Bootloader::DoesNotCount,
        faults: &[],
        ..ORDINARY
    });
}

#[test]
fn manual_overrides_never_brick_loop_or_lead_to_a_dead_end() {
    for script in [ORDINARY, WITH_BOOT_SCR] {
        let exploration = Exploration {
            // Overrides multiply the number of states, so the other settings are kept small.
            env: b"bootcount=0\0bootlimit=1\0slot=a\0upgrade_available=0",
            targets: &[WantedImage(Unhealthy, Some("1"))],
            installs: &[Healthy, Panicking],
            faults: &[LoadErrors("a", 2), LoadErrors("b", 2)],
            has_overrides: true,
            ..script
        };
        let situations = exploration
            .explore()
            .unwrap_or_else(|violation| panic!("{violation}"));
        assert_eq!(
            situations.len(),
            10,
            "every situation is reached: {situations:?}"
        );
    }
}

#[test]
fn each_check_can_fail() {
    fn rewrite(board: ModelBoard, from: SlotState, to: SlotState) -> ModelBoard {
        let changed = board.change(|state| {
            let records = state.records.0.iter_mut().flatten();
            records
                .filter(|record| record.state == from)
                .for_each(|record| record.state = to);
            Ok(())
        });
        changed.unwrap()
    }
    let never_falls_back = Exploration {
        bootloader: Bootloader::NeverFallsBack,
        ..ORDINARY
    };
    let switches_at_first_error = Exploration {
        faults: &[Bootloader::SwitchesAtFirstError],
        ..ORDINARY
    };
    let forgets_failures = Exploration {
        planted_bug: |board| rewrite(board, SlotState::Bad, SlotState::Writing),
        ..ORDINARY
    };
    let never_keeps_a_slot_good = Exploration {
        planted_bug: |board| rewrite(board, SlotState::Good, SlotState::Staged),
        ..ORDINARY
    };
    // The stored script counts no boots of a good slot, so it never leaves one that panics.
    let stays_on_a_broken_slot = Exploration {
        must_leave_broken_slot: true,
        ..ORDINARY
    };
    for (exploration, expected) in [
        (stays_on_a_broken_slot, "unbootable"),
        (never_falls_back, "unbootable"),
        (switches_at_first_error, "unbootable"),
        (forgets_failures, "loop"),
        (never_keeps_a_slot_good, "dead end"),
    ] {
        let violation = exploration.explore().unwrap_err();
        assert!(violation.starts_with(expected), "{violation}");
    }
}
