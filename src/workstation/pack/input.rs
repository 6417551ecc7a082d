//! Reads the image that `pack` or `publish` is given, and makes a packed image of it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::arguments::ImageArguments;
use super::join::join;
use super::packer::Packer;
use super::signing::{Signers, keep_signatures};
use crate::config::DownloadSettings;
use crate::fault::fail;
use crate::host::temporary_beside;
use crate::image::{ExpectedImage, Format, ImageStep, Observer, OpenedImage, Stream};
use crate::release::{Digest, ImageMetadata, Parts};
use crate::source::{Attempt, Authenticity, Location};
use crate::workstation::unpack::check_against_header;

/// The image to pack, of which only the first bytes have been read.
pub struct Input<'a> {
    arguments: &'a ImageArguments,
    settings: &'a DownloadSettings,
    source: Location,
    opened: Option<OpenedImage>,
    /// The metadata that the image has already, if it is a packed one.
    pub earlier: Option<ImageMetadata>,
    /// The metadata that a catalog lists for the image. Its signatures stay first.
    pub published: Option<ImageMetadata>,
    signers: Signers,
}

impl<'a> Input<'a> {
    /// Reads the keys and opens the image, so that a mistake in either shows before the long work.
    pub fn open(arguments: &'a ImageArguments, settings: &'a DownloadSettings) -> Result<Self> {
        let (signers, source) = (
            Signers::read(arguments)?,
            Location::from_argument(&arguments.image)?,
        );
        let opened = open_image(&source, Format::raw_if(arguments.raw), settings)?;
        let opened = require_authentic(opened, &source)?;
        Ok(Self {
            arguments,
            settings,
            source,
            earlier: opened.metadata().cloned(),
            opened: Some(opened),
            published: None,
            signers,
        })
    }

    /// Returns the board that the image is for. An image that was packed before keeps its board,
    /// unless another is named.
    pub fn compatible(&self) -> Option<String> {
        let earlier = self.earlier.as_ref().and_then(|it| it.compatible.clone());
        self.arguments.compatible.clone().or(earlier)
    }

    /// Packs and signs the image, and returns it as a temporary file `beside` that path.
    pub fn pack(
        &mut self,
        beside: &Path,
        observer: Observer,
    ) -> Result<(NamedTempFile, ImageMetadata)> {
        let frames = temporary_beside(beside)?.into_file();
        let (mut image, header) = self.stream(beside, observer)?;
        let parts = Parts::of_image(image.peek(observer)?.unwrap_or_default());
        let packer = Packer::compress(image, self.arguments.level, frames, observer)?;
        let (digest, size) = self.checked(header, packer.digest_and_size())?;
        let version = self.arguments.version.clone();
        let mut metadata = ImageMetadata {
            parts,
            ..ImageMetadata::unsigned(version, self.compatible(), size, digest)
        };
        self.sign(&mut metadata)?;
        let mut packed = temporary_beside(beside)?;
        let written = packer.write(&metadata, packed.as_file_mut());
        written.with_context(|| cannot_write(beside))?;
        Ok((packed, metadata))
    }

    /// Returns the image's signed metadata, without packing it. Parts are joined in a temporary
    /// file `beside` that path.
    pub fn identify(&mut self, beside: &Path, observer: Observer) -> Result<ImageMetadata> {
        let (image, header) = self.stream(beside, observer)?;
        let measured = image.measure(ImageStep::Packing("hashing"), observer, |_| Ok(()))?;
        let (digest, size) = self.checked(header, measured)?;
        let version = self.arguments.version.clone();
        let mut metadata = ImageMetadata::unsigned(version, self.compatible(), size, digest);
        self.sign(&mut metadata)?;
        Ok(metadata)
    }

    /// Adds to `metadata` the published signatures, then those that the arguments ask for, and then
    /// those that the image had already.
    fn sign(&self, metadata: &mut ImageMetadata) -> Result<()> {
        if let Some(published) = &self.published {
            keep_signatures(published, metadata)?;
        }
        self.signers.sign(metadata)?;
        let earlier = self.earlier.as_ref();
        earlier.map_or(Ok(()), |earlier| keep_signatures(earlier, metadata))
    }

    /// Returns the raw image with all its parts, and the header that those bytes have to match.
    fn stream(
        &mut self,
        beside: &Path,
        observer: Observer,
    ) -> Result<(Stream, Option<ImageMetadata>)> {
        let mut opened = self
            .opened
            .take()
            .context("the image has been read already")?;
        if !self.arguments.part.is_empty() {
            let (joined, format) = (
                temporary_beside(beside)?,
                Format::raw_if(self.arguments.raw),
            );
            let open =
                |file: &Location| require_authentic(open_image(file, format, self.settings)?, file);
            join(
                opened,
                &self.arguments.part,
                &open,
                joined.as_file(),
                observer,
            )?;
            opened = open_file(joined.path(), Format::Raw)?;
        }
        let header = opened.metadata().cloned();
        let mut image = Stream::new(opened, None, observer)?;
        ExpectedImage::default().check_start(&mut image, None)?;
        Ok((image, header))
    }

    fn checked(
        &self,
        header: Option<ImageMetadata>,
        (digest, size): (Digest, u64),
    ) -> Result<(Digest, u64)> {
        if let Some(header) = &header {
            check_against_header(header, digest, size).with_context(|| self.source.to_string())?;
        }
        Ok((digest, size))
    }
}

pub fn open_image(
    source: &Location,
    format: Format,
    settings: &DownloadSettings,
) -> Result<OpenedImage> {
    if matches!(source, Location::File(path) if path.is_dir()) {
        fail!(
            SourceUnavailable,
            "{source} is a folder; make a file system of it, for example with \
             `mke2fs -t ext4 -d DIR rootfs.img SIZE`"
        );
    }
    OpenedImage::new(source, format, settings, Attempt::default(), &mut |_| {})
}

pub fn open_file(path: impl Into<PathBuf>, format: Format) -> Result<OpenedImage> {
    open_image(
        &Location::File(path.into()),
        format,
        &DownloadSettings::default(),
    )
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Returns the image if its bytes can be known to be the right ones, and fails otherwise. Those
/// bytes are about to get a checksum, and perhaps a signature.
fn require_authentic(mut opened: OpenedImage, source: &Location) -> Result<OpenedImage> {
    if opened.is_meant_as_packed() && opened.metadata().is_none() {
        fail!(
            CorruptImage,
            "{source} is a packed image whose header cannot be read, so its bytes cannot be checked"
        );
    }
    match opened.authenticity() {
        Authenticity::Trusted => {}
        Authenticity::IfFileHas(digest) => opened.file_digest = Some(digest),
        Authenticity::Unprotected => fail!(
            UntrustedChecksum,
            "{source} comes without TLS, so anyone on the way could choose what is packed; use \
             https, or download it and check it first"
        ),
    }
    Ok(opened)
}
