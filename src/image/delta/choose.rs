//! Chooses the delta that best fits the running slot, and finds out which of its segments are still
//! needed.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use log::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::SEGMENT;
use super::gather::Gatherer;
use super::table::{DeltaHeader, Segment};
use crate::fault::{Reason, fail};
use crate::image::packed::SlotPaths;
use crate::image::packed::index::BLOCK;
use crate::image::{ImageStep, Observer, OpenedImage, Progress};
use crate::release::{CatalogEntry, Digest, ImageMetadata, ListedDelta, Version};
use crate::slot::SlotDevice;
use crate::source::{Location, Source};
use crate::wait;

/// At most this many deltas are tried, because each costs a request.
pub const MOST_TRIED: usize = 16;

/// Once the spare slot has lacked this many segments in a row, only one segment in this many is
/// looked for.
const PROBE_INTERVAL: usize = 8;

/// A delta that the catalog lists.
#[derive(Clone, PartialEq)]
pub struct DeltaOffer {
    /// The version of the image that the delta was made from.
    pub from: Version,
    pub source: Location,
    /// Whether the catalog says that the delta was made from the running image. Such a delta is
    /// tried first, but only the slot's bytes decide whether it fits.
    pub is_likely: bool,
}

impl DeltaOffer {
    /// Returns the deltas that `image` lists, for a board that runs the image with this `version`
    /// and `digest`. `locate` says what a URL of the catalog names.
    pub fn all_of(
        image: &CatalogEntry,
        locate: &dyn Fn(&str) -> Result<Location>,
        version: Option<&Version>,
        digest: Option<Digest>,
    ) -> DeltaOffers {
        let offer = |delta: &Result<ListedDelta, String>| {
            let delta = delta.as_ref()?;
            Ok(Self {
                from: delta.from.clone(),
                source: locate(&delta.url).map_err(|error| format!("{error:#}"))?,
                is_likely: match digest.zip(delta.from_checksum) {
                    Some((running, its)) => running == its,
                    None => version == Some(&delta.from),
                },
            })
        };
        image.deltas.iter().map(offer).collect()
    }
}

/// The deltas that the catalog lists for one image. An item that cannot be used is a message that
/// says why.
pub type DeltaOffers = Vec<Result<DeltaOffer, String>>;

/// A delta that fits the running slot, with all that is needed to apply it.
pub struct Delta {
    pub(super) source: Box<dyn Source>,
    pub(super) segments: Vec<Segment>,
    /// The slot that holds the image which the delta was made from.
    pub(super) old: SlotDevice,
    pub(super) spare: SlotDevice,
}

/// A delta that fits the running slot, and may yet be chosen.
struct FittingDelta<'a> {
    offer: &'a DeltaOffer,
    source: Box<dyn Source>,
    segments: Vec<Segment>,
    /// The length of the delta's file, in bytes.
    length: u64,
    /// How many bytes the delta and its repairs are expected to fetch.
    cost: u64,
}

/// Returns the delta that fits best, or `None` if none fits. This fails only if it is cancelled.
/// Any other error is logged, and means that no delta is used.
pub fn choose(
    offers: &DeltaOffers,
    image: &OpenedImage,
    slots: &SlotPaths,
    observer: Observer,
) -> Result<Option<Delta>> {
    if offers.is_empty() {
        return Ok(None);
    }
    let chosen = find_best(offers, image, slots, observer);
    wait::check_cancelled()?;
    Ok(chosen
        .inspect_err(|error| info!("using no delta: {error:#}"))
        .ok())
}

/// Tries the likely deltas first, and then the others. It stops once the cheapest delta so far is a
/// likely one, and fails if no delta fits.
fn find_best(
    offers: &DeltaOffers,
    image: &OpenedImage,
    slots: &SlotPaths,
    observer: Observer,
) -> Result<Delta> {
    let metadata = image.metadata().context("the image is not packed")?;
    let old = SlotDevice::open(
        slots
            .other
            .as_ref()
            .context("there is no other slot to apply one to")?,
    )?;
    let mut ordered = Vec::new();
    for offer in offers {
        match offer {
            Ok(offer) if offer.is_likely => ordered.insert(0, offer),
            Ok(offer) => ordered.push(offer),
            Err(problem) => warn!("skipping a delta: {problem}"),
        }
    }
    let mut best: Option<FittingDelta> = None;
    // These servers are down. Each has been waited for once, and its other deltas are skipped.
    let mut down = Vec::new();
    for offer in ordered.into_iter().take(MOST_TRIED) {
        if down.contains(&offer.source.origin()) {
            continue;
        }
        match check_fit(offer, image, metadata, &old, observer) {
            Ok(it) if best.as_ref().is_none_or(|best| it.cost < best.cost) => best = Some(it),
            Ok(_) => {}
            Err(error) => {
                wait::check_cancelled()?;
                warn!("skipping the delta from {}: {error:#}", offer.from);
                if Reason::of(&error).is_transient() {
                    down.push(offer.source.origin());
                }
            }
        }
        if best.as_ref().is_some_and(|best| best.offer.is_likely) {
            break;
        }
    }
    let best = best.context("none of the deltas in the catalog can be used")?;

    let (from, length, mut segments) = (&best.offer.from, best.length, best.segments);
    let spare = SlotDevice::open(&slots.spare)?;
    mark_segments_in_spare(&spare, &mut segments, observer)?;
    let delta = Delta {
        source: best.source,
        segments,
        old,
        spare,
    };
    let needed: u64 = delta
        .needed()
        .map(|it| it.file_range.end - it.file_range.start)
        .sum();
    let (needed, length) = (ByteSize(needed), ByteSize(length));
    info!("using the delta from {from}: fetching {needed} of its {length}");
    Ok(delta)
}

/// Whether a delta that fetches `cost` bytes saves over a tenth of a packed image of the length
/// `whole`.
pub fn saves_enough(cost: u64, whole: u64) -> bool {
    cost < whole / 10 * 9
}

/// Reads a delta's header and table, and fails unless the delta fits. It fits if the `old` slot has
/// three quarters of its samples, and if it saves enough.
fn check_fit<'a>(
    offer: &'a DeltaOffer,
    image: &OpenedImage,
    metadata: &ImageMetadata,
    old: &SlotDevice,
    observer: Observer,
) -> Result<FittingDelta<'a>> {
    let open = image.opener_for(offer.source.clone());
    let read = move || {
        let (mut source, mut rest) = (open()?, 0..DeltaHeader::LONGEST);
        let header = DeltaHeader::read(&mut |bytes| source.fill(&mut rest, bytes));
        // A file that is too short is corrupt. That error must not count as a server that is down.
        match header {
            Err(error) if source.length() == Some(rest.start) => fail!(CorruptImage, "{error}"),
            header => Ok((source, header?)),
        }
    };
    let (mut source, header) = wait::on_thread(read, || observer(Progress::WAITING))?;
    header.check_makes(metadata)?;
    let length = source
        .length()
        .context("its server does not say how long it is")?;

    let (mut gatherer, mut differing) = (Gatherer::new(), 0);
    for sample in &header.samples {
        let mut block = [0; BLOCK];
        gatherer.read(old, u64::from(sample.block) * BLOCK as u64, &mut block);
        differing += u64::from(xxh3_64(&block) != sample.hash);
    }
    let count = header.samples.len() as u64;
    ensure!(
        count > 0,
        "it has no samples, so `slotup pack` has found it useless"
    );
    ensure!(
        differing * 4 <= count,
        "{differing} of its {count} samples differ in the running slot"
    );
    let whole = image.source.length().unwrap_or(u64::MAX);
    let cost = length.saturating_add(whole / count * differing);
    ensure!(
        saves_enough(cost, whole),
        "it would save too little of the download"
    );

    let read = move || {
        let mut rest = header.table.clone();
        let segments = header.segments(&mut |bytes| source.fill(&mut rest, bytes), length)?;
        Ok((source, segments))
    };
    let (source, segments) = wait::on_thread(read, || observer(Progress::WAITING))?;
    Ok(FittingDelta {
        offer,
        source,
        segments,
        length,
        cost,
    })
}

/// Marks the segments that the spare slot holds already. An interrupted install may have written
/// them, or they may be left from an earlier trial.
fn mark_segments_in_spare(
    spare: &SlotDevice,
    segments: &mut [Segment],
    observer: Observer,
) -> Result<()> {
    let (mut gatherer, mut bytes, mut missing) = (Gatherer::new(), vec![0; SEGMENT], 0);
    // A segment of zeros takes no bytes in the delta, so it is not worth looking for.
    for segment in segments.iter_mut().filter(|it| !it.file_range.is_empty()) {
        wait::check_cancelled()?;
        observer(Progress {
            step: ImageStep::Searching,
            bytes: segment.raw_range.start,
            fraction: None,
        });
        if missing < PROBE_INTERVAL || missing % PROBE_INTERVAL == 0 {
            let bytes = &mut bytes[..segment.raw_length()];
            gatherer.read(spare, segment.raw_range.start, bytes);
            segment.is_in_spare = segment.matches(bytes);
        }
        missing = if segment.is_in_spare { 0 } else { missing + 1 };
    }
    Ok(())
}

impl Delta {
    /// Returns the segments that have to be fetched, because the spare slot lacks them.
    pub(super) fn needed(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| !segment.is_in_spare)
    }
}
