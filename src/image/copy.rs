//! Writing a stream to a slot.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use log::{info, warn};

use super::blocks::{Aligned, Block};
use super::compare::Comparer;
use super::stream::SizeHint;
use super::verify::Sums;
use super::writer::Writer;
use super::{Expected, Observer, Progress, Stream, Verified};
use crate::config::Rate;
use crate::fault::{Reason, Symptom, fail};
use crate::release::Digest;
use crate::slot::Device;
use crate::wait::{self, CancelToken};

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
    let writing = &CancelToken::new();
    let mut writer = Writer::new(device, limit);
    let (mut sums, file_digest) = thread::scope(|scope| {
        let (sender, blocks) = mpsc::channel();
        let comparer = Comparer::spawn(scope, device, size.unwrap_or(device.size()));
        let writer = scope.spawn(|| writing.run(|| writer.run(blocks, comparer)));
        let received = receive(
            stream,
            sender,
            device,
            Expected { size, ..expected },
            observer,
        );
        let received = received.and_then(|(sums, file_digest)| {
            while !writer.is_finished() {
                observer(Progress::writing(sums.size, Some(1.0)));
                wait::sleep(Duration::from_millis(2))?;
            }
            Ok((sums, file_digest))
        });
        if received.is_err() {
            writing.cancel();
        }
        // A failed write cuts the stream short, so it is the real cause.
        let written = writer
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        written.and(received)
    })?;
    device.flush()?;
    if writer.written < sums.size {
        let (written, size) = (ByteSize(writer.written), ByteSize(sums.size));
        info!("wrote {written} of {size}; the rest was there already");
    }
    let mut verified = sums.read_back(device, observer)?;
    // The digest is finished during the read-back.
    expected.check_checksum(sums.size, sums.digest(), file_digest)?;
    if verified.is_none() && !writer.cleared.is_empty() {
        warn!(
            "{} reads back wrong; writing the zeros that it was told to clear",
            device.path().display()
        );
        let zeros = Aligned::new();
        for offset in writer.cleared {
            wait::check_cancelled()?;
            observer(Progress::writing(
                offset,
                Some(offset as f64 / sums.size as f64),
            ));
            device.write_at(&zeros, offset)?;
        }
        device.flush()?;
        verified = sums.read_back(device, observer)?;
    }
    match verified {
        Some(verified) => Ok(verified),
        None => fail!(
            ReadBackMismatch,
            "the image arrived intact, but {} reads back different bytes; the medium may be \
             failing",
            device.path().display()
        ),
    }
}

/// Hashes each block on its way to the writer, and checks all of the image but its checksum.
/// Returns its sums, and the digest of the file that it came in.
fn receive(
    mut stream: Stream,
    writer: Sender<Block>,
    device: &Device,
    expected: Expected,
    observer: Observer,
) -> Result<(Sums, Option<Digest>)> {
    let mut sums = Sums::default();
    loop {
        let declared = expected.size.map(|size| sums.size as f64 / size as f64);
        let progress = Progress::writing(sums.size, declared.or(stream.fraction()));
        let mut block = match stream.next(|| observer(progress)) {
            Ok(Some(block)) => block,
            Ok(None) => break,
            // Other bytes may follow the image, or its server be gone by the time it is
            // asked whether that was all.
            Err(error) if is_of_source(&error) && expected.digest == Some(sums.digest()) => break,
            Err(error) => return Err(error),
        };
        let is_whole = add_up_to_match(&mut sums, &mut block, &stream, expected.digest);
        let fits = expected.check_size(SizeHint::AtLeast(sums.size), &stream, device);
        fits.map_err(|error| with_digest(error, &mut sums))?;
        if writer.send(block).is_err() || is_whole {
            break;
        }
    }

    let fits = expected.check_size(SizeHint::Exactly(sums.size), &stream, device);
    fits.map_err(|error| with_digest(error, &mut sums))?;
    stream.check_file_digest()?;
    let file_digest = stream.compressed().1;
    if let Err(error) = stream.check_holds_filesystem(sums.size) {
        // A wrong checksum is the better explanation, so it is reported first.
        expected.check_checksum(sums.size, sums.digest(), file_digest)?;
        return Err(with_digest(error, &mut sums));
    }
    Ok((sums, file_digest))
}

/// If a compressed stream ends before the block does, and the `wanted` image with it, this
/// cuts the block there and returns true: what follows may be a stream too.
fn add_up_to_match(
    sums: &mut Sums,
    block: &mut Block,
    stream: &Stream,
    wanted: Option<Digest>,
) -> bool {
    let (start, mut added) = (sums.size, 0);
    for end in stream.take_ends(start + block.len() as u64) {
        let length = end.saturating_sub(start) as usize;
        sums.add(&block[added..length]);
        added = length;
        if wanted == Some(sums.digest()) {
            block.truncate(length);
            return true;
        }
    }
    sums.add(&block[added..]);
    false
}

/// Two faults of the network may give the same size, but not the same digest.
fn with_digest(error: anyhow::Error, sums: &mut Sums) -> anyhow::Error {
    let digest = sums.digest();
    let message = format!("{error} (the raw bytes so far have the SHA-256 {digest})");
    let cause = Reason::of(&error).cause(message);
    cause.with_symptom((Symptom::of(&error), digest)).into()
}

/// Whether the error lies with the source, and not with the slot or a cancellation.
pub fn is_of_source(error: &anyhow::Error) -> bool {
    use Reason::*;
    matches!(
        Reason::of(error),
        ChecksumMismatch
            | ClockWrong
            | CorruptImage
            | DownloadFailed
            | InvalidConfig
            | SourceUnavailable
            | UnsupportedImage
    )
}
