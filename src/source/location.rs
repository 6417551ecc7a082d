//! Parses and opens the location of an image or a document, as a user names it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::file::LocalFile;
use super::http::Download;
use super::{Attempt, Reference, Source, web_text};
use crate::fault::{Because, Reason};
use crate::net::{Url, Web, proxy};
use crate::release::Catalog;
use crate::{config, text};

/// Where an image or a document is: in a file, on standard input, at a URL or in a registry.
#[derive(Clone, PartialEq, Hash)]
pub enum Location {
    File(PathBuf),
    Stdin,
    Url(Url),
    Oci(Reference),
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.strip_prefix("file://") {
            Some(path) => Self::File(path.into()),
            None if text == "-" => Self::Stdin,
            None if text.contains("://") || is_mistyped_url(text) => Self::remote(text)?,
            None => Self::File(text.into()),
        })
    }
}

/// Whether `text` begins with a scheme that slotup knows. Such a text is no file name, even if it
/// lacks the `//`.
fn is_mistyped_url(text: &str) -> bool {
    let scheme = text
        .split_once(':')
        .map(|(scheme, _)| scheme.to_ascii_lowercase());
    matches!(scheme.as_deref(), Some("http" | "https" | "oci"))
}

/// Whether `path` names a folder. One that ends in `/` does so even while it is missing.
fn is_folder(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with('/')
}

/// Returns the path of the document at `path`, which for a folder is its catalog. This is decided
/// at each use, because a USB stick may be mounted at any time.
fn document_at(path: &Path) -> PathBuf {
    match is_folder(path) {
        true => path.join(Catalog::FILE_NAME),
        false => path.into(),
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdin => f.write_str("standard input"),
            Self::Url(url) => url.fmt(f),
            Self::Oci(reference) => reference.fmt(f),
        }
    }
}

impl Location {
    /// Parses an argument of the command line. clap must not parse it, since clap's error would
    /// quote a URL's secrets.
    pub fn from_argument(text: &str) -> Result<Self> {
        text.parse().because(Reason::InvalidConfig)
    }

    /// Parses the URL of a web server or a registry, and refuses any other location.
    pub fn remote(text: &str) -> Result<Self> {
        if Reference::is_meant(text) {
            return text.parse().map(Self::Oci);
        }
        let is_web = text
            .get(..4)
            .is_some_and(|it| it.eq_ignore_ascii_case("http"));
        let shown = text::redact(text);
        ensure!(
            is_web,
            "{shown:?} is not an http or https URL, nor an oci:// one"
        );
        text.parse().map(Self::Url)
    }

    /// Returns what `url` names in a document at this location. A relative URL names a file beside
    /// the document. A document that came over the network can name no file on this machine.
    pub fn resolve(&self, url: &str) -> Result<Self> {
        let url = url.trim();
        Ok(match (self, url.parse()?) {
            (_, Self::Stdin) => bail!("\"-\" is neither a file nor a URL"),
            (Self::File(document), Self::File(path)) => {
                Self::File(document_at(document).with_file_name(path))
            }
            (Self::Url(_) | Self::Oci(_), _) if url.contains("://") => Self::remote(url)?,
            (Self::Url(document), _) => Self::Url(document.resolve(url)?),
            (Self::Oci(document), _) => Self::Oci(document.sibling(url)),
            (_, named) => named,
        })
    }

    /// Returns the location of the catalog in this folder, or `None` if this is no local folder.
    pub fn catalog_inside(&self) -> Option<Self> {
        match self {
            Self::File(path) if is_folder(path) => Some(Self::File(document_at(path))),
            _ => None,
        }
    }

    /// Returns a reader of this location. A server gets no request before the first read.
    pub fn open(
        &self,
        settings: &config::DownloadSettings,
        attempt: Attempt,
    ) -> Result<Box<dyn Source>> {
        let (web, reference) = match self {
            Self::Url(url) => (Web::new(url.clone(), settings)?, None),
            Self::Oci(it) => (it.client(settings)?, Some(it.clone())),
            Self::File(path) => {
                return Ok(Box::new(LocalFile::open(self.to_string(), Some(path))?));
            }
            Self::Stdin => return Ok(Box::new(LocalFile::open(self.to_string(), None)?)),
        };
        Ok(Box::new(Download::new(web, reference, settings, attempt)))
    }

    /// Returns the scheme, host and port of the location's server, or `None` if it is local.
    pub fn origin(&self) -> Option<String> {
        match self {
            Self::Url(url) => Some(url.origin()),
            Self::Oci(reference) => Some(reference.origin()),
            Self::File(_) | Self::Stdin => None,
        }
    }

    /// Whether this location is read by a trusted path: it is local, or it comes over TLS, over
    /// loopback with no proxy, or by a pinned digest.
    pub fn is_trusted(&self) -> bool {
        match self {
            Self::Url(url) => proxy::is_trusted_path(url),
            Self::Oci(reference) => reference.is_trusted(),
            Self::File(_) | Self::Stdin => true,
        }
    }

    /// Whether this location can be read only once, as standard input or a named pipe can.
    pub fn is_pipe(&self) -> bool {
        match self {
            Self::File(path) => path.exists() && !path.is_file() && !path.is_dir(),
            _ => *self == Self::Stdin,
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Url(_) | Self::Oci(_))
    }

    /// Returns the file's name for a command that a message suggests. Returns `FILE` if the name is
    /// unknown, or if it would not be safe to paste into a shell.
    pub fn shell_word(&self) -> String {
        let name = match self {
            Self::File(path) => path.to_str(),
            Self::Url(url) => url.uri().path().rsplit('/').next(),
            Self::Stdin | Self::Oci(_) => None,
        };
        let is_plain = |name: &&str| {
            let is_fit = |c: char| c.is_ascii_alphanumeric() || "/._+-".contains(c);
            // The suggested commands write to these two files, and must not overwrite their input.
            let is_taken = name.ends_with("rootfs.img") || name.ends_with("unpacked");
            (1..200).contains(&name.len())
                && name.chars().all(is_fit)
                && !name.starts_with('-')
                && !is_taken
        };
        name.filter(is_plain).unwrap_or("FILE").into()
    }

    /// Reads a whole document, such as a catalog.
    pub fn read_text(&self, settings: &config::DownloadSettings) -> Result<String> {
        match self {
            Self::Url(url) if url.uri().path().ends_with('/') => web_text::read(url, settings)
                .context("if this is a folder of releases, add catalog.yaml to its address"),
            Self::Url(url) => web_text::read(url, settings),
            Self::Oci(reference) => reference.read_text(settings),
            Self::File(path) => {
                text::read_file(&document_at(path)).because(Reason::SourceUnavailable)
            }
            Self::Stdin => text::read(std::io::stdin()),
        }
    }

    /// Reads a document that is read again and again. Unlike [`Self::read_text`], it lets a web
    /// server answer that the document has not changed.
    pub fn poll_text(&self, settings: &config::DownloadSettings) -> Result<String> {
        match self {
            Self::Url(url) => web_text::poll(url, settings),
            _ => self.read_text(settings),
        }
    }
}
