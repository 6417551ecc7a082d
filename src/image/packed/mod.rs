//! Packed images: an ordinary .zst of independent frames, behind a skippable
//! frame with a label and an index. docs/packed-images.md has the format.

mod assemble;
mod header;
pub mod index;
mod pack;
pub mod search;

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use log::info;

use self::assemble::Assembler;
pub use self::header::Header;
use self::index::Index;
pub use self::pack::Packer;
use self::search::Finds;
use super::download::Download;
use super::source::{Input, Source};
use super::{Observer, Progress};
use crate::fault::Reason;
use crate::wait;

/// Where to look for blocks of the new image.
pub struct Slots {
    /// The one that is about to be written.
    pub spare: PathBuf,
    pub other: Option<PathBuf>,
}

pub(super) enum Way {
    Parts(Box<Assembler>),
    Whole(Source),
}

/// `head` is what has been read of `download`.
pub(super) fn choose_way(
    mut download: Download,
    head: Vec<u8>,
    header: &Header,
    slots: &Slots,
    observer: Observer,
) -> Result<Way> {
    let whole = |download, head, why: &str| {
        info!("{why}; fetching the whole file");
        Ok(Way::Whole(Input::Web(Box::new(download)).into_source(head)))
    };
    let Some(length) = download.length_if_ranged() else {
        return whole(download, head, "the server does not send ranges");
    };
    let (place, size) = (header.index.clone(), header.label.size);
    let read = move || {
        download.select(place.start, Some(place.end));
        let index = Index::read(&mut |bytes| download.read_exact(bytes), place, size, length);
        Ok((download, index))
    };
    let (mut download, index) = wait::on_thread(read, || observer(Progress::WAITING))?;
    download.select(header.index.end.min(length), None);
    let index = match index {
        Err(error) if Reason::of(&error) == Reason::CorruptImage => {
            return whole(download, Vec::new(), &format!("{error:#}"));
        }
        index => index?,
    };

    let finds = Finds::search(index, slots, observer)?;
    let ranges = finds.ranges_to_fetch();
    let missing: u64 = ranges.iter().map(|range| range.end - range.start).sum();
    if missing > (length - header.index.end) / 10 * 9 {
        return whole(download, Vec::new(), "the slots hold little of the image");
    }
    let (missing, length, count) = (ByteSize(missing), ByteSize(length), ranges.len());
    info!("fetching {missing} of {length}, in {count} ranges; the slots hold the rest");
    Ok(Way::Parts(Box::new(Assembler::new(
        finds, ranges, download,
    )?)))
}
