//! `slotup pack` makes a packed image, its deltas and its catalog entry. `publish` uses the same
//! steps.

mod arguments;
mod base;
mod delta;
mod encoded;
pub mod entry;
mod input;
mod join;
mod overwrite;
mod packer;
mod signing;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use log::warn;

pub use self::arguments::{ImageArguments, PackArguments};
pub use self::base::{DeltaBase, delta_path};
use self::entry::{beside, delta_entry, entry};
pub use self::input::{Input, cannot_write, open_file, open_image};
use self::overwrite::InputFiles;
use crate::config::DownloadSettings;
use crate::fault::{Because, Reason, fail};
use crate::host::temporary_beside;
use crate::image::{Format, Observer};
use crate::source::{Location, Reference};
use crate::workstation::hangup::catch_hangup;
use crate::workstation::settings::download_settings;

/// Writes the packed image and its deltas, and returns the catalog entry. Each file is written as a
/// temporary draft, and gets its name only once all of them have been made.
pub fn run(
    arguments: PackArguments,
    root: Option<PathBuf>,
    config_file: Option<PathBuf>,
    observer: Observer,
) -> Result<String> {
    catch_hangup()?;
    let (path, url) = (&arguments.output, arguments.url.as_deref());
    let sources = arguments.from.iter().chain([&arguments.input.image]);
    let settings = &download_settings(root, config_file.clone(), sources)?;
    let inputs = InputFiles::of(
        &arguments,
        [config_file, settings.auth.clone(), settings.ca_file.clone()],
    );
    temporary_beside(path).context("--output")?;
    if let Some(url) = url.filter(|it| Reference::is_meant(it)) {
        let refused = Location::remote(url).context("boards would refuse --url");
        refused.because(Reason::InvalidConfig)?;
    }
    let bases = open_bases(&arguments, settings)?;
    let mut input = Input::open(&arguments.input, settings)?;
    // A packed image may be packed again in place, since the result holds the same image.
    if input.earlier.is_none() || !arguments.input.part.is_empty() {
        inputs.check_is_not_image(path)?;
    }
    inputs.check_is_no_other_input(path)?;
    for (_, base) in &bases {
        let path = delta_path(path, &base.metadata.version);
        inputs.check_is_not_image(&path)?;
        inputs.check_is_no_other_input(&path)?;
    }
    let (packed, metadata) = input.pack(path, observer)?;
    let was_signed = input.earlier.is_some_and(|it| !it.signatures.is_empty());
    if was_signed && metadata.signatures.is_empty() {
        inputs
            .check_is_not_image(path)
            .context("its signature would be lost")?;
    }

    if url.is_none() && name_of(path).contains(['#', '?', '%']) {
        warn!("the file's name is no valid URL, so a catalog on a server needs --url");
    }
    let mut entry = entry(&metadata, url.unwrap_or(&name_of(path)));
    if !bases.is_empty() {
        entry += "deltas:\n";
    }
    let mut drafts = Vec::new();
    for (source, base) in bases {
        let path = delta_path(path, &base.metadata.version);
        let name = name_of(&path);
        entry += &delta_entry(
            &base.metadata.version,
            base.metadata.digest,
            &url.map_or(name.clone(), |url| beside(url, &name)),
        );
        let draft = base.make_delta(packed.path(), &path, arguments.input.level, observer);
        let draft = draft.with_context(|| format!("--from {source}"))?;
        if !draft.is_useful {
            warn!("it saves too little, so boards will not use it");
        }
        drafts.push((draft.file, path));
    }
    drafts.push((packed, path.clone()));
    for (draft, path) in drafts {
        draft.persist(&path).with_context(|| cannot_write(&path))?;
    }
    Ok(entry)
}

/// Opens and checks the images that `--from` names. This comes before the packing, which takes
/// minutes, so that a mistake shows at once.
fn open_bases(
    arguments: &PackArguments,
    settings: &DownloadSettings,
) -> Result<Vec<(Location, DeltaBase)>> {
    let mut bases: Vec<(Location, DeltaBase)> = Vec::new();
    for text in &arguments.from {
        let source = Location::from_argument(text)?;
        if source == Location::Stdin {
            fail!(InvalidConfig, "--from takes a file or a URL");
        }
        let opened = open_image(&source, Format::Detected, settings).context("--from")?;
        let Some(base) = DeltaBase::new(opened) else {
            fail!(
                InvalidConfig,
                "--from {source} is not a packed image; pack it first, with its own --version \
                 (--level 1 will do)"
            );
        };
        let path_of = |base: &DeltaBase| delta_path(&arguments.output, &base.metadata.version);
        let path = path_of(&base);
        temporary_beside(&path)?;
        let mut earlier = bases.iter();
        match earlier.find(|(_, other)| path_of(other) == path) {
            Some((_, other)) if other.metadata.digest == base.metadata.digest => {}
            Some((other, _)) => fail!(
                InvalidConfig,
                "--from {other} and {source} are different images with the same version {}",
                base.metadata.version
            ),
            None => bases.push((source, base)),
        }
    }
    Ok(bases)
}

pub fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}
