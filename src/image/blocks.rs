//! Aligned buffers, filled by one thread and used by the next.

use std::ops::{ControlFlow, Deref, DerefMut};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::Result;

use super::{Activity, Observer, Progress};
use crate::slot::{ALIGNMENT, Device};
use crate::wait::{self, Task};

pub const BLOCK_SIZE: usize = 512 << 10;

/// Decoding, hashing and writing each hold one block, and the fourth evens out their speeds.
const BLOCKS_IN_FLIGHT: usize = 4;

/// A slot is read by this many threads, so that its device is never idle. Each has two blocks.
const READERS: usize = 3;

/// [`BLOCK_SIZE`] bytes that are fit for direct I/O.
pub struct Aligned(Vec<u8>);

impl Aligned {
    pub fn new() -> Self {
        Self(vec![0; BLOCK_SIZE + ALIGNMENT])
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % ALIGNMENT
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[self.start()..][..BLOCK_SIZE]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.start();
        &mut self.0[start..][..BLOCK_SIZE]
    }
}

/// Goes back to the filling thread when it is dropped.
pub struct Block {
    memory: Aligned,
    length: usize,
    pool: Sender<Aligned>,
}

impl Block {
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Keeps what was read before an error.
    fn fill(&mut self, read: &mut impl FnMut(&mut [u8]) -> Result<usize>) -> Result<()> {
        while self.length < BLOCK_SIZE {
            match read(&mut self.memory[self.length..])? {
                0 => break,
                count => self.length += count,
            }
        }
        Ok(())
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.length]
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.pool.send(Aligned(std::mem::take(&mut self.memory.0)));
    }
}

/// A sequence of blocks, all full but the last.
pub struct Blocks {
    filled: Receiver<Result<Block>>,
    /// The thread that fills the blocks, unless it is a scoped one. It ends when this is dropped.
    _task: Option<Task>,
}

impl Blocks {
    /// Returns the receiving end, and the job that fills blocks by `read`
    /// until that returns 0 or fails, or the receiving end is dropped.
    fn filled_by(
        in_flight: usize,
        mut read: impl FnMut(&mut [u8]) -> Result<usize> + Send,
    ) -> (Self, impl FnOnce() + Send) {
        let (sender, receiver) = mpsc::channel();
        let job = move || {
            let (pool, returned) = mpsc::channel();
            let fresh = (0..in_flight).map(|_| Aligned::new());
            for memory in fresh.chain(returned) {
                let (length, pool) = (0, pool.clone());
                let mut block = Block {
                    memory,
                    length,
                    pool,
                };
                let filled = block.fill(&mut read);
                let is_last = block.length < BLOCK_SIZE;
                let abandoned = block.length > 0 && sender.send(Ok(block)).is_err();
                if let Err(error) = filled {
                    let _ = sender.send(Err(error));
                }
                if is_last || abandoned {
                    return;
                }
            }
        };
        let blocks = Self {
            filled: receiver,
            _task: None,
        };
        (blocks, job)
    }

    /// Like [`Self::filled_by`], on a thread that nobody waits for: a read
    /// from a silent network cannot be interrupted.
    pub fn spawn(read: impl FnMut(&mut [u8]) -> Result<usize> + Send + 'static) -> Self {
        let (blocks, job) = Self::filled_by(BLOCKS_IN_FLIGHT, read);
        Self {
            _task: Some(Task::spawn(job)),
            ..blocks
        }
    }

    /// Shows `consume` the first `size` bytes of a slot, or as many as it wants. Returns how many
    /// bytes it has been shown.
    pub fn of_device(
        device: &Device,
        size: u64,
        activity: Activity,
        observer: Observer,
        mut consume: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> Result<u64> {
        let end = size.min(device.size());
        thread::scope(move |scope| {
            let mut readers = Vec::new();
            for first in 0..READERS {
                let mut offsets = ((first * BLOCK_SIZE) as u64..end).step_by(READERS * BLOCK_SIZE);
                let (blocks, job) = Self::filled_by(2, move |buffer| {
                    // After a short read there is nothing more.
                    let Some(offset) = offsets.next().filter(|_| buffer.len() == BLOCK_SIZE) else {
                        return Ok(0);
                    };
                    Ok((device.read_at(buffer, offset)? as u64).min(end - offset) as usize)
                });
                scope.spawn(job);
                readers.push(blocks);
            }
            let mut bytes = 0;
            loop {
                let blocks = &readers[(bytes / BLOCK_SIZE as u64) as usize % READERS];
                let fraction = Some(bytes as f64 / size as f64);
                let progress = Progress {
                    activity,
                    bytes,
                    fraction,
                };
                let Some(block) = blocks.next(|| observer(progress))? else {
                    return Ok(bytes);
                };
                bytes += block.len() as u64;
                if consume(&block).is_break() {
                    return Ok(bytes);
                }
            }
        })
    }

    /// Returns the next block. It calls `tick` at least once, and again and again while it waits.
    pub fn next(&self, tick: impl FnMut()) -> Result<Option<Block>> {
        wait::receive(&self.filled, tick)?.transpose()
    }
}
