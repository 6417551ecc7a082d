//! `slotup pack` makes a packed image, its deltas and its catalog entry.

mod arguments;
mod delta;
mod encoded;
mod entry;
mod inputs;
mod join;
mod packer;
mod signing;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use log::{info, warn};
use tempfile::NamedTempFile;

pub use self::arguments::PackArguments;
use self::entry::{beside, delta_entry, entry};
use self::inputs::InputFiles;
use self::packer::Packer;
use self::signing::PrivateKey;
use crate::config::{Config, DownloadSettings};
use crate::fault::{Because, Reason, fail};
use crate::host::{ConfigFile, Host, temporary_beside};
use crate::image::delta::choose::saves_enough;
use crate::image::{ExpectedImage, Format, Observer, OpenedImage, Stream};
use crate::release::{ImageMetadata, Parts};
use crate::source::{Attempt, Authenticity, Location, Reference};
use crate::text;
use crate::workstation::hangup::catch_hangup;
use crate::workstation::unpack::check_against_header;

/// An older image that `--from` names, and from which a delta is made.
struct DeltaBase {
    source: Location,
    opened: OpenedImage,
    metadata: ImageMetadata,
    /// The path that the delta is written to.
    path: PathBuf,
}

/// Writes the packed image and its deltas, and returns the catalog entry. Each file is written as a
/// temporary draft, and gets its name only once all of them have been made.
pub fn run(
    arguments: PackArguments,
    root: Option<PathBuf>,
    config_file: Option<PathBuf>,
    observer: Observer,
) -> Result<String> {
    catch_hangup()?;
    // `pack` reads a configuration only if it is given one, and needs it only for a download.
    let config = Host::new(root).and_then(|host| match &config_file {
        None => Ok(host.with_default_paths(Config::default())),
        path => ConfigFile::read(&host, path.clone())?.config,
    });
    let (source, path) = (
        Location::from_argument(&arguments.image)?,
        &arguments.output,
    );
    let mut bases = arguments
        .from
        .iter()
        .flat_map(|text| Location::from_argument(text));
    let settings = &match config {
        Err(error) if source.is_remote() || bases.any(|base| base.is_remote()) => {
            return Err(error);
        }
        Err(error) => {
            warn!("{error:#}; going on without it, since nothing is downloaded");
            DownloadSettings::default()
        }
        Ok(config) => config.download,
    };
    let inputs = InputFiles::of(
        &arguments,
        [config_file, settings.auth.clone(), settings.ca_file.clone()],
    );
    let scratch = || anyhow::Ok(temporary_beside(path).context("--output")?.into_file());
    let frames = scratch()?;
    let key = arguments.key.as_ref().map(|path| {
        PrivateKey::parse(&text::read_file(path)?).with_context(|| path.display().to_string())
    });
    let key = key.transpose().because(Reason::InvalidConfig)?;
    let url = arguments.url.clone();
    if let Some(url) = url.as_ref().filter(|it| Reference::is_meant(it)) {
        let refused = Location::remote(url).context("boards would refuse --url");
        refused.because(Reason::InvalidConfig)?;
    }
    let open = |source: &Location, format| {
        if matches!(source, Location::File(path) if path.is_dir()) {
            fail!(
                SourceUnavailable,
                "{source} is a folder; make a file system of it, for example with \
                 `mke2fs -t ext4 -d DIR rootfs.img SIZE`"
            );
        }
        OpenedImage::new(source, format, settings, Attempt::default(), &mut |_| {})
    };
    let bases = open_bases(&arguments, &|source| open(source, Format::Detected))?;
    let opened = require_authentic(open(&source, Format::raw_if(arguments.raw))?, &source)?;
    let earlier = opened.metadata().cloned();
    // A packed image may be packed again in place, since the result holds the same image.
    if earlier.is_none() || !arguments.part.is_empty() {
        inputs.check_is_not_image(path)?;
    }
    inputs.check_is_no_other_input(path)?;
    for base in &bases {
        inputs.check_is_not_image(&base.path)?;
        inputs.check_is_no_other_input(&base.path)?;
    }
    let opened = match &arguments.part[..] {
        [] => opened,
        files => {
            let joined = temporary_beside(path)?;
            let open_part = |file: &Location| {
                require_authentic(open(file, Format::raw_if(arguments.raw))?, file)
            };
            join::join(opened, files, &open_part, joined.as_file(), observer)?;
            open(&Location::File(joined.path().into()), Format::Raw)?
        }
    };
    let header = opened.metadata().cloned();
    let mut image = Stream::new(opened, None, observer)?;
    ExpectedImage::default().check_start(&mut image, None)?;
    let parts = Parts::of_image(image.peek(observer)?.unwrap_or_default());
    let packer = Packer::compress(image, arguments.level, frames, observer)?;
    let (digest, size) = packer.digest_and_size();
    if let Some(header) = &header {
        check_against_header(header, digest, size).with_context(|| source.to_string())?;
    }
    let mut metadata = ImageMetadata {
        version: arguments.version,
        compatible: arguments.compatible,
        size,
        digest,
        parts,
        signature: arguments.signature,
    };
    if let Some(earlier) = &earlier {
        carry_over(earlier, &mut metadata);
    }
    if let Some(key) = key {
        metadata.signature = Some(key.sign(&metadata)?);
    }
    if earlier.is_some_and(|it| it.signature.is_some()) && metadata.signature.is_none() {
        inputs
            .check_is_not_image(path)
            .context("its signature would be lost")?;
    }
    let mut packed = temporary_beside(path)?;
    let written = packer.write(&metadata, packed.as_file_mut());
    written.with_context(|| cannot_write(path))?;

    let url = url.as_deref();
    let mut entry = entry(&metadata, url.unwrap_or(&name_of(path)));
    if !bases.is_empty() {
        entry += "deltas:\n";
    }
    let mut drafts: Vec<(NamedTempFile, PathBuf)> = Vec::new();
    for base in bases {
        let mut draft = temporary_beside(&base.path)?;
        let new = open(&Location::File(packed.path().into()), Format::Detected)?;
        let from = (Stream::new(base.opened, None, observer)?, &base.metadata);
        let to = (Stream::new(new, None, observer)?, &metadata);
        // A delta is small, so higher levels take little time, and they make it a tenth smaller.
        let level = (arguments.level + 2).min(19);
        let is_useful = delta::make(from, to, level, &scratch, draft.as_file_mut(), observer)
            .with_context(|| format!("--from {}", base.source))?;
        let [own, whole] = [&draft, &packed].map(|it| it.as_file().metadata().map(|it| it.len()));
        let (own, whole, version) = (ByteSize(own?), ByteSize(whole?), &base.metadata.version);
        info!("the delta from {version} has {own}, and the packed image {whole}");
        if !is_useful || !saves_enough(own.0, whole.0) {
            warn!("it saves too little, so boards will not use it");
        }
        let name = name_of(&base.path);
        entry += &delta_entry(
            &base.metadata,
            &url.map_or(name.clone(), |url| beside(url, &name)),
        );
        drafts.push((draft, base.path));
    }
    drafts.push((packed, path.clone()));
    for (draft, path) in drafts {
        draft.persist(&path).with_context(|| cannot_write(&path))?;
    }
    Ok(entry)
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

/// Has the new `metadata` of an image that was packed before keep the `earlier` board, unless
/// another is named, and keep a signature that is still valid.
fn carry_over(earlier: &ImageMetadata, metadata: &mut ImageMetadata) {
    metadata.compatible = metadata.compatible.take().or(earlier.compatible.clone());
    if metadata.statement() == earlier.statement() {
        metadata.signature = metadata.signature.or(earlier.signature);
    }
}

/// Opens and checks the images that `--from` names. This comes before the packing, which takes
/// minutes, so that a mistake shows at once.
fn open_bases(
    arguments: &PackArguments,
    open: &dyn Fn(&Location) -> Result<OpenedImage>,
) -> Result<Vec<DeltaBase>> {
    let mut bases: Vec<DeltaBase> = Vec::new();
    for text in &arguments.from {
        let source = Location::from_argument(text)?;
        if source == Location::Stdin {
            fail!(InvalidConfig, "--from takes a file or a URL");
        }
        let opened = open(&source).context("--from")?;
        let Some(metadata) = opened.metadata().cloned() else {
            fail!(
                InvalidConfig,
                "--from {source} is not a packed image; pack it first, with its own --version \
                 (--level 1 will do)"
            );
        };
        let mut path = arguments.output.clone().into_os_string();
        path.push(format!(".from-{}.delta", metadata.version.as_label()));
        let path = PathBuf::from(path);
        temporary_beside(&path)?;
        match bases.iter().find(|base| base.path == path) {
            Some(other) if other.metadata.digest == metadata.digest => {}
            Some(other) => fail!(
                InvalidConfig,
                "--from {} and {source} are different images with the same version {}",
                other.source,
                metadata.version
            ),
            None => bases.push(DeltaBase {
                source,
                opened,
                metadata,
                path,
            }),
        }
    }
    Ok(bases)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}
