//! The `spec` of an OSUpgrade.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny};
use serde_json::Value;

use super::{Selector, Tag, Version, Window};
use crate::config::Span;
use crate::text::{self, deserialize_from_str, or_default};

pub const API_VERSION: &str = "monok8s.io/v1alpha1";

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
    #[serde(flatten, deserialize_with = "keys")]
    unknown_keys: Vec<String>,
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
    #[serde(flatten, deserialize_with = "keys")]
    unknown_keys: Vec<String>,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            enabled: true,
            timeout: Span::seconds(10 * 60),
            force: false,
            delete_empty_dir_data: true,
            unknown_keys: Vec::new(),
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
    #[serde(flatten, deserialize_with = "keys")]
    unknown_keys: Vec<String>,
}

impl SoakTimes {
    pub fn is_asked(&self) -> bool {
        !(self.canary.0.is_zero() && self.others.0.is_zero())
    }
}

fn keys<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let entries = BTreeMap::<String, IgnoredAny>::deserialize(from)?;
    Ok(entries.into_keys().collect())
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
        #[derive(Deserialize)]
        struct Document {
            spec: Spec,
        }

        let header = text::yaml_value(text)?;
        ensure!(!header.is_null(), "it is empty");
        ensure!(
            header["kind"] == "OSUpgrade" && header["apiVersion"] == API_VERSION,
            "it is not an OSUpgrade: expected `apiVersion: {API_VERSION}` and `kind: OSUpgrade`"
        );
        let Document { spec } = text::yaml(text)?.context("it is empty")?;
        let catalog = header["spec"]["catalog"]
            .as_object()
            .into_iter()
            .flat_map(|it| it.keys());
        let is_unknown = |key: &&String| !["inline", "url"].contains(&key.as_str());
        for (place, keys) in [
            (
                "spec.catalog",
                &catalog.filter(is_unknown).cloned().collect(),
            ),
            ("spec", &spec.unknown_keys),
            ("spec.drain", &spec.drain.unknown_keys),
            ("spec.soak", &spec.soak.unknown_keys),
        ] {
            if let Some(key) = keys.first() {
                bail!("{place}: unknown field `{key}`");
            }
        }
        Ok(spec)
    }
}
