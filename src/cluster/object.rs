//! What all objects of the apiserver have in common.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::release::Labels;

/// What is kept of an object that can be listed and watched.
pub trait Object: DeserializeOwned + Clone + PartialEq + Send + 'static {
    const ACCEPT: &str = "application/json";
    /// Keeps a page near 150 KiB.
    const PAGE_SIZE: usize = 20;

    fn name(&self) -> &str;
}

/// Objects as they were at one `resourceVersion`.
#[derive(Clone)]
pub struct Listing<T> {
    pub items: Vec<T>,
    pub version: String,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub owner_references: Vec<Owner>,
    /// Of a list: where its next page starts.
    pub r#continue: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
}

impl Owner {
    pub fn new(api_version: &str, kind: &str, name: &str, uid: &str) -> Self {
        Self {
            api_version: api_version.into(),
            kind: kind.into(),
            name: name.into(),
            uid: uid.into(),
            controller: None,
        }
    }
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    status: String,
    pub message: String,
    pub last_transition_time: Option<String>,
}

impl Condition {
    pub fn ready_of(conditions: Vec<Self>) -> Self {
        let mut all = conditions.into_iter();
        all.find(|one| one.r#type == "Ready").unwrap_or_default()
    }

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}
