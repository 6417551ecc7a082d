//! Formats the catalog entry that `pack` prints, and that `publish` adds to its catalog.

use std::path::Path;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::release::{Digest, ImageMetadata, PublicKey, Signature, Version};
use crate::source::Reference;
use crate::text;

/// Returns the URL of the file `name` in the same folder as `url`, or in the same artifact of a
/// registry.
pub fn beside(url: &str, name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    let (escaped, whole) = (utf8_percent_encode(name, ESCAPED), url.split('#').next());
    let whole = whole.unwrap_or_default();
    if Reference::is_meant(url) {
        return format!("{whole}#{escaped}");
    }
    if !url.contains("://") || url.starts_with("file://") {
        return Path::new(url).with_file_name(name).display().to_string();
    }
    let (path, query) = whole.split_at(whole.find('?').unwrap_or(whole.len()));
    let folder = path.rsplit_once('/').filter(|(it, _)| !it.ends_with('/'));
    format!("{}/{escaped}{query}", folder.map_or(path, |(it, _)| it))
}

/// Returns an image's catalog entry in YAML. Free text is quoted as in JSON, which YAML reads in
/// the same way.
pub fn entry(metadata: &ImageMetadata, url: &str) -> String {
    let (version, size, digest) = (as_yaml(&metadata.version), metadata.size, metadata.digest);
    let url = text::json(&json!(url));
    let mut entry =
        format!("version: {version}\nurl: {url}\nchecksum: sha256:{digest}\nsize: {size}\n");
    if let Some(board) = &metadata.compatible {
        entry += &format!("compatible: {}\n", text::json(&json!(board)));
    }
    entry + &signature_keys(&metadata.signatures)
}

/// Returns the keys of an entry that hold these `signatures`.
pub fn signature_keys(signatures: &[Signature]) -> String {
    match &Vec::from_iter(signatures.iter().map(|it| format!("\"{it}\"")))[..] {
        [] => String::new(),
        [only] => format!("signature: {only}\n"),
        [first, others @ ..] => {
            format!(
                "signature: {first}\notherSignatures: [{}]\n",
                others.join(", ")
            )
        }
    }
}

/// Returns the key of an entry that names these `signers`, or nothing if there are none.
pub fn signers_key(signers: &[PublicKey]) -> String {
    match Vec::from_iter(signers.iter().map(PublicKey::to_string)).join(", ") {
        keys if keys.is_empty() => keys,
        keys => format!("signers: [{keys}]\n"),
    }
}

/// Returns the item of the entry's `deltas` for the delta from the image with this `version` and
/// `digest`.
pub fn delta_entry(version: &Version, digest: Digest, url: &str) -> String {
    let (version, url) = (as_yaml(version), text::json(&json!(url)));
    format!("  - from: {version}\n    fromChecksum: sha256:{digest}\n    url: {url}\n")
}

/// Returns a version in YAML. It is quoted unless it begins with `v`, because other readers of YAML
/// would take 2026.10 for a number.
pub fn as_yaml(version: &Version) -> String {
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
