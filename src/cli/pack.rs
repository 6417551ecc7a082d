//! `slotup pack`: a packed image, and its catalog entry.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::{args, output};
use crate::fault::{Because, Reason, fail};
use crate::image::packed::Packer;
use crate::image::{Observer, Opened, Progress, Stream};
use crate::release::{Label, PrivateKey};
use crate::{config, text};

pub fn run(arguments: args::Pack, meter: &mut dyn FnMut(Progress)) -> Result<()> {
    let observer: Observer = &mut |progress| {
        meter(progress);
        Ok(())
    };
    let (source, path) = (args::location(&arguments.image)?, &arguments.output);
    // It would be replaced, not written.
    if fs::symlink_metadata(path).is_ok_and(|file| !file.is_file()) {
        fail!(
            InvalidConfig,
            "--output {} is not a plain file",
            path.display()
        );
    }
    let key = arguments.key.map(|path| {
        PrivateKey::parse(&text::read_file(&path)?).with_context(|| path.display().to_string())
    });
    let key = key.transpose().because(Reason::InvalidConfig)?;
    let opened = Opened::new(
        &source,
        &config::Download::default(),
        Duration::ZERO,
        observer,
    )?;
    let image = Stream::new(opened, None, observer)?;
    let frames = Draft::beside(path)?.file.try_clone()?;
    let packer = Packer::compress(image, arguments.level, frames, observer)?;
    let mut label = Label {
        version: arguments.version,
        compatible: arguments.compatible,
        size: packer.size,
        digest: packer.digest,
        signature: arguments.signature,
    };
    if let Some(key) = key {
        label.signature = Some(key.sign(&label)?);
    }
    let mut draft = Draft::beside(path)?;
    packer
        .write(&label, &mut draft.file)
        .and_then(|()| Ok(draft.file.sync_all()?))
        .and_then(|()| Ok(fs::rename(&draft.path, path)?))
        .with_context(|| format!("cannot write {}", path.display()))?;

    let name = path.file_name().unwrap_or_default().to_string_lossy();
    output::raw(entry(&label, arguments.url.as_deref().unwrap_or(&name)).as_bytes())
}

/// Free text is quoted as in JSON, which YAML reads alike.
fn entry(label: &Label, url: &str) -> String {
    let Label {
        version,
        size,
        digest,
        ..
    } = label;
    let url = json!(url);
    let mut entry =
        format!("version: {version}\nurl: {url}\nchecksum: sha256:{digest}\nsize: {size}\n");
    if let Some(board) = &label.compatible {
        entry += &format!("compatible: {}\n", json!(board));
    }
    if let Some(signature) = label.signature {
        entry += &format!("signature: \"{signature}\"\n");
    }
    entry
}

/// A new file that loses its name when this is dropped.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    fn beside(output: &Path) -> Result<Self> {
        let path = output.with_file_name(format!(".slotup-{:016x}", fastrand::u64(..)));
        let file = File::create_new(&path);
        let file = file.with_context(|| format!("cannot write beside {}", output.display()))?;
        Ok(Self { path, file })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
