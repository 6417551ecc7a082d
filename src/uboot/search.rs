//! Finding an environment whose place nobody wrote down, by its CRC.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::env::Env;
use super::format::Form;
use super::fw_config::Place;

/// Firmware keeps to the start of a disk.
const SEARCHED: u64 = 32 << 20;
const LARGEST: usize = 1 << 20;

pub struct Found {
    device: PathBuf,
    offset: usize,
    size: usize,
    form: Form,
    can_fall_back: bool,
}

/// Every valid copy that starts at a sector boundary in the first 32 MiB.
pub fn search(device: &Path) -> Vec<Found> {
    let mut bytes = Vec::new();
    // What was read before an error is still worth searching.
    let _ = File::open(device).and_then(|file| file.take(SEARCHED).read_to_end(&mut bytes));
    let found_at = |offset: usize| {
        let copy = &bytes[offset..bytes.len().min(offset + LARGEST)];
        let name = copy.get(5..69)?.split(|&byte| byte == b'=').next()?;
        name.iter().all(u8::is_ascii_graphic).then_some(())?;
        let (form, size) = Form::guess(copy)?;
        let env = Env::parse(form.decode(&copy[..size])?.1).ok()?;
        Some(Found {
            device: device.into(),
            offset,
            size,
            form,
            can_fall_back: env.get("altbootcmd").is_some(),
        })
    };
    (0..bytes.len()).step_by(512).filter_map(found_at).collect()
}

impl Found {
    /// The places, if what was found can be nothing but one redundant
    /// environment that is set up for A/B booting.
    pub(super) fn as_pair(found: &[Self]) -> Option<Vec<Place>> {
        let fits = |copy: &Self| {
            copy.form == Form::Redundant && copy.can_fall_back && copy.size == found[0].size
        };
        let place = |copy: &Self| Place {
            device: copy.device.clone(),
            offset: copy.offset as i64,
            size: copy.size,
        };
        (found.len() == 2 && found.iter().all(fits)).then(|| found.iter().map(place).collect())
    }

    pub fn form(&self) -> impl fmt::Display {
        self.form
    }
}

/// Its line for `fw_env.config`.
impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{} {:#x} {:#x}",
            self.device.display(),
            self.offset,
            self.size
        )
    }
}
