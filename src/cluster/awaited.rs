//! Reads the objects that an item of `waitFor` names, whatever their kind is.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use ureq::http::StatusCode;

use super::Client;
use super::client::escape;
use super::object::Object;
use crate::fault::{Because, Reason};
use crate::release::WaitFor;

/// Where the apiserver serves the objects of one item of `waitFor`.
pub struct Resource {
    /// The plural by which paths and RBAC rules name the kind, such as `deployments`.
    pub plural: String,
    /// The namespace of the objects, or `None` if their kind has no namespaces.
    pub namespace: Option<String>,
    /// The path of the API group and version, such as `/apis/apps/v1`.
    group: String,
}

/// An object of any kind.
#[derive(Clone, PartialEq, Deserialize)]
struct AnyObject(Value);

impl Object for AnyObject {
    fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }
}

impl Resource {
    /// Asks the apiserver where it serves the objects of `item`. A mistake in the item has the
    /// reason `InvalidSpec`. A group that is not served does not, since its CRDs may be yet to
    /// come.
    pub fn of(client: &Client, item: &WaitFor) -> Result<Self> {
        let (version, kind) = (item.api_version(), item.kind());
        let group = match version.contains('/') {
            true => format!("/apis/{version}"),
            false => format!("/api/{version}"),
        };
        let served = get(client, &group)?
            .with_context(|| format!("the cluster does not serve {version}"))?;
        let mut all = served["resources"].as_array().into_iter().flatten();
        let plural_of = |it: &Value| it["name"].as_str().unwrap_or_default().to_owned();
        let found = all.find(|it| it["kind"] == kind && !plural_of(it).contains('/'));
        let found = found
            .with_context(|| format!("the cluster has no kind {kind} in {version}"))
            .because(Reason::InvalidSpec)?;
        let namespace = match found["namespaced"] == true {
            true => Some(
                item.namespace()
                    .with_context(|| format!("a {kind} needs a namespace in waitFor"))
                    .because(Reason::InvalidSpec)?,
            ),
            false => None,
        };
        Ok(Self {
            group,
            plural: plural_of(found),
            namespace: namespace.map(Into::into),
        })
    }

    /// Fails unless the objects of `item` exist, can be read, and are all healthy.
    pub fn check(&self, client: &Client, item: &WaitFor) -> Result<()> {
        let scope = self
            .namespace
            .as_ref()
            .map(|it| format!("/namespaces/{it}"));
        let collection = format!(
            "{}{}/{}",
            self.group,
            scope.unwrap_or_default(),
            self.plural
        );
        let objects = match item.selector() {
            Some(selector) => {
                let path = format!("{collection}?labelSelector={}", escape(&selector.query()));
                let all = client.list::<AnyObject>(&path)?.items;
                all.into_iter().map(|object| object.0).collect()
            }
            None => {
                let name = item.name().unwrap_or_default();
                Vec::from_iter(get(client, &format!("{collection}/{name}"))?)
            }
        };
        ensure!(!objects.is_empty(), "there is no such object");
        let objection = objects.iter().find_map(|object| item.objection(object));
        objection.map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))
    }
}

fn get(client: &Client, path: &str) -> Result<Option<Value>> {
    let answer = client.get(path)?;
    (answer.status != StatusCode::NOT_FOUND)
        .then(|| answer.json())
        .transpose()
}
