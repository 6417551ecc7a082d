//! Makes `boot.scr`, which is board/common/boot.cmd in U-Boot's legacy image format.

const SOURCE: &str = include_str!("../../../board/common/boot.cmd");

const MAGIC: u32 = 0x2705_1956;
/// The header's codes for Linux, arm64, a script, and no compression.
const KIND: [u8; 4] = [5, 22, 6, 0];
const NAME: &[u8; 32] = b"slotup A/B boot script\0\0\0\0\0\0\0\0\0\0";

/// Text that only this script has, in whatever format it is wrapped.
pub const MARK: &str = "slotup.boots=";

/// Returns the bytes that `mkimage -A arm64 -T script -C none` makes of the script, with no
/// comments and no date.
pub fn boot_scr() -> Vec<u8> {
    let lines = SOURCE.split_inclusive('\n');
    let text: String = lines.filter(|line| !line.starts_with('#')).collect();
    // A script is stored as a list of lengths that ends in 0, and then its text.
    let lengths = [text.len() as u32, 0].map(u32::to_be_bytes);
    let data = [lengths.as_flattened(), text.as_bytes()].concat();

    // The words are the magic number, the header's CRC, the date, the size, two addresses, and the
    // data's CRC.
    let header = |crc| {
        let words = [
            MAGIC,
            crc,
            0,
            data.len() as u32,
            0,
            0,
            crc32fast::hash(&data),
        ];
        [words.map(u32::to_be_bytes).as_flattened(), &KIND, NAME].concat()
    };
    [header(crc32fast::hash(&header(0))), data].concat()
}
