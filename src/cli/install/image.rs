//! Works out what to install if the argument of `slotup install` is an image.

use std::os::unix::fs::FileTypeExt;

use anyhow::Result;

use super::request::{ATTEMPT, InstallRequest};
use crate::cli::args::InstallArguments;
use crate::config::DownloadSettings;
use crate::fault::fail;
use crate::image::{ExpectedImage, Format, ImageStep, Observer, OpenedImage, Stream};
use crate::install::Provenance;
use crate::source::{Authenticity, Location};

/// Opens `source` to read the metadata of a packed image, unless the `arguments` make that needless.
///
/// The header has no checksum, so a remote source is opened up to three times, until the same
/// metadata has arrived twice in a row. Metadata from a server without ranges is accepted at once,
/// because that server would send the whole file again.
pub fn open_for_metadata(
    source: &Location,
    arguments: &InstallArguments,
    settings: &DownloadSettings,
) -> Result<Option<OpenedImage>> {
    if arguments.version.is_some() && arguments.sha256.is_some() {
        return Ok(None);
    }
    let mut last = open(source, arguments, settings)?;
    for _ in 0..2 {
        if !source.is_remote() || last.metadata().is_some() && !last.has_ranges() {
            break;
        }
        let earlier = std::mem::replace(&mut last, open(source, arguments, settings)?);
        if earlier.metadata() == last.metadata() {
            break;
        }
    }
    Ok(Some(last))
}

fn open(
    source: &Location,
    arguments: &InstallArguments,
    settings: &DownloadSettings,
) -> Result<OpenedImage> {
    let format = Format::raw_if(arguments.raw);
    OpenedImage::new(source, format, settings, ATTEMPT, &mut |_| {})
}

/// Works out what to install from the `arguments`. The header of a packed image, if that is
/// `opened`, supplies what they leave out.
pub fn request(
    source: Location,
    mut opened: Option<OpenedImage>,
    arguments: &InstallArguments,
    settings: &DownloadSettings,
) -> Result<InstallRequest> {
    let metadata = opened.as_ref().and_then(OpenedImage::metadata);
    let digest = arguments
        .sha256
        .or(metadata.map(|metadata| metadata.digest));
    let Some(version) = arguments
        .version
        .clone()
        .or(metadata.map(|metadata| metadata.version.clone()))
    else {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --version"
        );
    };
    // A stream needs a checksum, because one that is cut off looks just like one that is complete.
    let is_stream = match &source {
        Location::File(path) => path
            .metadata()
            .is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_char_device()),
        _ => true,
    };
    if is_stream && digest.is_none() {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --sha256, the checksum of its raw \
             bytes"
        );
    }
    // Without --sha256, the checksum comes from the header. It can be trusted only as far as the
    // path by which the header came.
    let header = opened.as_ref().filter(|_| arguments.sha256.is_none());
    let (file_digest, unprotected) = match header.map(OpenedImage::authenticity) {
        Some(Authenticity::IfFileHas(digest)) => (Some(digest), None),
        Some(Authenticity::Unprotected) if source.is_trusted() => {
            (None, Some(format!("the server that {source} redirects to")))
        }
        Some(Authenticity::Unprotected) => (None, Some(source.to_string())),
        Some(Authenticity::Trusted) | None => (None, None),
    };
    let mut expected = ExpectedImage {
        digest,
        size: arguments.size,
    };
    // A signature covers the checksum and the size, and is checked before the first write. If they
    // are not both given, the file is read once to find them.
    if arguments.signature.is_some()
        && !is_stream
        && metadata.is_none()
        && digest.zip(expected.size).is_none()
    {
        let image = opened
            .take()
            .map_or_else(|| open(&source, arguments, settings), Ok)?;
        let quiet: Observer = &mut |_| {};
        let stream = Stream::new(image, None, quiet)?;
        let (digest, size) = stream.measure(ImageStep::Verifying, quiet, |_| Ok(()))?;
        expected.digest.get_or_insert(digest);
        expected.size.get_or_insert(size);
    }
    Ok(InstallRequest {
        source,
        format: Format::raw_if(arguments.raw),
        opened,
        kubernetes: version.kubernetes(),
        version,
        expected,
        deltas: Vec::new(),
        provenance: Provenance {
            signatures: Vec::from_iter(arguments.signature.clone()),
            unprotected,
            allows_unsigned: arguments.allow_unsigned,
        },
        file_digest,
        later: Vec::new(),
    })
}
