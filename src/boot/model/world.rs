//! A board in miniature. Its decisions, transitions and environment are the
//! real ones; U-Boot, the images and the person at the console are modelled.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::rc::Rc;

use anyhow::Result;
use foldhash::quality::FixedState;

use super::bootloader::{self, Faults, Variables};
use crate::boot::{Boot, Due, Record, Requester, SlotState, SlotStep, State, Why, due, towards};
use crate::host::OsRelease;
use crate::image::Verified;
use crate::release::{Digest, Tag};
use crate::slot::{PerSlot, Slot};
use crate::uboot::Env;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Image {
    Factory,
    Healthy,
    /// Healthy, and never seen before.
    Fresh,
    /// Boots, and fails its health gates.
    Sick,
    /// Its kernel loads, and panics.
    Dead,
    /// In a slot: half written. As a download: not what the catalog says.
    Garbage,
}

impl Image {
    pub fn boots(self) -> bool {
        !matches!(self, Self::Dead | Self::Garbage)
    }

    fn digest(self) -> Digest {
        Digest::of([self as u8])
    }

    fn proof(self) -> Verified {
        Verified::assumed(self.digest(), 1)
    }
}

/// An image, and the `retryNonce` that `run` wants it under; without one, a
/// person installs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target(pub Image, pub Option<&'static str>);

impl Target {
    fn request(self) -> Record {
        Record {
            digest: Some(self.0.digest()),
            version: format!("1.0.{}", self.0 as u8).parse().ok(),
            by: Some(self.1.map_or(Requester::Console, |_| Requester::Cluster)),
            nonce: self.1.map(Tag::of),
            is_kubeadm_due: self.0 == Image::Healthy && self.1.is_some(),
            ..Record::new(SlotState::Writing)
        }
    }
}

/// Why `run` has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rest {
    Done,
    Held,
    KnownBad,
    Console,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bootloader {
    /// The imitation of U-Boot and the boot script.
    UBoot,
    /// The same, but no kernel in these slots loads for so many resets.
    LoadErrors(&'static str, u8),
    /// The same, but it cannot save the environment.
    ReadOnly,
    /// Starts the same slot again, whatever the environment says.
    Deaf,
    /// A planted bug: it never falls back.
    Stubborn,
    /// A planted bug: after one load error it takes the other slot for good.
    Hasty,
}

/// The process that holds a slot's lock, and how far it has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Writer {
    Writing(Slot, Target),
    Verified(Slot, Target),
    Staged(Slot, Target),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    env: Env,
    pub running: Option<Slot>,
    pub slots: PerSlot<Image>,
    pub writer: Option<Writer>,
}

impl World {
    /// The spare slot of a new board is blank, or a second factory image.
    pub fn new(spare: Image, env: &[u8]) -> Self {
        Self {
            env: Env::parse(env).unwrap(),
            running: Some(Slot::A),
            slots: PerSlot([Image::Factory, spare]),
            writer: None,
        }
    }

    /// Every move asks for it, and many worlds share one, so it is remembered.
    pub fn state(&self) -> Rc<State> {
        thread_local!(static KNOWN: RefCell<HashMap<u64, Rc<State>>> = RefCell::default());
        let read = || {
            let boot = Boot {
                running: self.running,
                id: Tag::of("this boot"),
                os: OsRelease::default(),
            };
            State::read(&self.env, "slot", boot).unwrap().into()
        };
        let key = FixedState::default().hash_one((&self.env, self.running));
        KNOWN.with_borrow_mut(|known| known.entry(key).or_insert_with(read).clone())
    }

    /// Makes a transition as `Board::change` does; `None` if it is refused.
    pub fn change<T>(&self, transition: impl FnOnce(&mut State) -> Result<T>) -> Option<Self> {
        let before = self.state();
        let mut state = State::clone(&before);
        transition(&mut state).ok()?;
        Some(match state == *before {
            true => self.clone(),
            false => self.edit(|env| state.write(env, "slot").unwrap()),
        })
    }

    /// Sorts the variables, so that equal environments are equal worlds.
    pub fn edit(&self, edit: impl FnOnce(&mut Env)) -> Self {
        let mut world = self.clone();
        edit(&mut world.env);
        let entries = world.env.variables().into_iter();
        let data: Vec<_> = entries
            .map(|(name, value)| [name, b"=", value, b"\0"].concat())
            .collect();
        world.env = Env::parse(&data.concat()).unwrap();
        world
    }

    pub fn crash(&self) -> Self {
        Self {
            writer: None,
            ..self.clone()
        }
    }

    /// Also a power cut. Comes up in no slot: on a rescue stick, or not yet.
    pub fn power_off(&self) -> Self {
        let off = Self {
            running: None,
            ..self.crash()
        };
        let aged = off.change(|state| {
            for record in state.records.0.iter_mut().flatten() {
                // No earlier boot is told from another.
                record.boot = None;
            }
            Ok(())
        });
        aged.unwrap()
    }

    /// Resets until a kernel comes up.
    pub fn reboot(&self, bootloader: Bootloader) -> Result<Self, String> {
        let mut world = self.power_off();
        if bootloader == Bootloader::Deaf && self.running.is_some() {
            return Ok(Self {
                running: self.running,
                ..world
            });
        }
        for resets in 0..30 {
            let slot;
            (world, slot) = world.run_bootloader(bootloader, resets);
            match slot.map(|slot| (slot, world.slots[slot])) {
                Some((slot, Image::Garbage)) => {
                    return Err(format!("unbootable: slot {slot} is half written"));
                }
                None | Some((_, Image::Dead)) => {}
                Some((slot, _)) => {
                    return Ok(Self {
                        running: Some(slot),
                        ..world
                    });
                }
            }
        }
        Err("unbootable: it resets for ever".into())
    }

    /// Also returns the slot whose kernel starts, if any does.
    fn run_bootloader(&self, bootloader: Bootloader, resets: u8) -> (Self, Option<Slot>) {
        let mut faults = Faults::default();
        match bootloader {
            Bootloader::LoadErrors(slots, count) if resets < count => faults.unloadable = slots,
            Bootloader::ReadOnly => faults.read_only = true,
            Bootloader::Stubborn => return (self.clone(), Some(chosen(&self.env))),
            Bootloader::Hasty => {
                let slot = [chosen(&self.env).other(), chosen(&self.env)][usize::from(resets > 0)];
                let world = self.edit(|env| env.set("slot", slot.to_string()).unwrap());
                return (world, Some(slot));
            }
            _ => {}
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let stored = self.env.variables().into_iter();
        let stored: Variables = stored
            .map(|(name, value)| (text(name), text(value)))
            .collect();
        let boot = bootloader::boot(&stored, faults);
        let world = self.edit(|env| {
            for (name, value) in boot.changes(&stored) {
                env.set(name, value).unwrap();
            }
        });
        (world, boot.slot.map(|slot| slot.parse().unwrap()))
    }

    /// `install`, or `run`, marks a slot and starts to overwrite it.
    pub fn begin_write(&self, slot: Slot, target: Target) -> Option<Self> {
        let mut world = self.change(|state| state.begin_write(slot, &target.request()))?;
        world.slots[slot] = Image::Garbage;
        world.writer = Some(Writer::Writing(slot, target));
        Some(world)
    }

    /// The writer's next step; it exits when one is refused.
    pub fn advance(&self, writer: Writer) -> Self {
        let (changed, next) = match writer {
            Writer::Writing(slot, Target(Image::Garbage, _)) => (
                self.change(|state| state.mark_wrong_bytes(slot, Why::Checksum)),
                None,
            ),
            Writer::Writing(slot, target) => {
                let mut world = self.clone();
                world.slots[slot] = target.0;
                (Some(world), Some(Writer::Verified(slot, target)))
            }
            Writer::Verified(slot, target) => (
                self.change(|state| state.stage(slot, &target.0.proof())),
                Some(Writer::Staged(slot, target)),
            ),
            Writer::Staged(_, target)
                if target.1.is_some() && self.step(target) != Some(SlotStep::Arm) =>
            {
                (None, None)
            }
            Writer::Staged(slot, target) => (
                self.change(|state| state.arm(slot, &target.request(), &target.0.proof())),
                None,
            ),
        };
        changed.map_or(self.crash(), |world| Self {
            writer: next,
            ..world
        })
    }

    /// `None` unless the board is settled.
    fn step(&self, target: Target) -> Option<SlotStep> {
        let (state, spare) = (self.state(), self.running?.other());
        due(&state)
            .is_none()
            .then(|| towards(&target.request(), &state, spare))
    }

    /// One step of `run`. A step that it decided on is never refused.
    pub fn run(
        &self,
        target: Target,
        bootloader: Bootloader,
    ) -> Result<Result<Self, Rest>, String> {
        if let Some(writer) = self.writer {
            return Ok(Ok(self.advance(writer)));
        }
        let state = self.state();
        let is_reached = state
            .running_record()
            .is_some_and(|r| r.is_same_image(&target.request()));
        let slot = self.running.map_or(Slot::A, Slot::other);
        let step = (due(&state), towards(&target.request(), &state, slot));
        let next = match step {
            (Some(Due::Console), _) => return Ok(Err(Rest::Console)),
            (Some(Due::Held), _) => return Ok(Err(Rest::Held)),
            (Some(Due::Reboot), _) => Some(self.reboot(bootloader)?),
            (Some(Due::Reconcile), _) => self.change(|state| {
                state.reconcile();
                Ok(())
            }),
            (Some(Due::RunGates), _) => match self.slots[slot.other()] {
                Image::Sick => self.change(|state| state.fail_trial(Why::hook("h"))),
                _ => self.change(|state| state.confirm(false)),
            },
            _ if state.is_kubeadm_due() => self.change(|state| {
                state.finish_kubeadm();
                Ok(())
            }),
            _ if is_reached => return Ok(Err(Rest::Done)),
            (_, SlotStep::Held) => return Ok(Err(Rest::Held)),
            (_, SlotStep::KnownBad) => return Ok(Err(Rest::KnownBad)),
            (_, SlotStep::NoteNonce) => self.change(|state| {
                state.note_nonce(slot, &target.request());
                Ok(())
            }),
            (_, SlotStep::Restage) if self.slots[slot] == target.0 => {
                self.change(|state| state.restage(slot, &target.request(), &target.0.proof()))
            }
            (_, SlotStep::Stage | SlotStep::Restage) => self.begin_write(slot, target),
            (_, SlotStep::Arm) if self.slots[slot] == target.0 => Some(Self {
                writer: Some(Writer::Staged(slot, target)),
                ..self.clone()
            }),
            (_, SlotStep::Arm) => self.change(|state| state.unstage(slot)),
        };
        next.map(Ok)
            .ok_or(format!("{step:?} was decided, and then refused"))
    }
}

pub fn chosen(env: &Env) -> Slot {
    String::from_utf8_lossy(env.get("slot").unwrap())
        .parse()
        .unwrap()
}
