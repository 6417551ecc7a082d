//! Reads a kubeconfig as kubeadm and kubectl write it. It is one file, or several that are merged.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::fault::fail;
use crate::text::Tree;

/// The parsed files of a kubeconfig, each with the folder that it is in. If several files define
/// the same thing, the first definition counts.
#[derive(Default)]
pub struct Kubeconfig(Vec<(Tree, PathBuf)>);

/// A context, a cluster or a user in a kubeconfig.
pub struct KubeconfigEntry<'a> {
    pub keys: Tree,
    /// The folder of the file that defines the entry. The entry's paths are relative to this
    /// folder.
    pub folder: &'a Path,
}

impl KubeconfigEntry<'_> {
    pub fn text(&self, key: &str) -> Result<Option<String>> {
        self.keys.get(key).optional()
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        self.keys.get(key).flag()
    }
}

impl Kubeconfig {
    /// Parses the `text` of a file in `folder`, and merges it after the files that were added
    /// earlier.
    pub fn add(&mut self, text: &str, folder: &Path) -> Result<()> {
        self.0.push((Tree::parse(text)?.mapping()?, folder.into()));
        let kinds = ["context", "cluster", "user"];
        kinds.iter().try_for_each(|kind| self.all(kind).map(drop))
    }

    /// Returns the cluster of the current context, and its user if it has one. If there is only one
    /// context, `current-context` need not name it.
    pub fn current(&self) -> Result<(KubeconfigEntry<'_>, Option<KubeconfigEntry<'_>>)> {
        let mut current = None;
        for (document, _) in &self.0 {
            current = current.or(document.get("current-context").optional()?);
        }
        let name: String = match (current, &self.all("context")?[..]) {
            (Some(name), _) => name,
            (None, []) if self.all("cluster")?.is_empty() => {
                fail!(ApiserverUnavailable, "it is still empty")
            }
            (None, [(name, _)]) => name.clone(),
            (None, _) => bail!("current-context is not set"),
        };
        let context = self.find("context", &name)?;
        let cluster: String = context.keys.get("cluster").required()?;
        let user = context.text("user")?.map(|name| self.find("user", &name));
        Ok((self.find("cluster", &cluster)?, user.transpose()?))
    }

    fn all(&self, kind: &str) -> Result<Vec<(String, KubeconfigEntry<'_>)>> {
        let mut entries = Vec::new();
        for (document, folder) in &self.0 {
            for item in document.get(&format!("{kind}s")).items()? {
                let (name, keys) = (item.get("name").optional()?, item.get(kind).mapping()?);
                entries.push((name.unwrap_or_default(), KubeconfigEntry { keys, folder }));
            }
        }
        Ok(entries)
    }

    fn find(&self, kind: &str, name: &str) -> Result<KubeconfigEntry<'_>> {
        let found = self.all(kind)?.into_iter().find(|(its, _)| its == name);
        let found = found.with_context(|| format!("it has no {kind} named {name:?}"))?;
        Ok(found.1)
    }
}
