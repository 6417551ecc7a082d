//! `slotup pack`: a packed image, its deltas, and its catalog entry.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use log::{info, warn};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use tempfile::NamedTempFile;

use super::pack_inputs::Inputs;
use super::{args, output};
use crate::config::{Config, Download};
use crate::fault::{Because, Reason, fail};
use crate::host::{signals, temporary_beside};
use crate::image::packed::Packer;
use crate::image::{Expected, Format, Observer, Opened, Progress, Stream, delta};
use crate::release::{Label, PrivateKey, Version};
use crate::source::{Attempt, Authenticity, Location, Reference};
use crate::text;

/// An image that `--from` names.
struct Old {
    source: Location,
    opened: Opened,
    label: Label,
    /// Of the delta.
    path: PathBuf,
}

/// Nothing gets its name before everything has been made.
pub fn run(
    arguments: args::Pack,
    config: Result<Config>,
    config_file: Option<PathBuf>,
    meter: &mut dyn FnMut(Progress),
) -> Result<()> {
    let observer: Observer = &mut |progress| {
        meter(progress);
        Ok(())
    };
    // The drafts have to be removed also if the terminal goes away.
    signals::catch_hangup()?;
    let (source, path) = (args::location(&arguments.image)?, &arguments.output);
    let mut olds = arguments.from.iter().flat_map(|text| args::location(text));
    let settings = &match config {
        Err(error) if source.is_remote() || olds.any(|old| old.is_remote()) => return Err(error),
        Err(error) => {
            warn!("{error:#}; going on without it, since nothing is downloaded");
            Download::default()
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
        Opened::new(
            source,
            format,
            settings,
            Attempt::default(),
            &mut |_| Ok(()),
        )
    };
    let olds = open_olds(&arguments, &|source| open(source, Format::Detected))?;
    let opened = checkable(open(&source, args::format(arguments.raw))?, &source)?;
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
    let mut label = Label {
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
        if !is_useful || !delta::pays(own.0, whole.0) {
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
    output::raw(entry.as_bytes())
}

/// Refuses an image whose bytes cannot be known to be the right ones, since they are about to
/// get a checksum and perhaps a signature.
fn checkable(mut opened: Opened, source: &Location) -> Result<Opened> {
    if opened.has_unreadable_header() {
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
fn carry_over(earlier: &Label, label: &mut Label) -> Result<()> {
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
    arguments: &args::Pack,
    open: &dyn Fn(&Location) -> Result<Opened>,
) -> Result<Vec<Old>> {
    let mut olds: Vec<Old> = Vec::new();
    for text in &arguments.from {
        let source = args::location(text)?;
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

/// The URL of a file in the same folder, or in the same artifact of a registry.
fn beside(url: &str, name: &str) -> String {
    const UNFIT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    let (escaped, whole) = (utf8_percent_encode(name, UNFIT), url.split('#').next());
    let whole = whole.unwrap_or_default();
    if Reference::is_meant(url) {
        return format!("{whole}#{escaped}");
    }
    if !url.contains("://") || url.starts_with("file://") {
        return Path::new(url).with_file_name(name).display().to_string();
    }
    let (place, query) = whole.split_at(whole.find('?').unwrap_or(whole.len()));
    let folder = place.rsplit_once('/').filter(|(it, _)| !it.ends_with('/'));
    format!("{}/{escaped}{query}", folder.map_or(place, |(it, _)| it))
}

/// Free text is quoted as in JSON, which YAML reads alike.
fn entry(label: &Label, url: &str) -> String {
    let (version, size, digest) = (as_yaml(&label.version), label.size, label.digest);
    let url = text::json(&json!(url));
    let mut entry =
        format!("version: {version}\nurl: {url}\nchecksum: sha256:{digest}\nsize: {size}\n");
    if let Some(board) = &label.compatible {
        entry += &format!("compatible: {}\n", text::json(&json!(board)));
    }
    if let Some(signature) = label.signature {
        entry += &format!("signature: \"{signature}\"\n");
    }
    entry
}

fn delta_entry(old: &Label, url: &str) -> String {
    let (version, digest, url) = (as_yaml(&old.version), old.digest, text::json(&json!(url)));
    format!("  - from: {version}\n    fromChecksum: sha256:{digest}\n    url: {url}\n")
}

/// Unquoted, 2026.10 is a number to other readers of YAML.
fn as_yaml(version: &Version) -> String {
    match version.to_string() {
        text if text.starts_with('v') => text,
        text => json!(text).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delta_lies_beside_any_kind_of_url() {
        for (url, expected) in [
            ("https://host/a/b.zst", "https://host/a/d%201.delta"),
            (
                "https://host/b?key=x/y#z",
                "https://host/d%201.delta?key=x/y",
            ),
            ("https://host", "https://host/d%201.delta"),
            ("oci://host/a/b:v1", "oci://host/a/b:v1#d%201.delta"),
            ("oci://host/a:v1#b.zst", "oci://host/a:v1#d%201.delta"),
            ("images/b.zst", "images/d 1.delta"),
            ("file:///images/b.zst", "file:///images/d 1.delta"),
        ] {
            assert_eq!(beside(url, "d 1.delta"), expected);
        }
    }
}
