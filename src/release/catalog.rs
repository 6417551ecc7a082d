//! Parses the catalog, which lists the images that an OSUpgrade chooses from.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Digest, Kubernetes, PublicKey, Signature, Version};
use crate::fault::{Because, Reason};
use crate::text::{self, Tree};

/// A parsed catalog: its images, and the rules for choosing among them.
///
/// Old boards read new catalogs. So unknown keys are ignored, and an entry that cannot be read
/// stops only the boards that need it.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Catalog {
    /// The version that `stable` names, or a message that says why it cannot be read. That mistake
    /// stops only an OSUpgrade that asks for `stable`.
    pub stable: Result<Option<Version>, String>,
    /// The versions that are never installed.
    pub blocked: Vec<Version>,
    /// If this is `None`, a path steps through the minors only where the images hold Kubernetes.
    pub(super) stepping: Option<Stepping>,
    pub images: Vec<CatalogEntry>,
    pub(super) unusable: Vec<UnusableEntry>,
    pub pruned: Vec<PrunedImage>,
}

/// Whether an upgrade path stops at the Kubernetes minors between its start and its target.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) enum Stepping {
    /// The path has one image of each minor on the way.
    Minor,
    /// The path goes straight to the target.
    Direct,
}

/// One entry of a catalog's `images`, which describes an image and says where to fetch it.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct CatalogEntry {
    pub version: Version,
    pub url: String,
    /// The SHA-256 digest of the raw image.
    pub checksum: Digest,
    /// The size of the raw image, in bytes.
    pub size: Option<u64>,
    /// The Kubernetes version that the entry's `kubernetes` key gives.
    pub declared_kubernetes: Option<Kubernetes>,
    /// The name of the board that the image is for, or `None` if it is for any board.
    pub compatible: Option<String>,
    /// The signatures as they were written. Only a board that has a public key parses them.
    pub signatures: Vec<String>,
    /// The keys that the entry names as having signed. No board trusts them.
    pub signers: Vec<PublicKey>,
    /// Whether a board has to install this image before any later one.
    pub is_required: bool,
    /// Each delta that makes this image, or a message that says why its entry cannot be read. The
    /// image can be installed without deltas, so such a mistake affects nothing else.
    pub deltas: Vec<Result<ListedDelta, String>>,
}

/// One entry of an image's `deltas` in a catalog.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct ListedDelta {
    /// The version of the image that the delta is applied to.
    pub from: Version,
    /// The checksum of the image that the delta is applied to, if the catalog gives it.
    pub from_checksum: Option<Digest>,
    pub url: String,
}

/// One entry of `pruned`: an image that the catalog no longer offers, and that a board may still
/// run.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct PrunedImage {
    pub version: Version,
    pub compatible: Option<String>,
    pub checksum: Digest,
    pub kubernetes: Option<Kubernetes>,
    pub signers: Vec<PublicKey>,
}

/// An entry of `images` that is skipped, with as much of it as could be read.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct UnusableEntry {
    pub version: Option<Version>,
    pub compatible: Option<String>,
    /// Whether the entry says `required`, or seems to be meant to.
    pub may_be_required: bool,
    /// A message that says what is wrong with the entry.
    pub problem: String,
}

impl CatalogEntry {
    /// Returns the version of the Kubernetes in the image. That is the entry's `kubernetes`, or
    /// else the image's own version if it looks like one of Kubernetes.
    pub fn kubernetes(&self) -> Option<Kubernetes> {
        self.declared_kubernetes.or(self.version.kubernetes())
    }

    /// Returns the URLs of the image and of its deltas.
    #[cfg(feature = "workstation")]
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        let deltas = self.deltas.iter().flatten().map(|delta| &*delta.url);
        [&*self.url].into_iter().chain(deltas)
    }

    /// Whether the entry names a key for each of its signatures.
    #[cfg(feature = "workstation")]
    pub fn are_signers_known(&self) -> bool {
        self.signers.len() >= self.signatures.len()
    }

    fn read(entry: &Tree) -> Result<Self> {
        check_spelling(entry, "compatible")?;
        check_spelling(entry, "kubernetes")?;
        check_spelling(entry, "required")?;
        let mut signatures = Vec::from_iter(entry.get("signature").optional()?);
        for other in entry.get("otherSignatures").items()? {
            signatures.push(other.required()?);
        }
        if signatures.len() > Signature::MOST {
            return Err(entry.mistake(format!("it has over {} signatures", Signature::MOST)));
        }
        Ok(Self {
            version: entry.get("version").required()?,
            url: entry.get("url").required()?,
            checksum: entry.get("checksum").required()?,
            size: entry.get("size").optional()?.map(|ImageSize(bytes)| bytes),
            declared_kubernetes: entry.get("kubernetes").optional()?,
            compatible: entry.get("compatible").optional()?,
            signatures,
            signers: read_signers(entry),
            is_required: entry.get("required").flag()?,
            deltas: match entry.get("deltas").items() {
                Ok(items) => items.iter().map(ListedDelta::read).collect(),
                Err(problem) => vec![Err(problem.to_string())],
            },
        })
    }
}

impl ListedDelta {
    fn read(item: &Tree) -> Result<Self, String> {
        let read = || {
            anyhow::Ok(Self {
                from: item.get("from").required()?,
                from_checksum: item.get("fromChecksum").optional()?,
                url: item.get("url").required()?,
            })
        };
        read().map_err(|problem| problem.to_string())
    }
}

impl PrunedImage {
    fn read(item: &Tree) -> Result<Self> {
        Ok(Self {
            version: item.get("version").required()?,
            compatible: item.get("compatible").optional()?,
            checksum: item.get("checksum").required()?,
            kubernetes: item.get("kubernetes").optional()?,
            signers: read_signers(item),
        })
    }
}

/// Reads an entry's `signers`. Boards do not need them, so a mistake there is ignored.
fn read_signers(entry: &Tree) -> Vec<PublicKey> {
    let items = entry.get("signers").items().unwrap_or_default();
    items.iter().flat_map(Tree::required).collect()
}

/// The `size` of an entry: a number of bytes that is more than zero.
struct ImageSize(u64);

impl FromStr for ImageSize {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = text.parse().ok().filter(|&bytes| bytes > 0);
        bytes
            .map(Self)
            .ok_or_else(|| anyhow!("{text:?} is not a number of bytes such as 1073741824"))
    }
}

impl FromStr for Stepping {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "minor" => Ok(Self::Minor),
            "direct" => Ok(Self::Direct),
            _ => bail!("{text:?} is neither minor nor direct"),
        }
    }
}

impl Catalog {
    /// The name of the catalog in a folder of releases.
    pub const FILE_NAME: &str = "catalog.yaml";

    pub fn parse(text: &str) -> Result<Self> {
        let catalog = Tree::parse(text).and_then(|root| Self::read(&root));
        catalog
            .context("bad catalog")
            .because(Reason::InvalidCatalog)
    }

    /// Returns a message for each entry that is skipped, which says what is wrong with it.
    pub fn skipped_entries(&self) -> impl Iterator<Item = &str> {
        self.unusable.iter().map(|entry| entry.problem.as_str())
    }

    /// Whether `stable` names this `version`.
    #[cfg(feature = "workstation")]
    pub fn is_stable(&self, version: &Version) -> bool {
        matches!(&self.stable, Ok(Some(stable)) if stable == version)
    }

    /// Whether the catalog has or had an entry of this `version`, even one that cannot be read.
    #[cfg(feature = "workstation")]
    pub fn mentions(&self, version: &Version) -> bool {
        let listed = self.images.iter().map(|it| &it.version);
        let skipped = self.unusable.iter().flat_map(|it| &it.version);
        let pruned = self.pruned.iter().map(|it| &it.version);
        listed.chain(skipped).chain(pruned).any(|it| it == version)
    }

    fn read(root: &Tree) -> Result<Self> {
        let entries = root.get("images").present()?.items()?;
        check_spelling(root, "blocked")?;
        for key in ["compatible", "required"] {
            check_absent(root, key, "in an entry of `images`")?;
        }
        for entry in &entries {
            check_absent(entry, "blocked", "at the top, as a list of versions")?;
        }
        let (images, unusable) = read_entries(&entries);
        let written = entries.iter().map(|entry| entry.get("version"));
        let written: HashSet<String> = written.flat_map(|it| it.required()).collect();
        let mut blocked = Vec::new();
        for item in root.get("blocked").items()? {
            match item.required() {
                Ok(version) => blocked.push(version),
                // A malformed version is harmless if an entry spells it the same way, because that
                // entry is skipped too. Any other may be a typo, which must not unblock a version.
                Err(_)
                    if item
                        .required()
                        .is_ok_and(|text: String| written.contains(&text)) => {}
                Err(error) => return Err(error),
            }
        }
        let pruned = root.get("pruned").items().unwrap_or_default();
        let stable = match root.get("stable").is_missing() {
            true => check_spelling(root, "stable").map(|()| None),
            false => root.get("stable").optional(),
        };
        Ok(Self {
            stable: stable.map_err(|it| it.to_string()),
            blocked,
            stepping: root.get("stepping").optional()?,
            images,
            unusable,
            pruned: pruned.iter().flat_map(PrunedImage::read).collect(),
        })
    }
}

/// Refuses an unknown key that was probably meant to be `safety_key`. A safety key decides which
/// images a board gets, so its misspelling must not be ignored as other unknown keys are.
fn check_spelling(mapping: &Tree, safety_key: &str) -> Result<()> {
    let is_missing = mapping.keys().all(|key| key != safety_key);
    let is_list = safety_key == "blocked";
    let is_meant = |key: &&str| {
        let plain = key.to_ascii_lowercase().replace(['_', '-'], "");
        let has_same_stem = plain.starts_with(&safety_key[..6]) || is_list && plain == "blocklist";
        // If the correct key is there too, a key with the same stem is suspect only if it could be
        // a second list of blocked versions.
        let is_needed = is_missing || is_list && mapping.get(key).items().is_ok();
        *key != safety_key && (text::is_typo_of(key, safety_key) || has_same_stem && is_needed)
    };
    match mapping.keys().find(is_meant) {
        Some(key) => Err(mapping
            .get(key)
            .mistake(format!("unknown key; write `{safety_key}`"))),
        None => Ok(()),
    }
}

/// Refuses `safety_key`, or a misspelling of it, in a mapping where it would have no effect.
/// `place` says where the key belongs.
fn check_absent(mapping: &Tree, safety_key: &str, place: &str) -> Result<()> {
    match mapping.keys().find(|key| text::is_typo_of(key, safety_key)) {
        Some(key) => Err(mapping
            .get(key)
            .mistake(format!("`{safety_key}` belongs {place}"))),
        None => Ok(()),
    }
}

/// Reads the entries of `images`, and separates the usable ones from the unusable ones.
///
/// If two entries give different checksums for the same version and board, the later one is
/// recorded as unusable. That keeps the earlier one from being installed as well.
fn read_entries(entries: &[Tree]) -> (Vec<CatalogEntry>, Vec<UnusableEntry>) {
    let (mut images, mut unusable, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
    for (index, entry) in entries.iter().enumerate() {
        let read = CatalogEntry::read(entry).and_then(|image| {
            let key = (image.version.clone(), image.compatible.clone());
            let (first, checksum) = *seen.entry(key).or_insert((index, image.checksum));
            ensure!(
                checksum == image.checksum,
                "images[{first}] and images[{index}] both list {}, with different checksums",
                image.version
            );
            Ok(image)
        });
        match read {
            Ok(image) => images.push(image),
            Err(error) => unusable.push(UnusableEntry {
                version: entry.get("version").required().ok(),
                // A `compatible` that cannot be read becomes the empty name, which no board has.
                compatible: entry
                    .get("compatible")
                    .optional()
                    .unwrap_or(Some(String::new())),
                may_be_required: check_spelling(entry, "required").is_err()
                    || entry.get("required").flag().unwrap_or(true),
                problem: error.to_string(),
            }),
        }
    }
    (images, unusable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_does_not_matter() {
        let (lower, upper) = ("ab".repeat(32), "AB".repeat(32));
        let images = [
            format!("images: [{{version: v1.2.3, url: u, checksum: 'sha256:{lower}', size: 5}}]"),
            format!(
                "images: [{{version: 1.2.3, url: u, checksum: {upper}, size: '5', \
                 new: 1, compatible: ''}}]"
            ),
            format!(
                "images: [{{version: !!str 1.2.3, url: u, checksum: {lower}, \
                 size: !!int 5, ~: 1, [a]: !!set {{b}}}}]"
            ),
            format!(
                "{{\n\t\"blocked\": null, \"images\": [{{\"version\": \"1.2.3\", \"url\": \"u\",\
                 \n\t\t\"checksum\": \"{lower}\", \"size\": 5}}]}}"
            ),
        ]
        .map(|text| Catalog::parse(&text).unwrap().images);
        assert_eq!(images[0][0].size, Some(5));
        assert!(images.iter().all(|other| *other == images[0]));
    }

    #[test]
    fn a_mistake_outside_the_entries_makes_the_catalog_invalid() {
        for (text, expected) in [
            ("", "empty"),
            ("imgaes: []", "missing field `images`"),
            ("images: []\nblocked: [1.2]\nblocked: []", "duplicate key"),
            ("images: 5", "images: expected a list"),
            (
                "images: []\nstepping: fast",
                "stepping: \"fast\" is neither",
            ),
            (
                "images: []\nblocked: [1.2.x]",
                "blocked[0]: \"1.2.x\" is not",
            ),
        ] {
            let error = format!("{:#}", Catalog::parse(text).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn a_mistake_in_an_entry_is_named_with_its_place_and_leaves_the_others_usable() {
        let entry = |version: &str, digit: &str| {
            format!(
                "{{version: {version}, url: u, checksum: {}}}",
                digit.repeat(64)
            )
        };
        for (bad_entry, expected) in [
            (entry("1.2.3", "g"), "images[1].checksum: \"ggg"),
            (entry("1.2.3", "g"), "at line 5"),
            (entry("nightly", "1"), "\"nightly\" is not a version"),
            (entry("[1, 2]", "1"), "images[1].version: expected text"),
            (
                entry("1.10.0", "2"),
                "images[0] and images[1] both list v1.10.0",
            ),
            (entry("{{ tag }}", "1"), "images[1].version: expected text"),
            (
                entry("!env TAG", "1"),
                "images[1].version: unknown YAML tag !env",
            ),
            (
                "{{ x }}: y\n  version: 2\n  url: [u]".into(),
                "images[1].url: expected text at line 7",
            ),
            ("{version: 2}".into(), "images[1]: missing field `url`"),
            ("just a word".into(), "images[1]: missing field `version`"),
        ] {
            let blocked = if bad_entry.contains("nightly") {
                "nightly"
            } else {
                ""
            };
            let good = entry("1.10", "1");
            let text = format!("stable: x\nblocked: [{blocked}]\nimages:\n- {good}\n- {bad_entry}");
            let catalog = Catalog::parse(&text).unwrap();
            assert_eq!(catalog.images[0].version.to_string(), "1.10");
            let problems: Vec<_> = catalog.skipped_entries().collect();
            assert!(
                problems.len() == 1 && problems[0].contains(expected),
                "{problems:?}"
            );
        }
    }
}
