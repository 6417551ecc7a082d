//! Says where `run` gets its OSUpgrade from, which decides what the URLs in it may name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::location::Location;
use crate::fault::{Because, Reason};
use crate::release::CatalogSource;

/// Where an OSUpgrade comes from.
#[derive(Clone, Hash)]
pub enum UpgradeOrigin {
    /// The apiserver holds the OSUpgrade.
    Cluster,
    /// `run --from` names a document that holds the OSUpgrade.
    Document {
        /// The document's path, unless it came over the network.
        path: Option<PathBuf>,
        /// The name by which a `nodeSelector` in the document can select this board.
        host_name: String,
    },
}

impl UpgradeOrigin {
    /// Returns the origin of an OSUpgrade in the document at `from`.
    pub fn of_document(from: &Location, host_name: String) -> Self {
        let path = match from {
            Location::Url(_) | Location::Oci(_) => None,
            Location::File(path) => Some(path.clone()),
            Location::Stdin => Some("".into()),
        };
        Self::Document { path, host_name }
    }

    /// Returns what a `url` from this origin names. Only a document on this board may name files,
    /// and those are relative to the document.
    pub fn locate(&self, url: &str) -> Result<Location> {
        let Self::Document {
            path: Some(document),
            ..
        } = self
        else {
            return Location::remote(url.trim());
        };
        Ok(match url.trim().parse()? {
            Location::Stdin => bail!("\"-\" is neither a file nor a URL"),
            Location::File(path) => Location::File(Path::with_file_name(document, path)),
            url => url,
        })
    }

    /// Returns where a catalog is, or `None` if it is inline.
    pub fn locate_catalog(&self, source: &CatalogSource) -> Result<Option<Location>> {
        let located = source.url.as_ref().map(|url| self.locate(url)).transpose();
        located.context("catalog.url").because(Reason::InvalidSpec)
    }
}
