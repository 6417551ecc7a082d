//! Searches a device for an environment whose location is not known. A copy is recognised by its
//! CRC.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::env::Env;
use super::format::Form;
use super::fw_config::CopyLocation;

/// Only this many bytes are searched, because firmware is stored at the start of a disk.
const SEARCHED_BYTES: u64 = 32 << 20;
const MAX_COPY_SIZE: usize = 1 << 20;

/// A valid copy of an environment that [`search`] has found.
pub struct Found {
    pub place: CopyLocation,
    pub form: Form,
    /// Whether the copy has an `altbootcmd`, which shows that it is set up for A/B booting.
    can_fall_back: bool,
}

/// Returns every valid copy that starts at a sector boundary in the first 32 MiB of `device`.
pub fn search(device: &Path) -> Vec<Found> {
    let mut bytes = Vec::new();
    // What was read before an error is still worth searching.
    let _ = File::open(device).and_then(|file| file.take(SEARCHED_BYTES).read_to_end(&mut bytes));
    let found_at = |offset: usize| {
        let copy = &bytes[offset..bytes.len().min(offset + MAX_COPY_SIZE)];
        // Trying every size is slow, so an offset is skipped unless a variable's name follows it.
        let name = copy.get(5..69)?.split(|&byte| byte == b'=').next()?;
        name.iter().all(u8::is_ascii_graphic).then_some(())?;
        let (form, size) = Form::guess(copy)?;
        let env = Env::parse(form.decode(&copy[..size])?.1).ok()?;
        Some(Found {
            place: CopyLocation {
                device: device.into(),
                offset: offset as i64,
                size,
            },
            form,
            can_fall_back: env.get("altbootcmd").is_some(),
        })
    };
    (0..bytes.len()).step_by(512).filter_map(found_at).collect()
}

/// Returns the locations of the two copies, if `device` holds exactly one environment, and that is
/// redundant and set up for A/B booting.
pub fn search_pair(device: &Path) -> Option<Vec<CopyLocation>> {
    let pair: [Found; 2] = search(device).try_into().ok()?;
    let fits = |copy: &Found| copy.form == Form::Redundant && copy.can_fall_back;
    let is_pair = pair.iter().all(fits) && pair[0].place.size == pair[1].place.size;
    is_pair.then(|| pair.map(|copy| copy.place).into())
}
