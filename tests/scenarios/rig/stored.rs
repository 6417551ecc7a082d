//! A model of how U-Boot reads and writes the bytes of a redundant environment. It shares no code
//! with slotup, and the scenarios in `qemu` compare it with the real U-Boot.

use std::ffi::CStr;

use super::bootloader::Variables;

/// Returns the flag and the variables of each of the two copies, or `None` for a copy whose CRC is
/// wrong. The flag is a counter that tells which copy is newer.
pub fn copies(env: &[u8]) -> [Option<(u8, Variables)>; 2] {
    let size = env.len() / 2;
    [0, 1].map(|index| {
        let (header, data) = env[index * size..][..size].split_at(5);
        (header[..4] == crc32fast::hash(data).to_le_bytes()).then(|| {
            let (mut variables, mut rest) = (Variables::new(), data);
            while let Ok(entry) = CStr::from_bytes_until_nul(rest)
                && let Some((name, value)) = entry.to_string_lossy().split_once('=')
            {
                variables.insert(name.into(), value.into());
                rest = &rest[entry.count_bytes() + 1..];
            }
            (header[4], variables)
        })
    })
}

/// Returns the index, the flag and the variables of the copy that U-Boot uses, or `None` if neither
/// copy is valid.
pub fn live(env: &[u8]) -> Option<(usize, u8, Variables)> {
    let valid = copies(env).into_iter().enumerate();
    let valid =
        valid.filter_map(|(index, copy)| copy.map(|(flag, variables)| (index, flag, variables)));
    valid.reduce(|first, second| match (first.1, second.1) {
        (255, 0) => second,
        (0, 255) => first,
        (one, other) if other > one => second,
        _ => first,
    })
}

/// Returns the `size` bytes of one copy of a redundant environment.
pub fn encode(variables: &Variables, flag: u8, size: usize) -> Vec<u8> {
    let entries = variables
        .iter()
        .map(|(name, value)| format!("{name}={value}\0"));
    let mut data = entries.collect::<String>().into_bytes();
    data.extend_from_slice(&vec![0; size - 5 - data.len()]);
    [&crc32fast::hash(&data).to_le_bytes()[..], &[flag], &data].concat()
}
