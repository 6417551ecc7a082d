//! The thread that writes the blocks to the slot.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::thread;

use anyhow::Result;

use super::blocks::{BLOCK_SIZE, Block};
use super::compare::Comparer;
use crate::host::pace::Pace;
use crate::host::traffic::WRITTEN;
use crate::slot::Device;
use crate::wait::{Deadline, TICK};

/// Ends with the `blocks`, or soon after `stop`. Returns the bytes written.
pub fn write(
    blocks: Receiver<Block>,
    device: &Device,
    mut comparer: Comparer,
    mut pace: Pace,
    stop: &AtomicBool,
) -> Result<u64> {
    let step = pace.step(BLOCK_SIZE).next_multiple_of(device.unit());
    let mut written = 0;
    for (number, block) in (0..).zip(blocks) {
        for part in comparer.differences(number, &block) {
            let mut offset = number * BLOCK_SIZE as u64 + part.start as u64;
            for piece in block[part].chunks(step) {
                device.write_at(piece, offset)?;
                offset += piece.len() as u64;
                written += piece.len() as u64;
                WRITTEN.add(piece.len());
                let pause = Deadline::after(pace.pause_after(piece.len()));
                while !pause.has_passed() {
                    if stop.load(Relaxed) {
                        return Ok(written);
                    }
                    thread::sleep(pause.left().min(TICK));
                }
            }
        }
    }
    Ok(written)
}
