//! A pod's volumes, and the names by which its Node lists them in `volumesInUse`.

use anyhow::Result;
use serde_json::Value;
use ureq::http::StatusCode;

use super::Client;

/// A volume of a pod that may be attached to the node.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Volume {
    /// The pod's own spec describes the volume, so its name in `volumesInUse` is known.
    Named(String),
    /// The pod uses the volume through a claim, which has to be read to find the volume's name.
    Claimed(Claim),
}

/// The namespace and the name of a PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
}

impl Volume {
    /// Reads one item of a pod's `volumes`. Returns `None` for a kind that is never attached.
    pub(super) fn of(item: &Value, namespace: &str, pod: &str) -> Option<Self> {
        let name = match item["persistentVolumeClaim"]["claimName"].as_str() {
            Some(name) => name.into(),
            None if item["ephemeral"].is_object() => format!("{pod}-{}", item["name"].as_str()?),
            None => return name_in_use(item).map(Self::Named),
        };
        let namespace = namespace.into();
        Some(Self::Claimed(Claim { namespace, name }))
    }
}

impl Claim {
    /// Returns the name that the claim's volume has in `volumesInUse`, if it has one. A node may
    /// read the claims and volumes of its own pods. It gets a 403 for those that are gone, so a 403
    /// counts as "not found".
    pub fn name_in_use(&self, client: &Client) -> Result<Option<String>> {
        let spec_at = |path: String| -> Result<Value> {
            let answer = client.get(&path)?;
            match answer.status {
                StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Ok(Value::Null),
                _ => Ok(answer.json::<Value>()?["spec"].take()),
            }
        };
        let Self { namespace, name } = self;
        let claim = spec_at(format!(
            "/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}"
        ))?;
        let Some(volume) = claim["volumeName"].as_str() else {
            return Ok(None);
        };
        let source = spec_at(format!("/api/v1/persistentvolumes/{volume}"))?;
        Ok(name_in_use(&source))
    }
}

/// Returns the name that the volume in `source` has in `volumesInUse`. The kubelet has three
/// plugins that attach volumes, and each spells the name in its own way.
fn name_in_use(source: &Value) -> Option<String> {
    let (csi, iscsi, fc) = (&source["csi"], &source["iscsi"], &source["fc"]);
    let list = |items: &Value| {
        let words: Vec<_> = items.as_array()?.iter().flat_map(Value::as_str).collect();
        Some(format!("[{}]", words.join(" ")))
    };
    let name = if let Some(handle) = csi["volumeHandle"].as_str() {
        format!("csi/{}^{handle}", csi["driver"].as_str()?)
    } else if let Some(portal) = iscsi["targetPortal"].as_str() {
        format!("iscsi/{portal}:{}:{}", iscsi["iqn"].as_str()?, iscsi["lun"])
    } else if let Some(targets) = list(&fc["targetWWNs"]) {
        format!("fc/{targets}:{}", fc["lun"])
    } else {
        format!("fc/{}", list(&fc["wwids"])?)
    };
    Some(format!("kubernetes.io/{name}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_volume_has_the_name_that_the_kubelet_gives_it() {
        let named = |name: &str| Some(Volume::Named(format!("kubernetes.io/{name}")));
        let claimed = |name: &str| {
            let (namespace, name) = ("shop".into(), name.into());
            Some(Volume::Claimed(Claim { namespace, name }))
        };
        for (item, expected) in [
            (
                json!({"iscsi": {"targetPortal": "san:3260", "iqn": "iqn.disk", "lun": 0}}),
                named("iscsi/san:3260:iqn.disk:0"),
            ),
            (
                json!({"fc": {"targetWWNs": ["a", "b"], "lun": 2}}),
                named("fc/[a b]:2"),
            ),
            (json!({"fc": {"wwids": ["c"]}}), named("fc/[c]")),
            (
                json!({"persistentVolumeClaim": {"claimName": "data"}}),
                claimed("data"),
            ),
            (json!({"name": "tmp", "ephemeral": {}}), claimed("db-0-tmp")),
            (json!({"csi": {"driver": "secrets"}}), None),
            (json!({"nfs": {"server": "files", "path": "/"}}), None),
        ] {
            assert_eq!(Volume::of(&item, "shop", "db-0"), expected, "{item}");
        }
    }
}
