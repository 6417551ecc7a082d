//! Moving the pods off a cordoned node, as `kubectl drain --ignore-daemonsets`
//! does.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use log::info;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::Client;
use super::pause_pod::MANAGER_LABEL;
use crate::config::Span;
use crate::fault::fail;
use crate::wait::{self, Backoff, Deadline};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub enabled: bool,
    timeout: Span,
    /// Evicts pods that no controller would replace.
    force: bool,
    delete_empty_dir_data: bool,
    /// From a later CRD, or misspelt in a file.
    #[serde(flatten)]
    pub(super) others: BTreeMap<String, IgnoredAny>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            enabled: true,
            timeout: Span::seconds(10 * 60),
            force: false,
            delete_empty_dir_data: true,
            others: BTreeMap::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(from = "Value")]
struct Pod {
    namespace: String,
    name: String,
    uid: String,
    /// A mirror pod, or one that its DaemonSet would start here again.
    stays: bool,
    is_unmanaged: bool,
    has_local_data: bool,
    is_leaving: bool,
    /// Why the last eviction was refused.
    refusal: Option<String>,
}

impl From<Value> for Pod {
    fn from(pod: Value) -> Self {
        let metadata = &pod["metadata"];
        let text = |key| metadata[key].as_str().unwrap_or_default().to_owned();
        let is_live = !matches!(
            pod["status"]["phase"].as_str(),
            Some("Succeeded" | "Failed")
        );
        let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        let controller = owners.find(|owner| owner["controller"] == true);
        let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
        Self {
            namespace: text("namespace"),
            name: text("name"),
            uid: text("uid"),
            stays: !metadata["annotations"]["kubernetes.io/config.mirror"].is_null()
                || is_live && controller.is_some_and(|owner| owner["kind"] == "DaemonSet"),
            is_unmanaged: is_live
                && controller.is_none()
                && metadata["labels"][MANAGER_LABEL] != "slotup",
            has_local_data: is_live && volumes.any(|volume| !volume["emptyDir"].is_null()),
            is_leaving: !metadata["deletionTimestamp"].is_null(),
            refusal: None,
        }
    }
}

/// Returns once the pods that are on `node` now are gone. A pod with a new UID
/// is another pod.
pub fn drain(
    client: &Client,
    node: &str,
    settings: &Settings,
    keep_going: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    let deadline = Deadline::after(settings.timeout.0);
    let list = || client.list::<Pod>(&format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"));
    let mut pods = wait::retry(deadline, || keep_going().map(|()| list()))??;
    pods.retain(|pod| !pod.stays);
    pods.iter().try_for_each(|pod| pod.check_may_go(settings))?;
    let mut backoff = Backoff::between(Duration::from_millis(250), Duration::from_secs(5));
    while !pods.is_empty() {
        for pod in pods.iter_mut().filter(|pod| !pod.is_leaving) {
            keep_going()?;
            // An apiserver that is away would cost a timeout for each pod.
            if !pod.evict(client) {
                break;
            }
        }
        let pause = Deadline::after(backoff.next_pause());
        while !pause.has_passed() {
            keep_going()?;
            wait::sleep(wait::TICK)?;
        }
        match list() {
            Ok(present) => pods.retain(|pod| present.iter().any(|other| other.uid == pod.uid)),
            Err(error) if deadline.has_passed() => return Err(error),
            Err(_) => {}
        }
        if deadline.has_passed()
            && let Some(pod) = pods.iter().min_by_key(|pod| pod.is_leaving)
        {
            fail!(
                DrainBlocked,
                "pod {} is still there after {}: {} ({} left in all)",
                pod.full_name(),
                humantime::format_duration(settings.timeout.0),
                pod.refusal.as_deref().unwrap_or("it does not terminate"),
                pods.len()
            );
        }
    }
    Ok(())
}

impl Pod {
    fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    fn check_may_go(&self, settings: &Settings) -> Result<()> {
        let name = self.full_name();
        if self.is_unmanaged && !settings.force && !self.is_leaving {
            fail!(
                DrainBlocked,
                "pod {name} has no controller, and drain.force is not set"
            );
        }
        if self.has_local_data && !settings.delete_empty_dir_data && !self.is_leaving {
            fail!(
                DrainBlocked,
                "pod {name} has emptyDir data, and drain.deleteEmptyDirData is false"
            );
        }
        Ok(())
    }

    /// Whether the apiserver answered. A kubelet gets 403 for a pod that is
    /// gone, so only the next list says what a refusal meant.
    fn evict(&mut self, client: &Client) -> bool {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": self.name, "namespace": self.namespace},
            "deleteOptions": {"preconditions": {"uid": self.uid}},
        });
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/eviction",
            self.namespace, self.name
        );
        let answer = client.create_once(&path, &eviction);
        let refusal = match &answer {
            Ok(answer) if answer.status.is_success() || answer.status == StatusCode::NOT_FOUND => {
                None
            }
            Ok(answer) => Some(answer.message()),
            Err(error) => Some(format!("{error:#}")),
        };
        match &refusal {
            None => info!("evicted pod {}", self.full_name()),
            Some(why) if refusal != self.refusal => {
                info!("cannot evict pod {} yet: {why}", self.full_name())
            }
            Some(_) => {}
        }
        (self.is_leaving, self.refusal) = (refusal.is_none(), refusal);
        answer.is_ok()
    }
}
