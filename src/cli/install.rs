//! `slotup install`: what its arguments have to say.

use anyhow::Result;

use super::args;
use crate::config;
use crate::fault::fail;
use crate::image::{Expected, Opened, Stream};
use crate::source::Location;
use crate::update::Voucher;
use crate::update::console::{Install, PATIENCE};

/// A packed image says what the arguments leave out.
pub fn request(arguments: args::Install, settings: &config::Download) -> Result<Install> {
    let source = args::location(&arguments.source)?;
    let opened = (arguments.version.is_none() || arguments.sha256.is_none())
        .then(|| Opened::new(&source, settings, PATIENCE, &mut |_| Ok(())))
        .transpose()?;
    let label = opened.as_ref().and_then(Opened::label);
    let digest = arguments.sha256.or(label.map(|label| label.digest));
    let Some(version) = arguments
        .version
        .or(label.map(|label| label.version.clone()))
    else {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --version"
        );
    };
    // A stream that is cut off looks just like one that is complete.
    let is_stream = match &source {
        Location::File(path) => path.metadata().is_ok_and(|file| {
            use std::os::unix::fs::FileTypeExt;
            file.file_type().is_fifo() || file.file_type().is_char_device()
        }),
        _ => true,
    };
    if is_stream && digest.is_none() {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --sha256, the digest of its raw bytes"
        );
    }
    let mut expected = Expected {
        digest,
        size: arguments.size,
    };
    // A signature has to be checked before the first write, and so beforehand.
    if arguments.signature.is_some()
        && !is_stream
        && label.is_none()
        && digest.zip(expected.size).is_none()
    {
        let again = Opened::new(&source, settings, PATIENCE, &mut |_| Ok(()))?;
        let (digest, size) = Stream::new(again, None, &mut |_| Ok(()))?.measure()?;
        expected.digest.get_or_insert(digest);
        expected.size.get_or_insert(size);
    }
    Ok(Install {
        source,
        opened,
        version,
        expected,
        voucher: Voucher {
            signature: arguments.signature,
            compatible: None,
            is_waived: arguments.allow_unsigned,
        },
        slot: arguments.slot,
        reboot: arguments.reboot,
    })
}
