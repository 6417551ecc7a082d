//! The OSUpgrade: the version that a set of nodes should run.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::object::{Metadata, Object, Owner};
use crate::release::{API_VERSION, Selector, SoakTimes, Spec, Tag};

/// One that cannot be read keeps the message, so that it stops no other.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Upgrade {
    pub name: String,
    pub uid: String,
    /// How a slot record remembers it.
    pub tag: Tag,
    pub generation: i64,
    /// RFC 3339 in UTC, which sorts as text.
    pub created: String,
    pub is_deleted: bool,
    pub selector: Result<Selector, String>,
    /// It holds even where the rest of the spec cannot be read.
    pub soak: SoakTimes,
    pub spec: Result<Arc<Spec>, String>,
}

#[derive(Deserialize)]
pub(super) struct Stored {
    pub metadata: Metadata,
    #[serde(default)]
    spec: Value,
    pub status: Option<Value>,
}

impl From<Stored> for Upgrade {
    fn from(Stored { metadata, spec, .. }: Stored) -> Self {
        let name = metadata.name;
        Self {
            tag: Tag::of(&metadata.uid),
            uid: metadata.uid,
            generation: metadata.generation,
            created: metadata.creation_timestamp.unwrap_or_default(),
            is_deleted: metadata.deletion_timestamp.is_some(),
            selector: Option::deserialize(&spec["nodeSelector"])
                .map(Option::unwrap_or_default)
                .map_err(|error| format!("the nodeSelector of OSUpgrade {name}: {error}")),
            soak: SoakTimes::deserialize(&spec["soak"]).unwrap_or_default(),
            spec: Spec::deserialize(&spec)
                .map(Arc::new)
                .map_err(|error| format!("OSUpgrade {name}: {error}")),
            name,
        }
    }
}

impl Object for Upgrade {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Upgrade {
    pub const COLLECTION: &str = "/apis/monok8s.io/v1alpha1/osupgrades";

    /// One that is in no cluster.
    pub fn of(spec: Result<Spec, String>) -> Self {
        Self {
            name: String::new(),
            uid: String::new(),
            tag: Tag::of(""),
            generation: 0,
            created: String::new(),
            is_deleted: false,
            selector: spec.clone().map(|spec| spec.node_selector),
            soak: spec.clone().map(|spec| spec.soak).unwrap_or_default(),
            spec: spec.map(Arc::new),
        }
    }

    pub(super) fn as_owner(&self) -> Owner {
        Owner::new(API_VERSION, "OSUpgrade", &self.name, &self.uid)
    }
}
