//! Writing a stream to a slot.

use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::Result;
use sha2::{Digest as _, Sha256};

use super::blocks::Block;
use super::pace::Pace;
use super::stream::{SizeHint, Stream};
use super::{Activity, Observer, Progress, Verified, verify};
use crate::config::Rate;
use crate::fault::{Reason, fail};
use crate::release::Digest;
use crate::slot::Device;
use crate::wait::{self, Deadline, TICK};

/// What is known of the raw image beforehand.
#[derive(Clone, Copy)]
pub struct Expected {
    pub digest: Option<Digest>,
    pub size: Option<u64>,
}

impl Expected {
    /// Refuses a declared size that the slot cannot hold.
    pub fn check_fits(self, device: &Device) -> Result<()> {
        check_capacity(self.size.unwrap_or(0), device)
    }

    /// Refuses what the stream's first bytes already show to be wrong.
    pub fn check_start(self, stream: &mut Stream, device: &Device) -> Result<()> {
        stream.check_first_block(self.digest)?;
        self.check_size(stream.size_hint(), device)
    }

    fn check_size(self, actual: SizeHint, device: &Device) -> Result<()> {
        match (actual, self.size) {
            (SizeHint::Exactly(size), Some(declared)) if size != declared => {
                let word = if size < declared {
                    "short"
                } else {
                    "too large"
                };
                fail!(
                    SizeMismatch,
                    "the image is {word}: its size is {size} bytes, not {declared}"
                )
            }
            (SizeHint::AtLeast(size), Some(declared)) if size > declared => {
                fail!(
                    SizeMismatch,
                    "the image is larger than its declared size of {declared} bytes"
                )
            }
            (SizeHint::Exactly(size) | SizeHint::AtLeast(size), _) => check_capacity(size, device),
        }
    }
}

fn check_capacity(size: u64, device: &Device) -> Result<()> {
    if size > device.size() {
        fail!(
            ImageTooLarge,
            "the image is too large: its size is at least {size} bytes, and the slot {} holds {}",
            device.path().display(),
            device.size()
        );
    }
    Ok(())
}

/// Writes the whole image, flushes it, and reads it back from the medium.
pub fn copy(
    stream: Stream,
    device: &Device,
    expected: Expected,
    limit: Option<Rate>,
    observer: Observer,
) -> Result<Verified> {
    let (digest, size) = thread::scope(|scope| {
        let (sender, blocks) = mpsc::channel::<(u64, Block)>();
        let writer = scope.spawn(move || {
            let mut blocks = blocks.into_iter();
            blocks.try_for_each(|(offset, block)| device.write_at(&block, offset))
        });
        let received = receive(stream, sender, device, expected, Pace::new(limit), observer);
        // A failed write cuts the stream short, so it is the real cause.
        let written = writer
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        written.and(received)
    })?;
    device.flush()?;
    match verify(device, digest, size, observer)? {
        Some(verified) => Ok(verified),
        None => fail!(
            ReadBackMismatch,
            "the image arrived intact, but {} reads back different bytes; the medium may be \
             failing",
            device.path().display()
        ),
    }
}

/// Hashes each block on its way to the writer, and judges the whole.
fn receive(
    mut stream: Stream,
    writer: Sender<(u64, Block)>,
    device: &Device,
    expected: Expected,
    mut pace: Pace,
    observer: Observer,
) -> Result<(Digest, u64)> {
    let mut hasher = Sha256::new();
    let mut size = 0;
    loop {
        let declared = expected.size.map(|declared| size as f64 / declared as f64);
        let progress = Progress {
            activity: Activity::Writing,
            bytes: size,
            fraction: declared.or(stream.fraction()),
        };
        let block = match stream.next(|| observer(progress)) {
            Ok(Some(block)) => block,
            Ok(None) => break,
            // A server may be gone by the time it is asked whether that was all.
            Err(error)
                if is_source_fault(&error) && expected.digest == Some(hasher.clone().into()) =>
            {
                break;
            }
            Err(error) => return Err(error),
        };
        let offset = size;
        size += block.len() as u64;
        expected.check_size(SizeHint::AtLeast(size), device)?;
        hasher.update(&*block);
        let pause = Deadline::after(pace.pause_after(block.len()));
        if writer.send((offset, block)).is_err() {
            break;
        }
        while !pause.has_passed() {
            observer(progress)?;
            wait::sleep(pause.left().min(TICK))?;
        }
    }

    expected.check_size(SizeHint::Exactly(size), device)?;
    let digest = hasher.into();
    match expected.digest {
        Some(wanted) if wanted != digest => fail!(
            ChecksumMismatch,
            "checksum mismatch: the {size} raw bytes have the SHA-256 {digest}, not {wanted}"
        ),
        _ => Ok((digest, size)),
    }
}

fn is_source_fault(error: &anyhow::Error) -> bool {
    matches!(
        Reason::of(error),
        Reason::DownloadFailed | Reason::SourceUnavailable
    )
}
