//! A kubeconfig, as kubeadm and kubectl write it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::plugin::Plugin;
use crate::fault::fail;
use crate::text::{self, or_default, unless_empty};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Kubeconfig {
    #[serde(deserialize_with = "unless_empty")]
    current_context: Option<String>,
    #[serde(deserialize_with = "or_default")]
    contexts: Vec<Entry>,
    #[serde(deserialize_with = "or_default")]
    clusters: Vec<Entry>,
    #[serde(deserialize_with = "or_default")]
    users: Vec<Entry>,
}

/// An item of any of the three lists, which has the one key that goes with its list.
#[derive(Deserialize)]
struct Entry {
    name: String,
    context: Option<ContextEntry>,
    cluster: Option<Cluster>,
    user: Option<User>,
}

#[derive(Deserialize)]
struct ContextEntry {
    cluster: String,
    #[serde(default, deserialize_with = "or_default")]
    user: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    /// Of the file that defines it. Paths are relative to that.
    #[serde(skip)]
    pub folder: PathBuf,
    pub server: String,
    #[serde(deserialize_with = "unless_empty")]
    pub certificate_authority: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub certificate_authority_data: Option<String>,
    pub insecure_skip_tls_verify: bool,
    #[serde(deserialize_with = "unless_empty")]
    pub proxy_url: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub tls_server_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    #[serde(skip)]
    pub folder: PathBuf,
    #[serde(deserialize_with = "unless_empty")]
    pub client_certificate: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub client_certificate_data: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub client_key: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub client_key_data: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub token: Option<String>,
    #[serde(rename = "tokenFile", deserialize_with = "unless_empty")]
    pub token_file: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub username: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub password: String,
    #[serde(rename = "as", deserialize_with = "unless_empty")]
    pub as_user: Option<String>,
    #[serde(deserialize_with = "unless_empty")]
    pub as_uid: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub as_groups: Vec<String>,
    pub exec: Option<Plugin>,
    pub auth_provider: Option<IgnoredAny>,
}

impl Kubeconfig {
    /// Of several files, the first that defines something counts.
    pub fn add(&mut self, text: &str, folder: &Path) -> Result<()> {
        let mut file: Self = text::yaml(text)?.unwrap_or_default();
        for cluster in file.clusters.iter_mut().flat_map(|it| &mut it.cluster) {
            cluster.folder = folder.into();
        }
        for user in file.users.iter_mut().flat_map(|it| &mut it.user) {
            user.folder = folder.into();
        }
        self.current_context = self.current_context.take().or(file.current_context);
        self.contexts.extend(file.contexts);
        self.clusters.extend(file.clusters);
        self.users.extend(file.users);
        Ok(())
    }

    pub fn into_current(mut self) -> Result<(Cluster, User)> {
        let context = match (self.current_context, self.contexts.len()) {
            (Some(name), _) => take(self.contexts, "context", &name)?,
            (None, 0) if self.clusters.is_empty() => {
                fail!(ApiserverUnavailable, "it is still empty")
            }
            (None, 1) => self.contexts.remove(0),
            (None, _) => bail!("current-context is not set"),
        };
        let context = context.context.context("its context is empty")?;
        let cluster = take(self.clusters, "cluster", &context.cluster)?.cluster;
        let user = match context.user.as_str() {
            "" => None,
            name => take(self.users, "user", name)?.user,
        };
        Ok((cluster.unwrap_or_default(), user.unwrap_or_default()))
    }
}

fn take(list: Vec<Entry>, kind: &str, name: &str) -> Result<Entry> {
    let entry = list.into_iter().find(|entry| entry.name == name);
    entry.with_context(|| format!("it has no {kind} named {name:?}"))
}
