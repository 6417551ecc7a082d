//! `slotup install`: from its arguments to a request.

use std::os::unix::fs::FileTypeExt;

use anyhow::Result;

use super::args;
use crate::config;
use crate::fault::fail;
use crate::image::{Activity, Expected, Format, Observer, Opened, Stream};
use crate::source::{Authenticity, Location};
use crate::update::Provenance;
use crate::update::console::{ATTEMPT, Install};

/// A packed image's header has no checksum, so it is believed once it has come twice.
/// A server without ranges would send the whole file for that.
fn open_for_label(source: &Location, open: impl Fn() -> Result<Opened>) -> Result<Opened> {
    let mut last = open()?;
    for _ in 0..2 {
        if !source.is_remote() || last.label().is_some() && !last.has_ranges() {
            break;
        }
        let earlier = std::mem::replace(&mut last, open()?);
        if earlier.label() == last.label() {
            break;
        }
    }
    Ok(last)
}

/// A packed image says what the arguments leave out.
pub fn request(arguments: args::Install, settings: &config::Download) -> Result<Install> {
    let source = Location::from_argument(&arguments.source)?;
    let format = Format::raw_if(arguments.raw);
    let open = || Opened::new(&source, format, settings, ATTEMPT, &mut |_| Ok(()));
    let needs_label = arguments.version.is_none() || arguments.sha256.is_none();
    let mut opened = needs_label
        .then(|| open_for_label(&source, open))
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
        Location::File(path) => path
            .metadata()
            .is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_char_device()),
        _ => true,
    };
    if is_stream && digest.is_none() {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --sha256, the digest of its raw bytes"
        );
    }
    // Without --sha256 the header gives the checksum, and is only as good as the way that it came.
    let header = opened.as_ref().filter(|_| arguments.sha256.is_none());
    let (file_digest, unprotected) = match header.map(Opened::authenticity) {
        Some(Authenticity::IfFileHas(digest)) => (Some(digest), None),
        Some(Authenticity::Unprotected) if source.is_trusted() => {
            (None, Some(format!("the server that {source} redirects to")))
        }
        Some(Authenticity::Unprotected) => (None, Some(source.to_string())),
        Some(Authenticity::Trusted) | None => (None, None),
    };
    let mut expected = Expected {
        digest,
        size: arguments.size,
    };
    // A signature covers the digest and the size, and is checked before the first write.
    if arguments.signature.is_some()
        && !is_stream
        && label.is_none()
        && digest.zip(expected.size).is_none()
    {
        let image = opened.take().map_or_else(open, Ok)?;
        let quiet: Observer = &mut |_| Ok(());
        let stream = Stream::new(image, None, quiet)?;
        let (digest, size) = stream.measure(Activity::VERIFYING, quiet, |_| Ok(()))?;
        expected.digest.get_or_insert(digest);
        expected.size.get_or_insert(size);
    }
    Ok(Install {
        source,
        format,
        opened,
        version,
        expected,
        provenance: Provenance {
            signature: arguments.signature,
            unprotected,
            is_waived: arguments.allow_unsigned,
        },
        file_digest,
        slot: arguments.slot,
        reboot: arguments.reboot,
    })
}
