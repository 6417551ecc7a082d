//! The board's kubeadm.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;
use serde_json::json;

use super::backups::{self, Backups};
use super::versions::KubeadmUpgrade;
use crate::cluster::{Client, is_pause_image};
use crate::config::Config;
use crate::fault::{Because, Reason, fail};
use crate::host::{Host, process, visible_files};
use crate::release::{Kubernetes, Minor};
use crate::text;
use crate::wait;

/// The service scripts wait this long, and a little more, for a stop.
const LONGEST: Duration = Duration::from_secs(15 * 60);

/// The first in which `upgrade apply` has phases.
const PHASES: Minor = Minor(1, 32);
/// The check that is left out wants to schedule a Job, which a cluster with every
/// node cordoned cannot.
const NO_JOB: &str = "--ignore-preflight-errors=CreateJob";
/// With `--config`, `kubeadm upgrade` takes only these flags and those that begin with `--skip-`.
const BESIDE_CONFIG: [&str; 9] = [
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
/// Where a cluster's patches usually are.
const PATCHES: &str = "/etc/kubernetes/patches";

/// This says what is wrong with a node that kubeadm has joined, and whose image has no kubeadm.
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
        true => format!("upgrade apply {phase} -y {} {NO_JOB}", upgrade.version),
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

    /// Only the images that bear the version as their tag, and the pause image. Which
    /// etcd and CoreDNS go with them, this kubeadm may be too old to know.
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
        self.run(&words, LONGEST)
    }

    pub fn pause_image(&self, version: Kubernetes, repository: Option<&str>) -> Result<String> {
        // Without a version kubeadm would ask the internet for one.
        let mut words = words(&format!(
            "config images list --kubernetes-version {version}"
        ));
        words.extend(repository.map(|repository| format!("--image-repository={repository}")));
        let lines = self.ask(&words)?;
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
            visible_files(&self.host.path(PATCHES)).is_ok_and(|it| it.iter().any(is_patch));
        if has_patches && !self.is_told_of_patches() {
            fail!(
                KubeadmFailed,
                "an upgrade would drop the patches in {PATCHES}; set cluster.kubeadmArgs to \
                 [--patches, {PATCHES}]"
            );
        }
        Ok(())
    }

    /// A file that `--config` names may hold the folder of the patches too.
    pub fn is_told_of_patches(&self) -> bool {
        self.values_of("--patches")
            .chain(self.values_of("--config"))
            .next()
            .is_some()
    }

    pub fn check_room_for_backup(&self) -> Result<()> {
        backups::check_room(&self.host)
    }

    fn check_arguments(&self, is_apply: bool) -> Result<()> {
        let command = if is_apply { "apply" } else { "node" };
        let help = words(&format!("upgrade {command} --help"));
        let takes = |arguments: &[String]| self.ask(&[&help, arguments].concat());
        if !self.arguments.is_empty() {
            takes(&self.arguments)
                .with_context(|| format!("cluster.kubeadmArgs, for `upgrade {command}`"))?;
        }
        // `--help` overlooks a stray word, but not a flag that lacks its value.
        for (index, word) in self.arguments.iter().enumerate() {
            if !word.starts_with('-') && takes(&self.arguments[..index]).is_ok() {
                fail!(
                    KubeadmFailed,
                    "cluster.kubeadmArgs: `{word}` is the value of no flag; write --FLAG={word}"
                );
            }
        }
        // kubeadm applies this rule only once it upgrades, and not for `--help`.
        let is_refused = |word: &&String| {
            let flag = word.split('=').next().unwrap_or_default();
            let is_short_verbosity = flag.starts_with("-v") && !flag.starts_with("--");
            flag.starts_with('-')
                && !flag.starts_with("--skip-")
                && !is_short_verbosity
                && !BESIDE_CONFIG.contains(&flag)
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

    /// All that can be found out without changing the cluster. It pulls the images.
    pub fn preflight(&self, upgrade: KubeadmUpgrade, limit: Duration) -> Result<()> {
        self.check_configuration(upgrade.is_apply)?;
        match upgrade.is_apply && upgrade.version.minor < PHASES {
            true => Ok(()),
            false => self.run(&self.preflight_words(upgrade), limit.min(LONGEST)),
        }
    }

    /// The same for the version that runs, with nothing logged.
    pub fn check_node(&self, version: Kubernetes) -> Result<()> {
        let is_apply = false;
        self.ask(&self.preflight_words(KubeadmUpgrade { version, is_apply }))
            .map(drop)
    }

    /// A phase takes only some of its command's flags.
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

    /// A signal does not end it: to stop half-way is what does harm.
    pub fn upgrade(&self, upgrade: KubeadmUpgrade) -> Result<()> {
        let words = [upgrade_words(upgrade, ""), self.arguments.clone()].concat();
        // While this is there, slotup-service gives a stop more time.
        let mark = self.host.runtime_file("kubeadm-runs");
        _ = File::create(&mark);
        let backups = Backups::before_upgrade(&self.host);
        let outcome = wait::without_cancellation(|| self.run(&words, LONGEST));
        if let Some(backups) = backups {
            backups.tidy_after_upgrade(upgrade.version);
        }
        // kubeadm flushes nothing, and the record that it is done must not get there first.
        for folder in ["/etc/kubernetes/manifests", "/var/lib/kubelet"] {
            _ = File::open(self.host.path(folder)).map(rustix::fs::syncfs);
        }
        _ = fs::remove_file(mark);
        outcome
    }

    /// How the control plane's manifests differ from those that kubeadm would write.
    pub fn diff(&self, version: Kubernetes) -> Result<Vec<String>> {
        self.ask(&words(&format!("upgrade diff {version} --context-lines=0")))
    }

    /// What `cluster.kubeadmArgs` gives for `flag`, after an `=` or as the next word.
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

    fn ask(&self, words: &[String]) -> Result<Vec<String>> {
        match process::ask("kubeadm", self.command(words)).because(Reason::KubeadmFailed)? {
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

/// The failed checks if there are any, and else the error. What kubeadm prints last
/// is only advice on how to see a stack trace.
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
