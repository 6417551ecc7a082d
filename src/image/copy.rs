//! Writes a stream to a slot, and reads the slot back.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use log::{info, warn};

use super::chunks::{AlignedBuffer, Chunk};
use super::compare::Comparer;
use super::input::is_caused_by_source;
use super::stream::SizeHint;
use super::verify::ImageHashes;
use super::writer::SlotWriter;
use super::{ExpectedImage, Observer, Progress, Stream, Verified};
use crate::config::Rate;
use crate::fault::{Reason, Symptom, fail};
use crate::release::Digest;
use crate::slot::SlotDevice;
use crate::wait::{self, CancelToken};

/// Makes the slot hold the image, flushes the slot, and reads all of the image back from the
/// medium. Fails if the image lacks the `expected` size or checksum, or if the slot reads back
/// other bytes. `limit` is the highest rate of writing.
pub fn copy(
    stream: Stream,
    device: &SlotDevice,
    expected: ExpectedImage,
    limit: Option<Rate>,
    observer: Observer,
) -> Result<Verified> {
    let size = match stream.size {
        SizeHint::Exactly(size) => Some(size),
        SizeHint::AtLeast(_) => expected.size,
    };
    let writing = &CancelToken::new();
    let mut writer = SlotWriter::new(device, limit);
    let (mut hashes, file_digest) = thread::scope(|scope| {
        let (sender, chunks) = mpsc::channel();
        let comparer = Comparer::spawn(scope, device, size.unwrap_or(device.size()));
        let writer = scope.spawn(|| writing.run(|| writer.run(chunks, comparer)));
        let received = receive(
            stream,
            sender,
            device,
            ExpectedImage { size, ..expected },
            observer,
        );
        let received = received.and_then(|(hashes, file_digest)| {
            while !writer.is_finished() {
                observer(Progress::writing(hashes.size, Some(1.0)));
                wait::sleep(Duration::from_millis(2))?;
            }
            Ok((hashes, file_digest))
        });
        if received.is_err() {
            writing.cancel();
        }
        // A failed write cuts the stream short, so it is the real cause.
        let written = writer
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        // A cancellation also cuts the stream short, and must not be taken for a wrong size.
        written.and(wait::check_cancelled()).and(received)
    })?;
    device.flush()?;
    if writer.written < hashes.size {
        let (written, size) = (ByteSize(writer.written), ByteSize(hashes.size));
        info!("wrote {written} of {size}; the rest was there already");
    }
    let mut verified = hashes.read_back(device, observer)?;
    // The digest is finished during the read-back.
    expected.check_checksum(hashes.size, hashes.digest(), file_digest)?;
    if verified.is_none() && !writer.cleared.is_empty() {
        warn!(
            "{} reads back wrong; writing the zeros that it was told to clear",
            device.name()
        );
        let zeros = AlignedBuffer::new();
        for offset in writer.cleared {
            wait::check_cancelled()?;
            observer(Progress::writing(
                offset,
                Some(offset as f64 / hashes.size as f64),
            ));
            device.write_at(&zeros, offset)?;
        }
        device.flush()?;
        verified = hashes.read_back(device, observer)?;
    }
    match verified {
        Some(verified) => Ok(verified),
        None => fail!(
            ReadBackMismatch,
            "the image arrived intact, but {} reads back different bytes; the medium may be \
             failing",
            device.name()
        ),
    }
}

/// Hashes each chunk on its way to the writer, and checks everything about the image except its
/// checksum. Returns the image's hashes, and the digest of the file that the image came in.
fn receive(
    mut stream: Stream,
    writer: Sender<Chunk>,
    device: &SlotDevice,
    expected: ExpectedImage,
    observer: Observer,
) -> Result<(ImageHashes, Option<Digest>)> {
    let mut hashes = ImageHashes::default();
    loop {
        let size = expected.size.or(stream.declared_size);
        let declared = size.map(|size| hashes.size as f64 / size as f64);
        let progress = Progress::writing(hashes.size, declared.or(stream.fraction()));
        let mut chunk = match stream.next(|| observer(progress)) {
            Ok(Some(chunk)) => chunk,
            Ok(None) => break,
            // The image is complete in spite of the error. Other bytes may follow it, or its server
            // may be gone by the time it is asked whether that was all.
            Err(error)
                if is_caused_by_source(&error) && expected.digest == Some(hashes.digest()) =>
            {
                break;
            }
            Err(error) => return Err(error),
        };
        let is_whole = hash_until_image_ends(&mut hashes, &mut chunk, &stream, expected.digest);
        let fits = expected.check_size(SizeHint::AtLeast(hashes.size), &stream, device);
        fits.map_err(|error| with_digest(error, &mut hashes))?;
        if writer.send(chunk).is_err() || is_whole {
            break;
        }
    }

    let fits = expected.check_size(SizeHint::Exactly(hashes.size), &stream, device);
    fits.map_err(|error| with_digest(error, &mut hashes))?;
    stream.check_file_digest()?;
    let file_digest = stream.compressed().1;
    if let Err(error) = stream.check_holds_filesystem(hashes.size) {
        // A wrong checksum is the better explanation, so it is reported first.
        expected.check_checksum(hashes.size, hashes.digest(), file_digest)?;
        return Err(with_digest(error, &mut hashes));
    }
    Ok((hashes, file_digest))
}

/// Adds `chunk` to the hashes, and returns whether the `wanted` image has ended inside it, at the
/// end of a compressed stream. In that case the chunk is cut off there, because what follows may be
/// another stream that is no part of the image.
fn hash_until_image_ends(
    hashes: &mut ImageHashes,
    chunk: &mut Chunk,
    stream: &Stream,
    wanted: Option<Digest>,
) -> bool {
    let (start, mut added) = (hashes.size, 0);
    for end in stream.take_stream_ends(start + chunk.len() as u64) {
        let length = end.saturating_sub(start) as usize;
        hashes.add(&chunk[added..length]);
        added = length;
        if wanted == Some(hashes.digest()) {
            chunk.truncate(length);
            return true;
        }
    }
    hashes.add(&chunk[added..]);
    false
}

/// Adds the digest of the bytes so far to the message and the symptom of `error`. Two faults of the
/// network may give the same size, but not the same digest.
fn with_digest(error: anyhow::Error, hashes: &mut ImageHashes) -> anyhow::Error {
    let digest = hashes.digest();
    let message = format!("{error} (the raw bytes so far have the SHA-256 {digest})");
    let cause = Reason::of(&error).cause(message);
    cause.with_symptom((Symptom::of(&error), digest)).into()
}
