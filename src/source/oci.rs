//! Finds a file in an OCI registry, where `oras push` stores it as a blob that a manifest lists.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::config;
use crate::fault::{Because, Reason, fail};
use crate::net::{Url, Web, proxy, registry};
use crate::release::Digest;
use crate::text;

/// The media types that a request for a manifest accepts. The last two are indexes, which are
/// accepted only so that the error can say what they are.
const MANIFESTS: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";

/// The name of a file in a registry. It is `oci://HOST/REPOSITORY:TAG` or
/// `oci://HOST/REPOSITORY@sha256:DIGEST`, and may end in `#FILE`.
#[derive(Clone, PartialEq, Hash)]
pub struct Reference {
    /// The reference as messages show it, without its secrets.
    shown: String,
    manifest: Url,
    /// The digest that the manifest has to have, if the reference names one.
    pinned: Option<Digest>,
    /// The name after the `#`, which chooses one of the manifest's files.
    file: Option<String>,
}

impl Reference {
    /// Whether `text` has the scheme of a registry, even if the rest of it is malformed.
    pub fn is_meant(text: &str) -> bool {
        scheme_for(text).is_some()
    }

    /// Returns a client for the manifest's URL. [`Self::resolve_blob`] then points it at the file.
    pub fn client(&self, settings: &config::DownloadSettings) -> Result<Web> {
        Web::new(self.manifest.clone(), settings)
    }

    /// Returns the reference of the file with this percent-encoded `name` in the same artifact.
    pub fn sibling(&self, name: &str) -> Self {
        let name = percent_decode_str(name.trim_start_matches("./")).decode_utf8_lossy();
        Self {
            file: Some(name.into()),
            ..self.clone()
        }
    }

    /// Returns the scheme, host and port of the registry.
    pub fn origin(&self) -> String {
        self.manifest.origin()
    }

    /// Whether the reference names its manifest by a digest.
    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// Whether nobody on the way can choose the manifest, and with it the file's digest.
    pub fn is_trusted(&self) -> bool {
        self.is_pinned() || proxy::is_trusted_path(&self.manifest)
    }

    /// Reads the manifest, points `web` at the file's blob, and returns the blob's digest.
    pub fn resolve_blob(&self, web: &mut Web) -> Result<Digest> {
        registry::prepare_client(web);
        let manifest = web.fetch(MANIFESTS)?;
        if self.pinned.is_some_and(|it| it != Digest::of(&manifest)) {
            fail!(
                SourceUnavailable,
                "the registry sent another manifest than {self}"
            );
        }
        let manifest = text::json_value(&manifest).context("the server sent no manifest");
        let digest = manifest.and_then(|manifest| self.file_in(&manifest));
        let digest = digest.with_context(|| self.to_string());
        let digest = digest.because(Reason::SourceUnavailable)?;
        web.point_at_blob(
            web.url
                .join(format!("../blobs/sha256:{digest}").as_bytes())?,
        );
        Ok(digest)
    }

    /// Reads a whole document, such as a catalog, and checks its digest.
    pub fn read_text(&self, settings: &config::DownloadSettings) -> Result<String> {
        let mut web = self.client(settings)?;
        let digest = self.resolve_blob(&mut web)?;
        let bytes = web.fetch("*/*")?;
        if Digest::of(&bytes) != digest {
            fail!(DownloadFailed, "{self} has arrived damaged");
        }
        text::read(&bytes[..])
    }

    /// Returns the digest of the file that this reference names in `manifest`. A reference without
    /// `#FILE` names the only file, or else the only one that is not a delta.
    fn file_in<'a>(&self, manifest: &'a Value) -> Result<Digest> {
        ensure!(
            manifest["manifests"].is_null(),
            "it is an index; name one of its manifests by its digest"
        );
        let layers = manifest["layers"].as_array();
        let layers = layers.context("the server sent no manifest")?;
        let having = |fits: &dyn Fn(&str) -> bool| {
            let fitting = layers.iter().filter(|layer| fits(title_of(layer)));
            Some(fitting.collect::<Vec<_>>()).filter(|all| !all.is_empty())
        };
        let fitting = match &self.file {
            // oras keeps the whole path that it was given, so the last part of a title matches too.
            Some(file) => having(&|title| title == file)
                .or_else(|| having(&|title| title.rsplit('/').next() == Some(file))),
            None => having(&|title| layers.len() == 1 || !title.ends_with(".delta")),
        };
        ensure!(
            !layers.iter().all(is_container_layer),
            "it holds no file from `oras push`; a container image cannot be installed"
        );
        let named = |title: &'a str| {
            if title.is_empty() {
                "a file with no name"
            } else {
                title
            }
        };
        let titles: Vec<_> = layers.iter().map(title_of).map(named).collect();
        let titles = text::excerpt(&titles.join(", "), 200);
        match fitting.as_deref() {
            Some([layer]) if layer["annotations"]["io.deis.oras.content.unpack"] == "true" => {
                bail!("it holds a folder; push the file itself")
            }
            Some([layer]) => layer["digest"].as_str().unwrap_or_default().parse(),
            None if self.file.is_some() => bail!("there is no such file, only {titles}"),
            _ => bail!("it holds {titles}; name one by adding #FILE to the URL"),
        }
    }
}

fn title_of(layer: &Value) -> &str {
    let title = &layer["annotations"]["org.opencontainers.image.title"];
    title.as_str().unwrap_or_default()
}

/// Whether `layer` is a layer of a container image, and not a file from `oras push`.
fn is_container_layer(layer: &Value) -> bool {
    let kind = layer["mediaType"].as_str().unwrap_or_default();
    title_of(layer).is_empty() && (kind.contains(".v1.tar") || kind.contains(".rootfs.diff."))
}

/// Returns the scheme by which the registry is reached, and the part of `text` after `://`. Returns
/// `None` unless `text` begins with `oci://` or `oci+http://`.
fn scheme_for(text: &str) -> Option<(&'static str, &str)> {
    let (scheme, rest) = text.split_once("://")?;
    match scheme.to_ascii_lowercase().as_str() {
        "oci" => Some(("https", rest)),
        "oci+http" => Some(("http", rest)),
        _ => None,
    }
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let shown = text::redact(text);
        let malformed = || {
            anyhow!(
                "{shown:?} is not oci://HOST/REPOSITORY:TAG or ...@sha256:DIGEST; names have \
                 only letters, digits, '.', '_' and '-', and a password is percent-encoded"
            )
        };
        let (scheme, rest) = scheme_for(text).ok_or_else(malformed)?;
        let (rest, file) = rest.split_once('#').unwrap_or((rest, ""));
        let (host, name) = rest.split_once('/').ok_or_else(malformed)?;
        let (name, pinned) = match name.split_once('@') {
            // The text before the `@` may be a password with a `/`, so the URL is not shown.
            Some((_, rest)) if rest.contains('/') => {
                bail!("an oci:// URL has a password that is not percent-encoded, or a stray '@'")
            }
            Some((name, digest)) => (name, Some(digest.parse().map_err(|_| malformed())?)),
            None => (name, None::<Digest>),
        };
        let (repository, tag) = name.split_once(':').unwrap_or((name, ""));
        let is_word = |word: &str| {
            let is_fit = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            word.chars().all(is_fit) && !word.is_empty() && !word.starts_with(['.', '-'])
        };
        if !repository.split('/').all(is_word) || pinned.is_none() && !is_word(tag) {
            return Err(malformed());
        }
        let tag = pinned.map_or(tag.into(), |digest| format!("sha256:{digest}"));
        let (login, host) = host.split_at(host.rfind('@').map_or(0, |at| at + 1));
        let host = match host {
            "docker.io" => "registry-1.docker.io",
            host => host,
        };
        let file = percent_decode_str(file).decode_utf8_lossy();
        Ok(Self {
            manifest: format!("{scheme}://{login}{host}/v2/{repository}/manifests/{tag}")
                .parse()?,
            pinned,
            file: (!file.is_empty()).then(|| file.into()),
            shown,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // The file's name goes first, because the log drops a `#` and what follows it, which may be
        // a secret in other URLs.
        match &self.file {
            Some(file) => write!(f, "{file} of {}", self.shown),
            None => f.write_str(&self.shown),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_names_a_manifest_and_nothing_else_on_the_registry() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for (text, manifest) in [
            (
                "oci://r:5000/a/b:v1.2#x",
                "https://r:5000/v2/a/b/manifests/v1.2",
            ),
            (
                "OCI+http://me:secret@[::1]/a:_",
                "http://[::1]/v2/a/manifests/_",
            ),
            (
                "oci://me:secret@docker.io/a/b:c",
                "https://registry-1.docker.io/v2/a/b/manifests/c",
            ),
            (
                &format!("oci://r/a@{digest}"),
                &format!("https://r/v2/a/manifests/{digest}"),
            ),
            (
                &format!("oci://r/a:v1@{digest}"),
                &format!("https://r/v2/a/manifests/{digest}"),
            ),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!(reference.manifest.to_string(), manifest);
            assert!(!reference.to_string().contains("secret"));
        }
        for rest in [
            "",
            "/a",
            "/a:",
            "/:v1",
            "/../a:v1",
            "/a:v1/..",
            "/a:v1?x",
            "/a@sha256:12",
            "/a b:c",
        ] {
            let error = format!("oci://me:secret@r{rest}")
                .parse::<Reference>()
                .err();
            let error = error.expect(rest).to_string();
            assert!(error.contains("REPOSITORY:TAG") && !error.contains("secret"));
        }
    }
}
