//! A model of a disk with a write cache, which lists the states that a power cut can leave it in.

use std::rc::Rc;

use crate::rig::Board;

const SECTOR: usize = 512;

/// A region of the disk. Each is a file of its own on the simulated board. The boot partitions
/// are empty on a board that has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Env,
    SlotA,
    SlotB,
    BootA,
    BootB,
}

impl Part {
    pub const ALL: [Self; 5] = [
        Self::Env,
        Self::SlotA,
        Self::SlotB,
        Self::BootA,
        Self::BootB,
    ];

    /// Returns the name of the board's file for this part.
    pub fn file(self) -> &'static str {
        ["env", "slot-a", "slot-b", "boot.a", "boot.b"][self as usize]
    }
}

#[derive(Clone)]
pub enum Operation {
    /// A write to a part, with its offset and its bytes.
    Write(Part, usize, Vec<u8>),
    Flush(Part),
}

/// The bytes of each [`Part`]. The clones of a disk share a part until one of them writes to it.
#[derive(Clone, PartialEq)]
pub struct Disk(pub [Rc<Vec<u8>>; 5]);

impl Disk {
    /// Reads the disk from the board's files.
    pub fn of(board: &Board) -> Self {
        Self(Part::ALL.map(|part| board.read(part.file()).into()))
    }

    /// Writes the disk to the board's files.
    pub fn put_into(&self, board: &Board) {
        for part in Part::ALL
            .into_iter()
            .filter(|&part| board.read(part.file()) != *self.0[part as usize])
        {
            board.overwrite(part.file(), 0, &self.0[part as usize]);
        }
    }

    pub fn env(&self) -> &[u8] {
        &self.0[Part::Env as usize]
    }

    pub fn apply(&mut self, operation: &Operation) {
        if let Operation::Write(part, offset, bytes) = operation {
            Rc::make_mut(&mut self.0[*part as usize])[*offset..][..bytes.len()]
                .copy_from_slice(bytes);
        }
    }
}

/// A disk with a write cache. A flush covers only the part that it names.
struct Medium {
    durable: Disk,
    cached: Vec<Operation>,
}

impl Medium {
    fn perform(&mut self, operation: &Operation) {
        let Operation::Flush(flushed) = operation else {
            return self.cached.push(operation.clone());
        };
        let is_flushed =
            |write: &mut Operation| matches!(write, Operation::Write(part, ..) if part == flushed);
        for write in self.cached.extract_if(.., is_flushed) {
            self.durable.apply(&write);
        }
    }
}

/// Calls `see` with each disk that a power cut can leave while the `cached` writes are not flushed.
/// Each write may be lost, complete or torn, independently of the others. The case that the last
/// write is lost is left out, because a power cut before that write covers it.
fn after_a_power_cut(disk: &Disk, cached: &[Operation], see: &mut dyn FnMut(Disk)) {
    let Some((write, later)) = cached.split_first() else {
        return see(disk.clone());
    };
    if !later.is_empty() {
        after_a_power_cut(disk, later, see);
    }
    let mut whole = disk.clone();
    whole.apply(write);
    after_a_power_cut(&whole, later, see);
    tear(disk, write, &mut |torn| {
        after_a_power_cut(&torn, later, see)
    });
}

/// Calls `see` with each disk that can result if `write` is torn.
///
/// In the environment, either any subset of the changed sectors arrives, or they arrive in order up
/// to one that is left as garbage. In a slot, the first half of the write arrives, followed by a
/// sector of garbage.
fn tear(disk: &Disk, write: &Operation, see: &mut dyn FnMut(Disk)) {
    let Operation::Write(part, offset, bytes) = write else {
        return;
    };
    let mut with = |pieces: &mut dyn Iterator<Item = (usize, &[u8])>| {
        let mut disk = disk.clone();
        pieces.for_each(|(at, piece)| {
            disk.apply(&Operation::Write(*part, offset + at, piece.into()))
        });
        see(disk);
    };
    let garbage = &[0x5a; SECTOR][..SECTOR.min(bytes.len() / 2)];
    if *part != Part::Env {
        let half = bytes.len() / 2 / SECTOR * SECTOR;
        return with(&mut [(0, &bytes[..half]), (half, garbage)].into_iter());
    }
    let sectors = (0..).step_by(SECTOR).zip(bytes.chunks(SECTOR));
    let changing: Vec<_> = sectors
        .filter(|(at, sector)| disk.env()[offset + at..][..SECTOR] != **sector)
        .collect();
    for set in 1..(1_usize << changing.len()).saturating_sub(1) {
        with(
            &mut (0..)
                .zip(&changing)
                .filter(|(number, _)| set >> number & 1 == 1)
                .map(|(_, piece)| *piece),
        );
    }
    for (number, (at, _)) in changing.iter().enumerate() {
        with(&mut changing[..number].iter().copied().chain([(*at, garbage)]));
    }
}

/// Calls `see` for each disk that a power cut during `operations` can leave. `see` gets what had
/// been flushed by that moment, and then the disk that the power cut has left.
pub fn every_crash(start: &Disk, operations: &[Operation], see: &mut dyn FnMut(&Disk, Disk)) {
    let mut medium = Medium {
        durable: start.clone(),
        cached: Vec::new(),
    };
    see(start, start.clone());
    for operation in operations {
        medium.perform(operation);
        // A flush makes no new state possible, so only writes need to be looked at.
        if let Operation::Write(..) = operation {
            after_a_power_cut(&medium.durable, &medium.cached, &mut |disk| {
                see(&medium.durable, disk)
            });
        }
    }
}
