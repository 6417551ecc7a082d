//! The list of images that an OSUpgrade chooses from.

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::{Digest, Kubernetes, Version};
use crate::fault::{Because, Reason};
use crate::text::{self, deserialize_from_str, or_default};

/// Unknown keys are ignored, because old boards read new catalogs.
#[derive(Debug, PartialEq, Hash, Deserialize)]
pub struct Catalog {
    pub(super) stable: Option<Version>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) blocked: Vec<Version>,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) stepping: Stepping,
    pub(super) images: Vec<Image>,
}

#[derive(Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stepping {
    #[default]
    Minor,
    Direct,
}

#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
pub struct Image {
    pub version: Version,
    pub url: String,
    /// Of the raw image, as is the size.
    pub checksum: Digest,
    size: Option<Size>,
    kubernetes: Option<Kubernetes>,
    #[serde(default, deserialize_with = "text::unless_empty")]
    pub compatible: Option<String>,
    /// Parsed only by a board that has a key.
    pub signature: Option<String>,
}

impl Image {
    pub fn size(&self) -> Option<u64> {
        self.size.map(|size| size.0)
    }

    pub fn kubernetes(&self) -> Kubernetes {
        self.kubernetes.unwrap_or(self.version.kubernetes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Size(u64);

impl std::str::FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.parse().ok().filter(|&bytes| bytes > 0);
        bytes
            .map(Self)
            .ok_or_else(|| anyhow!("{text:?} is not a number of bytes such as 1073741824"))
    }
}

deserialize_from_str!(Size);

impl Catalog {
    pub fn parse(text: &str) -> Result<Self> {
        let catalog = text::yaml::<Self>(text).and_then(|catalog| {
            let catalog = catalog.context("it is empty")?;
            catalog.check_unambiguous()?;
            Ok(catalog)
        });
        catalog
            .context("bad catalog")
            .because(Reason::InvalidCatalog)
    }

    fn check_unambiguous(&self) -> Result<()> {
        let mut seen = std::collections::HashMap::new();
        for (index, image) in self.images.iter().enumerate() {
            let key = (&image.version, &image.compatible);
            let first = *seen.entry(key).or_insert(index);
            ensure!(
                self.images[first].checksum == image.checksum,
                "images[{first}] and images[{index}] both list {}, with different checksums",
                image.version
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_does_not_matter() {
        let (lower, upper) = ("ab".repeat(32), "AB".repeat(32));
        let images = [
            format!("images: [{{version: v1.2.3, url: u, checksum: 'sha256:{lower}', size: 5}}]"),
            format!("images: [{{version: 1.2.3, url: u, checksum: {upper}, size: '5', new: 1, compatible: ''}}]"),
            format!(
                "{{\n\t\"blocked\": null, \"images\": [{{\"version\": \"1.2.3\", \"url\": \"u\",\
                 \n\t\t\"checksum\": \"{lower}\", \"size\": 5}}]}}"
            ),
        ]
        .map(|text| Catalog::parse(&text).unwrap().images);
        assert_eq!(images[0][0].size(), Some(5));
        assert!(images.iter().all(|other| *other == images[0]));
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        let entry =
            |digit: &str| format!("{{version: 1.2.3, url: u, checksum: {}}}", digit.repeat(64));
        for (text, expected) in [
            (String::new(), "empty"),
            ("imgaes: []".into(), "missing field `images`"),
            (format!("images: [{}]", entry("g")), "images[0].checksum"),
            (
                "images: [{version: 1.34}]".into(),
                "\"1.34\" is not a version",
            ),
            (
                format!("images: [{}, {}]", entry("1"), entry("2")),
                "images[0] and images[1] both list v1.2.3",
            ),
        ] {
            let error = format!("{:#}", Catalog::parse(&text).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
