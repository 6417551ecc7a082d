//! Packed images: an ordinary .zst of independent frames, behind a skippable
//! frame with a label and an index. docs/packed-images.md has the format.

mod assemble;
pub mod header;
pub mod index;
mod mend;
pub mod search;

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use log::info;
use zstd::bulk::Decompressor;

use self::assemble::Assembler;
pub use self::header::Header;
use self::index::Index;
pub(super) use self::mend::Mender;
use self::search::Matches;
use super::{Observer, Progress};
use crate::fault::{Reason, fail};
use crate::release::Digest;
use crate::source::Source;
use crate::wait;

/// Where to look for blocks of the new image.
pub struct Slots {
    /// The one that is about to be written.
    pub spare: PathBuf,
    pub other: Option<PathBuf>,
}

/// How the rest of a packed image is fetched, once its header has been read.
pub(super) enum Fetch {
    /// Only the frames that the slots lack.
    Parts(Box<Assembler>),
    /// Every frame; the first is at this offset.
    Frames(Box<dyn Source>, u64),
    /// All that follows the bytes that were read, as for any other image.
    Rest(Box<dyn Source>),
}

pub(super) fn choose_fetch(
    mut source: Box<dyn Source>,
    header: Header,
    slots: &Slots,
    observer: Observer,
) -> Result<Fetch> {
    let Some((second, length)) = source.reopen_for_parts().zip(source.length()) else {
        info!("the server does not send ranges; fetching the whole file");
        return Ok(Fetch::Rest(source));
    };
    let first_frame = header.index.end.min(length);
    let read = move || {
        let index = Index::fetch(&mut *source, &header, length);
        Ok((source, index))
    };
    let (source, index) = wait::on_thread(read, || observer(Progress::WAITING))?;
    let index = match index {
        Err(error) if Reason::of(&error) == Reason::CorruptImage => {
            info!("{error:#}; fetching the whole file");
            return Ok(Fetch::Frames(source, first_frame));
        }
        index => index?,
    };

    let matches = Matches::search(index, slots, observer)?;
    let ranges = matches.ranges_to_fetch();
    let missing: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    if missing > (length - first_frame) / 10 * 9 {
        info!("the slots hold little of the image; fetching the whole file");
        return Ok(Fetch::Frames(source, first_frame));
    }
    let (missing, length, count) = (ByteSize(missing), ByteSize(length), ranges.len());
    info!("fetching {missing} of {length}, in {count} ranges; the slots hold the rest");
    let assembler = Assembler::new(matches, ranges, source, second)?;
    Ok(Fetch::Parts(Box::new(assembler)))
}

/// Fills `raw` with the frame of this `number`.
fn decompress(zstd: &mut Decompressor, number: usize, frame: &[u8], raw: &mut [u8]) -> Result<()> {
    if zstd.decompress_to_buffer(frame, raw).ok() != Some(raw.len()) {
        fail!(
            CorruptImage,
            symptom = (number, Digest::of(frame)),
            "frame {number} is not what the index says"
        );
    }
    Ok(())
}
