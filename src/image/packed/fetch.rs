//! Decides which parts of a packed image are fetched.

use anyhow::Result;
use bytesize::ByteSize;
use log::info;

use super::assemble::Assembler;
use super::header::PackedHeader;
use super::index::Index;
use super::search::{Matches, SlotPaths};
use crate::fault::Reason;
use crate::image::{Observer, Progress};
use crate::source::Source;
use crate::wait;

/// How the rest of a packed image is fetched, once its header has been read.
pub enum Fetch {
    /// Only the frames that the slots lack are fetched.
    Parts(Box<Assembler>),
    /// Every frame is fetched, from this offset of the file on.
    Frames(Box<dyn Source>, u64),
    /// All that follows the bytes that were read already is fetched, as for any other image.
    Rest(Box<dyn Source>),
}

/// Fetches the index, searches the slots for its blocks, and decides how the frames are fetched.
/// All of them are fetched if the server sends no ranges, if the index is damaged, or if more than
/// nine tenths are needed anyway.
pub fn choose_fetch(
    mut source: Box<dyn Source>,
    header: PackedHeader,
    slots: &SlotPaths,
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
