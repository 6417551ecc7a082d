//! Finding an environment whose place nobody wrote down, by its CRC.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::env::Env;
use super::format::Form;
use super::fw_config::Place;

/// Firmware keeps to the start of a disk.
const SEARCHED: u64 = 32 << 20;
const LARGEST: usize = 1 << 20;

pub struct Found {
    pub place: Place,
    pub form: Form,
    can_fall_back: bool,
}

/// Every valid copy that starts at a sector boundary in the first 32 MiB.
pub fn search(device: &Path) -> Vec<Found> {
    let mut bytes = Vec::new();
    // What was read before an error is still worth searching.
    let _ = File::open(device).and_then(|file| file.take(SEARCHED).read_to_end(&mut bytes));
    let found_at = |offset: usize| {
        let copy = &bytes[offset..bytes.len().min(offset + LARGEST)];
        // Trying every size is slow, so first look for the start of a variable's name.
        let name = copy.get(5..69)?.split(|&byte| byte == b'=').next()?;
        name.iter().all(u8::is_ascii_graphic).then_some(())?;
        let (form, size) = Form::guess(copy)?;
        let env = Env::parse(form.decode(&copy[..size])?.1).ok()?;
        Some(Found {
            place: Place {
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

/// The two places, if all that `device` holds is one redundant environment that is
/// set up for A/B booting.
pub fn search_pair(device: &Path) -> Option<Vec<Place>> {
    let pair: [Found; 2] = search(device).try_into().ok()?;
    let fits = |copy: &Found| copy.form == Form::Redundant && copy.can_fall_back;
    let is_pair = pair.iter().all(fits) && pair[0].place.size == pair[1].place.size;
    is_pair.then(|| pair.map(|copy| copy.place).into())
}
