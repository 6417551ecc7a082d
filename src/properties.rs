//! States what has to be true of each of slotup's own parsers, for any bytes at all. The seeded
//! tests and the fuzz targets both call these functions, which panic if a property is violated.

use std::io::Read;

use crate::boot::Record;
use crate::cluster::{Lock, Node, Object, Peer, Upgrade, watch};
use crate::fault::Reason;
use crate::image::delta::{self, segment::Excerpt};
use crate::image::packed::{self, PackedHeader, index::Index, search::Matches};
use crate::release::ImageMetadata;
use crate::slot::SlotPath;
use crate::slot::running::Cmdline;
use crate::uboot::{Env, format::Form, fw_config};

/// Checks that an environment reads back as it was stored, and that setting one variable changes no
/// other.
pub fn environment(bytes: &[u8]) {
    _ = (Form::guess(bytes), Form::Redundant.decode(bytes));
    let parsed = [Env::parse(bytes), Env::from_text(bytes)];
    for env in parsed.into_iter().flatten() {
        let mut changed = env.clone();
        changed.set("slot", "b").unwrap();
        let data = changed.to_bytes();
        let copy = Form::Redundant.encode(&data, 7, data.len() + 5, 0).unwrap();
        let stored = Env::parse(Form::Redundant.decode(&copy).unwrap().1).unwrap();
        let mut expected = env.variables();
        expected.insert(b"slot", b"b");
        assert_eq!(stored.variables(), expected);
    }
}

/// Checks that an accepted fw_env.config has one or two copies of a plausible size, and that line
/// ends and comments do not change its meaning.
pub fn fw_env_config(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let parse = |text| {
        fw_config::parse(text, None)
            .ok()
            .map(|config| config.places)
    };
    let places = parse(&text);
    let adorned = format!("\n  # note\n{}", text.replace('\n', " #\r\n"));
    // In YAML a comment ends a scalar of several lines.
    if !text.contains(':') {
        assert_eq!(parse(&adorned), places);
    }
    if let Some(places) = places {
        assert!(matches!(places.len(), 1 | 2));
        assert!(
            places
                .iter()
                .all(|place| (16..=fw_config::MAX_SIZE).contains(&place.size))
        );
    }
}

/// Checks that a slot record keeps its meaning, and stays one line, when it is written again.
pub fn slot_record(bytes: &[u8]) {
    if let Some(record) = Record::parse(bytes) {
        let line = record.to_string();
        let again = Record::parse(line.as_bytes()).unwrap();
        assert!(!line.contains('\n') && again.to_string() == line);
        let known = |record| Record {
            unknown: Vec::new(),
            ..record
        };
        assert_eq!(known(again), known(record));
    }
}

/// Checks that unrelated arguments do not change what a kernel command line says, and that the
/// arguments for init are never taken for the kernel's.
pub fn kernel_command_line(bytes: &[u8]) {
    let line = String::from_utf8_lossy(bytes);
    let cmdline = Cmdline::parse(&line);
    assert_eq!(Cmdline::parse(&format!("x=\"y root=z\" {line}")), cmdline);
    assert_eq!(Cmdline::parse(&format!("-- {line}")), Cmdline::default());
    assert!(cmdline.root.is_none_or(|root| !root.contains('"')));
}

/// Checks that an accepted index of a packed image leads only to ordered ranges within the file.
pub fn packed_index(file: &[u8]) {
    let Some(header) = PackedHeader::parse(&file[..PackedHeader::extent(file).min(file.len())])
    else {
        return;
    };
    let mut rest = &file[header.index.start as usize..];
    let (range, length) = (header.index.clone(), file.len() as u64);
    // The parser never reads past the index's range, so this read cannot run out of bytes.
    let mut read = |bytes: &mut [u8]| {
        rest.read_exact(bytes).unwrap();
        Ok(())
    };
    let index = match Index::read(&mut read, range, header.metadata.size, length) {
        Err(error) => return assert_eq!(Reason::of(&error), Reason::CorruptImage),
        Ok(index) => index,
    };
    let slots = packed::SlotPaths {
        spare: SlotPath {
            root: "".into(),
            parts: Default::default(),
            others: Vec::new(),
        },
        other: None,
    };
    let mut end = header.index.end;
    for range in Matches::search(index, &slots, &mut |_| {})
        .unwrap()
        .ranges_to_fetch()
    {
        assert!(end <= range.start && range.start < range.end && range.end <= length);
        end = range.end;
    }
}

/// Checks that an accepted table of a delta leads only to ranges within the file, and that its
/// segments ask only for excerpts that fit into them. The bytes are also tried as the streams of
/// one segment.
pub fn delta(file: &[u8]) {
    const SIZE: usize = 6000;
    let metadata = format!(
        "version=1\ncompatible=\nsize={SIZE}\nsha256={}",
        "0".repeat(64)
    );
    let (metadata, mut rest) = (ImageMetadata::parse(&metadata).unwrap(), file);
    let read: delta::table::ReadExact = &mut |bytes| Ok(rest.read_exact(bytes)?);
    let segments = delta::table::DeltaHeader::read(read)
        .and_then(|header| header.check_makes(&metadata).map(|()| header))
        .and_then(|header| header.segments(read, file.len() as u64));
    let streams = zstd::bulk::compress(file, -9).unwrap();
    let listed = segments.iter().flatten();
    let listed = listed.map(|it| &file[it.file_range.start as usize..it.file_range.end as usize]);
    for encoded in listed.chain([&streams[..]]) {
        let mut decoder = delta::segment::SegmentDecoder::new().unwrap();
        _ = decoder.decode(encoded, 100, &mut [0; SIZE], &mut |excerpts, _| {
            let is_within = |it: &Excerpt| (it.to + it.length) as usize <= SIZE;
            assert!(excerpts.iter().all(is_within));
        });
    }
}

/// Checks that an event of a watch changes nothing when it comes a second time.
pub fn watch_stream(mut lines: &[u8]) {
    fn twice<T: Object>(event: &watch::WatchEvent) {
        let mut items = Default::default();
        if event.apply::<T>(&mut items).is_ok() {
            assert!(!event.apply(&mut items).unwrap());
        }
    }
    while let Ok(Some(event)) = watch::WatchEvent::read(&mut lines) {
        _ = event.version();
        twice::<Lock>(&event);
        twice::<Node>(&event);
        twice::<Peer>(&event);
        twice::<Upgrade>(&event);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks `property` on random mutations of the fuzzer's seeds for the target `name`.
    fn holds(name: &str, property: fn(&[u8])) {
        let path = format!("{}/.fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
        let read = |entry: std::io::Result<std::fs::DirEntry>| std::fs::read(entry?.path());
        let seeds = std::fs::read_dir(path).unwrap().map(read);
        let seeds: Vec<_> = seeds.collect::<Result<_, _>>().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in crate::sweep::sample(0..20_000, 4000) {
            let mut bytes = random.choice(&seeds).unwrap().clone();
            for _ in 0..random.u8(..4) {
                let (other, at) = (random.choice(&seeds).unwrap(), random.usize(..=bytes.len()));
                let from = random.usize(..other.len());
                let (removed, inserted) = match random.u8(..4) {
                    0 => (1, vec![random.u8(..)]),
                    1 => (1, vec![*random.choice(b"\0\n\r\t =\"\\#-09\xff").unwrap()]),
                    2 => (random.usize(..40), Vec::new()),
                    _ => (0, other[from..other.len().min(from + 30)].into()),
                };
                bytes.splice(at..bytes.len().min(at + removed), inserted);
            }
            let outcome = std::panic::catch_unwind(|| property(&bytes));
            assert!(outcome.is_ok(), "{name}: {}", bytes.escape_ascii());
        }
    }

    #[test]
    fn each_parser_holds_on_mutated_input() {
        holds("environment", environment);
        holds("fw_env_config", fw_env_config);
        holds("slot_record", slot_record);
        holds("kernel_command_line", kernel_command_line);
        holds("packed_index", packed_index);
        holds("delta", delta);
        holds("watch_stream", watch_stream);
    }
}
