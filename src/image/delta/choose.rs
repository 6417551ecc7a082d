//! Which of an image's deltas fits the running slot, and which of its segments
//! are still needed.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use log::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::SEGMENT;
use super::gather::Gatherer;
use super::table::{Header, Segment};
use crate::image::packed::Slots;
use crate::image::packed::index::BLOCK;
use crate::image::{Activity, Observer, Opened, Progress};
use crate::release::{Label, Version};
use crate::slot::Device;
use crate::source::{Location, Source};
use crate::wait;

/// Each costs a request.
const MOST_TRIED: usize = 16;

/// The search of the spare slot ends when it has lacked this many segments.
const MOST_MISSING: usize = 16;

/// A delta that the catalog lists.
#[derive(Clone, PartialEq)]
pub struct Offer {
    pub from: Version,
    /// Or what is wrong with its URL.
    pub source: Result<Location, String>,
    /// The catalog says that it is from the running image. The slot's bytes decide.
    pub is_likely: bool,
}

/// One that fits.
pub struct Delta {
    pub(super) source: Box<dyn Source>,
    pub(super) segments: Vec<Segment>,
    /// For the first segments: whether the spare slot has it already.
    pub(super) in_spare: Vec<bool>,
    pub(super) old: Device,
    pub(super) spare: Device,
}

struct Candidate<'a> {
    offer: &'a Offer,
    source: Box<dyn Source>,
    header: Header,
    length: u64,
    /// The bytes that it and its repairs are expected to take.
    cost: u64,
}

/// Fails only if the `observer` does: whatever else goes wrong means that no delta fits.
pub fn choose(
    offers: &[Offer],
    image: &Opened,
    slots: &Slots,
    observer: Observer,
) -> Result<Option<Delta>> {
    if offers.is_empty() || !image.location.is_remote() {
        return Ok(None);
    }
    let mut stop = None;
    let chosen = best(offers, image, slots, &mut |progress| {
        if stop.is_none() {
            stop = wait::check_signal().and_then(|()| observer(progress)).err();
        }
        ensure!(stop.is_none(), "stopped");
        Ok(())
    });
    stop.map_or_else(wait::check_signal, Err)?;
    Ok(chosen
        .inspect_err(|error| info!("using no delta: {error:#}"))
        .ok())
}

fn best(offers: &[Offer], image: &Opened, slots: &Slots, observer: Observer) -> Result<Delta> {
    let label = image.label().context("the image is not packed")?;
    let old = Device::open(slots.other.as_ref().context("there is no other slot")?)?;
    let (likely, others) = (offers.iter(), offers.iter());
    let likely = likely.filter(|offer| offer.is_likely);
    let ordered = likely.chain(others.filter(|offer| !offer.is_likely));
    let mut best: Option<Candidate> = None;
    for offer in ordered.take(MOST_TRIED) {
        match try_on(offer, image, label, &old, observer) {
            Ok(it) if best.as_ref().is_none_or(|best| it.cost < best.cost) => best = Some(it),
            Ok(_) => {}
            Err(error) => {
                observer(Progress::WAITING)?;
                warn!("passing over the delta from {}: {error:#}", offer.from);
            }
        }
        if best.as_ref().is_some_and(|best| best.offer.is_likely) {
            break;
        }
    }
    let best = best.context("none fits the running slot")?;

    let (from, mut source, header) = (&best.offer.from, best.source, best.header);
    let (size, length) = (label.size, best.length);
    let read = move || {
        let mut rest = header.table.clone();
        let segments = header.segments(&mut |bytes| source.fill(&mut rest, bytes), size, length)?;
        Ok((source, segments))
    };
    let (source, segments) = wait::on_thread(read, || observer(Progress::WAITING))
        .with_context(|| format!("the one from {from} cannot be read"))?;
    let spare = Device::open(&slots.spare)?;
    let delta = Delta {
        in_spare: search(&spare, &segments, observer)?,
        source,
        segments,
        old,
        spare,
    };
    let needed: u64 = delta.needed().map(|it| it.place.end - it.place.start).sum();
    let (needed, length) = (ByteSize(needed), ByteSize(length));
    info!("using the delta from {from}: fetching {needed} of its {length}");
    Ok(delta)
}

/// A delta fits if the `old` slot has three quarters of its samples.
fn try_on<'a>(
    offer: &'a Offer,
    image: &Opened,
    label: &Label,
    old: &Device,
    observer: Observer,
) -> Result<Candidate<'a>> {
    let location = offer.source.clone().map_err(anyhow::Error::msg)?;
    let (open, label) = (image.opener_for(location), label.clone());
    let read = move || {
        let (mut source, mut rest) = (open()?, 0..Header::LONGEST);
        let header = Header::read(&mut |bytes| source.fill(&mut rest, bytes), &label)?;
        Ok((source, header))
    };
    let (source, header) = wait::on_thread(read, || observer(Progress::WAITING))?;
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
    let repairs = image.source.length().unwrap_or(0) / count * differing;
    Ok(Candidate {
        offer,
        source,
        header,
        length,
        cost: length.saturating_add(repairs),
    })
}

/// Finds what an install that was cut has written. That is the image's start, but for
/// the writes that a power cut has lost.
fn search(spare: &Device, segments: &[Segment], observer: Observer) -> Result<Vec<bool>> {
    let (mut gatherer, mut bytes) = (Gatherer::new(), vec![0; SEGMENT]);
    let (mut found, mut missing) = (Vec::new(), 0);
    for segment in segments {
        observer(Progress {
            activity: Activity::Searching,
            bytes: segment.raw.start,
            fraction: None,
        })?;
        // Zeros cost nothing to fetch.
        let is_there = !segment.place.is_empty() && {
            let bytes = &mut bytes[..segment.raw_length()];
            gatherer.read(spare, segment.raw.start, bytes);
            segment.is(bytes)
        };
        found.push(is_there);
        missing += usize::from(!is_there && !segment.place.is_empty());
        if missing == MOST_MISSING {
            break;
        }
    }
    Ok(found)
}

impl Delta {
    pub(super) fn needed(&self) -> impl Iterator<Item = &Segment> {
        let numbered = self.segments.iter().enumerate();
        let lacking = numbered.filter(|(number, _)| self.in_spare.get(*number) != Some(&true));
        lacking.map(|(_, segment)| segment)
    }
}
