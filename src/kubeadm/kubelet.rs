//! The kubelet's program, its configuration file, and the file with the flags that kubeadm gave it.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;
use rustix::fs::{Access, access};

use crate::config::Config;
use crate::host::{Host, process, visible_files};
use crate::text::{self, Tree};
use crate::wait::{self, Deadline};

/// A flag that kubeadm writes up to 1.34, and that makes kubelet 1.35 exit. It has had no effect
/// since 1.29.
pub const OBSOLETE_FLAG: &str = "--pod-infra-container-image";
/// A flag that has no effect. It is written if no other flag is left, because `kubeadm upgrade` up
/// to 1.35.0 fails on an empty list.
const PLACEHOLDER_FLAG: &str = "--version=false";

/// An init script may return before the kubelet that it starts is running.
const LONGEST_START: Duration = Duration::from_secs(5);

/// The folder in which kubeadm puts the kubelet's files, and the kubelet keeps its state.
pub const KUBELET_FOLDER: &str = "/var/lib/kubelet";
/// A kubelet that has no configuration file in that folder usually has its static pods in one of
/// these. The first two are those of k3s and RKE2.
const OTHER_STATIC_POD_FOLDERS: [&str; 3] = [
    "/var/lib/rancher/k3s/agent/pod-manifests",
    "/var/lib/rancher/rke2/agent/pod-manifests",
    "/etc/kubernetes/manifests",
];
const FLAGS_FILE: &str = "kubeadm-flags.env";
/// The start of the assignment that holds the flags in [`FLAGS_FILE`].
const VARIABLE: &str = "KUBELET_KUBEADM_ARGS=";

/// The kubelet of the running image, and the files that both slots share for it.
#[derive(Clone)]
pub struct Kubelet {
    pub program: PathBuf,
    /// The path of [`KUBELET_FOLDER`] on this host.
    folder: PathBuf,
    host: Host,
}

impl Kubelet {
    /// Whether the board has a kubelet, or the files of one that is built into k3s, RKE2 or k0s.
    pub fn is_present(&self) -> bool {
        let mut folders = [KUBELET_FOLDER, "/var/lib/rancher", "/var/lib/k0s"].iter();
        self.program.exists() || folders.any(|it| self.host.path(it).exists())
    }

    /// Returns the board's kubelet. Neither its program nor its files need to exist.
    pub fn of(host: &Host, config: &Config) -> Self {
        Self {
            program: host.path_or(config.cluster.kubelet.as_deref(), "/usr/bin/kubelet"),
            folder: host.path(KUBELET_FOLDER),
            host: host.clone(),
        }
    }

    /// Returns the folder of static pods, if slotup could write a manifest there. The folder need
    /// not exist yet, since a worker may never have had a static pod.
    pub fn static_pod_folder(&self) -> Result<PathBuf> {
        let mut usual = OTHER_STATIC_POD_FOLDERS.iter().map(|it| self.host.path(it));
        let folder = match usual.find(|it| it.is_dir()) {
            Some(folder) if !self.config_file().exists() => folder,
            _ => self.configured_static_pod_folder()?,
        };
        let nearest = folder.ancestors().find(|path| path.exists());
        access(nearest.unwrap_or(&folder).join("."), Access::WRITE_OK)
            .with_context(|| format!("cannot write a static pod to {}", folder.display()))?;
        Ok(folder)
    }

    fn configured_static_pod_folder(&self) -> Result<PathBuf> {
        let folder: Option<String> = self.config()?.get("staticPodPath").optional()?;
        Ok(
            match folder.context("the kubelet's configuration has no staticPodPath")? {
                absolute if absolute.starts_with('/') => self.host.path(&absolute),
                relative => self.folder.join(relative),
            },
        )
    }

    /// Returns the folder in `/proc` of each process that runs the kubelet's program.
    pub fn processes(&self) -> Vec<PathBuf> {
        let program = self.program.canonicalize().ok();
        let is_kubelet = |process: &PathBuf| {
            fs::read_link(process.join("exe")).is_ok_and(|it| Some(it) == program)
        };
        let mut all = visible_files(&self.host.path("/proc")).unwrap_or_default();
        all.retain(is_kubelet);
        all
    }

    /// Whether the kubelet is running, and in none of its `old` processes. If those have ended, a
    /// new one gets a moment to start.
    pub fn has_restarted(&self, old: &[PathBuf]) -> Result<bool> {
        let deadline = Deadline::after(LONGEST_START);
        loop {
            let now = self.processes();
            if !now.is_empty() || old.is_empty() || deadline.has_passed() {
                return Ok(!now.is_empty() && !now.iter().any(|it| old.contains(it)));
            }
            wait::sleep(Duration::from_millis(100))?;
        }
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.join("config.yaml")
    }

    pub fn config(&self) -> Result<Tree> {
        let path = self.config_file();
        Tree::parse(&text::read_file(&path)?).with_context(|| path.display().to_string())
    }

    /// Whether kubeadm has set up this node, as the presence of `kubeadm-flags.env` shows.
    pub fn was_joined_by_kubeadm(&self) -> bool {
        self.folder.join(FLAGS_FILE).exists()
    }

    /// Returns the names of the flags in `kubeadm-flags.env`.
    pub fn flags(&self) -> Vec<String> {
        let text = text::read_file(&self.folder.join(FLAGS_FILE)).unwrap_or_default();
        let words = values(&text).flat_map(|value| words(&text[value]));
        words.filter_map(flag_name).map(Into::into).collect()
    }

    /// Whether this image's kubelet would exit because it does not know `flag`.
    pub fn refuses(&self, flag: &str) -> bool {
        let mut command = Command::new(&self.program);
        command.args(["--help", &format!("{flag}=")]);
        let is_refusal = |line: &String| line.contains(&format!("unknown flag: {flag}"));
        process::query("kubelet", command).is_ok_and(|(_, lines)| lines.iter().any(is_refusal))
    }

    /// Returns those of the feature `gates` that this image's kubelet does not list in its
    /// `--help`. It lists a gate until that gate is final or deprecated, and a later kubelet then
    /// drops the gate.
    pub fn unlisted_feature_gates(&self, mut gates: Vec<String>) -> Result<Vec<String>> {
        let mut command = Command::new(&self.program);
        command.arg("--help");
        let (_, help) = process::query("kubelet", command)?;
        gates.retain(|gate| {
            let start = format!("{gate}=");
            !help.iter().any(|line| line.trim().starts_with(&start))
        });
        Ok(gates)
    }

    /// Removes `flags` from `kubeadm-flags.env`. If `backup` gives a name, the file is first saved
    /// under that name, unless such a backup exists already.
    pub fn drop_flags(&self, flags: &[String], backup: Option<&str>) -> Result<()> {
        let path = self.folder.join(FLAGS_FILE);
        let before = text::read_file(&path)?;
        if let Some(backup) = backup.map(|name| self.backup(name))
            && !backup.exists()
        {
            replace_file(&backup, &before)?;
        }
        replace_file(&path, &without(&before, flags))?;
        info!("removed {} from {}", flags.join(" and "), path.display());
        Ok(())
    }

    /// Returns the path of the backup of `kubeadm-flags.env` that has this `name`.
    pub fn backup(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{FLAGS_FILE}.{name}"))
    }

    /// Moves the file `backup` back into the place of `kubeadm-flags.env`.
    pub fn restore_flags(&self, backup: &Path) -> Result<()> {
        fs::rename(backup, self.folder.join(FLAGS_FILE))?;
        Ok(File::open(&self.folder)?.sync_all()?)
    }
}

/// Replaces the file at `path` atomically. A reader gets all of the old text or all of the new
/// text, even after a power cut.
pub fn replace_file(path: &Path, text: &str) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("it is in no folder")?;
        // The temporary file's name starts with a dot, so the kubelet ignores it in the folder of
        // static pods.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map_err(|failure| failure.error)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Returns the position in `text` of each value that is assigned to [`VARIABLE`], without its
/// quotes. A value may span several lines.
fn values(text: &str) -> impl Iterator<Item = Range<usize>> {
    text.match_indices(VARIABLE).filter_map(|(at, _)| {
        let before = text[..at].rsplit('\n').next()?.trim();
        let start = matches!(before, "" | "export").then_some(at + VARIABLE.len())?;
        let (start, end) = match text[start..].chars().next()? {
            quote @ ('"' | '\'') => (start + 1, quote),
            _ => (start, '\n'),
        };
        let mut ends = text[start..].match_indices(end).map(|(at, _)| start + at);
        match ends.find(|&at| !text[..at].ends_with('\\')) {
            None if end != '\n' => None,
            end => Some(start..end.unwrap_or(text.len())),
        }
    })
}

fn words(value: &str) -> impl Iterator<Item = &str> {
    let lines = value.lines().map(|line| line.trim_end_matches('\\'));
    let words = lines.flat_map(str::split_ascii_whitespace);
    words.take_while(|word| !word.starts_with('#'))
}

fn flag_name(word: &str) -> Option<&str> {
    word.split('=').next().filter(|name| name.starts_with("--"))
}

/// Returns `text` without these `flags`. The words of a flag's value are removed with the flag. A
/// shell variable after the value stays, because it may hold more flags.
fn without(text: &str, flags: &[String]) -> String {
    let (mut edited, mut done) = (String::new(), 0);
    for value in values(text) {
        // This value begins inside the previous one, whose quote was left open. Such a file is left
        // as it is.
        if value.start < done {
            return text.into();
        }
        let (mut is_dropped, mut has_value) = (false, false);
        let mut kept: Vec<_> = words(&text[value.clone()]).collect();
        kept.retain(|word| {
            if word.starts_with('-') || has_value && word.starts_with('$') {
                is_dropped = flags.iter().any(|flag| flag_name(word) == Some(flag));
            }
            has_value = word.contains('=') || !word.starts_with('-');
            !is_dropped
        });
        if kept.is_empty() {
            kept.push(PLACEHOLDER_FLAG);
        }
        edited += &(text[done..value.start].to_owned() + &kept.join(" "));
        done = value.end;
    }
    edited + &text[done..]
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
            (r#""--old=1 --a" # "ours""#, r#""--a" # "ours""#),
            (r#""--old=\"x y\" --a=\"z\"""#, r#""--a=\"z\"""#),
            ("\"--a \\\n  --old=1\\\n  --b\n\"", r#""--a --b""#),
            (r#""--old $x $more --old=1 $rest""#, r#""$more $rest""#),
            ("--old=1 --a # --b", "--a"),
            ("\"--a --old=1", "\"--a --old=1"),
        ] {
            for start in ["", "  export "] {
                let file = |value| format!("{start}{VARIABLE}{value}\n# {VARIABLE}--old=1\n");
                assert_eq!(without(&file(before), &["--old".into()]), file(after));
            }
        }
    }
}
