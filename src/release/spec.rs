//! The `spec` of an OSUpgrade.

use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::{self, Deserializer};
use serde_json::Value;

use super::{Selector, Tag, Version, Window};
use crate::config::Span;
use crate::text::{Tree, deserialize_from_str, or_default};

pub const API_VERSION: &str = "monok8s.io/v1alpha1";

const KEYS: [&str; 10] = [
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
];
const DRAIN_KEYS: [&str; 4] = ["enabled", "timeout", "force", "deleteEmptyDirData"];

/// Keys from a later CRD are ignored, except in the selector and the window:
/// there, one that is ignored could take a node down that it was to spare.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub version: VersionRef,
    pub catalog: CatalogSource,
    #[serde(default, deserialize_with = "or_default")]
    pub node_selector: Selector,
    #[serde(default, deserialize_with = "or_default")]
    pub retry_nonce: String,
    #[serde(default, deserialize_with = "or_default")]
    pub allow_downgrade: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub paused: bool,
    #[serde(default, deserialize_with = "count")]
    max_unavailable: Option<NonZeroU32>,
    pub window: Option<Window>,
    #[serde(default, deserialize_with = "or_default")]
    pub drain: Drain,
    #[serde(default, deserialize_with = "or_default")]
    pub soak: SoakTimes,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum VersionRef {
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

#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
pub struct CatalogSource {
    pub inline: Option<String>,
    pub url: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Drain {
    pub enabled: bool,
    pub timeout: Span,
    /// Evicts pods that no controller would replace.
    pub force: bool,
    pub delete_empty_dir_data: bool,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            enabled: true,
            timeout: Span::seconds(10 * 60),
            force: false,
            delete_empty_dir_data: true,
        }
    }
}

/// How long a node that has finished keeps its lock.
#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(default)]
pub struct SoakTimes {
    #[serde(deserialize_with = "or_default")]
    pub canary: Span,
    #[serde(deserialize_with = "or_default")]
    pub others: Span,
}

impl SoakTimes {
    pub fn is_asked(&self) -> bool {
        !(self.canary.0.is_zero() && self.others.0.is_zero())
    }
}

/// Quoted or not.
fn count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<NonZeroU32>, D::Error> {
    let text = Option::<Value>::deserialize(from)?.map(|value| value.to_string());
    let count = text.map(|text| text.trim_matches('"').parse()).transpose();
    count.map_err(|_| de::Error::custom("maxUnavailable is a whole number from 1 on"))
}

impl Spec {
    pub fn max_unavailable(&self) -> usize {
        self.max_unavailable.map_or(1, |count| count.get() as usize)
    }

    /// How slot records and locks remember `retryNonce`.
    pub fn nonce(&self) -> Tag {
        Tag::of(&self.retry_nonce)
    }

    /// Parses a whole OSUpgrade that no apiserver has validated.
    pub fn from_document(text: &str) -> Result<Self> {
        Self::from_tree(&Tree::parse(text)?)
    }

    /// Unlike in an object from the apiserver, an unknown key is an error here.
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
        Spec::from_document(&format!("{header}spec:\n  catalog: {{url: u}}\n  {spec}"))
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
