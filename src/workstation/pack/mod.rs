//! `slotup pack`: a packed image, its deltas, and its catalog entry.

mod delta;
mod encoded;
mod entry;
mod inputs;
mod packer;
mod signing;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use log::{info, warn};
use signal_hook::consts::SIGHUP;
use tempfile::NamedTempFile;

use self::entry::{beside, delta_entry, entry};
use self::inputs::Inputs;
use self::packer::Packer;
use self::signing::PrivateKey;
use crate::config::{Config, DownloadSettings};
use crate::fault::{Because, Reason, fail};
use crate::host::{ConfigFile, Host, temporary_beside};
use crate::image::delta::choose::pays;
use crate::image::{Expected, Format, Observer, Opened, Stream};
use crate::release::{ImageLabel, Signature, Version};
use crate::source::{Attempt, Authenticity, Location, Reference};
use crate::{text, wait};

#[derive(Args)]
pub struct Arguments {
    /// The image; - is standard input
    pub image: String,
    /// Its version, such as v1.34.3
    #[arg(long, value_name = "V")]
    pub version: Version,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Where it will be served [default: its file name]
    #[arg(long)]
    pub url: Option<String>,
    /// Also write a delta from this packed image; may be repeated
    #[arg(long, value_name = "OLD")]
    pub from: Vec<String>,
    /// The only board that it is for
    #[arg(long, value_name = "BOARD", value_parser = check_board_name)]
    pub compatible: Option<String>,
    /// Sign it with this Ed25519 key
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Or store a signature that was made elsewhere
    #[arg(long, value_name = "S", conflicts_with = "key")]
    pub signature: Option<Signature>,
    /// Take the bytes as they are, whatever they look like
    #[arg(long)]
    pub raw: bool,
    /// The zstd level, 1 to 19
    #[arg(long, value_name = "N", default_value_t = 17, value_parser = clap::value_parser!(i32).range(1..=19))]
    pub level: i32,
}

/// An image that `--from` names.
struct Old {
    source: Location,
    opened: Opened,
    label: ImageLabel,
    /// Of the delta.
    path: PathBuf,
}

/// Returns the catalog entry. No file gets its name before all of them have been made.
pub fn run(
    arguments: Arguments,
    root: Option<PathBuf>,
    config_file: Option<PathBuf>,
    observer: Observer,
) -> Result<String> {
    catch_hangup()?;
    // It has no use for a board's configuration unless it is given one, and needs that only
    // for a download.
    let config = Host::new(root).and_then(|host| match &config_file {
        None => Ok(host.complete(Config::default())),
        path => ConfigFile::read(&host, path.clone())?.config,
    });
    let (source, path) = (
        Location::from_argument(&arguments.image)?,
        &arguments.output,
    );
    let mut olds = arguments
        .from
        .iter()
        .flat_map(|text| Location::from_argument(text));
    let settings = &match config {
        Err(error) if source.is_remote() || olds.any(|old| old.is_remote()) => return Err(error),
        Err(error) => {
            warn!("{error:#}; going on without it, since nothing is downloaded");
            DownloadSettings::default()
        }
        Ok(config) => config.download,
    };
    let inputs = Inputs::of(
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
        Opened::new(source, format, settings, Attempt::default(), &mut |_| {})
    };
    let olds = open_olds(&arguments, &|source| open(source, Format::Detected))?;
    let opened = checkable(open(&source, Format::raw_if(arguments.raw))?, &source)?;
    let earlier = opened.label().cloned();
    // A packed image may be packed again in place, since the result holds the same image.
    if earlier.is_none() {
        inputs.check_image_spared_by(path)?;
    }
    inputs.check_others_spared_by(path)?;
    for old in &olds {
        inputs.check_image_spared_by(&old.path)?;
        inputs.check_others_spared_by(&old.path)?;
    }
    let mut image = Stream::new(opened, None, observer)?;
    Expected::default().check_start(&mut image, None)?;
    let packer = Packer::compress(image, arguments.level, frames, observer)?;
    let (digest, size) = packer.digest_and_size();
    let mut label = ImageLabel {
        version: arguments.version,
        compatible: arguments.compatible,
        size,
        digest,
        signature: arguments.signature,
    };
    if let Some(earlier) = &earlier {
        carry_over(earlier, &mut label).with_context(|| source.to_string())?;
    }
    if let Some(key) = key {
        label.signature = Some(key.sign(&label)?);
    }
    if earlier.is_some_and(|it| it.signature.is_some()) && label.signature.is_none() {
        inputs
            .check_image_spared_by(path)
            .context("its signature would be lost")?;
    }
    let mut packed = temporary_beside(path)?;
    let written = packer.write(&label, packed.as_file_mut());
    written.with_context(|| cannot_write(path))?;

    let url = url.as_deref();
    let mut entry = entry(&label, url.unwrap_or(&name_of(path)));
    if !olds.is_empty() {
        entry += "deltas:\n";
    }
    let mut drafts: Vec<(NamedTempFile, PathBuf)> = Vec::new();
    for old in olds {
        let mut draft = temporary_beside(&old.path)?;
        let new = open(&Location::File(packed.path().into()), Format::Detected)?;
        let from = (Stream::new(old.opened, None, observer)?, &old.label);
        let to = (Stream::new(new, None, observer)?, &label);
        // A delta is small, and gains a tenth from the last levels.
        let level = (arguments.level + 2).min(19);
        let is_useful = delta::make(from, to, level, &scratch, draft.as_file_mut(), observer)
            .with_context(|| format!("--from {}", old.source))?;
        let [own, whole] = [&draft, &packed].map(|it| it.as_file().metadata().map(|it| it.len()));
        let (own, whole, version) = (ByteSize(own?), ByteSize(whole?), &old.label.version);
        info!("the delta from {version} has {own}, and the packed image {whole}");
        if !is_useful || !pays(own.0, whole.0) {
            warn!("it saves too little, so boards will not use it");
        }
        let name = name_of(&old.path);
        entry += &delta_entry(
            &old.label,
            &url.map_or(name.clone(), |url| beside(url, &name)),
        );
        drafts.push((draft, old.path));
    }
    drafts.push((packed, path.clone()));
    for (draft, path) in drafts {
        draft.persist(&path).with_context(|| cannot_write(&path))?;
    }
    Ok(entry)
}

/// The drafts have to be removed also if the terminal goes away, unless `nohup` has that ignored.
fn catch_hangup() -> Result<()> {
    let status = text::read_file("/proc/self/status".as_ref()).unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    if ignored.unwrap_or(0) & 1 << (SIGHUP - 1) == 0 {
        signal_hook::flag::register(SIGHUP, &wait::SIGNALLED)?;
    }
    Ok(())
}

/// A name must not be able to add a line to the label.
fn check_board_name(name: &str) -> Result<String> {
    let is_plain = name.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    ensure!(
        is_plain && (1..=128).contains(&name.len()),
        "a board's name is 1 to 128 characters of printable ASCII"
    );
    Ok(name.into())
}

/// Refuses an image whose bytes cannot be known to be the right ones, since they are about to
/// get a checksum and perhaps a signature.
fn checkable(mut opened: Opened, source: &Location) -> Result<Opened> {
    if opened.is_meant_as_packed() && opened.label().is_none() {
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

/// Checks an image that was packed before against its `earlier` label. It keeps that label's board
/// unless another is named, and keeps a signature that is still valid.
fn carry_over(earlier: &ImageLabel, label: &mut ImageLabel) -> Result<()> {
    if (earlier.size, earlier.digest) != (label.size, label.digest) {
        fail!(
            CorruptImage,
            "it is cut short or damaged: it has {} bytes with the SHA-256 {}, and its header says \
             {} with {}",
            label.size,
            label.digest,
            earlier.size,
            earlier.digest
        );
    }
    label.compatible = label.compatible.take().or(earlier.compatible.clone());
    if label.statement() == earlier.statement() {
        label.signature = label.signature.or(earlier.signature);
    }
    Ok(())
}

/// Before the packing, which takes minutes.
fn open_olds(
    arguments: &Arguments,
    open: &dyn Fn(&Location) -> Result<Opened>,
) -> Result<Vec<Old>> {
    let mut olds: Vec<Old> = Vec::new();
    for text in &arguments.from {
        let source = Location::from_argument(text)?;
        if source == Location::Stdin {
            fail!(InvalidConfig, "--from takes a file or a URL");
        }
        let opened = open(&source).context("--from")?;
        let Some(label) = opened.label().cloned() else {
            fail!(
                InvalidConfig,
                "--from {source} is not a packed image; pack it first, with its own --version (--level 1 will do)"
            );
        };
        let mut path = arguments.output.clone().into_os_string();
        path.push(format!(".from-{}.delta", label.version.as_label()));
        let path = PathBuf::from(path);
        temporary_beside(&path)?;
        match olds.iter().find(|old| old.path == path) {
            Some(twin) if twin.label.digest == label.digest => {}
            Some(twin) => fail!(
                InvalidConfig,
                "--from {} and {source} differ, and are both {}",
                twin.source,
                label.version
            ),
            None => olds.push(Old {
                source,
                opened,
                label,
                path,
            }),
        }
    }
    Ok(olds)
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
