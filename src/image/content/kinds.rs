//! What build tools write beside the image of a file system, and how to get from
//! each to such an image. In a cure, FILE stands for the file's name.

use infer::{app, archive};

use super::{Misfit, has};

const FOR_FLASH: &str =
    "it is for raw flash; make SquashFS of the same tree: `mksquashfs DIR rootfs.img`";
const FROM_VIRTUAL: &str = "convert it with `qemu-img convert -O raw FILE rootfs.img`";
const NOT_THE_ROOT: &str =
    "take the image of the root file system, or make one with `mksquashfs DIR rootfs.img`";
const FROM_CPIO: &str = "unpack it with `cpio -idm -F FILE`, and take the image inside or make one with `mksquashfs DIR rootfs.img`";
const FROM_TAR: &str = "unpack it with `tar -xf FILE`, and take the image inside or make one with `mksquashfs DIR rootfs.img`";

/// A kind's name, its cure, and a test of the first block.
type Kind = (&'static str, &'static str, fn(&[u8]) -> bool);

/// These begin with their mark, so they go before a superblock that may follow by chance. `infer`
/// knows the common ones, but takes noise for .Z and for cpio by two bytes alone.
#[rustfmt::skip]
const LEADING: &[Kind] = &[
    ("lz4", "unpack it with `lz4 -dc FILE >rootfs.img`", |it| archive::is_lz4(it) || has(it, 0, b"\x02\x21\x4c\x18")),
    ("lzo", "unpack it with `lzop -dc FILE >rootfs.img`", |it| has(it, 0, b"\x89LZO\0")),
    ("lzip", "unpack it with `lzip -dc FILE >rootfs.img`", archive::is_lz),
    ("lzma", "unpack it with `xz --format=lzma -dc FILE >rootfs.img`", is_lzma),
    ("bzip2", "unpack it with `bzip2 -dc FILE >rootfs.img`", archive::is_bz2),
    ("compress (.Z)", "unpack it with `gzip -dc FILE >rootfs.img`", |it| archive::is_z(it) && matches!(it, [_, _, 0x8c..=0x90, ..])),
    ("zchunk", "unpack it with `unzck -c FILE >rootfs.img`", |it| has(it, 0, b"\0ZCK1")),
    ("a zip archive", "unpack it with `unzip -p FILE >rootfs.img`, if it holds just the image", archive::is_zip),
    ("a 7z archive", "unpack it with `7z x -so FILE >rootfs.img`, if it holds just the image", archive::is_7z),
    ("a rar archive", "unpack it with `unrar x FILE`", archive::is_rar),
    ("an ar archive, such as a .deb or .ipk", NOT_THE_ROOT, archive::is_ar),
    ("an RPM package", NOT_THE_ROOT, archive::is_rpm),
    ("a cpio archive", FROM_CPIO, |it| has(it, 0, b"07070") || is_binary_cpio(it)),
    ("a tar archive", FROM_TAR, |it| archive::is_tar(it) || is_old_tar(it)),
    ("an Android sparse image", "expand it with `simg2img FILE rootfs.img`", |it| has(it, 0, b"\x3a\xff\x26\xed")),
    ("a qcow2 disk", FROM_VIRTUAL, app::is_qcow2),
    ("a VMDK disk", FROM_VIRTUAL, |it| has(it, 0, b"KDMV")),
    ("a VDI disk", FROM_VIRTUAL, |it| has(it, 64, b"\x7f\x10\xda\xbe")),
    ("a VHD disk", FROM_VIRTUAL, |it| has(it, 0, b"conectix")),
    ("a VHDX disk", FROM_VIRTUAL, |it| has(it, 0, b"vhdxfile")),
    ("a uImage", "take off its header with `tail -c +65 FILE >rootfs.img`", |it| has(it, 0, b"\x27\x05\x19\x56")),
    ("a cloop image", "unpack it with `extract_compressed_fs FILE rootfs.img`", |it| has(it, 0, b"#!/bin/sh\n#V2.0 Format")),
    ("a UBI image", FOR_FLASH, |it| has(it, 0, b"UBI#")),
    ("a UBIFS image", FOR_FLASH, |it| has(it, 0, b"\x31\x18\x10\x06")),
    ("a JFFS2 image", FOR_FLASH, |it| has(it, 0, b"\x85\x19\x03\x20") || has(it, 0, b"\x85\x19\x01\xe0")),
    ("a JFFS2 image", FOR_FLASH, |it| has(it, 0, b"\x19\x85\x20\x03") || has(it, 0, b"\x19\x85\xe0\x01")),
    ("a YAFFS2 image", FOR_FLASH, |it| has(it, 1, b"\0\0\0\x01\0\0\0\xff\xff")),
    ("TRX firmware", FOR_FLASH, |it| has(it, 0, b"HDR0")),
    ("a Linux kernel", NOT_THE_ROOT, |it| has(it, 56, b"ARM\x64") || has(it, 36, b"\x18\x28\x6f\x01")),
    ("a Linux kernel", NOT_THE_ROOT, |it| has(it, 56, b"RSC\x05") || has(it, 514, b"HdrS") || has(it, 0, b"MZ\0\0zimg")),
    ("an ELF program", NOT_THE_ROOT, app::is_elf),
    ("a delta", "take the packed image; only a catalog entry can name its deltas", |it| has(it, 0, b"slotup-delta ")),
    ("a zsync control file", "take the file that it describes", |it| has(it, 0, b"zsync: ")),
    ("encrypted by OpenSSL", "decrypt it with `openssl enc -d -in FILE -out rootfs.img` and its cipher", |it| has(it, 0, b"Salted__")),
    ("encrypted by age", "decrypt it with `age -d -o rootfs.img FILE`", |it| has(it, 0, b"age-encryption.org/")),
    ("a Git LFS pointer", "fetch the file itself with `git lfs pull`", |it| has(it, 0, b"version https://git-lfs")),
];

/// Some boards boot these from a slot.
#[rustfmt::skip]
const BOOT_IMAGES: &[Kind] = &[
    ("a FIT image or a device tree", NOT_THE_ROOT, |it| has(it, 0, b"\xd0\x0d\xfe\xed")),
    ("an Android boot image", NOT_THE_ROOT, |it| has(it, 0, b"ANDROID!")),
    ("a FAT file system", NOT_THE_ROOT, |it| has(it, 54, b"FAT1") || has(it, 82, b"FAT32")),
];

fn find(kinds: &[Kind], start: &[u8]) -> Option<Misfit> {
    let &(name, cure, _) = kinds.iter().find(|(.., is_it)| is_it(start))?;
    Some(Misfit::new(name, cure))
}

pub fn by_leading_mark(start: &[u8]) -> Option<Misfit> {
    find(LEADING, start)
}

/// Recognises a GPT by its marks alone, for a disk whose partition entries cannot be read.
pub fn gpt(start: &[u8]) -> Option<Misfit> {
    let has_header = [512, 4096].iter().any(|&at| has(start, at, b"EFI PART"));
    let is_protective = has(start, 450, b"\xee") && has(start, 454, b"\x01\0\0\0");
    let cure = "cut out the root partition with dd; `sfdisk -l FILE` shows where it lies";
    (has_header || is_protective && has(start, 510, b"\x55\xaa"))
        .then(|| Misfit::new("a whole disk with a partition table (GPT)", cure))
}

pub fn iso(start: &[u8]) -> Option<Misfit> {
    has(start, 0x8001, b"CD001").then(|| Misfit::new("an ISO 9660 image", NOT_THE_ROOT))
}

pub fn boot_image(start: &[u8]) -> Option<Misfit> {
    find(BOOT_IMAGES, start)
}

/// The first name ends where the header says.
fn is_binary_cpio(start: &[u8]) -> bool {
    let length = super::number(start, 20, 2) as usize;
    let name = start.get(26..26 + length).and_then(<[u8]>::split_last);
    has(start, 0, b"\xc7\x71") && name.is_some_and(|(&last, name)| last == 0 && !name.contains(&0))
}

/// Version 7 has no mark, only a checksum in octal.
fn is_old_tar(start: &[u8]) -> bool {
    let Some(header) = start.get(..512) else {
        return false;
    };
    let others = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]);
    let sum: u32 = others.map(|&byte| u32::from(byte)).sum();
    has(header, 148, format!("{sum:06o}").as_bytes())
}

/// Its header has the properties, a dictionary of whole 64 KiB, and the size or else all
/// ones. A zero follows. With a size, only the usual properties are enough of a mark.
fn is_lzma(start: &[u8]) -> bool {
    match start {
        [0..=224, 0, 0, ..] if has(start, 5, b"\xff\xff\xff\xff\xff\xff\xff\xff\0") => true,
        [0x5d | 0x6d, 0, 0, ..] => has(start, 11, &[0; 3]),
        _ => false,
    }
}
