//! Reads every image of a catalog, and applies every delta as a board would.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use log::info;
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use super::report::Report;
use crate::config::DownloadSettings;
use crate::image::delta::description::DeltaDescription;
use crate::image::delta::segment::{Excerpt, SegmentDecoder};
use crate::image::delta::{DeltaFile, SEGMENT};
use crate::image::packed::index::{BLOCK, FRAME};
use crate::image::{ExpectedImage, Format, ImageStep, Observer, Progress, Stream};
use crate::release::{Catalog, CatalogEntry, Digest, ImageMetadata, ListedDelta};
use crate::source::{Attempt, END};
use crate::wait;
use crate::workstation::folder::boards::describe;
use crate::workstation::folder::store::Folder;
use crate::workstation::pack::open_image;
use crate::workstation::unpack::write_sparse;

/// Checks the files, and returns the header of each of the catalog's images that has one.
///
/// Each image is read once. If deltas start from it, it is unpacked into a temporary file, and they
/// are applied to that.
pub fn check(
    folder: &Folder,
    catalog: &Catalog,
    settings: &DownloadSettings,
    observer: Observer,
    report: &mut Report,
) -> Result<Vec<Option<ImageMetadata>>> {
    let (mut reader, mut headers) = (
        Reader {
            folder,
            settings,
            observer,
            report,
        },
        Vec::new(),
    );
    let mut deltas = Vec::new();
    for image in &catalog.images {
        deltas.extend(image.deltas.iter().flatten().map(|delta| (image, delta)));
    }
    for image in &catalog.images {
        let name = describe(&image.version, &image.compatible);
        info!("checking {name}");
        let starts_here =
            |(target, delta): &mut (&CatalogEntry, &ListedDelta)| match delta.from_checksum {
                Some(checksum) => checksum == image.checksum,
                None => (&delta.from, &target.compatible) == (&image.version, &image.compatible),
            };
        let from_here = Vec::from_iter(deltas.extract_if(.., starts_here));
        let raw = (!from_here.is_empty()).then(tempfile::tempfile).transpose();
        let (raw, mut header) = (raw.context("cannot make a temporary file")?, None);
        let checked = reader.check_image(image, raw.as_ref(), &mut header);
        let raw = raw.filter(|_| checked.is_ok());
        reader.note(checked, &format!("{name}, {}", image.url))?;
        reader.check_deltas(&from_here, raw.as_ref())?;
        headers.push(header);
    }
    // These deltas start from images that have been pruned.
    reader.check_deltas(&deltas, None)?;
    Ok(headers)
}

/// What reading the folder's files needs, and where their faults go.
struct Reader<'a, 'b> {
    folder: &'a Folder,
    settings: &'a DownloadSettings,
    observer: Observer<'b>,
    report: &'a mut Report,
}

impl Reader<'_, '_> {
    /// Reports the fault of the file with this `name`, if it has one. Fails after a signal.
    fn note(&mut self, checked: Result<()>, name: &str) -> Result<()> {
        wait::check_cancelled()?;
        if let Err(error) = checked {
            self.report.fail(format!("{name}: {error:#}"));
        }
        Ok(())
    }

    /// Compares an image's header, its index and its bytes with its entry. It stores the metadata
    /// in `header`, and the raw bytes in `raw` if that is given.
    fn check_image(
        &mut self,
        image: &CatalogEntry,
        raw: Option<&File>,
        header: &mut Option<ImageMetadata>,
    ) -> Result<()> {
        let mut opened = open_image(
            &self.folder.locate(&image.url)?,
            Format::Detected,
            self.settings,
        )?;
        *header = opened.metadata().cloned();
        ensure!(
            header.is_some() || !opened.is_meant_as_packed(),
            "its header is damaged"
        );
        ensure!(
            header.is_some() || image.deltas.is_empty(),
            "it is not packed, so no board uses its deltas"
        );
        let index = opened.read_index().context("it is cut short or damaged")?;
        let mut stream = Stream::new(opened, None, self.observer)?;
        let expected = ExpectedImage {
            digest: Some(image.checksum),
            size: image.size,
        };
        expected.check_start(&mut stream, None)?;
        stream.check_table_of_parts(self.observer)?;
        let (mut offset, mut fits_index) = (0, true);
        let (digest, size) = stream.measure(ImageStep::Verifying, self.observer, |chunk| {
            for (number, frame) in (offset as usize / FRAME..).zip(chunk.chunks(FRAME)) {
                fits_index &= index
                    .as_ref()
                    .is_none_or(|it| number < it.frames.len() && it.frame_matches(number, frame));
            }
            let stored = raw.map_or(Ok(()), |raw| write_sparse(raw, chunk, offset));
            offset += chunk.len() as u64;
            stored.context("there is no room to unpack it; name another folder in TMPDIR")
        })?;
        ensure!(
            digest == image.checksum,
            "its SHA-256 is {digest}, and its checksum in the catalog is {}",
            image.checksum
        );
        ensure!(
            image.size.is_none_or(|it| it == size),
            "it has {size} bytes, which is not its size in the catalog"
        );
        ensure!(fits_index, "its index is damaged");
        if let Some(header) = header {
            let is_for_board = header.compatible.is_none() || header.compatible == image.compatible;
            ensure!(
                header.version == image.version && is_for_board,
                "its header says that it is {}",
                describe(&header.version, &header.compatible)
            );
            ensure!(
                (header.digest, header.size) == (digest, size),
                "its header is damaged"
            );
        }
        Ok(())
    }

    fn check_deltas(
        &mut self,
        deltas: &[(&CatalogEntry, &ListedDelta)],
        old: Option<&File>,
    ) -> Result<()> {
        for (image, delta) in deltas {
            let checked = self.check_delta(image, delta, old);
            let name = describe(&image.version, &image.compatible);
            self.note(
                checked,
                &format!("the delta from {} to {name}, {}", delta.from, delta.url),
            )?;
        }
        Ok(())
    }

    /// Applies a delta to the `old` image, and compares the result with `image`. Without the old
    /// image, this can only check that each segment decodes.
    fn check_delta(
        &mut self,
        image: &CatalogEntry,
        delta: &ListedDelta,
        old: Option<&File>,
    ) -> Result<()> {
        let mut source = self
            .folder
            .locate(&delta.url)?
            .open(self.settings, Attempt::default())?;
        let DeltaFile {
            header,
            segments,
            description,
        } = DeltaFile::read(&mut *source)?;
        ensure!(header.digest == image.checksum, "it makes another image");
        ensure!(
            description.is_none_or(|it| is_true(&it, image, delta)),
            "its description is damaged"
        );
        let mut gather = |excerpts: &mut [Excerpt], new: &mut [u8]| {
            for (old, excerpt) in old
                .iter()
                .flat_map(|old| excerpts.iter().map(move |it| (old, it)))
            {
                read_or_zeros(
                    old,
                    excerpt.from,
                    &mut new[excerpt.to as usize..][..excerpt.length as usize],
                );
            }
        };
        if old.is_some() {
            for sample in &header.samples {
                let mut block = [0; BLOCK];
                gather(
                    &mut [Excerpt {
                        from: u64::from(sample.block) * BLOCK as u64,
                        to: 0,
                        length: BLOCK as u32,
                    }],
                    &mut block,
                );
                ensure!(
                    xxh3_64(&block) == sample.hash,
                    "it is damaged, or was not made from {}",
                    delta.from
                );
            }
        }
        let (mut decoder, mut buffer, mut sha256) =
            (SegmentDecoder::new()?, vec![0; SEGMENT], Sha256::new());
        let mut rest = header.table.end..END;
        for segment in &segments {
            wait::check_cancelled()?;
            let (start, built) = (segment.raw_range.start, &mut buffer[..segment.raw_length()]);
            (self.observer)(Progress {
                step: ImageStep::Packing("applying a delta"),
                bytes: start,
                fraction: Some(start as f64 / header.size as f64),
            });
            let mut encoded = vec![0; (segment.file_range.end - segment.file_range.start) as usize];
            source.fill(&mut rest, &mut encoded)?;
            let is_decoded = decoder
                .decode(&encoded, start, built, &mut gather)
                .is_some();
            ensure!(
                is_decoded && (old.is_none() || segment.matches(built)),
                "it is damaged: it makes wrong bytes from byte {start} on"
            );
            sha256.update(built);
        }
        ensure!(
            old.is_none() || Digest::from(sha256) == image.checksum,
            "it makes wrong bytes"
        );
        Ok(())
    }
}

/// Whether a delta's `description` agrees with the catalog, and has a signature by each of its keys.
fn is_true(description: &DeltaDescription, image: &CatalogEntry, delta: &ListedDelta) -> bool {
    let described = &description.image;
    let signatures = described.signatures.iter();
    let verified = signatures.filter_map(|it| described.signer_of(it, &described.signers));
    (&described.version, described.digest) == (&image.version, image.checksum)
        && delta
            .from_checksum
            .is_none_or(|it| it == description.from_digest)
        && verified.count() == described.signers.len()
}

/// Fills `buffer` from the sparse `file`, whose last zeros have not been written.
fn read_or_zeros(file: &File, offset: u64, buffer: &mut [u8]) {
    let count = file.read_at(buffer, offset).unwrap_or(0);
    buffer[count..].fill(0);
}
