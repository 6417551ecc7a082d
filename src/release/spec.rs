//! The `spec` of an OSUpgrade.

use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::{self, Deserializer};
use serde_json::{Value, json};

use super::selector_text::SelectorText;
use super::{Selector, Tag, Version, WaitFor, Window};
use crate::text::{Span, Tree, deserialize_from_str, or_default};

/// The `apiVersion` of slotup's custom resources.
pub const API_VERSION: &str = "monok8s.io/v1alpha1";

/// The keys that `spec` has in the CRD.
const KEYS: [&str; 11] = [
    "version",
    "catalog",
    "nodeSelector",
    "retryNonce",
    "allowDowngrade",
    "paused",
    "maxUnavailable",
    "window",
    "drain",
    "soak",
    "waitFor",
];
const DRAIN_KEYS: [&str; 5] = [
    "enabled",
    "timeout",
    "force",
    "deleteEmptyDirData",
    "waitForPods",
];

/// The canary soaks this long if the OSUpgrade does not say how long.
const DEFAULT_CANARY_SOAK: Span = Span::seconds(10 * 60);

/// The `spec` of an OSUpgrade: which version a set of nodes should run, and how to roll it out.
///
/// Keys from a later CRD are ignored, except in the selector, the window and `waitFor`. Ignoring a
/// key there could take down a node that the key was meant to protect.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub version: VersionRef,
    pub catalog: CatalogSource,
    #[serde(default, deserialize_with = "or_default")]
    pub node_selector: Selector,
    /// An arbitrary text. When it changes, nodes try a bad image again, and a halt ends.
    #[serde(default, deserialize_with = "or_default")]
    pub retry_nonce: String,
    /// Whether a node that runs a higher version goes down to `version`.
    #[serde(default, deserialize_with = "or_default")]
    pub allow_downgrade: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub paused: bool,
    #[serde(default, deserialize_with = "positive_count")]
    max_unavailable: Option<NonZeroU32>,
    /// The maintenance window. Without one, a node may go out of service at any time.
    pub window: Option<Window>,
    #[serde(default, deserialize_with = "or_default")]
    pub drain: Drain,
    #[serde(default, deserialize_with = "or_default")]
    pub soak: SoakTimes,
    /// The objects that have to be healthy before a node takes its lock.
    #[serde(default, deserialize_with = "or_default")]
    pub wait_for: Vec<WaitFor>,
}

/// The version that an OSUpgrade asks for.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum VersionRef {
    /// The version that the catalog's `stable` key names.
    Stable,
    Exactly(Version),
}

impl FromStr for VersionRef {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "stable" => Ok(Self::Stable),
            _ => text.parse().map(Self::Exactly),
        }
    }
}

deserialize_from_str!(VersionRef);

/// Where the catalog of an OSUpgrade comes from.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
pub struct CatalogSource {
    /// The text of the catalog itself.
    pub inline: Option<String>,
    /// The URL from which the catalog is fetched.
    pub url: Option<String>,
}

/// The settings for draining a node before it reboots.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Drain {
    pub enabled: bool,
    /// How long one attempt to drain the node may take.
    pub timeout: Span,
    /// Whether to evict pods that no controller would replace.
    pub force: bool,
    /// Whether to evict pods that have an `emptyDir` volume, whose data is then lost.
    pub delete_empty_dir_data: bool,
    /// A node does not go down while it runs a pod that this selects.
    #[serde(deserialize_with = "or_default")]
    pub wait_for_pods: SelectorText,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            enabled: true,
            timeout: Span::seconds(10 * 60),
            force: false,
            delete_empty_dir_data: true,
            wait_for_pods: SelectorText(None),
        }
    }
}

/// How long an updated node soaks before it releases its lock. A time of zero means no soak.
#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(default)]
pub struct SoakTimes {
    /// How long the canary soaks, if the OSUpgrade says so.
    canary: Option<Span>,
    /// How long each node after the canary soaks.
    #[serde(deserialize_with = "or_default")]
    pub others: Span,
}

impl SoakTimes {
    /// Returns how long the canary soaks if other nodes are selected too.
    pub fn canary(&self) -> Span {
        self.canary.unwrap_or(DEFAULT_CANARY_SOAK)
    }

    /// Returns how long the only selected node soaks. It has no default soak, since no other node
    /// would gain from that.
    pub fn only_node(&self) -> Span {
        self.canary.unwrap_or_default()
    }

    /// Whether the OSUpgrade asks any node to soak.
    pub fn is_enabled(&self) -> bool {
        !(self.canary().0.is_zero() && self.others.0.is_zero())
    }
}

/// Deserializes `maxUnavailable`, which may be written as a number or as a quoted number.
fn positive_count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<NonZeroU32>, D::Error> {
    let text = Option::<Value>::deserialize(from)?.map(|value| value.to_string());
    let count = text.map(|text| text.trim_matches('"').parse()).transpose();
    count.map_err(|_| de::Error::custom("maxUnavailable must be a whole number, 1 or more"))
}

impl Spec {
    /// Returns how many nodes may be down at once. The default is 1.
    pub fn max_unavailable(&self) -> usize {
        self.max_unavailable.map_or(1, |count| count.get() as usize)
    }

    /// Returns the tag of `retryNonce`, which is the form in which slot records and locks store it.
    pub fn nonce(&self) -> Tag {
        Tag::of(&self.retry_nonce)
    }

    /// Parses the document of `run --from`, which is an OSUpgrade or a catalog. A catalog stands
    /// for an OSUpgrade that asks for its `stable`, with the defaults for all else.
    pub fn to_follow(text: &str) -> Result<Self> {
        let document = Tree::parse(text)?;
        if document.get("images").is_missing() || !document.get("kind").is_missing() {
            return Self::from_tree(&document);
        }
        let spec = json!({"version": "stable", "catalog": {"inline": text}});
        Ok(serde_json::from_value(spec)?)
    }

    /// Reads the spec of a whole OSUpgrade that no apiserver has validated. An unknown key in the
    /// spec is an error here, although it is ignored in an object from the apiserver.
    pub fn from_tree(document: &Tree) -> Result<Self> {
        let document = document.clone().present()?;
        let is_upgrade =
            document.get("kind").is("OSUpgrade")? && document.get("apiVersion").is(API_VERSION)?;
        ensure!(
            is_upgrade,
            "it is not an OSUpgrade: expected `apiVersion: {API_VERSION}` and `kind: OSUpgrade`"
        );
        let spec = document.get("spec").present()?;
        spec.check_keys(&KEYS)?;
        spec.get("catalog").check_keys(&["inline", "url"])?;
        spec.get("drain").check_keys(&DRAIN_KEYS)?;
        spec.get("soak").check_keys(&["canary", "others"])?;
        spec.read()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(spec: &str) -> Result<Spec> {
        let header = format!("apiVersion: {API_VERSION}\nkind: OSUpgrade\n");
        Spec::to_follow(&format!("{header}spec:\n  catalog: {{url: u}}\n  {spec}"))
    }

    #[test]
    fn a_version_that_looks_like_a_number_is_read_as_it_was_written() {
        for version in ["24.04", "24.10", "1.0", "2026.020"] {
            let VersionRef::Exactly(read) = parse(&format!("version: {version}")).unwrap().version
            else {
                panic!("{version} is not `stable`");
            };
            assert_eq!(read.to_string(), version);
        }
    }

    #[test]
    fn a_document_may_have_every_key_of_the_crd() {
        let crds = include_str!("../cluster/manifests/crds.yaml");
        let crd = Value::deserialize(serde_norway::Deserializer::from_str(crds).next().unwrap());
        let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";
        let spec = crd.unwrap().pointer(spec).unwrap().clone();
        for (keys, known) in [
            (&spec, &KEYS[..]),
            (&spec["drain"]["properties"], &DRAIN_KEYS),
        ] {
            let mut known = known.to_vec();
            known.sort();
            assert!(keys.as_object().unwrap().keys().eq(known), "{keys}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (more, expected) in [
            ("pasued: true", "spec: unknown field `pasued`"),
            ("drain: {enabled: }", "spec.drain.enabled: it has no value"),
            ("drain: {enabled: ''}", "expected true or false"),
            ("soak: {cannary: 1m}", "spec.soak: unknown field `cannary`"),
            (
                "nodeSelector: {matchLabels: {{ ring }}}",
                "expected text as a key",
            ),
            ("maxUnavailable: 0", "whole number"),
        ] {
            let error = parse(&format!("version: 1.0\n  {more}"))
                .unwrap_err()
                .to_string();
            assert!(
                error.contains(expected) && error.ends_with("at line 6"),
                "{error}"
            );
        }
    }
}
