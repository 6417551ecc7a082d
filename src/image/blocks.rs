//! Aligned buffers, filled by one thread and used by the next.

use std::ops::Deref;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;

use anyhow::Result;

use crate::slot::ALIGNMENT;
use crate::wait::{self, TICK};

pub const BLOCK_SIZE: usize = 512 << 10;
const BLOCKS_IN_FLIGHT: usize = 4;

/// Goes back to the filling thread when it is dropped.
pub struct Block {
    memory: Vec<u8>,
    start: usize,
    length: usize,
    home: Sender<Vec<u8>>,
}

impl Block {
    fn new(memory: Vec<u8>, home: Sender<Vec<u8>>) -> Self {
        Self {
            start: memory.as_ptr().addr().wrapping_neg() % ALIGNMENT,
            length: 0,
            memory,
            home,
        }
    }

    /// Keeps what was read before an error.
    fn fill(&mut self, read: &mut impl FnMut(&mut [u8]) -> Result<usize>) -> Result<()> {
        while self.length < BLOCK_SIZE {
            match read(&mut self.memory[self.start..][self.length..BLOCK_SIZE])? {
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
        &self.memory[self.start..][..self.length]
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.home.send(std::mem::take(&mut self.memory));
    }
}

/// A sequence of blocks, all full but the last.
pub struct Blocks(Receiver<Result<Block>>);

impl Blocks {
    /// Returns the receiving end, and the job that fills blocks by `read`
    /// until that returns 0 or fails, or the receiving end is dropped.
    pub fn filled_by(
        mut read: impl FnMut(&mut [u8]) -> Result<usize> + Send,
    ) -> (Self, impl FnOnce() + Send) {
        let (sender, receiver) = mpsc::channel();
        let job = move || {
            let (home, returned) = mpsc::channel();
            let fresh = (0..BLOCKS_IN_FLIGHT).map(|_| vec![0; BLOCK_SIZE + ALIGNMENT]);
            for memory in fresh.chain(returned) {
                let mut block = Block::new(memory, home.clone());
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
        (Self(receiver), job)
    }

    /// Like [`Self::filled_by`], on a thread that nobody waits for: a read
    /// from a silent network cannot be interrupted.
    pub fn spawn(read: impl FnMut(&mut [u8]) -> Result<usize> + Send + 'static) -> Self {
        let (blocks, job) = Self::filled_by(read);
        thread::spawn(job);
        blocks
    }

    /// Calls `tick` at least once, and every [`TICK`] while it waits.
    pub fn next(&self, mut tick: impl FnMut() -> Result<()>) -> Result<Option<Block>> {
        loop {
            wait::check_signal()?;
            tick()?;
            match self.0.recv_timeout(TICK) {
                Ok(block) => return block.map(Some),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }
}
