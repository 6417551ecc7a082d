//! Reads magic numbers and fields from the first bytes of an image.

/// Whether `bytes` has `magic` at `offset`.
pub fn has(bytes: &[u8], offset: usize, magic: &[u8]) -> bool {
    bytes.get(offset..).is_some_and(|it| it.starts_with(magic))
}

/// Returns the little-endian number of `length` bytes, at most 8, at `offset`. Returns 0 if that
/// number would reach past the end of `bytes`.
pub fn number(bytes: &[u8], offset: usize, length: usize) -> u64 {
    let digits = bytes.get(offset..offset + length).unwrap_or_default();
    let add = |sum, &digit| sum << 8 | u64::from(digit);
    digits.iter().rev().fold(0, add)
}
