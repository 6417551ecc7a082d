//! Says where `run` gets its OSUpgrade from, which decides what the URLs in it may name.

use anyhow::{Context, Result};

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
        location: Location,
        /// The name by which a `nodeSelector` in the document can select this board.
        host_name: String,
    },
}

impl UpgradeOrigin {
    /// Returns the origin of an OSUpgrade in the document at `from`.
    pub fn of_document(from: &Location, host_name: String) -> Self {
        Self::Document {
            location: from.clone(),
            host_name,
        }
    }

    /// Returns where a catalog is, or `None` if it is inline.
    pub fn locate_catalog(&self, source: &CatalogSource) -> Result<Option<Location>> {
        let located = source.url.as_ref().map(|url| self.locate(url)).transpose();
        located.context("catalog.url").because(Reason::InvalidSpec)
    }

    /// Returns what a `url` in the catalog from this `source` names.
    pub fn locate_listed(&self, source: &CatalogSource, url: &str) -> Result<Location> {
        match self.locate_catalog(source)? {
            Some(catalog) => catalog.resolve(url),
            None => self.locate(url),
        }
    }

    /// Returns what a `url` in the OSUpgrade itself names. An object in a cluster has no URL of its
    /// own, so its URLs cannot be relative.
    fn locate(&self, url: &str) -> Result<Location> {
        match self {
            Self::Cluster => Location::remote(url.trim()),
            Self::Document { location, .. } => location.resolve(url),
        }
    }
}
