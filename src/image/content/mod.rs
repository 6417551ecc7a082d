//! Recognises by an image's first chunk that the image cannot boot from a slot.

mod bytes;
mod filesystem;
mod kinds;
mod unbootable;

use std::cmp::Reverse;
use std::io::Cursor;

use anyhow::Result;

#[cfg(feature = "workstation")]
pub use self::bytes::number;
pub use self::filesystem::Filesystem;
use self::unbootable::{ContentKind, Remedy, Unbootable};
use super::chunks::CHUNK_SIZE;
use super::decode::Compression;
use crate::fault::fail;
use crate::slot::PartitionTable;
use crate::text;

/// Fails if the image is of a kind that cannot boot. The error names that kind, and says how to get
/// an image that can.
///
/// `start` is the image's first chunk, after the `compression` was undone. `file` is the image's
/// name in a suggested command. `running` reads the first chunk of the slot that the board has
/// booted. If that slot holds the same kind of content, the image is accepted.
pub fn check(
    start: &[u8],
    compression: Option<Compression>,
    file: &str,
    running: impl FnOnce() -> Option<Vec<u8>>,
) -> Result<()> {
    let boot_image = kinds::boot_image(start).filter(|_| Filesystem::of(start).is_none());
    let boot_image = boot_image.filter(|_| kinds::by_leading_magic(start).is_none());
    let Some(found) = boot_image.or_else(|| recognise(start)) else {
        return Ok(());
    };
    let boots_here = running().is_some_and(|running| match found.kind {
        ContentKind::BootImage => Filesystem::of(&running).is_none(),
        _ => recognise(&running).is_some_and(|its| its.kind == found.kind),
    });
    if boots_here {
        return Ok(());
    }
    let what = match compression {
        Some(outer) => format!("{} inside {}", found.name, outer.name()),
        None => found.name,
    };
    let advice = found.remedy.advice(file, compression);
    fail!(
        UnsupportedImage,
        symptom = (&found.kind, compression),
        "the image is {what}; {advice} (--raw takes any bytes as they are)"
    )
}

/// Returns what `start` is, if it is of a kind that cannot boot. Boot images are left to the
/// caller.
fn recognise(start: &[u8]) -> Option<Unbootable> {
    if let Some(compression) = Compression::of(start) {
        let (kind, name) = (ContentKind::Compressed(compression), compression.name());
        let advice = format!("unpack it with `{name} -dc <FILE >rootfs.img`");
        return Some(Unbootable::new(kind, name, Remedy::Convert(advice.into())));
    }
    if let Some(found) = kinds::by_leading_magic(start) {
        return Some(found);
    }
    if Filesystem::of(start).is_some() {
        return None;
    }
    kinds::iso(start)
        .or_else(|| whole_disk(start))
        .or_else(|| kinds::gpt(start))
        .or_else(|| plain_text(start))
}

/// Recognises a disk by its partition table, and suggests the partition to cut out.
fn whole_disk(start: &[u8]) -> Option<Unbootable> {
    let read = |sector| {
        Some((
            sector,
            PartitionTable::read(&mut Cursor::new(start), sector)?,
        ))
    };
    let (sector, table) = [512, 4096].into_iter().find_map(read)?;
    let (kind, scheme) = match table {
        PartitionTable::Gpt(_) => (ContentKind::GptDisk, "GPT"),
        PartitionTable::Mbr(_) => (ContentKind::MbrDisk, "MBR"),
    };
    // The root is probably the first partition that has "root" in its name, or else the largest.
    let (number, first, count) = match table {
        PartitionTable::Gpt(entries) => {
            let used = (1..).zip(entries).filter(|(_, it)| it.is_used());
            let (number, root) = used.min_by_key(|(_, it)| {
                let is_named = it.partition_name.as_str().to_lowercase().contains("root");
                (!is_named).then(|| Reverse(it.size().unwrap_or(0)))
            })?;
            (number, root.starting_lba, root.size().ok()?)
        }
        PartitionTable::Mbr(mbr) => {
            // A file system's boot sector has the same signature, but no such entries.
            let used = mbr
                .iter()
                .filter(|(_, it)| it.is_used() && it.starting_lba > 0 && it.sectors > 0);
            let (number, root) =
                used.min_by_key(|(_, it)| (it.is_extended(), Reverse(it.sectors)))?;
            (number, root.starting_lba.into(), root.sectors.into())
        }
    };
    let name = format!("a whole disk with a partition table ({scheme})");
    let advice = format!(
        "cut out partition {number}, if that is the root, with \
         `dd if=FILE of=rootfs.img bs=1M iflag=skip_bytes,count_bytes skip={} count={}`",
        first.saturating_mul(sector),
        count.saturating_mul(sector)
    );
    Some(Unbootable::new(kind, &name, Remedy::Convert(advice.into())))
}

/// Recognises text, such as a web page or an error message that was saved in place of the image.
fn plain_text(start: &[u8]) -> Option<Unbootable> {
    // Noise that starts like UTF-16 usually decodes to some characters of the private use area.
    let is_control = |c: char| {
        c.is_ascii_control() && !"\t\n\x0c\x1b".contains(c) || ('\u{e000}'..'\u{f000}').contains(&c)
    };
    // The first sector usually shows that an image is not text, and then the rest need not be
    // decoded.
    let decode = |bytes| {
        text::read(bytes)
            .ok()
            .filter(|text| !text.contains(is_control))
    };
    let text = decode(start.get(..512).unwrap_or(start)).and_then(|_| decode(start))?;
    let undecoded = text.matches(char::REPLACEMENT_CHARACTER).count();
    // One byte that is repeated throughout is a test pattern, and does not count as text.
    let is_pattern = start.iter().all(|&byte| byte == start[0]) && !text.trim().is_empty();
    if is_pattern || 4 * undecoded > text.chars().count() {
        return None;
    }
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=\n".contains(c);
    let quote = text::excerpt(&text.chars().take(200).collect::<String>(), 60);
    let instead = Remedy::Replace("take the image itself, such as rootfs.ext4");
    let (kind, name, remedy) = match start.len() < CHUNK_SIZE {
        _ if text::is_web_page(text.as_bytes()) => {
            (ContentKind::WebPage, "a web page".into(), instead)
        }
        // The message must not quote a key.
        _ if text.contains("PRIVATE KEY") => {
            (ContentKind::LongText, "a private key".into(), instead)
        }
        _ if text.len() > 1024 && text.chars().all(is_base64) => (
            ContentKind::Base64,
            "text in base64".into(),
            Remedy::Convert("decode it with `base64 -di FILE >rootfs.img`".into()),
        ),
        true => (
            ContentKind::ShortText(quote.clone()),
            format!("only the text \"{quote}\""),
            instead,
        ),
        false => (ContentKind::LongText, "text".into(), instead),
    };
    Some(Unbootable::new(kind, &name, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sweep;

    #[test]
    fn noise_is_a_raw_image_whichever_two_bytes_it_starts_with() {
        let mut start = vec![0; 2048];
        let mut noise = fastrand::Rng::with_seed(1);
        // The shortest magic numbers begin with these bytes. They are those of .Z, cpio, gzip and
        // UTF-16.
        let short_magics = [0x1f9d, 0x1fa0, 0xc771, 0x71c7, 0x1f8b, 0xfffe, 0xfeff];
        for first in sweep::sample(0..=u16::MAX, 500)
            .into_iter()
            .chain(short_magics)
        {
            noise.fill(&mut start);
            start[..2].copy_from_slice(&first.to_be_bytes());
            start[510..512].copy_from_slice(b"\x55\xaa");
            start[1080..1082].copy_from_slice(b"\x53\xef");
            assert!(Filesystem::of(&start).is_none(), "{first:#x}");
            let found = recognise(&start).map(|found| found.name);
            assert_eq!(found, None, "{first:#x}");
        }
    }

    #[test]
    fn no_partition_table_however_damaged_panics() {
        let mut noise = fastrand::Rng::with_seed(2);
        let mut disks = 0;
        let rounds = sweep::sample(0..20_000, 1000);
        for _ in &rounds {
            let mut start = vec![0; noise.usize(520..2000)];
            start.fill_with(|| [0, 0, 0, 0x80, 0xee, 0xff][noise.usize(..6)]);
            start[510..520].copy_from_slice(b"\x55\xaaEFI PART");
            disks += usize::from(whole_disk(&start).is_some());
        }
        assert!((1..rounds.len()).contains(&disks));
    }
}
