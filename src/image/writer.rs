//! The thread that writes the blocks to the slot.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::thread;

use anyhow::Result;
use log::debug;

use super::blocks::{Aligned, BLOCK_SIZE, Block};
use super::compare::Comparer;
use super::packed::index::{self, BLOCK};
use crate::config::Rate;
use crate::host::pace::Pace;
use crate::host::traffic::WRITTEN;
use crate::slot::Device;
use crate::wait::{self, Deadline, KeepGoing, TICK};

/// For a device that cannot clear, the kernel writes zeros, and nothing interrupts that.
const LONGEST_CLEARING: u64 = 16 << 20;

pub struct Writer<'a> {
    device: &'a Device,
    pace: Pace,
    /// Not under a limit, which the kernel's zeros would not keep to.
    may_clear: bool,
    /// Zeros that are still to be cleared.
    zeros: Range<u64>,
    pub cleared: Vec<Range<u64>>,
    /// In bytes, with those that were cleared.
    pub written: u64,
}

impl<'a> Writer<'a> {
    pub fn new(device: &'a Device, limit: Option<Rate>) -> Self {
        Self {
            device,
            pace: Pace::new(limit),
            may_clear: limit.is_none(),
            zeros: 0..0,
            cleared: Vec::new(),
            written: 0,
        }
    }

    /// Ends with the `blocks`, or soon after `stop`.
    pub fn run(
        &mut self,
        blocks: Receiver<Block>,
        mut comparer: Comparer,
        stop: &AtomicBool,
    ) -> Result<()> {
        let step = self.pace.step(BLOCK_SIZE);
        let step = step.next_multiple_of(self.device.unit());
        for (number, block) in (0..).zip(blocks) {
            for part in comparer.differences(number, &block) {
                let mut offset = number * BLOCK_SIZE as u64 + part.start as u64;
                let part = &block[part];
                if self.may_clear
                    && part.len() == BLOCK_SIZE
                    && part.chunks(BLOCK).all(index::is_zero)
                {
                    self.add_zeros(offset)?;
                    continue;
                }
                self.clear()?;
                for piece in part.chunks(step) {
                    self.device.write_at(piece, offset)?;
                    offset += piece.len() as u64;
                    self.count(piece.len());
                    let pause = Deadline::after(self.pace.pause_after(piece.len()));
                    while !pause.has_passed() {
                        if stop.load(Relaxed) {
                            return Ok(());
                        }
                        thread::sleep(pause.left().min(TICK));
                    }
                }
            }
        }
        self.clear()
    }

    fn count(&mut self, bytes: usize) {
        self.written += bytes as u64;
        WRITTEN.add(bytes);
    }

    fn add_zeros(&mut self, offset: u64) -> Result<()> {
        if self.zeros.end != offset || offset - self.zeros.start >= LONGEST_CLEARING {
            self.clear()?;
            self.zeros = offset..offset;
        }
        self.zeros.end += BLOCK_SIZE as u64;
        self.count(BLOCK_SIZE);
        Ok(())
    }

    fn clear(&mut self) -> Result<()> {
        let zeros = std::mem::take(&mut self.zeros);
        if zeros.is_empty() {
            return Ok(());
        }
        match self.device.clear(zeros.clone()) {
            Ok(()) => self.cleared.push(zeros),
            Err(error) => {
                debug!("cannot clear {}: {error}", self.device.path().display());
                self.may_clear = false;
                write_zeros(self.device, zeros, &mut wait::check_signal)?;
            }
        }
        Ok(())
    }
}

/// The `range` is of whole blocks.
pub fn write_zeros(device: &Device, range: Range<u64>, keep_going: KeepGoing) -> Result<()> {
    let zeros = Aligned::new();
    range.step_by(BLOCK_SIZE).try_for_each(|offset| {
        keep_going()?;
        device.write_at(&zeros, offset)
    })
}
