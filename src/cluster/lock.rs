//! The OSUpgradeLock, which is a node's permission to go out of service. A lock that has failed
//! halts its image. A node takes a lock by creating the object, so no clock is involved.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::object::{Metadata, Object, Owner};
use super::{Client, Node, Upgrade};
use crate::release::{API_VERSION, Tag};

// These are the lock's annotations.
const NONCE: &str = "monok8s.io/retry-nonce";
const BOOT: &str = "monok8s.io/boot";
const WAS_NOT_READY: &str = "monok8s.io/was-not-ready";
const STILL_DOWN: &str = "monok8s.io/still-down";
const SOAK: &str = "monok8s.io/soak";
const WORKLOADS: &str = "monok8s.io/workloads";
const DRAINED: &str = "monok8s.io/drained";

/// An OSUpgradeLock, with what its annotations say.
#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "StoredLock")]
pub struct Lock {
    pub name: String,
    /// The object's UID, or `None` if the lock has not been stored yet.
    pub uid: Option<String>,
    pub spec: LockSpec,
    /// The tag of the `retryNonce` under which the lock was taken, or under which its soak runs.
    pub nonce: Option<Tag>,
    /// The holder's boot in which the lock was taken, or in which the soak began.
    pub boot: Option<Tag>,
    /// Whether the holder was NotReady before it went down.
    pub was_not_ready: bool,
    /// Whether the lock has failed and its holder is not back in service yet.
    pub is_still_down: bool,
    /// The start of the soak, in the boot that `boot` names. It is set once the holder has finished
    /// its update and runs pods again.
    pub soak: Option<SoakStart>,
    /// The workloads that ran steadily on the holder when it took the lock. Their pods have to run
    /// on the new image too.
    pub workloads: Vec<Tag>,
    /// Whether the holder has evicted all its pods. It sets this to make the canary answer once
    /// more.
    pub is_drained: bool,
}

/// The start of a soak, as the soaking node's lock records it.
#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SoakStart {
    /// The node's uptime at which the soak began, in seconds.
    pub uptime: u64,
    /// Whether the node soaks as the canary.
    pub is_canary: bool,
}

/// The `spec` of an OSUpgradeLock. It says which node holds the lock, and for which image.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LockSpec {
    pub node_name: String,
    /// The name of the OSUpgrade for which the lock was taken.
    pub upgrade: String,
    pub upgrade_uid: String,
    /// The version of the image that the holder is updating to.
    pub version: String,
    /// The checksum of the image that the holder is updating to.
    pub checksum: String,
    /// Whether the image has failed on the holder, which makes this lock a halt.
    pub failed: bool,
    /// The message that says why the lock has failed.
    pub message: Option<String>,
}

/// An OSUpgradeLock in the form in which the apiserver sends it.
#[derive(Deserialize)]
struct StoredLock {
    metadata: Metadata,
    spec: LockSpec,
}

impl From<StoredLock> for Lock {
    fn from(StoredLock { metadata, spec }: StoredLock) -> Self {
        let tag = |key| metadata.annotations.get(key)?.parse().ok();
        let soak = metadata.annotations.get(SOAK);
        let workloads = metadata
            .annotations
            .get(WORKLOADS)
            .map_or("", String::as_str);
        // The garbage collector removes the reference to a deleted Node.
        let has_node = metadata.owner_references.iter().any(|o| o.kind == "Node");
        Self {
            nonce: tag(NONCE),
            boot: tag(BOOT),
            was_not_ready: metadata.annotations.contains_key(WAS_NOT_READY),
            is_still_down: has_node && metadata.annotations.contains_key(STILL_DOWN),
            soak: soak.and_then(|text| serde_json::from_slice(text.as_bytes()).ok()),
            workloads: workloads.split_whitespace().flat_map(str::parse).collect(),
            is_drained: metadata.annotations.contains_key(DRAINED),
            name: metadata.name,
            uid: Some(metadata.uid),
            spec,
        }
    }
}

impl Object for Lock {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Lock {
    pub const COLLECTION: &str = "/apis/monok8s.io/v1alpha1/osupgradelocks";

    /// The name of the lock that a control plane needs besides its `reboot-N`.
    pub const CONTROL_PLANE: &str = "control-plane";

    /// Returns the names of the reboot locks, from `reboot-0` on.
    pub fn reboot_names() -> impl Iterator<Item = String> {
        (0..).map(|number: u32| format!("reboot-{number}"))
    }

    /// Whether this is one of the `reboot-N` locks, which give a node its turn.
    pub fn is_reboot_lock(&self) -> bool {
        self.name != Self::CONTROL_PLANE
    }

    /// Whether the holder is having its turn: it is going down or coming up, and does not soak yet.
    pub fn is_turn(&self) -> bool {
        !self.spec.failed && self.soak.is_none()
    }

    /// Whether the holder is down or may go down, and so counts against `maxUnavailable`.
    pub fn counts_as_down(&self) -> bool {
        !self.spec.failed || self.is_still_down
    }

    /// Creates the lock, or rewrites it if it has been stored before. Returns `false` if someone
    /// else has created or replaced the lock of this name first.
    ///
    /// The lock is owned by `node`, so that Kubernetes deletes it with that Node. A failed lock is
    /// also owned by its `upgrade`, and so outlasts the Node.
    pub fn store(&self, client: &Client, node: &Node, upgrade: Option<&Upgrade>) -> Result<bool> {
        let object = self.to_object(node, upgrade.filter(|_| self.spec.failed));
        let answer = match self.uid {
            None => client.create(Self::COLLECTION, &object)?,
            Some(_) => client.patch(&self.path(), &object)?,
        };
        let stored = answer.unless_conflict::<Self>()?;
        ensure!(
            stored
                .as_ref()
                .is_none_or(|stored| stored.spec == self.spec),
            "the apiserver dropped part of the lock {}; apply `slotup manifests` again",
            self.name
        );
        Ok(stored.is_some())
    }

    /// Deletes the lock. A newer lock of the same name is left alone.
    pub fn release(&self, client: &Client) -> Result<()> {
        client.delete(&self.path(), self.uid.as_deref().unwrap_or_default())
    }

    fn path(&self) -> String {
        format!("{}/{}", Self::COLLECTION, self.name)
    }

    /// Returns the lock as a new object, which also serves as a merge patch. The UID in the patch
    /// keeps it from changing a newer lock of the same name.
    pub(super) fn to_object(&self, node: &Node, upgrade: Option<&Upgrade>) -> Value {
        let mut owners = vec![Owner::new("v1", "Node", &node.name, &node.uid)];
        owners.extend(upgrade.map(Upgrade::as_owner));
        let workloads = Vec::from_iter(self.workloads.iter().map(Tag::to_string));
        let mut annotations = json!({
            NONCE: self.nonce.map(|tag| tag.to_string()),
            BOOT: self.boot.map(|tag| tag.to_string()),
            WAS_NOT_READY: self.was_not_ready.then_some("true"),
            STILL_DOWN: self.is_still_down.then_some("true"),
            SOAK: self.soak.map(|start| json!(start).to_string()),
            WORKLOADS: (!workloads.is_empty()).then(|| workloads.join(" ")),
            DRAINED: self.is_drained.then_some("true"),
        });
        // In a new object, the apiserver would store a null as an empty string.
        if let (None, Some(entries)) = (&self.uid, annotations.as_object_mut()) {
            entries.retain(|_, value| !value.is_null());
        }
        json!({
            "apiVersion": API_VERSION,
            "kind": "OSUpgradeLock",
            "metadata": {
                "name": self.name,
                "uid": self.uid,
                "annotations": annotations,
                "ownerReferences": owners,
            },
            "spec": self.spec,
        })
    }
}
