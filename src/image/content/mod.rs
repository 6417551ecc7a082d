//! Telling by its first block that an image cannot boot from a slot.

mod filesystem;
mod kinds;

use std::cmp::Reverse;
use std::io::Cursor;

use anyhow::Result;

pub use self::filesystem::Filesystem;
use super::blocks::BLOCK_SIZE;
use super::decode::Compression;
use crate::fault::fail;
use crate::slot::PartitionTable;
use crate::text;

/// Something other than the image of a root file system.
struct Misfit {
    name: String,
    /// FILE stands for the file's name.
    cure: String,
}

impl Misfit {
    fn new(name: &str, cure: &str) -> Self {
        let (name, cure) = (name.into(), cure.into());
        Self { name, cure }
    }
}

/// `start` is the first block, once the `compression` is undone. `running` reads that of
/// the slot which the board has booted: what is of the same kind boots there too.
pub fn check(
    start: &[u8],
    compression: Option<Compression>,
    file: &str,
    running: impl FnOnce() -> Option<Vec<u8>>,
) -> Result<()> {
    let boot_image = kinds::boot_image(start).filter(|_| Filesystem::of(start).is_none());
    let boot_image = boot_image.filter(|_| kinds::by_leading_mark(start).is_none());
    let is_boot_image = boot_image.is_some();
    let Some(Misfit { name, cure }) = boot_image.or_else(|| misfit(start)) else {
        return Ok(());
    };
    let boots_here = running().is_some_and(|running| match is_boot_image {
        true => Filesystem::of(&running).is_none(),
        false => misfit(&running).is_some_and(|its| its.name == name),
    });
    if boots_here {
        return Ok(());
    }
    let (what, cure) = match compression.map(Compression::name) {
        Some(outer) if cure.contains("FILE") => (
            format!("{name} inside {outer}"),
            format!(
                "run `{outer} -dc <{file} >unpacked`, then {}",
                cure.replace("FILE", "unpacked")
            ),
        ),
        Some(outer) => (format!("{name} inside {outer}"), cure),
        None => (name, cure.replace("FILE", file)),
    };
    fail!(
        UnsupportedImage,
        symptom = what,
        "the image is {what}; {cure} (--raw takes any bytes as they are)"
    )
}

fn misfit(start: &[u8]) -> Option<Misfit> {
    if let Some(name) = Compression::of(start).map(Compression::name) {
        let cure = format!("unpack it with `{name} -dc <FILE >rootfs.img`");
        return Some(Misfit::new(name, &cure));
    }
    if let Some(kind) = kinds::by_leading_mark(start) {
        return Some(kind);
    }
    if Filesystem::of(start).is_some() {
        return None;
    }
    kinds::iso(start)
        .or_else(|| whole_disk(start))
        .or_else(|| kinds::gpt(start))
        .or_else(|| plain_text(start))
}

fn whole_disk(start: &[u8]) -> Option<Misfit> {
    let read = |sector| {
        Some((
            sector,
            PartitionTable::read(&mut Cursor::new(start), sector)?,
        ))
    };
    let (sector, table) = [512, 4096].into_iter().find_map(read)?;
    // The root is probably the first partition that is named so, and else the largest.
    let (kind, number, first, count) = match table {
        PartitionTable::Gpt(entries) => {
            let used = (1..).zip(entries).filter(|(_, it)| it.is_used());
            let (number, root) = used.min_by_key(|(_, it)| {
                let is_named = it.partition_name.as_str().to_lowercase().contains("root");
                (!is_named).then(|| Reverse(it.size().unwrap_or(0)))
            })?;
            ("GPT", number, root.starting_lba, root.size().ok()?)
        }
        PartitionTable::Mbr(mbr) => {
            // A file system's boot sector has the same signature, but no such entries.
            let used = mbr
                .iter()
                .filter(|(_, it)| it.is_used() && it.starting_lba > 0 && it.sectors > 0);
            let (number, root) =
                used.min_by_key(|(_, it)| (it.is_extended(), Reverse(it.sectors)))?;
            ("MBR", number, root.starting_lba.into(), root.sectors.into())
        }
    };
    Some(Misfit {
        name: format!("a whole disk with a partition table ({kind})"),
        cure: format!(
            "cut out partition {number}, if that is the root, with \
             `dd if=FILE of=rootfs.img bs=1M iflag=skip_bytes,count_bytes skip={} count={}`",
            first.saturating_mul(sector),
            count.saturating_mul(sector)
        ),
    })
}

fn plain_text(start: &[u8]) -> Option<Misfit> {
    // The private characters give away noise that starts like UTF-16.
    let is_control = |c: char| {
        c.is_ascii_control() && !"\t\n\x0c\x1b".contains(c) || ('\u{e000}'..'\u{f000}').contains(&c)
    };
    // An image's first sector usually shows that it is no text, which spares decoding the rest.
    let decode = |bytes| {
        text::read(bytes)
            .ok()
            .filter(|text| !text.contains(is_control))
    };
    let text = decode(start.get(..512).unwrap_or(start)).and_then(|_| decode(start))?;
    let undecoded = text.matches(char::REPLACEMENT_CHARACTER).count();
    // One byte over and over is a test pattern.
    let is_pattern = start.iter().all(|&byte| byte == start[0]) && !text.trim().is_empty();
    if is_pattern || 4 * undecoded > text.chars().count() {
        return None;
    }
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=\n".contains(c);
    let quote = text::excerpt(&text.chars().take(200).collect::<String>(), 60);
    let instead = "take the image itself, such as rootfs.ext4";
    let (name, cure) = match start.len() < BLOCK_SIZE {
        _ if text::is_web_page(text.as_bytes()) => ("a web page".into(), instead),
        _ if text.len() > 1024 && text.chars().all(is_base64) => (
            "text in base64".into(),
            "decode it with `base64 -di FILE >rootfs.img`",
        ),
        true => (format!("only the text {quote:?}"), instead),
        false => ("text".into(), instead),
    };
    Some(Misfit::new(&name, cure))
}

fn has(bytes: &[u8], offset: usize, mark: &[u8]) -> bool {
    bytes.get(offset..).is_some_and(|it| it.starts_with(mark))
}

/// Little-endian, of up to 8 bytes; 0 past the end.
fn number(bytes: &[u8], offset: usize, length: usize) -> u64 {
    let digits = bytes.get(offset..offset + length).unwrap_or_default();
    let add = |sum, &digit| sum << 8 | u64::from(digit);
    digits.iter().rev().fold(0, add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sweep;

    #[test]
    fn noise_is_a_raw_image_whichever_two_bytes_it_starts_with() {
        let mut start = vec![0; 2048];
        let mut noise = fastrand::Rng::with_seed(1);
        // These begin the shortest marks: of .Z, cpio, gzip and UTF-16.
        let short_marks = [0x1f9d, 0x1fa0, 0xc771, 0x71c7, 0x1f8b, 0xfffe, 0xfeff];
        for first in sweep::sample(0..=u16::MAX, 500)
            .into_iter()
            .chain(short_marks)
        {
            noise.fill(&mut start);
            start[..2].copy_from_slice(&first.to_be_bytes());
            start[510..512].copy_from_slice(b"\x55\xaa");
            start[1080..1082].copy_from_slice(b"\x53\xef");
            assert!(Filesystem::of(&start).is_none(), "{first:#x}");
            let found = misfit(&start).map(|misfit| misfit.name);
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
