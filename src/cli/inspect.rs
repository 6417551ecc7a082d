//! `slotup inspect` shows what an image or a delta says about itself.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::output;
use crate::board::Board;
use crate::fault::{Reason, fail};
use crate::image::{ExpectedImage, Format, ImageStep, Observer, OpenedImage, Stream};
use crate::release::{Digest, ImageMetadata, Parts, ROOT_PART, Version};
use crate::source::{Attempt, Location};
use crate::text;

/// What is known about a file. For a delta, it describes the image that the delta makes.
struct Findings {
    kind: &'static str,
    size: u64,
    digest: Digest,
    /// The parts besides the root, or `None` if the file does not say.
    parts: Option<Parts>,
    metadata: Option<ImageMetadata>,
    /// The image that a delta starts from.
    from: Option<(Version, Digest)>,
}

pub fn run(board: &Board, source: &str, raw: bool, json: bool, observer: Observer) -> Result<()> {
    let (location, settings) = (Location::from_argument(source)?, &board.config.download);
    if location.catalog_inside().is_some() {
        fail!(
            InvalidConfig,
            "{location} is a folder; name one of its files"
        );
    }
    let attempt = Attempt::default();
    let opened = OpenedImage::new(&location, Format::raw_if(raw), settings, attempt, observer)?;
    let findings = look_into(opened, observer).with_context(|| location.to_string());
    let findings = findings.map_err(|error| match location.is_remote() {
        true => error,
        // A local file that is cut short is no transient fault.
        false => Reason::Error.error(error),
    })?;
    match json {
        true => output::raw((text::json(&findings.as_json()) + "\n").as_bytes()),
        false => output::raw(findings.as_text().as_bytes()),
    }
}

/// Reads only the start of a packed image or a delta. Any other image is read to its end.
fn look_into(mut opened: OpenedImage, observer: Observer) -> Result<Findings> {
    if let Some(delta) = opened.read_as_delta()? {
        let description = delta.description.as_ref();
        return Ok(Findings {
            kind: "delta",
            size: delta.header.size,
            digest: delta.header.digest,
            parts: description.map(|it| it.image.parts.clone()),
            metadata: description.map(|it| it.image.clone()),
            from: description.map(|it| (it.from_version.clone(), it.from_digest)),
        });
    }
    opened.read_index().context("it is cut short or damaged")?;
    let metadata = opened.metadata().cloned();
    let (kind, parts, (digest, size)) = match &metadata {
        Some(it) => ("packed", it.parts.clone(), (it.digest, it.size)),
        None => {
            let mut stream = Stream::new(opened, None, observer)?;
            ExpectedImage::default().check_start(&mut stream, None)?;
            let parts = stream.parts.clone();
            let measured = stream.measure(ImageStep::Verifying, observer, |_| Ok(()))?;
            ("plain", parts, measured)
        }
    };
    Ok(Findings {
        kind,
        size,
        digest,
        parts: Some(parts),
        metadata,
        from: None,
    })
}

impl Findings {
    /// Returns the name and the size of each part, with the root last.
    fn parts(&self) -> Vec<(&str, u64)> {
        let Some(parts) = &self.parts else {
            return Vec::new();
        };
        let root = (ROOT_PART, self.size.saturating_sub(parts.root_offset()));
        let others = parts.iter().map(|part| (&*part.name, part.size));
        others.chain([root]).collect()
    }

    /// Returns each signature, with the key that has made it if the file names that key.
    fn signatures(&self) -> Vec<(String, Option<String>)> {
        let Some(image) = &self.metadata else {
            return Vec::new();
        };
        let signer = |it| {
            image
                .signer_of(it, &image.signers)
                .map(|key| key.to_string())
        };
        let signatures = image.signatures.iter();
        signatures.map(|it| (it.to_string(), signer(it))).collect()
    }

    fn as_json(&self) -> Value {
        let metadata = self.metadata.as_ref();
        let parts = self.parts().into_iter();
        let parts = parts.map(|(name, size)| json!({"name": name, "size": size}));
        let signatures = self.signatures().into_iter();
        let signatures = signatures.map(|(it, key)| json!({"signature": it, "key": key}));
        json!({
            "kind": self.kind,
            "version": metadata.map(|it| &it.version),
            "compatible": metadata.and_then(|it| it.compatible.as_ref()),
            "size": self.size,
            "sha256": self.digest.to_string(),
            "parts": Vec::from_iter(parts),
            "signatures": Vec::from_iter(signatures),
            "from": self.from.as_ref().map(|(version, _)| version),
            "fromSha256": self.from.as_ref().map(|(_, digest)| digest.to_string()),
        })
    }

    fn as_text(&self) -> String {
        let mut lines = String::new();
        let mut add = |label: &str, value: &str| {
            lines += &format!("{label:<11}{}\n", text::printable(value));
        };
        match (self.kind, &self.from) {
            ("delta", Some((version, _))) => add("kind", &format!("delta from {version}")),
            ("delta", None) => add("kind", "delta, which says only these things of its image"),
            (kind, _) => add("kind", &format!("{kind} image")),
        }
        if let Some(image) = &self.metadata {
            add("version", &image.version.to_string());
            add("board", image.compatible.as_deref().unwrap_or("any"));
        }
        add("size", &format!("{} bytes", self.size));
        add("sha256", &self.digest.to_string());
        for (name, size) in self.parts() {
            add("part", &format!("{name}, {}", ByteSize(size)));
        }
        if self
            .metadata
            .as_ref()
            .is_some_and(|it| it.signatures.is_empty())
        {
            add("signature", "none");
        }
        for (signature, key) in self.signatures() {
            add("signature", &signature);
            add(
                "  by key",
                key.as_deref().unwrap_or("none that the file names"),
            );
        }
        lines
    }
}
