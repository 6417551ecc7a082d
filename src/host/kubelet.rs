//! The kubelet's own files: its configuration, and the flags that kubeadm gave it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use log::info;
use serde_json::Value;

use super::process;
use crate::text;

/// kubeadm writes it up to 1.34, and kubelet 1.35 exits on it. It has done nothing since 1.29.
pub const OBSOLETE_FLAG: &str = "--pod-infra-container-image";
/// Changes nothing. `kubeadm upgrade` fails, up to 1.35.0, if no flag at all is left.
const FILLER: &str = "--version=false";

const FLAGS: &str = "kubeadm-flags.env";
const VARIABLE: &str = "KUBELET_KUBEADM_ARGS=";

pub struct Kubelet {
    pub program: PathBuf,
    /// `/var/lib/kubelet`
    pub folder: PathBuf,
}

impl Kubelet {
    pub fn config_file(&self) -> PathBuf {
        self.folder.join("config.yaml")
    }

    pub fn config(&self) -> Result<Value> {
        let path = self.config_file();
        let config = text::yaml(&text::read_file(&path)?);
        Ok(config
            .with_context(|| path.display().to_string())?
            .unwrap_or_default())
    }

    pub fn was_joined_by_kubeadm(&self) -> bool {
        self.folder.join(FLAGS).exists()
    }

    /// The names of the flags in kubeadm's file.
    pub fn flags(&self) -> Vec<String> {
        let text = text::read_file(&self.folder.join(FLAGS)).unwrap_or_default();
        let words = text.lines().filter_map(arguments).flatten();
        words.filter_map(flag_name).map(Into::into).collect()
    }

    /// Whether this image's kubelet would exit on the flag.
    pub fn refuses(&self, flag: &str) -> bool {
        let mut command = Command::new(&self.program);
        command.args(["--help", &format!("{flag}=")]);
        let is_refusal = |line: &String| line.contains(&format!("unknown flag: {flag}"));
        process::ask("kubelet", command).is_ok_and(|(_, said)| said.iter().any(is_refusal))
    }

    pub fn help(&self) -> Result<Vec<String>> {
        let mut command = Command::new(&self.program);
        command.arg("--help");
        Ok(process::ask("kubelet", command)?.1)
    }

    /// With a `backup`, the file as it was first is kept under that name.
    pub fn drop_flags(&self, flags: &[String], backup: Option<&str>) -> Result<()> {
        let path = self.folder.join(FLAGS);
        let before = text::read_file(&path)?;
        if let Some(backup) = backup.map(|name| self.backup(name))
            && !backup.exists()
        {
            replace(&backup, &before)?;
        }
        replace(&path, &without(&before, flags))?;
        info!("removed {} from {}", flags.join(" and "), path.display());
        Ok(())
    }

    pub fn backup(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{FLAGS}.{name}"))
    }

    pub fn restore_flags(&self, backup: &Path) -> Result<()> {
        fs::rename(backup, self.folder.join(FLAGS))?;
        Ok(File::open(&self.folder)?.sync_all()?)
    }
}

/// Whoever reads the file, after a power cut too, gets all of the old text or of the new.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("it is in no folder")?;
        // The kubelet passes over names that start with a dot.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map_err(|failure| failure.error)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn arguments(line: &str) -> Option<impl Iterator<Item = &str>> {
    let quoted = line.trim().strip_prefix(VARIABLE)?;
    let bare = ['"', '\'']
        .into_iter()
        .find_map(|quote| quoted.strip_prefix(quote)?.strip_suffix(quote));
    Some(bare.unwrap_or(quoted).split_ascii_whitespace())
}

fn flag_name(word: &str) -> Option<&str> {
    word.split('=').next().filter(|name| name.starts_with("--"))
}

/// A word that is no flag is the value of the one before it, and goes with that.
fn without(text: &str, flags: &[String]) -> String {
    let edit = |line: &str| {
        let Some(words) = arguments(line) else {
            return format!("{line}\n");
        };
        let mut is_dropped = false;
        let mut kept: Vec<_> = words.collect();
        kept.retain(|word| {
            if word.starts_with('-') {
                is_dropped = flags.iter().any(|flag| flag_name(word) == Some(flag));
            }
            !is_dropped
        });
        if kept.is_empty() {
            kept.push(FILLER);
        }
        let quote = if line.trim().ends_with('\'') {
            '\''
        } else {
            '"'
        };
        format!("{VARIABLE}{quote}{}{quote}\n", kept.join(" "))
    };
    text.lines().map(edit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_goes_with_its_value_and_all_else_stays() {
        for (before, after) in [
            (r#""--a=1 --old=x --b""#, r#""--a=1 --b""#),
            (r#""--old x --older=y -v 2""#, r#""--older=y -v 2""#),
            (r#"'--b=$x --old'"#, r#"'--b=$x'"#),
            (r#""--old=1 --old=2""#, r#""--version=false""#),
        ] {
            let file = |arguments| format!("{VARIABLE}{arguments}\n# --old=1\n");
            assert_eq!(without(&file(before), &["--old".into()]), file(after));
        }
    }
}
