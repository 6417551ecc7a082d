//! Joins the partitions of a slot, so that they read and write as one raw image.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::Device;
use crate::release::Parts;

/// The devices that hold an image in one slot.
#[derive(Clone)]
pub struct SlotPath {
    pub root: PathBuf,
    /// The parts that the image has besides its root.
    pub parts: Parts,
    /// The device of each of `parts`, in their order.
    pub others: Vec<PathBuf>,
}

/// The open devices of a slot, at the offsets that its parts have in the raw image.
///
/// No device stores the table of parts, or the zeros between two parts. A read makes those bytes
/// up, and a write drops them. An image of one part has neither, and is simply the root's device.
pub struct SlotDevice {
    parts: Parts,
    /// The device of each of `parts`, and then the root's.
    devices: Vec<Device>,
}

/// What the raw image has from some offset on, and for how many bytes.
enum Stretch<'a> {
    Table(u64),
    /// The bytes lie on this device, from the first number on.
    Stored(&'a Device, u64, u64),
    Zeros(u64),
}

impl SlotDevice {
    /// Opens the slot for reading.
    pub fn open(path: &SlotPath) -> Result<Self> {
        Self::join(Device::open(&path.root)?, path, Device::open)
    }

    /// Opens the slot for writing, as [`Device::claim`] does. The caller has claimed the `root`
    /// already, which keeps other slotup processes away from the whole slot.
    pub fn claim(root: Device, path: &SlotPath, timeout: Duration) -> Result<Self> {
        Self::join(root, path, |path| Device::claim(path, timeout))
    }

    fn join(root: Device, path: &SlotPath, open: impl Fn(&Path) -> Result<Device>) -> Result<Self> {
        let others = path.others.iter().map(|path| open(path));
        Ok(Self {
            parts: path.parts.clone(),
            devices: others.chain([Ok(root)]).collect::<Result<_>>()?,
        })
    }

    pub fn parts(&self) -> &Parts {
        &self.parts
    }

    /// Returns the device of each part, and then the root's.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn root(&self) -> &Device {
        &self.devices[self.devices.len() - 1]
    }

    /// Names the devices for a message.
    pub fn name(&self) -> String {
        let name = |device: &Device| device.path().display().to_string();
        Vec::from_iter(self.devices.iter().map(name)).join(" with ")
    }

    /// Returns the size of the largest raw image with these parts that the slot can hold.
    pub fn size(&self) -> u64 {
        self.parts.root_offset() + self.root().size()
    }

    /// Returns the smallest number of bytes that is written at a time.
    pub fn unit(&self) -> usize {
        self.devices.iter().map(Device::unit).fold(0, usize::max)
    }

    fn stretch_at(&self, offset: u64) -> Stretch<'_> {
        if offset < self.parts.offset_of(0) {
            return Stretch::Table(self.parts.offset_of(0) - offset);
        }
        for (number, part) in self.parts.iter().enumerate() {
            let (start, next) = (
                self.parts.offset_of(number),
                self.parts.offset_of(number + 1),
            );
            if offset < start + part.size {
                let length = start + part.size - offset;
                return Stretch::Stored(&self.devices[number], offset - start, length);
            } else if offset < next {
                return Stretch::Zeros(next - offset);
            }
        }
        Stretch::Stored(self.root(), offset - self.parts.root_offset(), u64::MAX)
    }

    /// Reads as [`Device::read_at`] does.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let (rest, at) = (&mut buffer[filled..], offset + filled as u64);
            let stretch = self.stretch_at(at);
            let wanted = stretch.length_within(rest.len());
            match stretch {
                Stretch::Table(_) => self.parts.read_table(&mut rest[..wanted], at),
                Stretch::Zeros(_) => rest[..wanted].fill(0),
                Stretch::Stored(device, from, _) => {
                    // Direct I/O reads whole units. The next round overwrites what is too much.
                    let whole = wanted.next_multiple_of(device.unit()).min(rest.len());
                    let count = device.read_at(&mut rest[..whole], from)?;
                    if count < wanted {
                        return Ok(filled + count);
                    }
                }
            }
            filled += wanted;
        }
        Ok(filled)
    }

    /// Writes as [`Device::write_at`] does.
    pub fn write_at(&self, mut bytes: &[u8], mut offset: u64) -> Result<()> {
        while !bytes.is_empty() {
            let stretch = self.stretch_at(offset);
            let piece;
            (piece, bytes) = bytes.split_at(stretch.length_within(bytes.len()));
            if let Stretch::Stored(device, at, _) = stretch {
                device.write_at(piece, at)?;
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// Clears a range as [`Device::clear`] does. Returns `false`, and clears nothing, unless the
    /// whole range lies in one part.
    pub fn clear(&self, offset: u64, length: u64) -> io::Result<bool> {
        match self.stretch_at(offset) {
            Stretch::Stored(device, at, room) if length <= room => {
                device.clear(at, length).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// Flushes every device, as [`Device::flush`] does.
    pub fn flush(&self) -> Result<()> {
        self.devices.iter().try_for_each(Device::flush)
    }
}

impl Stretch<'_> {
    /// Returns the length of this stretch, but at most `limit`.
    fn length_within(&self, limit: usize) -> usize {
        let (Self::Table(length) | Self::Stored(.., length) | Self::Zeros(length)) = self;
        (*length).min(limit as u64) as usize
    }
}

impl From<Device> for SlotDevice {
    fn from(root: Device) -> Self {
        Self {
            parts: Parts::default(),
            devices: vec![root],
        }
    }
}
