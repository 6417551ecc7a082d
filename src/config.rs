//! Parses the configuration file, `/etc/slotup/config.yaml`. The file and every key in it are
//! optional. docs/configuration.md describes the keys for users.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use smart_default::SmartDefault;

use crate::release::Version;
use crate::text::{self, Span, Tree, deserialize_from_str, or_default};

/// The configuration file that is read unless `--config` names another.
pub const DEFAULT_PATH: &str = "/etc/slotup/config.yaml";
/// The default of `download.auth`.
pub const DEFAULT_AUTH: &str = "/etc/slotup/auth.json";

/// The whole configuration of a board.
///
/// Most paths that are `None` have a default, which is applied later because it moves beneath
/// `--root`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    #[serde(deserialize_with = "or_default")]
    pub slots: SlotSettings,
    #[serde(deserialize_with = "or_default")]
    pub env: EnvSettings,
    /// The name of this board. If it is `None`, each name in the device tree's `compatible` counts.
    #[serde(default, deserialize_with = "text::unless_empty")]
    pub compatible: Option<String>,
    /// The folder of public keys. If it holds a key, only signed images are installed.
    pub keys: Option<PathBuf>,
    /// No image of a lower version than this is installed.
    pub min_version: Option<Version>,
    /// The file or URL from which `run` reads its OSUpgrade, in place of a cluster.
    #[serde(default, deserialize_with = "text::unless_empty")]
    pub from: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub cluster: ClusterSettings,
    #[serde(deserialize_with = "or_default")]
    pub download: DownloadSettings,
    #[serde(deserialize_with = "or_default")]
    pub health: HealthSettings,
    #[serde(deserialize_with = "or_default")]
    pub hooks: HookSettings,
    #[serde(deserialize_with = "or_default")]
    pub metrics: MetricsSettings,
    /// The highest rate at which a slot is written.
    pub write_limit: Option<Rate>,
    /// The program that reboots the board, followed by its arguments.
    pub reboot_command: Option<Vec<String>>,
    /// How long the board may keep running after the reboot command, before slotup calls reboot(2).
    pub reboot_timeout: Option<Span>,
}

/// The `slots` section of the configuration, which names the device of each slot.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlotSettings {
    #[default(Locator::Label("rootfs.a".into()))]
    pub a: Locator,
    #[default(Locator::Label("rootfs.b".into()))]
    pub b: Locator,
}

/// The `env` section of the configuration, which is about U-Boot's environment.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct EnvSettings {
    /// The `fw_env.config` file, which says where the environment is stored.
    pub config: Option<PathBuf>,
    /// The name of the variable that holds `a` or `b` for the boot script.
    #[default("slot")]
    pub slot_variable: String,
    /// Whether an install may start although the environment has only one copy, which a power cut
    /// could destroy.
    pub allow_single_copy: bool,
}

/// The `cluster` section of the configuration, which says how this node takes part in its cluster.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ClusterSettings {
    /// The kubeconfig that holds the node's credentials.
    pub kubeconfig: Option<PathBuf>,
    /// The namespace that holds the progress objects.
    #[default("mono-system")]
    pub namespace: String,
    /// The name of this node. If it is `None`, the name comes from the client certificate, or else
    /// from the host name.
    pub node_name: Option<String>,
    /// The kubeadm program. slotup runs kubeadm only if this file exists.
    pub kubeadm: Option<PathBuf>,
    /// Additional arguments for `kubeadm upgrade`.
    #[serde(deserialize_with = "or_default")]
    pub kubeadm_args: Vec<String>,
    /// The kubelet program, which slotup asks for the flags that it knows.
    pub kubelet: Option<PathBuf>,
}

/// The `download` section of the configuration, which applies to images and catalogs.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DownloadSettings {
    /// How long a connection may be silent before it is replaced.
    #[default(Span::seconds(30))]
    pub stall_timeout: Span,
    /// How long a download may make no real progress before it fails.
    #[default(Span::seconds(30 * 60))]
    pub give_up_after: Span,
    /// The highest rate at which an image is downloaded.
    pub limit: Option<Rate>,
    /// A PEM file with the certificates to trust, in place of the system's roots.
    pub ca_file: Option<PathBuf>,
    /// The file of logins, in the format of `docker login`. [`DEFAULT_AUTH`] is filled in once the
    /// root folder is known.
    pub auth: Option<PathBuf>,
}

/// The `health` section of the configuration, which sets the times of a trial.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HealthSettings {
    /// How long a trial may take, counted from the first `run` of its boot.
    #[default(Span::seconds(10 * 60))]
    pub timeout: Span,
    /// How long the kernel has to have run before a trial is confirmed.
    #[default(Span::seconds(60))]
    pub min_uptime: Span,
}

/// The `hooks` section of the configuration.
#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HookSettings {
    /// How long one hook may run.
    #[default(Span::seconds(2 * 60))]
    pub timeout: Span,
}

/// The `metrics` section of the configuration.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsSettings {
    /// The file to which the metrics are written. Without one, no metrics are written.
    #[serde(deserialize_with = "text::unless_empty")]
    pub file: Option<String>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(&Tree::parse(text)?)
    }

    /// Reads the configuration from a parsed document, and checks its values.
    pub fn read(tree: &Tree) -> Result<Self> {
        let config: Self = tree.read()?;
        ensure!(
            config.reboot_command.as_ref().is_none_or(|c| !c.is_empty()),
            "rebootCommand is empty; give a program and its arguments, such as [reboot]"
        );
        ensure!(
            !config.download.stall_timeout.0.is_zero(),
            "download.stallTimeout must be more than zero"
        );
        ensure!(
            config
                .cluster
                .kubeadm_args
                .first()
                .is_none_or(|word| word.starts_with('-')),
            "cluster.kubeadmArgs must begin with a flag, such as \
             [--patches, /etc/kubernetes/patches]"
        );
        ensure!(
            config
                .from
                .as_ref()
                .is_none_or(|it| it.starts_with('/') || it.contains("://")),
            "from must be a URL or an absolute path"
        );
        check_variable_name(&config.env.slot_variable).context("env.slotVariable")?;
        check_object_name(&config.cluster.namespace).context("cluster.namespace")?;
        if let Some(name) = &config.cluster.node_name {
            check_object_name(name).context("cluster.nodeName")?;
        }
        Ok(config)
    }
}

/// Checks the name of a U-Boot variable, and refuses one that U-Boot would read back as something
/// else.
pub fn check_variable_name(name: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && !name.contains(['=', '\0']) && !name.starts_with([' ', '\t', '#']),
        "{name:?} is not a variable name: it may not be empty, hold '=', or start with a \
         blank or '#'"
    );
    Ok(())
}

/// Checks that Kubernetes allows `name` for an object. Such names become parts of URLs, so no other
/// name may be used.
pub fn check_object_name(name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    ensure!(
        name.len() <= 253
            && name.starts_with(plain)
            && name.ends_with(plain)
            && name.chars().all(|c| plain(c) || "-.".contains(c)),
        "{name:?} is not a Kubernetes name (lower-case letters, digits, '-' and '.')"
    );
    Ok(())
}

/// The way in which the configuration, or the kernel's `root=`, names a slot's device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Locator {
    /// A partition's label, which is written as `PARTLABEL=NAME`.
    Label(String),
    /// A partition's UUID in lower case, which is written as `PARTUUID=ID`.
    Uuid(String),
    /// The path of a block device or a file.
    Path(PathBuf),
}

impl FromStr for Locator {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let pair = text.split_once('=').filter(|(key, _)| !key.contains('/'));
        match pair.map(|(key, value)| (key, value.trim_matches('"'))) {
            Some(("PARTLABEL", label)) if !label.is_empty() => Ok(Self::Label(label.into())),
            Some(("PARTUUID", uuid)) => Ok(Self::Uuid(uuid.to_ascii_lowercase())),
            None if !text.is_empty() => Ok(Self::Path(text.into())),
            _ => bail!("{text:?} is not PARTLABEL=NAME, PARTUUID=ID or a path"),
        }
    }
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Label(label) => write!(f, "PARTLABEL={label}"),
            Self::Uuid(uuid) => write!(f, "PARTUUID={uuid}"),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

/// A rate in bytes a second, which is written as a size such as `20MiB`.
#[derive(Clone, Copy)]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim_end_matches("/s").parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 > 0 => Ok(Self(size.0)),
            _ => Err(anyhow!(
                "{text:?} is not a rate in bytes a second, such as 20MiB"
            )),
        }
    }
}

deserialize_from_str!(Locator, Rate);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_file_holds_the_defaults() {
        let manual = include_str!("../docs/configuration.md");
        let example = manual.split("```").nth(1).unwrap();
        let documented = Config::parse(example.trim_start_matches("yaml")).unwrap();
        let values = |c: Config| {
            let (download, names) = (c.download, (c.env.slot_variable, c.cluster.namespace));
            let spans = [
                download.stall_timeout,
                download.give_up_after,
                c.health.timeout,
                c.health.min_uptime,
                c.hooks.timeout,
            ];
            (c.slots.a, c.slots.b, names, spans.map(|span| span.0))
        };
        assert_eq!(values(documented), values(Config::default()));
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (text, expected) in [
            ("helth: {timeout: 1m}", "unknown field `helth`"),
            ("\nhealth: {timeout: 10}", "health.timeout: \"10\" is not a"),
            ("\nhealth: {timeout: 10}", "line 2"),
            ("health: {timeout: 10M}", "write minutes as m"),
            (
                "minVersion: 1.34.x",
                "minVersion: \"1.34.x\" is not a version",
            ),
            ("writeLimit: fast", "not a rate"),
            ("rebootCommand: []", "rebootCommand is empty"),
            ("cluster: {namespace: ../x}", "cluster.namespace"),
            ("cluster: {kubeadmArgs: [patches]}", "begin with a flag"),
            ("cluster: {kubeadmArgs: --patches=x}", "cluster.kubeadmArgs"),
            ("slots: {a: UUID=1234}", "PARTLABEL="),
        ] {
            let error = format!("{:#}", Config::parse(text).err().unwrap());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
