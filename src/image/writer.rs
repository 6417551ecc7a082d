//! Writes the chunks of an image to the slot, on a thread of its own.

use std::sync::mpsc::Receiver;

use anyhow::Result;
use log::debug;

use super::chunks::{CHUNK_SIZE, Chunk};
use super::compare::Comparer;
use super::packed::index::is_zero;
use crate::config::Rate;
use crate::host::pace::RateLimiter;
use crate::host::traffic::WRITTEN;
use crate::slot::SlotDevice;
use crate::wait;

/// Writes those parts of an image that the slot does not hold yet, within the configured write
/// limit.
pub struct SlotWriter<'a> {
    device: &'a SlotDevice,
    pace: RateLimiter,
    /// Whether the kernel may be asked to clear a chunk of zeros. It may not under a write limit,
    /// which the kernel would not keep to, or after such a request has failed.
    may_clear: bool,
    /// The offset of each chunk that the kernel has cleared.
    pub cleared: Vec<u64>,
    /// How many bytes have been written or cleared.
    pub written: u64,
}

impl<'a> SlotWriter<'a> {
    pub fn new(device: &'a SlotDevice, limit: Option<Rate>) -> Self {
        Self {
            device,
            pace: RateLimiter::new(limit),
            may_clear: limit.is_none(),
            cleared: Vec::new(),
            written: 0,
        }
    }

    /// Writes all of the `chunks`. If its thread is cancelled, it stops at the next pause that the
    /// write limit asks for, and returns no error.
    pub fn run(&mut self, chunks: Receiver<Chunk>, mut comparer: Comparer) -> Result<()> {
        let step = self.pace.step(CHUNK_SIZE);
        let step = step.next_multiple_of(self.device.unit());
        for (number, chunk) in (0..).zip(chunks) {
            for part in comparer.differences(number, &chunk) {
                let mut offset = number * CHUNK_SIZE as u64 + part.start as u64;
                let part = &chunk[part];
                if self.clear_if_zeros(part, offset) {
                    continue;
                }
                for piece in part.chunks(step) {
                    self.device.write_at(piece, offset)?;
                    offset += piece.len() as u64;
                    self.count(piece.len());
                    let pause = self.pace.pause_after(piece.len());
                    if !pause.is_zero() && wait::sleep(pause).is_err() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, bytes: usize) {
        self.written += bytes as u64;
        WRITTEN.add(bytes);
    }

    /// Has the kernel clear `part` if it is a whole chunk of zeros. Returns false if the part still
    /// has to be written.
    ///
    /// It clears only one chunk at a time, because a device may take as long for that as for a
    /// write, and keeps other processes waiting meanwhile.
    fn clear_if_zeros(&mut self, part: &[u8], offset: u64) -> bool {
        if !self.may_clear || part.len() < CHUNK_SIZE || !is_zero(part) {
            return false;
        }
        let cleared = self.device.clear(offset, CHUNK_SIZE as u64);
        match &cleared {
            Ok(true) => {
                self.cleared.push(offset);
                self.count(CHUNK_SIZE);
            }
            Ok(false) => {}
            Err(error) => {
                debug!("cannot clear {}: {error}", self.device.name());
                self.may_clear = false;
            }
        }
        cleared.unwrap_or(false)
    }
}
