//! Runs the board's kubeadm, and reads what it prints.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;
use serde_json::json;

use super::backups::{self, Backups};
use super::kubelet::KUBELET_FOLDER;
use super::versions::KubeadmUpgrade;
use crate::cluster::{Client, is_pause_image};
use crate::config::Config;
use crate::fault::{Because, Reason, fail};
use crate::host::{Host, process, visible_files};
use crate::release::{Kubernetes, Minor};
use crate::text;
use crate::wait;

/// The time that one run of kubeadm may take. When the service is stopped during an upgrade, its
/// scripts wait for this time and a little more.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The first minor in which `upgrade apply` has phases, so that its preflight can run alone.
const APPLY_HAS_PHASES_SINCE: Minor = Minor(1, 32);
/// The flag that ignores the preflight check `CreateJob`. That check has to schedule a Job, which
/// is impossible in a cluster whose nodes are all cordoned.
const IGNORE_CREATE_JOB: &str = "--ignore-preflight-errors=CreateJob";
/// With `--config`, `kubeadm upgrade` takes only these flags and those that begin with `--skip-`.
const ALLOWED_WITH_CONFIG: [&str; 9] = [
    "--config",
    "--dry-run",
    "--ignore-preflight-errors",
    "--kubeconfig",
    "--log-file",
    "--rootfs",
    "--v",
    "--yes",
    "-y",
];
/// The folder in which a cluster's patches usually are.
const PATCHES_FOLDER: &str = "/etc/kubernetes/patches";

/// The message for a node that kubeadm has set up, and whose image has no kubeadm.
pub const NO_KUBEADM: &str =
    "the node needs `kubeadm upgrade`, and this image has no kubeadm (cluster.kubeadm)";

/// The kubeadm program of the running image.
pub struct Kubeadm {
    program: PathBuf,
    /// The arguments from `cluster.kubeadmArgs`.
    arguments: Vec<String>,
    host: Host,
}

/// Returns kubeadm's arguments for one `phase` of an upgrade, or for all of it if that is empty.
fn upgrade_words(upgrade: KubeadmUpgrade, phase: &str) -> Vec<String> {
    words(&match upgrade.is_apply {
        true => format!(
            "upgrade apply {phase} -y {} {IGNORE_CREATE_JOB}",
            upgrade.version
        ),
        false => format!("upgrade node {phase}"),
    })
}

impl Kubeadm {
    /// Returns the board's kubeadm, or `None` if the running image has none.
    pub fn find(host: &Host, config: &Config) -> Option<Self> {
        let program = host.path_or(config.cluster.kubeadm.as_deref(), "/usr/bin/kubeadm");
        program.exists().then(|| Self {
            program,
            arguments: config.cluster.kubeadm_args.clone(),
            host: host.clone(),
        })
    }

    /// Returns a client with kubeadm's own credentials, which only a control plane has.
    pub fn admin_client(&self) -> Client {
        let kubeconfig = self.host.path("/etc/kubernetes/admin.conf");
        Client::new(vec![kubeconfig], None, self.host.name())
    }

    /// Pulls the container images of Kubernetes `version`. From a given `repository`, it pulls only
    /// the pause image and the images that are tagged with the version, because this kubeadm may be
    /// too old to know which etcd and CoreDNS go with them.
    pub fn pull_images(&self, version: Kubernetes, repository: Option<&str>) -> Result<()> {
        let (mut words, mut file) = (words("config images pull"), None);
        match repository {
            None => words.extend(["--kubernetes-version".into(), version.to_string()]),
            Some(repository) => {
                let config = json!({
                    "apiVersion": "kubeadm.k8s.io/v1beta4",
                    "kind": "ClusterConfiguration",
                    "kubernetesVersion": version.to_string(),
                    "imageRepository": repository,
                    "dns": {"disabled": true},
                    "etcd": {"external": {"endpoints": ["http://127.0.0.1"]}},
                });
                let file = file.insert(tempfile::NamedTempFile::new_in(self.host.path("/run"))?);
                write!(file, "{config}")?;
                words.extend(["--config".into(), file.path().display().to_string()]);
            }
        }
        self.run(&words, TIMEOUT)
    }

    /// Returns the name of the pause image that kubeadm uses for Kubernetes `version`.
    pub fn pause_image(&self, version: Kubernetes, repository: Option<&str>) -> Result<String> {
        // Without a version kubeadm would ask the internet for one.
        let mut words = words(&format!(
            "config images list --kubernetes-version {version}"
        ));
        words.extend(repository.map(|repository| format!("--image-repository={repository}")));
        let lines = self.query(&words)?;
        let image = lines.into_iter().find(|line| is_pause_image(line));
        image.context("`kubeadm config images list` names no pause image")
    }

    /// Checks that `upgrade apply` or `upgrade node` takes `cluster.kubeadmArgs`, and would not
    /// drop the cluster's patches.
    pub fn check_configuration(&self, is_apply: bool) -> Result<()> {
        self.check_arguments(is_apply)?;
        let is_patch = |path: &PathBuf| {
            path.extension()
                .is_some_and(|it| it == "yaml" || it == "json")
        };
        let has_patches =
            visible_files(&self.host.path(PATCHES_FOLDER)).is_ok_and(|it| it.iter().any(is_patch));
        if has_patches && !self.is_told_of_patches() {
            fail!(
                KubeadmFailed,
                "an upgrade would drop the patches in {PATCHES_FOLDER}; set cluster.kubeadmArgs to \
                 [--patches, {PATCHES_FOLDER}]"
            );
        }
        Ok(())
    }

    /// Whether `cluster.kubeadmArgs` may name a folder of patches. `--config` counts, because its
    /// file may name one.
    fn is_told_of_patches(&self) -> bool {
        self.values_of("--patches")
            .chain(self.values_of("--config"))
            .next()
            .is_some()
    }

    /// Fails if there is no room for the backup of etcd that `kubeadm upgrade` makes.
    pub fn check_room_for_backup(&self) -> Result<()> {
        backups::check_room(&self.host)
    }

    /// Checks that `upgrade apply` or `upgrade node` accepts `cluster.kubeadmArgs`, and that the
    /// paths in them exist.
    fn check_arguments(&self, is_apply: bool) -> Result<()> {
        let command = if is_apply { "apply" } else { "node" };
        let help = words(&format!("upgrade {command} --help"));
        let takes = |arguments: &[String]| self.query(&[&help, arguments].concat());
        if !self.arguments.is_empty() {
            takes(&self.arguments)
                .with_context(|| format!("cluster.kubeadmArgs, for `upgrade {command}`"))?;
        }
        // With `--help`, kubeadm ignores a stray word, but fails on a flag that lacks its value. So
        // a word is stray if kubeadm accepts the arguments that stand before it.
        for (index, word) in self.arguments.iter().enumerate() {
            if !word.starts_with('-') && takes(&self.arguments[..index]).is_ok() {
                fail!(
                    KubeadmFailed,
                    "cluster.kubeadmArgs: `{word}` is the value of no flag; write --FLAG={word}"
                );
            }
        }
        // kubeadm limits the flags that go with `--config` only when it really upgrades, so
        // `--help` does not show this fault.
        let is_refused = |word: &&String| {
            let flag = word.split('=').next().unwrap_or_default();
            let is_short_verbosity = flag.starts_with("-v") && !flag.starts_with("--");
            flag.starts_with('-')
                && !flag.starts_with("--skip-")
                && !is_short_verbosity
                && !ALLOWED_WITH_CONFIG.contains(&flag)
        };
        if self.values_of("--config").next().is_some()
            && let Some(word) = self.arguments.iter().find(is_refused)
        {
            fail!(
                KubeadmFailed,
                "cluster.kubeadmArgs: kubeadm cannot mix --config with {word}; move that setting \
                 into the file"
            );
        }
        let mut paths = self
            .values_of("--patches")
            .chain(self.values_of("--config"));
        match paths.find(|path| !Path::new(path).exists()) {
            Some(path) => fail!(KubeadmFailed, "cluster.kubeadmArgs: there is no {path}"),
            None => Ok(()),
        }
    }

    /// Checks all that can be checked before `upgrade` without changing the cluster. kubeadm's
    /// preflight also pulls the container images.
    pub fn preflight(&self, upgrade: KubeadmUpgrade, limit: Duration) -> Result<()> {
        self.check_configuration(upgrade.is_apply)?;
        match upgrade.is_apply && upgrade.version.minor < APPLY_HAS_PHASES_SINCE {
            true => Ok(()),
            false => self.run(&self.preflight_words(upgrade), limit.min(TIMEOUT)),
        }
    }

    /// Runs the preflight of `upgrade node` for the `version` that the cluster runs already. Its
    /// output is logged only at the debug level.
    pub fn check_node_preflight(&self, version: Kubernetes) -> Result<()> {
        let is_apply = false;
        self.query(&self.preflight_words(KubeadmUpgrade { version, is_apply }))
            .map(drop)
    }

    /// Returns kubeadm's arguments for the preflight of `upgrade`. A phase takes only some of its
    /// command's flags, so the rest of `cluster.kubeadmArgs` is left out.
    fn preflight_words(&self, upgrade: KubeadmUpgrade) -> Vec<String> {
        let mut words = upgrade_words(upgrade, "phase preflight");
        for flag in ["--config", "--ignore-preflight-errors"] {
            words.extend(self.values_of(flag).map(|value| format!("{flag}={value}")));
        }
        let is_switch = |word: &&String| {
            upgrade.is_apply
                && ["-f", "--force", "--allow-"]
                    .iter()
                    .any(|start| word.starts_with(start))
        };
        words.extend(self.arguments.iter().filter(is_switch).cloned());
        words
    }

    /// Runs `kubeadm upgrade`, and removes the backups that are no longer needed. A signal to
    /// slotup does not end kubeadm, because stopping it half-way does harm.
    pub fn upgrade(&self, upgrade: KubeadmUpgrade) -> Result<()> {
        let words = [upgrade_words(upgrade, ""), self.arguments.clone()].concat();
        // While this file exists, slotup-service waits longer for slotup to stop.
        let mark = self.host.runtime_file("kubeadm-runs");
        _ = File::create(&mark);
        let backups = Backups::before_upgrade(&self.host);
        let outcome = wait::without_cancellation(|| self.run(&words, TIMEOUT));
        if let Some(backups) = backups {
            backups.tidy_after_upgrade(upgrade.version);
        }
        // kubeadm does not sync its files. They have to be on the disk before the slot record says
        // that the upgrade is done.
        for folder in ["/etc/kubernetes/manifests", KUBELET_FOLDER] {
            _ = File::open(self.host.path(folder)).map(rustix::fs::syncfs);
        }
        _ = fs::remove_file(mark);
        outcome
    }

    /// Returns a line of the control plane's manifests that an upgrade to `version` would drop, if
    /// there is one. Nothing records that a cluster was made with patches, so this looks for their
    /// effects in `kubeadm upgrade diff`.
    ///
    /// Returns `None` if kubeadm is told about patches, or if it cannot make the diff.
    pub fn first_dropped_edit(&self, version: Kubernetes) -> Option<String> {
        if self.is_told_of_patches() {
            return None;
        }
        let diff = self.query(&words(&format!("upgrade diff {version} --context-lines=0")));
        let is_dropped = |line: &String| line.starts_with('-') && !line.starts_with("--- ");
        let line = diff.ok()?.into_iter().find(is_dropped)?;
        Some(line[1..].trim().into())
    }

    /// Returns the values that `cluster.kubeadmArgs` gives to `flag`, after an `=` or as the next
    /// word.
    fn values_of(&self, flag: &str) -> impl Iterator<Item = &str> {
        let words = self.arguments.iter().enumerate();
        words.filter_map(move |(index, word)| match word.strip_prefix(flag)? {
            "" => self.arguments.get(index + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        })
    }

    fn command(&self, words: &[String]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(words);
        command
    }

    fn query(&self, words: &[String]) -> Result<Vec<String>> {
        match process::query("kubeadm", self.command(words)).because(Reason::KubeadmFailed)? {
            (status, lines) if status.success() => Ok(lines),
            (_, lines) => fail!(KubeadmFailed, "kubeadm failed: {}", error_message(&lines)),
        }
    }

    fn run(&self, words: &[String], limit: Duration) -> Result<()> {
        info!("running `kubeadm {}`", words.join(" "));
        process::run("kubeadm", self.command(words), limit, error_message)
            .because(Reason::KubeadmFailed)
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

/// Picks the cause of a failure from kubeadm's output: the failed preflight checks if there are
/// any, and otherwise the error. kubeadm's very last line is only advice on how to see a stack
/// trace, and is left out.
fn error_message(lines: &[String]) -> String {
    let mut lines: Vec<_> = lines.iter().map(|line| line.trim()).collect();
    lines.retain(|line| !line.starts_with("To see the stack trace"));
    let error = lines.iter().rposition(|line| line.starts_with("error"));
    let mut chosen: Vec<_> = lines
        .iter()
        .copied()
        .filter(|line| line.starts_with("[ERROR "))
        .collect();
    if chosen.is_empty() {
        chosen = lines.split_off(error.unwrap_or(lines.len().saturating_sub(1)));
    }
    text::excerpt(&chosen.join(" "), 700)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_told_in_kubeadms_own_words() {
        let of = |text: &str| error_message(&text.lines().map(Into::into).collect::<Vec<_>>());
        let advice = "To see the stack trace of this error execute with --v=5 or higher";
        let checks = "\t[ERROR ImagePull]: no a\n\t[ERROR Swap]: on\n[preflight] If you know";
        assert_eq!(
            of(&format!(
                "error execution phase preflight:\n{checks}\n{advice}"
            )),
            "[ERROR ImagePull]: no a [ERROR Swap]: on"
        );
        assert_eq!(
            of(&format!(
                "[upgrade] Running\nerror: invalid:\n\t- too new\n{advice}"
            )),
            "error: invalid: - too new"
        );
        assert_eq!(of("one\ntwo"), "two");
        assert_eq!(of(""), "");
    }
}
