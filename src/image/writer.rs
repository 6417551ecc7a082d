//! The thread that writes the blocks to the slot.

use std::sync::mpsc::Receiver;

use anyhow::Result;
use log::debug;

use super::blocks::{BLOCK_SIZE, Block};
use super::compare::Comparer;
use super::packed::index::is_zero;
use crate::config::Rate;
use crate::host::pace::Pace;
use crate::host::traffic::WRITTEN;
use crate::slot::Device;
use crate::wait;

pub struct Writer<'a> {
    device: &'a Device,
    pace: Pace,
    /// Not under a limit, which the kernel's zeros would not keep to.
    may_clear: bool,
    /// The offset of each block that was cleared.
    pub cleared: Vec<u64>,
    /// In bytes, with those that were cleared.
    pub written: u64,
}

impl<'a> Writer<'a> {
    pub fn new(device: &'a Device, limit: Option<Rate>) -> Self {
        Self {
            device,
            pace: Pace::new(limit),
            may_clear: limit.is_none(),
            cleared: Vec::new(),
            written: 0,
        }
    }

    /// Writes all of the `blocks`. If it is cancelled, it stops at its next pause, with no error.
    pub fn run(&mut self, blocks: Receiver<Block>, mut comparer: Comparer) -> Result<()> {
        let step = self.pace.step(BLOCK_SIZE);
        let step = step.next_multiple_of(self.device.unit());
        for (number, block) in (0..).zip(blocks) {
            for part in comparer.differences(number, &block) {
                let mut offset = number * BLOCK_SIZE as u64 + part.start as u64;
                let part = &block[part];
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

    /// False if the part has to be written. It clears one block at a time: a device may
    /// take as long as for a write, and keeps others waiting meanwhile.
    fn clear_if_zeros(&mut self, part: &[u8], offset: u64) -> bool {
        if !self.may_clear || part.len() < BLOCK_SIZE || !is_zero(part) {
            return false;
        }
        if let Err(error) = self.device.clear(offset, BLOCK_SIZE as u64) {
            debug!("cannot clear {}: {error}", self.device.path().display());
            self.may_clear = false;
            return false;
        }
        self.cleared.push(offset);
        self.count(BLOCK_SIZE);
        true
    }
}
