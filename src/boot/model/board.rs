//! The board that the model explores. Its decisions, transitions and environment are the real ones.
//! U-Boot, the images and the person at the console are modelled.

#[path = "../../../board/sim/bootloader/boot_scr.rs"]
mod boot_scr;
#[expect(dead_code, reason = "the scenarios use the rest")]
#[path = "../../../board/sim/bootloader/imitation.rs"]
mod bootloader;

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::rc::Rc;

use anyhow::Result;
use foldhash::quality::FixedState;

use self::boot_scr::Counter;
use self::bootloader::{Faults, Variables};
use crate::boot::{
    Boot, Record, Requester, RequiredStep, SlotState, SlotStep, State, Why, next_step_towards,
    required_step,
};
use crate::host::OsRelease;
use crate::image::Verified;
use crate::release::{Digest, Tag};
use crate::slot::{PerSlot, Slot};
use crate::uboot::{BootCounter, Env};

/// An image in the model, which is known only by how it behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ImageKind {
    /// The healthy image that the board comes with, which has no slot record at first.
    Factory,
    /// An image that boots and passes its health gates.
    Healthy,
    /// A healthy image that the board has never had before.
    Unseen,
    /// An image that boots, but fails its health gates.
    Unhealthy,
    /// An image whose kernel loads and then panics.
    Panicking,
    /// A half-written image in a slot, or a download that is not what the catalog says.
    Corrupt,
}

impl ImageKind {
    pub fn boots(self) -> bool {
        !matches!(self, Self::Panicking | Self::Corrupt)
    }

    fn digest(self) -> Digest {
        Digest::of([self as u8])
    }

    fn verified(self) -> Verified {
        Verified::assumed(self.digest(), 1)
    }
}

/// An image that is to be installed, and the `retryNonce` under which `run` wants it. An image
/// without a nonce is installed by a person.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WantedImage(pub ImageKind, pub Option<&'static str>);

impl WantedImage {
    /// Returns the record that a slot gets when this image is written to it.
    fn request(self) -> Record {
        Record {
            digest: Some(self.0.digest()),
            version: format!("1.0.{}", self.0 as u8).parse().ok(),
            by: Some(self.1.map_or(Requester::Console, |_| Requester::Cluster)),
            nonce: self.1.map(Tag::of),
            is_kubeadm_due: self.0 == ImageKind::Healthy && self.1.is_some(),
            ..Record::new(SlotState::Writing)
        }
    }
}

/// The reason for which `run` has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    /// The board runs the wanted image.
    Done,
    /// The hold keeps the update from going on.
    Held,
    /// The wanted image has already failed under the same `retryNonce`.
    KnownBad,
    /// The next step is up to a person.
    Console,
}

/// How the bootloader behaves during one reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bootloader {
    /// The imitation of U-Boot and the boot script runs with no fault.
    UBoot,
    /// The imitation runs, but the kernels in these slots do not load for this many resets.
    LoadErrors(&'static str, u8),
    /// The imitation runs, but cannot save the environment.
    ReadOnly,
    /// The imitation runs, but U-Boot counts no boots, so the stored script has to.
    DoesNotCount,
    /// The imitation runs, but this many boots end before slotup starts.
    EarlyResets(u8),
    /// The imitation runs, but a power cut tears the boot counter after this many resets.
    TornCounter(u8),
    /// The bootloader starts the same slot again, whatever the environment says.
    IgnoresEnvironment,
    /// The bootloader never falls back. This is a planted bug.
    NeverFallsBack,
    /// The bootloader switches to the other slot permanently after one load error. This is a
    /// planted bug.
    SwitchesAtFirstError,
}

/// How far the process that installs an image, and holds the slot's lock, has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InstallProgress {
    /// The record says `writing`, and the slot holds part of the image.
    Writing(Slot, WantedImage),
    /// The slot holds the verified image, but its record still says `writing`.
    Verified(Slot, WantedImage),
    /// The record says `staged`, and the process is about to arm the slot.
    Staged(Slot, WantedImage),
}

/// One state of the modelled board.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ModelBoard {
    /// The environment as slotup reads it, which is with the boot counter laid over it.
    env: Env,
    /// Whether the board boots with `boot.scr`, and not with the stored script.
    pub has_boot_scr: bool,
    /// The running slot, or `None` if the board runs a rescue system or has not booted yet.
    pub running: Option<Slot>,
    /// What each slot really holds, whatever its record says.
    pub slots: PerSlot<ImageKind>,
    /// The install that is under way, if there is one.
    pub install: Option<InstallProgress>,
}

impl ModelBoard {
    /// Returns a new board that runs a factory image in slot a. Its `spare` slot holds a second
    /// factory image, or is blank, which the model treats as an image that does not boot.
    pub fn new(spare: ImageKind, env: &[u8], has_boot_scr: bool) -> Self {
        Self {
            env: Env::parse(env).unwrap(),
            has_boot_scr,
            running: Some(Slot::A),
            slots: PerSlot([ImageKind::Factory, spare]),
            install: None,
        }
    }

    /// Returns the state that slotup would read on this board. The result is cached, because every
    /// move asks for it and many boards have the same one.
    pub fn state(&self) -> Rc<State> {
        thread_local!(static CACHE: RefCell<HashMap<u64, Rc<State>>> = RefCell::default());
        let read = || {
            let boot = Boot {
                running: self.running,
                id: Tag::of("this boot"),
                os: OsRelease::default(),
            };
            State::read(&self.env, "slot", boot).unwrap().into()
        };
        let key = FixedState::default().hash_one((&self.env, self.running));
        CACHE.with_borrow_mut(|cache| cache.entry(key).or_insert_with(read).clone())
    }

    /// Makes a transition as `Board::change` does. Returns `None` if the transition is refused.
    pub fn change<T>(&self, transition: impl FnOnce(&mut State) -> Result<T>) -> Option<Self> {
        let before = self.state();
        let mut state = State::clone(&before);
        transition(&mut state).ok()?;
        Some(match state == *before {
            true => self.clone(),
            false => self.edit(|env| state.write(env, "slot").unwrap()),
        })
    }

    /// Returns the board after an `edit` of its environment. The variables are sorted, so that
    /// boards with the same variables compare as equal.
    pub fn edit(&self, edit: impl FnOnce(&mut Env)) -> Self {
        let mut board = self.clone();
        edit(&mut board.env);
        let entries = board.env.variables().into_iter();
        let data: Vec<_> = entries
            .map(|(name, value)| [name, b"=", value, b"\0"].concat())
            .collect();
        board.env = Env::parse(&data.concat()).unwrap();
        board
    }

    /// Returns the board after slotup has been killed, which ends any install that is under way.
    pub fn crash(&self) -> Self {
        Self {
            install: None,
            ..self.clone()
        }
    }

    /// Returns the board after a shutdown or a power cut, with neither slot running. That board
    /// also stands for one that has booted a rescue system.
    pub fn power_off(&self) -> Self {
        let off = Self {
            running: None,
            ..self.crash()
        };
        let without_boot_tags = off.change(|state| {
            for record in state.records.0.iter_mut().flatten() {
                // slotup treats all earlier boots alike, so their tags can be dropped.
                record.boot = None;
            }
            Ok(())
        });
        without_boot_tags.unwrap()
    }

    /// Resets the board until a kernel comes up. Fails if none ever does, or if the bootloader
    /// starts a half-written slot.
    pub fn reboot(&self, bootloader: Bootloader) -> Result<Self, String> {
        let mut board = self.power_off();
        if bootloader == Bootloader::IgnoresEnvironment && self.running.is_some() {
            return Ok(Self {
                running: self.running,
                ..board
            });
        }
        let mut counter = None;
        for resets in 0..50 {
            let slot;
            (board, slot) = board.run_bootloader(bootloader, resets, &mut counter);
            match slot.map(|slot| (slot, board.slots[slot])) {
                Some((slot, ImageKind::Corrupt)) => {
                    return Err(format!("unbootable: slot {slot} is half written"));
                }
                None | Some((_, ImageKind::Panicking)) => {}
                _ if matches!(bootloader, Bootloader::EarlyResets(count) if resets < count) => {}
                _ if bootloader == Bootloader::TornCounter(resets) => {}
                Some((slot, _)) => {
                    return Ok(Self {
                        running: Some(slot),
                        ..board.with_counter(counter)
                    });
                }
            }
        }
        Err("unbootable: it resets for ever".into())
    }

    /// Returns the board once slotup has started, and has taken over what the boot `counter` says.
    fn with_counter(self, counter: Option<Counter>) -> Self {
        let Some(Counter {
            slot,
            is_trial,
            boots,
        }) = counter
        else {
            return self;
        };
        let slot = slot.parse().unwrap();
        self.edit(|env| {
            BootCounter {
                slot,
                is_trial,
                boots,
            }
            .apply(env)
            .unwrap()
        })
    }

    /// Runs the bootloader once, after this number of earlier `resets`. Returns the board with the
    /// environment that it has saved, and the slot whose kernel starts, if any does. `boot.scr`
    /// saves only the `counter`.
    fn run_bootloader(
        &self,
        bootloader: Bootloader,
        resets: u8,
        counter: &mut Option<Counter>,
    ) -> (Self, Option<Slot>) {
        let mut faults = Faults::default();
        match bootloader {
            Bootloader::LoadErrors(slots, count) if resets < count => faults.unloadable = slots,
            Bootloader::ReadOnly => faults.read_only = true,
            Bootloader::DoesNotCount => faults.does_not_count = true,
            Bootloader::NeverFallsBack => return (self.clone(), Some(next_slot(&self.env))),
            Bootloader::SwitchesAtFirstError => {
                let slot =
                    [next_slot(&self.env).other(), next_slot(&self.env)][usize::from(resets > 0)];
                let board = self.edit(|env| env.set("slot", slot.to_string()).unwrap());
                return (board, Some(slot));
            }
            _ => {}
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let stored = self.env.variables().into_iter();
        let stored: Variables = stored
            .map(|(name, value)| (text(name), text(value)))
            .collect();
        if self.has_boot_scr {
            let boot = boot_scr::boot(&stored, *counter, faults);
            let is_torn = bootloader == Bootloader::TornCounter(resets);
            *counter = boot.saves.last().copied().or(*counter).filter(|_| !is_torn);
            return (self.clone(), boot.started.map(|it| it.0.parse().unwrap()));
        }
        let boot = bootloader::boot(&stored, faults);
        let board = self.edit(|env| {
            for (name, value) in boot.changes(&stored) {
                env.set(name, value).unwrap();
            }
        });
        (board, boot.slot.map(|slot| slot.parse().unwrap()))
    }

    /// Marks `slot` as `writing` and starts to overwrite it, as `install` and `run` do. Returns
    /// `None` if the transition is refused.
    pub fn begin_write(&self, slot: Slot, target: WantedImage) -> Option<Self> {
        let mut board = self.change(|state| state.begin_write(slot, &target.request()))?;
        board.slots[slot] = ImageKind::Corrupt;
        board.install = Some(InstallProgress::Writing(slot, target));
        Some(board)
    }

    /// Takes the next step of an `install`. If that step is refused, the installing process exits.
    pub fn advance(&self, install: InstallProgress) -> Self {
        let (changed, next) = match install {
            InstallProgress::Writing(slot, WantedImage(ImageKind::Corrupt, _)) => (
                self.change(|state| state.mark_wrong_bytes(slot, Why::Checksum)),
                None,
            ),
            InstallProgress::Writing(slot, target) => {
                let mut board = self.clone();
                board.slots[slot] = target.0;
                (Some(board), Some(InstallProgress::Verified(slot, target)))
            }
            InstallProgress::Verified(slot, target) => (
                self.change(|state| state.stage(slot, &target.0.verified())),
                Some(InstallProgress::Staged(slot, target)),
            ),
            InstallProgress::Staged(_, target)
                if target.1.is_some() && self.step(target) != Some(SlotStep::Arm) =>
            {
                (None, None)
            }
            InstallProgress::Staged(slot, target) => (
                self.change(|state| state.arm(slot, &target.request(), &target.0.verified())),
                None,
            ),
        };
        changed.map_or(self.crash(), |board| Self {
            install: next,
            ..board
        })
    }

    /// Returns the next step towards `target`, or `None` unless the board is settled.
    fn step(&self, target: WantedImage) -> Option<SlotStep> {
        let (state, spare) = (self.state(), self.running?.other());
        required_step(&state)
            .is_none()
            .then(|| next_step_towards(&target.request(), &state, spare))
    }

    /// Takes one step of `run`. The inner result is the next board, or the reason for which `run`
    /// stops. The outer result is an error if the board does not boot, or if a transition refuses
    /// the step that was decided on. Neither may ever happen.
    pub fn run(
        &self,
        target: WantedImage,
        bootloader: Bootloader,
    ) -> Result<Result<Self, StopReason>, String> {
        if let Some(install) = self.install {
            return Ok(Ok(self.advance(install)));
        }
        let state = self.state();
        let is_reached = state
            .running_record()
            .is_some_and(|r| r.is_same_image(&target.request()));
        let slot = self.running.map_or(Slot::A, Slot::other);
        let step = (
            required_step(&state),
            next_step_towards(&target.request(), &state, slot),
        );
        let next = match step {
            (Some(RequiredStep::NeedsPerson), _) => return Ok(Err(StopReason::Console)),
            (Some(RequiredStep::Held), _) => return Ok(Err(StopReason::Held)),
            (Some(RequiredStep::Reboot), _) => Some(self.reboot(bootloader)?),
            (Some(RequiredStep::Reconcile), _) => self.change(|state| {
                state.reconcile();
                Ok(())
            }),
            (Some(RequiredStep::RunGates), _) => match self.slots[slot.other()] {
                ImageKind::Unhealthy => self.change(|state| state.fail_trial(Why::hook("h"))),
                _ => self.change(|state| state.confirm(false)),
            },
            _ if state.is_kubeadm_due() => self.change(|state| {
                state.finish_kubeadm();
                Ok(())
            }),
            _ if is_reached => return Ok(Err(StopReason::Done)),
            (_, SlotStep::Held) => return Ok(Err(StopReason::Held)),
            (_, SlotStep::KnownBad) => return Ok(Err(StopReason::KnownBad)),
            (_, SlotStep::NoteNonce) => self.change(|state| {
                state.note_nonce(slot, &target.request());
                Ok(())
            }),
            (_, SlotStep::Restage) if self.slots[slot] == target.0 => {
                self.change(|state| state.restage(slot, &target.request(), &target.0.verified()))
            }
            (_, SlotStep::Stage | SlotStep::Restage) => self.begin_write(slot, target),
            (_, SlotStep::Arm) if self.slots[slot] == target.0 => Some(Self {
                install: Some(InstallProgress::Staged(slot, target)),
                ..self.clone()
            }),
            (_, SlotStep::Arm) => self.change(|state| state.unstage(slot)),
        };
        next.map(Ok)
            .ok_or(format!("{step:?} was decided, and then refused"))
    }
}

/// Returns the slot that `env` tells U-Boot to boot.
pub fn next_slot(env: &Env) -> Slot {
    String::from_utf8_lossy(env.get("slot").unwrap())
        .parse()
        .unwrap()
}
