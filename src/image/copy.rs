//! Writing a stream to a slot.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use log::info;

use super::blocks::Block;
use super::compare::Comparer;
use super::decode::SizeHint;
use super::verify::Sums;
use super::{Observer, Progress, Stream, Verified, writer};
use crate::config::Rate;
use crate::fault::{Reason, fail};
use crate::host::pace::Pace;
use crate::release::{Digest, Label};
use crate::slot::Device;
use crate::wait;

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

    /// Refuses a packed image that says it is another.
    pub fn check_label(self, label: &Label, device: &Device) -> Result<()> {
        self.check_digest(label)?;
        self.check_size(SizeHint::Exactly(label.size), device)
    }

    pub fn check_digest(self, label: &Label) -> Result<()> {
        if let Some(wanted) = self.digest.filter(|&wanted| wanted != label.digest) {
            let Label {
                version, digest, ..
            } = label;
            fail!(
                ChecksumMismatch,
                "checksum mismatch: the file says that it is {version} with the SHA-256 {digest}, not {wanted}"
            );
        }
        Ok(())
    }

    /// Refuses what the stream's first bytes already show to be wrong.
    pub fn check_start(self, stream: &mut Stream, device: &Device) -> Result<()> {
        stream.check_first_block(self.digest)?;
        self.check_size(stream.size, device)
    }

    /// As much of that as needs no slot.
    pub fn check_declared(self, stream: &Stream) -> Result<()> {
        self.compare_size(stream.size).map(drop)
    }

    fn check_size(self, actual: SizeHint, device: &Device) -> Result<()> {
        check_capacity(self.compare_size(actual)?, device)
    }

    /// Returns the least size.
    fn compare_size(self, actual: SizeHint) -> Result<u64> {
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
            (SizeHint::Exactly(size) | SizeHint::AtLeast(size), _) => Ok(size),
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

/// Makes the slot hold the image, flushes it, and reads all of the image back
/// from the medium.
pub fn copy(
    stream: Stream,
    device: &Device,
    expected: Expected,
    limit: Option<Rate>,
    observer: Observer,
) -> Result<Verified> {
    let size = match stream.size {
        SizeHint::Exactly(size) => Some(size),
        SizeHint::AtLeast(_) => expected.size,
    };
    let stop = &AtomicBool::new(false);
    let (written, sums) = thread::scope(|scope| {
        let (sender, blocks) = mpsc::channel();
        let comparer = Comparer::spawn(scope, device, size.unwrap_or(device.size()));
        let writer =
            scope.spawn(|| writer::write(blocks, device, comparer, Pace::new(limit), stop));
        let received = receive(
            stream,
            sender,
            device,
            Expected { size, ..expected },
            observer,
        );
        let received = received.and_then(|sums| {
            while !writer.is_finished() {
                observer(Progress::writing(sums.size, Some(1.0)))?;
                wait::sleep(Duration::from_millis(2))?;
            }
            Ok(sums)
        });
        stop.store(received.is_err(), Relaxed);
        // A failed write cuts the stream short, so it is the real cause.
        let written = writer
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        anyhow::Ok((written?, received?))
    })?;
    device.flush()?;
    if written < sums.size {
        let (written, size) = (ByteSize(written), ByteSize(sums.size));
        info!("wrote {written} of {size}; the rest was there already");
    }
    match sums.read_back(device, observer)? {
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
    writer: Sender<Block>,
    device: &Device,
    expected: Expected,
    observer: Observer,
) -> Result<Sums> {
    let mut sums = Sums::default();
    loop {
        let declared = expected.size.map(|size| sums.size as f64 / size as f64);
        let progress = Progress::writing(sums.size, declared.or(stream.fraction()));
        let block = match stream.next(|| observer(progress)) {
            Ok(Some(block)) => block,
            Ok(None) => break,
            // A server may be gone by the time it is asked whether that was all.
            Err(error) if is_source_fault(&error) && expected.digest == Some(sums.digest()) => {
                break;
            }
            Err(error) => return Err(error),
        };
        sums.add(&block);
        expected.check_size(SizeHint::AtLeast(sums.size), device)?;
        if writer.send(block).is_err() {
            break;
        }
    }

    let (size, digest) = (sums.size, sums.digest());
    expected.check_size(SizeHint::Exactly(size), device)?;
    match expected.digest {
        Some(wanted) if wanted != digest => fail!(
            ChecksumMismatch,
            "checksum mismatch: the {size} raw bytes have the SHA-256 {digest}, not {wanted}"
        ),
        _ => Ok(sums),
    }
}

fn is_source_fault(error: &anyhow::Error) -> bool {
    matches!(
        Reason::of(error),
        Reason::DownloadFailed | Reason::SourceUnavailable
    )
}
