//! Makes the delta from one older image, as a temporary file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use log::info;
use tempfile::NamedTempFile;

use super::delta;
use super::input::open_file;
use crate::host::temporary_beside;
use crate::image::delta::choose::saves_enough;
use crate::image::{Format, Observer, OpenedImage, Stream};
use crate::release::{ImageMetadata, Version};

/// An older packed image, from which a delta is going to be made.
pub struct DeltaBase {
    opened: OpenedImage,
    pub metadata: ImageMetadata,
}

/// A delta that has yet to get its name.
pub struct DeltaDraft {
    pub file: NamedTempFile,
    /// Whether the delta saves enough for a board to use it.
    pub is_useful: bool,
}

impl DeltaBase {
    /// Returns `None` if the image is not packed.
    pub fn new(opened: OpenedImage) -> Option<Self> {
        let metadata = opened.metadata()?.clone();
        Some(Self { opened, metadata })
    }

    /// Makes the delta to the image in the file `packed`, as a temporary file `beside` that path.
    /// `level` is the zstd level at which the image was packed.
    pub fn make_delta(
        self,
        packed: &Path,
        beside: &Path,
        level: i32,
        observer: Observer,
    ) -> Result<DeltaDraft> {
        let mut file = temporary_beside(beside)?;
        let new = open_file(packed, Format::Detected)?;
        let metadata = new
            .metadata()
            .context("the new image is not packed")?
            .clone();
        let scratch = || Ok(temporary_beside(beside)?.into_file());
        let from = (Stream::new(self.opened, None, observer)?, &self.metadata);
        let to = (Stream::new(new, None, observer)?, &metadata);
        // A delta is small, so higher levels take little time, and they make it a tenth smaller.
        let level = (level + 2).min(19);
        let has_samples = delta::make(from, to, level, &scratch, file.as_file_mut(), observer)?;
        let [own, whole] = [file.path(), packed].map(|it| it.metadata().map(|it| it.len()));
        let (own, whole, version) = (ByteSize(own?), ByteSize(whole?), &self.metadata.version);
        info!("the delta from {version} has {own}, and the packed image {whole}");
        let is_useful = has_samples && saves_enough(own.0, whole.0);
        Ok(DeltaDraft { file, is_useful })
    }
}

/// Returns the path of the delta `from` that version to the packed image at `image`.
pub fn delta_path(image: &Path, from: &Version) -> PathBuf {
    let mut path = image.as_os_str().to_owned();
    path.push(format!(".from-{}.delta", from.as_label()));
    path.into()
}
