//! Passes an image from thread to thread in chunks, whose memory is aligned and is used again.

use std::ops::{ControlFlow, Deref, DerefMut};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::Result;

use super::{ImageStep, Observer, Progress};
use crate::slot::{ALIGNMENT, SlotDevice};
use crate::wait::{self, Task};

/// The size of a chunk, which is the unit in which an image is decoded, hashed and written.
pub const CHUNK_SIZE: usize = 512 << 10;

/// An image passes through this many chunks of memory. Decoding, hashing and writing each hold one,
/// and the fourth evens out their speeds.
const CHUNKS_IN_FLIGHT: usize = 4;

/// A slot is read by this many threads, so that its device is never idle. Each has two chunks.
const READERS: usize = 3;

/// A buffer of [`CHUNK_SIZE`] bytes whose address is aligned for direct I/O.
pub struct AlignedBuffer(Vec<u8>);

impl AlignedBuffer {
    pub fn new() -> Self {
        Self(vec![0; CHUNK_SIZE + ALIGNMENT])
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % ALIGNMENT
    }
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[self.start()..][..CHUNK_SIZE]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.start();
        &mut self.0[start..][..CHUNK_SIZE]
    }
}

/// Up to [`CHUNK_SIZE`] bytes of a raw image or of a slot. When a chunk is dropped, its memory goes
/// back to the thread that has filled it.
pub struct Chunk {
    memory: AlignedBuffer,
    length: usize,
    pool: Sender<AlignedBuffer>,
}

impl Chunk {
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Calls `read` until the chunk is full or `read` returns 0. If `read` fails, the chunk keeps
    /// the bytes that came before the error.
    fn fill(&mut self, read: &mut impl FnMut(&mut [u8]) -> Result<usize>) -> Result<()> {
        while self.length < CHUNK_SIZE {
            match read(&mut self.memory[self.length..])? {
                0 => break,
                count => self.length += count,
            }
        }
        Ok(())
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.length]
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let _ = self
            .pool
            .send(AlignedBuffer(std::mem::take(&mut self.memory.0)));
    }
}

/// A sequence of chunks that another thread fills. All chunks but the last are full.
pub struct ChunkQueue {
    filled: Receiver<Result<Chunk>>,
    /// The thread that fills the chunks, unless it is a scoped one. Dropping the queue cancels it.
    _task: Option<Task>,
}

impl ChunkQueue {
    /// Returns a queue, and the job that fills its chunks by calling `read`. The job ends when
    /// `read` returns 0 or fails, or when the queue is dropped.
    fn filled_by(
        in_flight: usize,
        mut read: impl FnMut(&mut [u8]) -> Result<usize> + Send,
    ) -> (Self, impl FnOnce() + Send) {
        let (sender, receiver) = mpsc::channel();
        let job = move || {
            let (pool, returned) = mpsc::channel();
            let fresh = (0..in_flight).map(|_| AlignedBuffer::new());
            for memory in fresh.chain(returned) {
                let (length, pool) = (0, pool.clone());
                let mut chunk = Chunk {
                    memory,
                    length,
                    pool,
                };
                let filled = chunk.fill(&mut read);
                let is_last = chunk.length < CHUNK_SIZE;
                let abandoned = chunk.length > 0 && sender.send(Ok(chunk)).is_err();
                if let Err(error) = filled {
                    let _ = sender.send(Err(error));
                }
                if is_last || abandoned {
                    return;
                }
            }
        };
        let chunks = Self {
            filled: receiver,
            _task: None,
        };
        (chunks, job)
    }

    /// Returns a queue whose chunks `read` fills on a new thread. Nobody waits for that thread to
    /// end, because a read from a silent network cannot be interrupted.
    pub fn spawn(read: impl FnMut(&mut [u8]) -> Result<usize> + Send + 'static) -> Self {
        let (chunks, job) = Self::filled_by(CHUNKS_IN_FLIGHT, read);
        Self {
            _task: Some(Task::spawn(job)),
            ..chunks
        }
    }

    /// Passes the first `size` bytes of a slot to `consume`, chunk by chunk, until `consume` breaks
    /// off. Returns how many bytes it has passed.
    pub fn read_device(
        device: &SlotDevice,
        size: u64,
        step: ImageStep,
        observer: Observer,
        mut consume: impl FnMut(&[u8]) -> ControlFlow<()>,
    ) -> Result<u64> {
        let end = size.min(device.size());
        thread::scope(move |scope| {
            let mut readers = Vec::new();
            for first in 0..READERS {
                let mut offsets = ((first * CHUNK_SIZE) as u64..end).step_by(READERS * CHUNK_SIZE);
                let (chunks, job) = Self::filled_by(2, move |buffer| {
                    // A buffer that is partly filled means that the last read was short, so the
                    // device has ended.
                    let Some(offset) = offsets.next().filter(|_| buffer.len() == CHUNK_SIZE) else {
                        return Ok(0);
                    };
                    Ok((device.read_at(buffer, offset)? as u64).min(end - offset) as usize)
                });
                scope.spawn(job);
                readers.push(chunks);
            }
            let mut bytes = 0;
            loop {
                let chunks = &readers[(bytes / CHUNK_SIZE as u64) as usize % READERS];
                let fraction = Some(bytes as f64 / size as f64);
                let progress = Progress {
                    step,
                    bytes,
                    fraction,
                };
                let Some(chunk) = chunks.next(|| observer(progress))? else {
                    return Ok(bytes);
                };
                bytes += chunk.len() as u64;
                if consume(&chunk).is_break() {
                    return Ok(bytes);
                }
            }
        })
    }

    /// Returns the next chunk, or `None` after the last. It calls `tick` again and again while it
    /// waits, and fails if the calling thread's work is cancelled.
    pub fn next(&self, tick: impl FnMut()) -> Result<Option<Chunk>> {
        wait::receive(&self.filled, tick)?.transpose()
    }
}
