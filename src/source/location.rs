//! A file, standard input or a URL, as a user names it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;

use super::Source;
use super::file::Local;
use super::http::Download;
use crate::fault::{Because, Reason};
use crate::net::{Url, Web};
use crate::{config, text};

#[derive(Clone, PartialEq)]
pub enum Location {
    File(PathBuf),
    Stdin,
    Url(Url),
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.strip_prefix("file://") {
            Some(path) => Self::File(path.into()),
            None if text == "-" => Self::Stdin,
            None if text.contains("://") => Self::Url(text.parse()?),
            None => Self::File(text.into()),
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdin => f.write_str("standard input"),
            Self::Url(url) => url.fmt(f),
        }
    }
}

impl Location {
    /// `patience` bounds the wait for a server that is down from the start.
    pub fn open(
        &self,
        settings: &config::Download,
        patience: Duration,
        cancelled: Arc<AtomicBool>,
    ) -> Result<Box<dyn Source>> {
        Ok(match self {
            Self::Url(url) => Box::new(Download::new(url.clone(), settings, patience, cancelled)?),
            Self::File(_) | Self::Stdin => Box::new(Local::open(self)?),
        })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Url(_))
    }

    /// A whole document, such as a catalog.
    pub fn read_text(&self, settings: &config::Download) -> Result<String> {
        match self {
            Self::Url(url) => Web::fetch_text(url.clone(), settings),
            Self::File(path) => text::read_file(path).because(Reason::SourceUnavailable),
            Self::Stdin => text::read(std::io::stdin()),
        }
    }
}
