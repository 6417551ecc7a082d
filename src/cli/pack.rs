//! `slotup pack`: a packed image, and its catalog entry.

use anyhow::{Context, Result};
use serde_json::json;

use super::{args, output};
use crate::fault::{Because, Reason};
use crate::host::temporary_beside;
use crate::image::packed::Packer;
use crate::image::{Expected, Observer, Opened, Progress, Stream};
use crate::release::{Label, PrivateKey};
use crate::source::Attempt;
use crate::{config, text};

pub fn run(arguments: args::Pack, meter: &mut dyn FnMut(Progress)) -> Result<()> {
    let observer: Observer = &mut |progress| {
        meter(progress);
        Ok(())
    };
    let (source, path) = (args::location(&arguments.image)?, &arguments.output);
    let frames = temporary_beside(path).context("--output")?.into_file();
    let key = arguments.key.map(|path| {
        PrivateKey::parse(&text::read_file(&path)?).with_context(|| path.display().to_string())
    });
    let key = key.transpose().because(Reason::InvalidConfig)?;
    let (format, settings) = (args::format(arguments.raw), config::Download::default());
    let opened = Opened::new(&source, format, &settings, Attempt::default(), observer)?;
    let mut image = Stream::new(opened, None, observer)?;
    Expected::default().check_start(&mut image, None)?;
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
    let mut draft = temporary_beside(path)?;
    packer
        .write(&label, draft.as_file_mut())
        .and_then(|()| Ok(draft.persist(path)?))
        .with_context(|| format!("cannot write {}", path.display()))?;

    let name = path.file_name().unwrap_or_default().to_string_lossy();
    output::raw(entry(&label, arguments.url.as_deref().unwrap_or(&name)).as_bytes())
}

/// Free text is quoted as in JSON, which YAML reads alike.
fn entry(label: &Label, url: &str) -> String {
    let (version, size, digest, url) = (&label.version, label.size, label.digest, json!(url));
    // Unquoted, 2026.10 is a number to other readers of YAML.
    let version = match version.to_string() {
        text if text.starts_with('v') => text,
        text => json!(text).to_string(),
    };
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
