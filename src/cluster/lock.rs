//! The OSUpgradeLock: the right to go down or, once it has failed, the halt of
//! an image. It is taken by creating it, so no clock is involved.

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

#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Lock {
    pub name: String,
    /// `None` until it is stored.
    pub uid: Option<String>,
    pub spec: LockSpec,
    /// The `retryNonce`, and the holder's boot, under which it was taken.
    pub nonce: Option<Tag>,
    pub boot: Option<Tag>,
    /// The holder was NotReady before it went down.
    pub was_not_ready: bool,
    /// The lock has failed, and its holder does not serve yet.
    pub is_still_down: bool,
    /// The holder has finished and serves again, in the boot above.
    pub soak: Option<SoakStart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SoakStart {
    /// In seconds.
    pub uptime: u64,
    pub is_canary: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LockSpec {
    pub node_name: String,
    pub upgrade: String,
    pub upgrade_uid: String,
    pub version: String,
    pub checksum: String,
    pub failed: bool,
    pub message: Option<String>,
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
    spec: LockSpec,
}

impl From<Stored> for Lock {
    fn from(Stored { metadata, spec }: Stored) -> Self {
        let tag = |key| metadata.annotations.get(key)?.parse().ok();
        let soak = metadata.annotations.get(SOAK);
        // The garbage collector removes the reference to a deleted Node.
        let has_node = metadata.owner_references.iter().any(|o| o.kind == "Node");
        Self {
            nonce: tag(NONCE),
            boot: tag(BOOT),
            was_not_ready: metadata.annotations.contains_key(WAS_NOT_READY),
            is_still_down: has_node && metadata.annotations.contains_key(STILL_DOWN),
            soak: soak.and_then(|text| serde_json::from_slice(text.as_bytes()).ok()),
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

    /// Whether the holder is down or may go down, and so counts against `maxUnavailable`.
    pub fn counts_as_down(&self) -> bool {
        !self.spec.failed || self.is_still_down
    }

    /// Creates or rewrites it. Returns `false` if someone else was first.
    ///
    /// It is owned by the Node, so that it is collected with it. A failed one is
    /// owned by its `upgrade` too, and so outlasts the Node.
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

    pub fn release(&self, client: &Client) -> Result<()> {
        client.delete(&self.path(), self.uid.as_deref().unwrap_or_default())
    }

    fn path(&self) -> String {
        format!("{}/{}", Self::COLLECTION, self.name)
    }

    /// Also a merge patch, whose UID keeps it off a successor of the same name.
    pub(super) fn to_object(&self, node: &Node, upgrade: Option<&Upgrade>) -> Value {
        let mut owners = vec![Owner::new("v1", "Node", &node.name, &node.uid)];
        owners.extend(upgrade.map(Upgrade::as_owner));
        let mut annotations = json!({
            NONCE: self.nonce.map(|tag| tag.to_string()),
            BOOT: self.boot.map(|tag| tag.to_string()),
            WAS_NOT_READY: self.was_not_ready.then_some("true"),
            STILL_DOWN: self.is_still_down.then_some("true"),
            SOAK: self.soak.map(|start| json!(start).to_string()),
        });
        // In a new object a null would be stored as an empty text.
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
