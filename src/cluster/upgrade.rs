//! The OSUpgrade: the version that a set of nodes should run.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny};
use serde_json::Value;

use super::selector::{Labels, Selector};
use super::{API_VERSION, Client, Window, drain};
use crate::fault::{Because, Reason};
use crate::release::{Tag, Target};
use crate::text::{self, or_default};

/// An OSUpgrade in the cluster. Its spec is parsed only when it is the one
/// that counts, so that a broken one stops no other.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Upgrade {
    pub metadata: Metadata,
    #[serde(default)]
    spec: Value,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub uid: String,
    #[serde(default)]
    pub generation: i64,
    /// RFC 3339 in UTC, which sorts as text.
    creation_timestamp: String,
    deletion_timestamp: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub version: Target,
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
    pub drain: drain::Settings,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct CatalogSource {
    pub inline: Option<String>,
    pub url: Option<String>,
}

pub const COLLECTION: &str = "/apis/monok8s.io/v1alpha1/osupgrades";

impl Upgrade {
    pub fn list(client: &Client) -> Result<Vec<Self>> {
        let mut all: Vec<Self> = client.list(COLLECTION)?;
        all.retain(|upgrade| upgrade.metadata.deletion_timestamp.is_none());
        Ok(all)
    }

    /// Those that select a node with these labels, of which the last counts,
    /// and the others.
    pub fn selecting(client: &Client, labels: &Labels) -> Result<(Vec<Self>, Vec<Self>)> {
        let (mut selecting, mut others) = (Vec::new(), Vec::new());
        for upgrade in Self::list(client)? {
            let selector = Option::<Selector>::deserialize(&upgrade.spec["nodeSelector"])
                .with_context(|| format!("the nodeSelector of OSUpgrade {}", upgrade.metadata.name))
                .because(Reason::InvalidSpec)?;
            match selector.unwrap_or_default().matches(labels) {
                true => selecting.push(upgrade),
                false => others.push(upgrade),
            }
        }
        selecting.sort_by_key(|u| {
            (
                u.metadata.creation_timestamp.clone(),
                u.metadata.name.clone(),
            )
        });
        Ok((selecting, others))
    }

    /// How a slot record remembers this object.
    pub fn tag(&self) -> Tag {
        Tag::of(&self.metadata.uid)
    }

    /// Keys from a later CRD are ignored, except in the selector and the window:
    /// there, one that is ignored could take a node down that it was to spare.
    pub fn spec(&self) -> Result<Spec> {
        Spec::deserialize(&self.spec)
            .with_context(|| format!("OSUpgrade {}", self.metadata.name))
            .because(Reason::InvalidSpec)
    }
}

/// Quoted or not.
fn count<'de, D: Deserializer<'de>>(from: D) -> Result<Option<NonZeroU32>, D::Error> {
    let text = Option::<Value>::deserialize(from)?.map(|value| value.to_string());
    let count = text.map(|text| text.trim_matches('"').parse()).transpose();
    count.map_err(|_| de::Error::custom("maxUnavailable is a whole number from 1 on"))
}

impl Spec {
    pub fn max_unavailable(&self) -> u32 {
        self.max_unavailable.map_or(1, NonZeroU32::get)
    }

    /// Parses a whole OSUpgrade that no apiserver has validated.
    pub fn from_document(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Header {
            api_version: Option<String>,
            kind: Option<String>,
        }
        #[derive(Deserialize)]
        struct Document {
            spec: Spec,
        }

        let header: Header = text::yaml(text)?.context("it is empty")?;
        ensure!(
            header.kind.as_deref() == Some("OSUpgrade")
                && header.api_version.as_deref() == Some(API_VERSION),
            "it is not an OSUpgrade: expected `apiVersion: {API_VERSION}` and `kind: OSUpgrade`"
        );
        let Document { spec } = text::yaml(text)?.context("it is empty")?;
        for (place, others) in [("spec", &spec.others), ("spec.drain", &spec.drain.others)] {
            if let Some(key) = others.keys().next() {
                bail!("{place}: unknown field `{key}`");
            }
        }
        Ok(spec)
    }
}
