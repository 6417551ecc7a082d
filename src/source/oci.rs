//! Finds a file in an OCI registry, where `oras push` stores it as a blob that a manifest lists.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use percent_encoding::percent_decode_str;

use super::cache::Cache;
use super::manifest::{Artifact, Manifest};
use crate::config;
use crate::fault::{Because, Reason, fail};
use crate::net::{Url, Web, header, proxy, registry};
use crate::release::Digest;
use crate::text;

/// The media types that a request for a manifest accepts. The last two are indexes.
const MANIFESTS: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";

/// The most indexes that may lead to an artifact, one inside the other.
const MAX_INDEXES: usize = 3;

/// The artifact that was last found at the URL of each manifest, with the digest of the manifest or
/// index that the registry has sent for that URL.
static ARTIFACTS: Cache<Url, (Digest, Artifact)> = Cache::new();

/// The last text of each document, with the digest of its blob.
static TEXTS: Cache<Reference, (Digest, String)> = Cache::new();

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
        let (_, artifact) = &*self.current_artifact(web)?;
        let digest = self.name_in_error(artifact.digest_of(self.file.as_deref()))?;
        let blob = format!("../blobs/sha256:{digest}");
        web.point_at_blob(web.url.join(blob.as_bytes())?);
        Ok(digest)
    }

    /// Reads a whole document, such as a catalog, and checks its digest. The document is fetched
    /// only if the manifest names another blob than the one in the cache.
    pub fn read_text(&self, settings: &config::DownloadSettings) -> Result<String> {
        let mut web = self.client(settings)?;
        let digest = self.resolve_blob(&mut web)?;
        if let Some(cached) = TEXTS.get(self).filter(|it| it.0 == digest) {
            return Ok(cached.1.clone());
        }
        let bytes = web.fetch("*/*")?;
        if Digest::of(&bytes) != digest {
            fail!(DownloadFailed, "{self} has arrived damaged");
        }
        let text = text::read(&bytes[..])?;
        TEXTS.insert(self.clone(), (digest, text.clone()));
        Ok(text)
    }

    /// Returns the artifact that the registry has under this name now. A cached one is used if a
    /// HEAD request confirms its digest, because Docker Hub does not count HEAD against its quota.
    fn current_artifact(&self, web: &mut Web) -> Result<Arc<(Digest, Artifact)>> {
        if let Some(cached) = ARTIFACTS.get(&self.manifest) {
            let response = web.head(MANIFESTS)?;
            let digest = header(&response, "Docker-Content-Digest").and_then(|it| it.parse().ok());
            if response.status() == 200 && digest == Some(cached.0) {
                return Ok(cached);
            }
        }
        let (digest, mut manifest) = self.fetch_manifest(web, self.pinned)?;
        for _ in 0..MAX_INDEXES {
            if let Manifest::Index(inner) = manifest {
                // The copy keeps `web` at the outer URL, where a retry has to start.
                let mut web = web.clone();
                web.url = web.url.join(format!("./sha256:{inner}").as_bytes())?;
                (_, manifest) = self.fetch_manifest(&mut web, Some(inner))?;
            }
        }
        match manifest {
            Manifest::Artifact(it) => Ok(ARTIFACTS.insert(self.manifest.clone(), (digest, it))),
            Manifest::Index(_) => fail!(
                SourceUnavailable,
                "{self} is an index of indexes; name the artifact's manifest by its digest"
            ),
        }
    }

    /// Fetches the manifest at the URL of `web`, and returns it with its digest. Fails if that is
    /// not the `expected` one.
    fn fetch_manifest(
        &self,
        web: &mut Web,
        expected: Option<Digest>,
    ) -> Result<(Digest, Manifest)> {
        let bytes = web.fetch(MANIFESTS)?;
        let digest = Digest::of(&bytes);
        if let Some(expected) = expected.filter(|&it| it != digest) {
            fail!(
                SourceUnavailable,
                "the registry sent another manifest than sha256:{expected} for {self}"
            );
        }
        Ok((digest, self.name_in_error(Manifest::parse(&bytes))?))
    }

    /// Names this reference in an error about the content of its manifest.
    fn name_in_error<T>(&self, result: Result<T>) -> Result<T> {
        let result = result.with_context(|| self.to_string());
        result.because(Reason::SourceUnavailable)
    }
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
