//! `slotup install`: what its arguments have to say.

use anyhow::Result;

use super::args;
use crate::fault::fail;
use crate::image::{Expected, Location};
use crate::update::console::Install;

pub fn request(arguments: args::Install) -> Result<Install> {
    let source = args::location(&arguments.source)?;
    // A stream that is cut off looks just like one that is complete.
    let is_stream = match &source {
        Location::File(path) => path.metadata().is_ok_and(|file| {
            use std::os::unix::fs::FileTypeExt;
            file.file_type().is_fifo() || file.file_type().is_char_device()
        }),
        _ => true,
    };
    if is_stream && arguments.sha256.is_none() {
        fail!(
            InvalidConfig,
            "an image from {source} needs --sha256, the digest of its raw bytes"
        );
    }
    Ok(Install {
        source,
        version: arguments.version,
        expected: Expected {
            digest: arguments.sha256,
            size: arguments.size,
        },
        slot: arguments.slot,
        reboot: arguments.reboot,
    })
}
