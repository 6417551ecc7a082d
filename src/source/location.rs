//! A file, standard input, a URL or a file in a registry, as a user names it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};

use super::file::Local;
use super::http::Download;
use super::{Attempt, Reference, Source};
use crate::fault::{Because, Reason};
use crate::net::{Url, Web, proxy};
use crate::{config, text};

#[derive(Clone, PartialEq)]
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

fn is_mistyped_url(text: &str) -> bool {
    let scheme = text
        .split_once(':')
        .map(|(scheme, _)| scheme.to_ascii_lowercase());
    matches!(scheme.as_deref(), Some("http" | "https" | "oci"))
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
    /// clap does not parse this argument, since its error would quote a URL's secrets.
    pub fn from_argument(text: &str) -> Result<Self> {
        text.parse().because(Reason::InvalidConfig)
    }

    /// Refuses all but a URL.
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

    pub fn open(
        &self,
        settings: &config::DownloadSettings,
        attempt: Attempt,
    ) -> Result<Box<dyn Source>> {
        let (web, reference) = match self {
            Self::Url(url) => (Web::new(url.clone(), settings)?, None),
            Self::Oci(it) => (it.client(settings)?, Some(it.clone())),
            Self::File(_) | Self::Stdin => return Ok(Box::new(Local::open(self)?)),
        };
        Ok(Box::new(Download::new(web, reference, settings, attempt)))
    }

    /// The scheme, host and port of its server.
    pub fn origin(&self) -> Option<String> {
        match self {
            Self::Url(url) => Some(url.origin()),
            Self::Oci(reference) => Some(reference.origin()),
            Self::File(_) | Self::Stdin => None,
        }
    }

    /// Whether what is read here is what its owner has put here: it is a local file, or it comes
    /// over TLS, over loopback with no proxy, or by a pinned digest.
    pub fn is_trusted(&self) -> bool {
        match self {
            Self::Url(url) => proxy::is_trusted_path(url),
            Self::Oci(reference) => reference.is_trusted(),
            Self::File(_) | Self::Stdin => true,
        }
    }

    /// Whether this can be read only once, as standard input or a named pipe can.
    pub fn is_pipe(&self) -> bool {
        match self {
            Self::File(path) => path.exists() && !path.is_file(),
            _ => *self == Self::Stdin,
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Url(_) | Self::Oci(_))
    }

    /// The file's name in a command for a person to run; `FILE` unless it is a plain one.
    pub fn shell_word(&self) -> String {
        let name = match self {
            Self::File(path) => path.to_str(),
            Self::Url(url) => url.uri().path().rsplit('/').next(),
            Self::Stdin | Self::Oci(_) => None,
        };
        let is_plain = |name: &&str| {
            let is_fit = |c: char| c.is_ascii_alphanumeric() || "/._+-".contains(c);
            // The cures write to these two.
            let is_taken = name.ends_with("rootfs.img") || name.ends_with("unpacked");
            (1..200).contains(&name.len())
                && name.chars().all(is_fit)
                && !name.starts_with('-')
                && !is_taken
        };
        name.filter(is_plain).unwrap_or("FILE").into()
    }

    /// A whole document, such as a catalog.
    pub fn read_text(&self, settings: &config::DownloadSettings) -> Result<String> {
        match self {
            Self::Url(url) => Web::fetch_text(url.clone(), settings),
            Self::Oci(reference) => reference.read_text(settings),
            Self::File(path) => text::read_file(path).because(Reason::SourceUnavailable),
            Self::Stdin => text::read(std::io::stdin()),
        }
    }
}
