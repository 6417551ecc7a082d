//! Explores the states that commands, reboots and crashes can reach, and
//! checks three things in each:
//!
//! - **It boots.** Power cut here, the board comes up in a whole image, also if
//!   kernels fail to load for a while.
//! - **It rests.** Left alone, `run` stops after at most one install, and no
//!   reboot makes it start again.
//! - **It goes on.** A new, healthy image can still be installed.

#[expect(dead_code, reason = "the scenarios use the rest")]
#[path = "../../../board/sim/bootloader/imitation.rs"]
mod bootloader;
mod world;

use std::collections::{HashMap, HashSet, VecDeque};

use self::world::Bootloader::LoadErrors;
use self::world::Image::{Dead, Garbage, Healthy, Sick};
use self::world::{Bootloader, Image, Rest, Target, World, chosen};
use super::record::SlotState;
use super::state::Situation;
use crate::slot::Slot;
use crate::sweep;

/// A sample checks this many states.
const SAMPLE_STATES: usize = 2400;

#[derive(Clone, Copy)]
struct Rules {
    env: &'static [u8],
    /// What the cluster may ask for, and a person install.
    targets: &'static [Target],
    installs: &'static [Image],
    bootloader: Bootloader,
    /// What may go wrong in any one reboot.
    faults: &'static [Bootloader],
    /// Adds `--force`, `fw_setenv`, a rescue stick and a bootloader that
    /// sometimes ignores the environment. A person may then have to clean up.
    meddling: bool,
    /// A deliberate bug, to show that the checks can fail.
    sabotage: fn(World) -> World,
}

const ORDINARY: Rules = Rules {
    env: b"slot=a",
    targets: &[
        Target(Healthy, Some("1")),
        Target(Healthy, Some("2")),
        Target(Sick, Some("1")),
        Target(Sick, Some("2")),
        Target(Dead, Some("1")),
        Target(Dead, Some("2")),
        Target(Garbage, Some("1")),
        Target(Garbage, Some("2")),
    ],
    installs: &[Healthy, Sick, Dead, Garbage],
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
    meddling: false,
    sabotage: |world| world,
};

impl Rules {
    fn run(
        self,
        world: &World,
        target: Target,
        bootloader: Bootloader,
    ) -> Result<Result<World, Rest>, String> {
        Ok(world.run(target, bootloader)?.map(self.sabotage))
    }

    fn successors(self, world: &World) -> Result<Vec<(String, World)>, String> {
        let mut moves = Vec::new();
        let mut add =
            |name: String, next: Option<World>| moves.extend(next.map(|next| (name, next)));
        let state = world.state();

        add("crash".into(), Some(world.crash()));
        for &target in self.targets {
            add(
                format!("run {target:?}"),
                self.run(world, target, self.bootloader)?.ok(),
            );
        }
        for force in [false].into_iter().chain(self.meddling.then_some(true)) {
            add(
                format!("confirm force={force}"),
                world.change(|state| state.confirm(force)),
            );
            add(
                format!("rollback force={force}"),
                world.change(|state| state.roll_back(force)),
            );
        }
        // An interruption ends any writer first, so it is tried after that one's crash.
        if world.writer.is_none() {
            for (name, next) in self.interruptions(world)? {
                add(name, Some(next));
            }
        }
        if !self.meddling {
            let held =
                world.change(|state| Ok(std::mem::replace(&mut state.hold, !world.state().hold)));
            add("toggle the hold".into(), held);
            return Ok(moves);
        }

        add("rescue stick".into(), Some(world.power_off()));
        add("deaf reboot".into(), Some(world.reboot(Bootloader::Deaf)?));
        if world.slots.0.iter().all(|image| image.boots()) && world.writer.is_none() {
            let switch =
                world.edit(|env| env.set("slot", chosen(env).other().to_string()).unwrap());
            let flag = world.edit(|env| {
                env.set("upgrade_available", if state.counting { "0" } else { "1" })
                    .unwrap()
            });
            add("fw_setenv slot".into(), Some(switch));
            add("fw_setenv upgrade_available".into(), Some(flag));
        }
        Ok(moves)
    }

    /// Power cuts, installs by hand, and a medium that rots.
    fn interruptions(self, world: &World) -> Result<Vec<(String, World)>, String> {
        let state = world.state();
        let mut moves = vec![("power cut".into(), world.reboot(self.bootloader)?)];
        for &fault in self.faults {
            let next = world.reboot(fault);
            let next = next.map_err(|broken| format!("{broken}, with {fault:?}"))?;
            moves.push((format!("power cut, and {fault:?}"), next));
        }
        for slot in Slot::BOTH {
            for &image in self.installs {
                // From a rescue stick one can overwrite the only image that
                // boots. No updater survives that, so the person knows better.
                let other = slot.other();
                let is_prudent = world.running.is_some()
                    || state.state_of(other) == Some(SlotState::Good)
                    || image.boots()
                        && world.slots[other].boots()
                        && state.state_of(other) != Some(SlotState::Writing);
                let begun = is_prudent.then(|| world.begin_write(slot, Target(image, None)));
                let name = format!("install {image:?} to {slot}");
                moves.extend(begun.flatten().map(|next| (name, next)));
            }
            if state.state_of(slot) == Some(SlotState::Staged)
                && world.running != Some(slot)
                && !self.meddling
            {
                let mut rotten = world.clone();
                rotten.slots[slot] = Dead;
                moves.push((format!("staged slot {slot} rots"), rotten));
            }
        }
        Ok(moves)
    }

    /// Runs until `run` rests; returns where, why, and after how many installs.
    fn leave_alone(
        self,
        world: &World,
        target: Target,
        bootloader: Bootloader,
    ) -> Result<(World, Rest, u32), String> {
        let mut world = world.crash();
        let mut installs = 0;
        for _ in 0..40 {
            match self.run(&world, target, bootloader)? {
                Err(rest) => return Ok((world, rest, installs)),
                Ok(next) => {
                    installs += u32::from(matches!(next.writer, Some(world::Writer::Writing(..))));
                    world = next;
                }
            }
        }
        Err(format!("loop: run never rests under {target:?}"))
    }

    fn check_rests(self, world: &World) -> Result<(), String> {
        for &target in self.targets {
            for bootloader in [self.bootloader, Bootloader::Deaf] {
                let (end, rest, installs) = self.leave_alone(world, target, bootloader)?;
                let again = match rest {
                    Rest::Console => 0,
                    _ => {
                        self.leave_alone(&end.reboot(bootloader)?, target, bootloader)?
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

    fn check_goes_on(self, world: &World) -> Result<(), String> {
        let mut world = world
            .change(|state| Ok(std::mem::take(&mut state.hold)))
            .unwrap();
        for _ in 0..4 {
            let (end, rest, _) =
                self.leave_alone(&world, Target(Image::Fresh, Some("1")), self.bootloader)?;
            world = match (rest, end.state().situation()) {
                (Rest::Done, _)
                    if end.running.map(|slot| end.slots[slot]) == Some(Image::Fresh) =>
                {
                    return Ok(());
                }
                (Rest::Console, Situation::Unconfirmed) if self.meddling => {
                    end.change(|state| state.confirm(true)).unwrap()
                }
                // A person owes a reboot.
                (Rest::Console, _) => end.reboot(self.bootloader)?,
                _ => break,
            };
        }
        Err("dead end: a healthy image cannot be installed".into())
    }

    fn check(self, world: &World) -> Result<(), String> {
        let state = world.state();
        if let Some(slot) = world.running.filter(|&slot| !world.slots[slot].boots()) {
            return Err(format!("the running slot {slot} was overwritten"));
        }
        let is_wrongly_good = |&slot: &Slot| {
            state.state_of(slot) == Some(SlotState::Good) && !world.slots[slot].boots()
        };
        if Slot::BOTH.iter().any(is_wrongly_good) {
            return Err("a slot that cannot boot is marked good".into());
        }
        // With a writer these are checked in the state after its crash.
        if world.writer.is_none() {
            self.check_rests(world)?;
            self.check_goes_on(world)?;
        }
        Ok(())
    }

    /// Returns the situations met, or a way to a broken promise. A full sweep checks every state,
    /// the nearest first. A sample mostly goes on from the states that it has just found.
    fn explore(self) -> Result<HashSet<Situation>, String> {
        let mut worlds = vec![
            World::new(Dead, self.env),
            World::new(Image::Factory, self.env),
        ];
        let mut came_from: HashMap<World, Option<(usize, String)>> =
            worlds.iter().map(|w| (w.clone(), None)).collect();
        let (mut open, mut random) = (VecDeque::from([0, 1]), sweep::random());
        for _ in 0..sweep::size(SAMPLE_STATES) {
            let reach = if random.u8(..20) == 0 { usize::MAX } else { 12 };
            let next = match sweep::is_full() {
                true => open.pop_front(),
                false => open.remove(random.usize(open.len().saturating_sub(reach)..open.len())),
            };
            let Some(index) = next else {
                break;
            };
            let world = &worlds[index];
            let moves = self
                .successors(world)
                .and_then(|moves| self.check(world).map(|()| moves));
            let moves = moves.map_err(|broken| {
                let back = std::iter::successors(came_from[world].as_ref(), |(from, _)| {
                    came_from[&worlds[*from]].as_ref()
                });
                let mut way: Vec<_> = back.map(|(_, name)| name.as_str()).collect();
                way.reverse();
                format!(
                    "{broken}\nafter: {way:#?}\n{:?}\n{:?}",
                    world.slots,
                    world.state()
                )
            })?;
            for (name, next) in moves {
                came_from.entry(next).or_insert_with_key(|next| {
                    open.push_back(worlds.len());
                    worlds.push(next.clone());
                    Some((index, name))
                });
            }
        }
        println!("found {} states", worlds.len());
        Ok(worlds
            .iter()
            .map(|world| world.state().situation())
            .collect())
    }
}

#[test]
fn ordinary_use_never_bricks_loops_or_needs_a_console() {
    let met = ORDINARY
        .explore()
        .unwrap_or_else(|broken| panic!("{broken}"));
    assert!(met.contains(&Situation::FellBack) && met.contains(&Situation::RollingBack));
    assert!(!met.contains(&Situation::Unconfirmed));
}

#[test]
fn neither_does_meddling_brick_loop_or_lead_to_a_dead_end() {
    let rules = Rules {
        // Meddling multiplies the states, so the rest is kept small.
        env: b"bootcount=0\0bootlimit=1\0slot=a\0upgrade_available=0",
        targets: &[Target(Sick, Some("1"))],
        installs: &[Healthy, Dead],
        faults: &[LoadErrors("a", 2), LoadErrors("b", 2)],
        meddling: true,
        ..ORDINARY
    };
    let met = rules.explore().unwrap_or_else(|broken| panic!("{broken}"));
    assert_eq!(met.len(), 10, "every situation is reached: {met:?}");
}

#[test]
fn each_check_can_fail() {
    fn rewrite(world: World, from: SlotState, to: SlotState) -> World {
        let changed = world.change(|state| {
            let records = state.records.0.iter_mut().flatten();
            records
                .filter(|record| record.state == from)
                .for_each(|record| record.state = to);
            Ok(())
        });
        changed.unwrap()
    }
    let never_falls_back = Rules {
        bootloader: Bootloader::Stubborn,
        ..ORDINARY
    };
    let leaves_hastily = Rules {
        faults: &[Bootloader::Hasty],
        ..ORDINARY
    };
    let forgets_failures = Rules {
        sabotage: |world| rewrite(world, SlotState::Bad, SlotState::Writing),
        ..ORDINARY
    };
    let distrusts_all = Rules {
        sabotage: |world| rewrite(world, SlotState::Good, SlotState::Staged),
        ..ORDINARY
    };
    for (rules, expected) in [
        (never_falls_back, "unbootable"),
        (leaves_hastily, "unbootable"),
        (forgets_failures, "loop"),
        (distrusts_all, "dead end"),
    ] {
        let broken = rules.explore().unwrap_err();
        assert!(broken.starts_with(expected), "{broken}");
    }
}
