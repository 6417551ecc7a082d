//! Lists the kinds of file that build tools write beside the image of a file system, and says how
//! to get such an image from each.

use std::borrow::Cow;

use infer::{app, archive};

use super::bytes::{has, number};
use super::unbootable::{ContentKind, Remedy, Unbootable};

const FOR_FLASH: Remedy = Remedy::Replace(
    "it is for raw flash; make SquashFS of the same tree: `mksquashfs DIR rootfs.img`",
);
const FROM_VIRTUAL: Remedy = convert("convert it with `qemu-img convert -O raw FILE rootfs.img`");
const NOT_THE_ROOT: Remedy = Remedy::Replace(
    "take the image of the root file system, or make one with \
     `mke2fs -t ext4 -d DIR rootfs.img SIZE`",
);
const FROM_CPIO: Remedy = convert(
    "unpack it with `cpio -idm -F FILE`, and take the image inside or make one with \
     `mke2fs -t ext4 -d DIR rootfs.img SIZE`",
);
const FROM_TAR: Remedy = convert(
    "unpack it with `tar -xf FILE`, and take the image inside or make one with \
     `mke2fs -t ext4 -d DIR rootfs.img SIZE`",
);

/// The name of a file format, a test that recognises it by the first chunk, and its remedy.
type KnownFormat = (&'static str, fn(&[u8]) -> bool, Remedy);

/// These formats have their magic number at or near their start. They are tested before any file
/// system, because a superblock may follow by chance. The crate `infer` knows the common ones, but
/// it tests only two bytes for .Z and for cpio, and so would take noise for those.
#[rustfmt::skip]
const LEADING: &[KnownFormat] = &[
    ("lz4", |it| archive::is_lz4(it) || has(it, 0, b"\x02\x21\x4c\x18"),
        convert("unpack it with `lz4 -dc FILE >rootfs.img`")),
    ("lzo", |it| has(it, 0, b"\x89LZO\0"), convert("unpack it with `lzop -dc FILE >rootfs.img`")),
    ("lzip", archive::is_lz, convert("unpack it with `lzip -dc FILE >rootfs.img`")),
    ("lzma", is_lzma, convert("unpack it with `xz --format=lzma -dc FILE >rootfs.img`")),
    ("bzip2", archive::is_bz2, convert("unpack it with `bzip2 -dc FILE >rootfs.img`")),
    ("compress (.Z)", |it| archive::is_z(it) && matches!(it, [_, _, 0x8c..=0x90, ..]),
        convert("unpack it with `gzip -dc FILE >rootfs.img`")),
    ("zchunk", |it| has(it, 0, b"\0ZCK1"), convert("unpack it with `unzck -c FILE >rootfs.img`")),
    ("a zip archive", archive::is_zip,
        convert("unpack it with `unzip -p FILE >rootfs.img`, if it holds just the image")),
    ("a 7z archive", archive::is_7z,
        convert("unpack it with `7z x -so FILE >rootfs.img`, if it holds just the image")),
    ("a rar archive", archive::is_rar, convert("unpack it with `unrar x FILE`")),
    ("an ar archive, such as a .deb or .ipk", archive::is_ar, NOT_THE_ROOT),
    ("an RPM package", archive::is_rpm, NOT_THE_ROOT),
    ("a cpio archive", |it| has(it, 0, b"07070") || is_binary_cpio(it), FROM_CPIO),
    ("a tar archive", |it| archive::is_tar(it) || is_old_tar(it), FROM_TAR),
    ("an Android sparse image", |it| has(it, 0, b"\x3a\xff\x26\xed"),
        convert("expand it with `simg2img FILE rootfs.img`")),
    ("a qcow2 disk", app::is_qcow2, FROM_VIRTUAL),
    ("a VMDK disk", |it| has(it, 0, b"KDMV"), FROM_VIRTUAL),
    ("a VDI disk", |it| has(it, 64, b"\x7f\x10\xda\xbe"), FROM_VIRTUAL),
    ("a VHD disk", |it| has(it, 0, b"conectix"), FROM_VIRTUAL),
    ("a VHDX disk", |it| has(it, 0, b"vhdxfile"), FROM_VIRTUAL),
    ("a uImage", |it| has(it, 0, b"\x27\x05\x19\x56"),
        convert("take off its header with `tail -c +65 FILE >rootfs.img`")),
    ("a cloop image", |it| has(it, 0, b"#!/bin/sh\n#V2.0 Format"),
        convert("unpack it with `extract_compressed_fs FILE rootfs.img`")),
    ("a UBI image", |it| has(it, 0, b"UBI#"), FOR_FLASH),
    ("a UBIFS image", |it| has(it, 0, b"\x31\x18\x10\x06"), FOR_FLASH),
    ("a JFFS2 image", is_jffs2, FOR_FLASH),
    ("a YAFFS2 image", |it| has(it, 1, b"\0\0\0\x01\0\0\0\xff\xff"), FOR_FLASH),
    ("TRX firmware", |it| has(it, 0, b"HDR0"), FOR_FLASH),
    ("a Linux kernel", is_kernel, NOT_THE_ROOT),
    ("an ELF program", app::is_elf, NOT_THE_ROOT),
    ("a delta", |it| has(it, 0, b"slotup-delta "),
        Remedy::Replace("take the packed image; only a catalog entry can name its deltas")),
    ("a zsync control file", |it| has(it, 0, b"zsync: "),
        Remedy::Replace("take the file that it describes")),
    ("encrypted by OpenSSL", |it| has(it, 0, b"Salted__"),
        convert("decrypt it with `openssl enc -d -in FILE -out rootfs.img` and its cipher")),
    ("encrypted by age", |it| has(it, 0, b"age-encryption.org/"),
        convert("decrypt it with `age -d -o rootfs.img FILE`")),
    ("a Git LFS pointer", |it| has(it, 0, b"version https://git-lfs"),
        Remedy::Replace("fetch the file itself with `git lfs pull`")),
];

/// These formats are no root file system, but some boards boot them from a slot.
#[rustfmt::skip]
const BOOT_IMAGES: &[KnownFormat] = &[
    ("a FIT image or a device tree", |it| has(it, 0, b"\xd0\x0d\xfe\xed"), NOT_THE_ROOT),
    ("an Android boot image", |it| has(it, 0, b"ANDROID!"), NOT_THE_ROOT),
    ("a FAT file system", |it| has(it, 54, b"FAT1") || has(it, 82, b"FAT32"), NOT_THE_ROOT),
];

const fn convert(advice: &'static str) -> Remedy {
    Remedy::Convert(Cow::Borrowed(advice))
}

/// Recognises the formats that have a magic number at or near their start.
pub fn by_leading_magic(start: &[u8]) -> Option<Unbootable> {
    let row = LEADING.iter().position(|(_, test, _)| test(start))?;
    let (name, _, remedy) = LEADING[row].clone();
    Some(Unbootable::new(ContentKind::Listed(row), name, remedy))
}

/// Recognises a GPT by its magic numbers alone, for a disk whose partition entries cannot be read.
pub fn gpt(start: &[u8]) -> Option<Unbootable> {
    let has_header = [512, 4096].iter().any(|&at| has(start, at, b"EFI PART"));
    let is_protective = has(start, 450, b"\xee") && has(start, 454, b"\x01\0\0\0");
    let name = "a whole disk with a partition table (GPT)";
    let advice = "cut out the root partition with dd; `sfdisk -l FILE` shows where it lies";
    (has_header || is_protective && has(start, 510, b"\x55\xaa"))
        .then(|| Unbootable::new(ContentKind::GptDisk, name, convert(advice)))
}

/// Recognises the image of a CD or DVD.
pub fn iso(start: &[u8]) -> Option<Unbootable> {
    has(start, 0x8001, b"CD001")
        .then(|| Unbootable::new(ContentKind::Iso, "an ISO 9660 image", NOT_THE_ROOT))
}

/// Recognises the formats that some boards boot from a slot, although they are no root file system.
pub fn boot_image(start: &[u8]) -> Option<Unbootable> {
    let (name, _, remedy) = BOOT_IMAGES.iter().find(|(_, test, _)| test(start))?;
    Some(Unbootable::new(
        ContentKind::BootImage,
        name,
        remedy.clone(),
    ))
}

/// Whether `start` is a JFFS2 image, in either byte order.
fn is_jffs2(start: &[u8]) -> bool {
    let little_endian = has(start, 0, b"\x85\x19\x03\x20") || has(start, 0, b"\x85\x19\x01\xe0");
    little_endian || has(start, 0, b"\x19\x85\x20\x03") || has(start, 0, b"\x19\x85\xe0\x01")
}

/// Whether `start` is a Linux kernel for arm64, ARM, RISC-V or x86, or a compressed one for EFI.
fn is_kernel(start: &[u8]) -> bool {
    has(start, 56, b"ARM\x64")
        || has(start, 36, b"\x18\x28\x6f\x01")
        || has(start, 56, b"RSC\x05")
        || has(start, 514, b"HdrS")
        || has(start, 0, b"MZ\0\0zimg")
}

/// Whether `start` is a cpio archive in the old binary format. Its magic number has only two bytes,
/// so this also checks that the first file's name ends where the header says.
fn is_binary_cpio(start: &[u8]) -> bool {
    let length = number(start, 20, 2) as usize;
    let name = start.get(26..26 + length).and_then(<[u8]>::split_last);
    has(start, 0, b"\xc7\x71") && name.is_some_and(|(&last, name)| last == 0 && !name.contains(&0))
}

/// Whether `start` is a tar archive of Version 7 Unix. That format has no magic number, so this
/// checks the header's checksum, which is in octal.
fn is_old_tar(start: &[u8]) -> bool {
    let Some(header) = start.get(..512) else {
        return false;
    };
    let others = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]);
    let sum: u32 = others.map(|&byte| u32::from(byte)).sum();
    has(header, 148, format!("{sum:06o}").as_bytes())
}

/// Whether `start` is an .lzma file, which has no magic number.
///
/// Its header has a byte of properties, the dictionary's size, which is a multiple of 64 KiB, and
/// then the raw size or else all ones. A zero follows. If the header has a size, only the usual
/// properties are accepted, because other bytes would match too often.
fn is_lzma(start: &[u8]) -> bool {
    match start {
        [0..=224, 0, 0, ..] if has(start, 5, b"\xff\xff\xff\xff\xff\xff\xff\xff\0") => true,
        [0x5d | 0x6d, 0, 0, ..] => has(start, 11, &[0; 3]),
        _ => false,
    }
}
