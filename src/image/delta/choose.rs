//! Which of an image's deltas fits the running slot, and which of its segments
//! are still needed.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use log::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::SEGMENT;
use super::gather::Gatherer;
use super::table::{Header, Segment};
use crate::fault::{Reason, fail};
use crate::image::packed::Slots;
use crate::image::packed::index::BLOCK;
use crate::image::{Activity, Observer, Opened, Progress};
use crate::release::{ImageLabel, Version};
use crate::slot::Device;
use crate::source::{Location, Source};
use crate::wait;

/// Each costs a request.
const MOST_TRIED: usize = 16;

/// Where the spare slot has lacked this many segments in a row, only one in as many is looked for.
const PROBE_INTERVAL: usize = 8;

/// A delta that the catalog lists.
#[derive(Clone, PartialEq)]
pub struct Offer {
    pub from: Version,
    pub source: Location,
    /// The catalog says that it is from the running image. The slot's bytes decide.
    pub is_likely: bool,
}

/// Each is one, or says why the catalog's item is none.
pub type Offers = Vec<Result<Offer, String>>;

/// One that fits.
pub struct Delta {
    pub(super) source: Box<dyn Source>,
    pub(super) segments: Vec<Segment>,
    pub(super) old: Device,
    pub(super) spare: Device,
}

struct Candidate<'a> {
    offer: &'a Offer,
    source: Box<dyn Source>,
    segments: Vec<Segment>,
    length: u64,
    /// The bytes that it and its repairs are expected to take.
    cost: u64,
}

/// Returns the delta that fits best. It fails only if it is cancelled: whatever else goes wrong
/// means that no delta fits.
pub fn choose(
    offers: &Offers,
    image: &Opened,
    slots: &Slots,
    observer: Observer,
) -> Result<Option<Delta>> {
    if offers.is_empty() || !image.location.is_remote() {
        return Ok(None);
    }
    let chosen = best(offers, image, slots, observer);
    wait::check_cancelled()?;
    Ok(chosen
        .inspect_err(|error| info!("using no delta: {error:#}"))
        .ok())
}

fn best(offers: &Offers, image: &Opened, slots: &Slots, observer: Observer) -> Result<Delta> {
    let label = image.label().context("the image is not packed")?;
    let old = Device::open(slots.other.as_ref().context("there is no other slot")?)?;
    let mut ordered = Vec::new();
    for offer in offers {
        match offer {
            Ok(offer) if offer.is_likely => ordered.insert(0, offer),
            Ok(offer) => ordered.push(offer),
            Err(flaw) => warn!("skipping a delta: {flaw}"),
        }
    }
    let mut best: Option<Candidate> = None;
    // Each of these servers has been waited for once.
    let mut down = Vec::new();
    for offer in ordered.into_iter().take(MOST_TRIED) {
        if down.contains(&offer.source.origin()) {
            continue;
        }
        match try_on(offer, image, label, &old, observer) {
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
    let best = best.context("none can be used")?;

    let (from, length, mut segments) = (&best.offer.from, best.length, best.segments);
    let spare = Device::open(&slots.spare)?;
    search(&spare, &mut segments, observer)?;
    let delta = Delta {
        source: best.source,
        segments,
        old,
        spare,
    };
    let needed: u64 = delta.needed().map(|it| it.place.end - it.place.start).sum();
    let (needed, length) = (ByteSize(needed), ByteSize(length));
    info!("using the delta from {from}: fetching {needed} of its {length}");
    Ok(delta)
}

/// Whether a delta of this cost is worth trying, for a packed image of the length `whole`.
pub fn pays(cost: u64, whole: u64) -> bool {
    cost < whole / 10 * 9
}

/// A delta fits if the `old` slot has three quarters of its samples.
fn try_on<'a>(
    offer: &'a Offer,
    image: &Opened,
    label: &ImageLabel,
    old: &Device,
    observer: Observer,
) -> Result<Candidate<'a>> {
    let (open, size, label) = (
        image.opener_for(offer.source.clone()),
        label.size,
        label.clone(),
    );
    let read = move || {
        let (mut source, mut rest) = (open()?, 0..Header::LONGEST);
        let header = Header::read(&mut |bytes| source.fill(&mut rest, bytes), &label);
        // A file that is too short says nothing against its server.
        match header {
            Err(error) if source.length() == Some(rest.start) => fail!(CorruptImage, "{error}"),
            header => Ok((source, header?)),
        }
    };
    let (mut source, header) = wait::on_thread(read, || observer(Progress::WAITING))?;
    let length = source.length().context("its server gives no length")?;

    let (mut gatherer, mut differing) = (Gatherer::new(), 0);
    for sample in &header.samples {
        let mut block = [0; BLOCK];
        gatherer.read(old, u64::from(sample.block) * BLOCK as u64, &mut block);
        differing += u64::from(xxh3_64(&block) != sample.hash);
    }
    let count = header.samples.len() as u64;
    ensure!(count > 0, "it takes nothing from that image");
    ensure!(
        differing * 4 <= count,
        "{differing} of its {count} samples differ in the running slot"
    );
    let whole = image.source.length().unwrap_or(u64::MAX);
    let cost = length.saturating_add(whole / count * differing);
    ensure!(pays(cost, whole), "it would save too little");

    ensure!(header.table.end <= length, "it ends within its table");
    let read = move || {
        let mut rest = header.table.clone();
        let segments = header.segments(&mut |bytes| source.fill(&mut rest, bytes), size, length)?;
        Ok((source, segments))
    };
    let (source, segments) = wait::on_thread(read, || observer(Progress::WAITING))?;
    Ok(Candidate {
        offer,
        source,
        segments,
        length,
        cost,
    })
}

/// Finds what an install that was cut has written, or what is left of an earlier trial.
fn search(spare: &Device, segments: &mut [Segment], observer: Observer) -> Result<()> {
    let (mut gatherer, mut bytes, mut missing) = (Gatherer::new(), vec![0; SEGMENT], 0);
    // Zeros cost nothing to fetch.
    for segment in segments.iter_mut().filter(|it| !it.place.is_empty()) {
        wait::check_cancelled()?;
        observer(Progress {
            activity: Activity::SEARCHING,
            bytes: segment.raw.start,
            fraction: None,
        });
        if missing < PROBE_INTERVAL || missing % PROBE_INTERVAL == 0 {
            let bytes = &mut bytes[..segment.raw_length()];
            gatherer.read(spare, segment.raw.start, bytes);
            segment.is_in_spare = segment.is(bytes);
        }
        missing = if segment.is_in_spare { 0 } else { missing + 1 };
    }
    Ok(())
}

impl Delta {
    pub(super) fn needed(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| !segment.is_in_spare)
    }
}
