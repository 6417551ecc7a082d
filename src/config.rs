//! `/etc/slotup/config.yaml`. The file and every key in it are optional.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use smart_default::SmartDefault;

use crate::text::{self, Tree, deserialize_from_str, or_default};

pub const DEFAULT_PATH: &str = "/etc/slotup/config.yaml";
pub const DEFAULT_AUTH: &str = "/etc/slotup/auth.json";

/// A path left at `None` has a default, which moves beneath `--root`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    #[serde(deserialize_with = "or_default")]
    pub slots: Slots,
    #[serde(deserialize_with = "or_default")]
    pub env: Env,
    #[serde(default, deserialize_with = "text::unless_empty")]
    pub compatible: Option<String>,
    pub keys: Option<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub cluster: Cluster,
    #[serde(deserialize_with = "or_default")]
    pub download: Download,
    #[serde(deserialize_with = "or_default")]
    pub health: Health,
    #[serde(deserialize_with = "or_default")]
    pub hooks: Hooks,
    #[serde(deserialize_with = "or_default")]
    pub metrics: Metrics,
    pub write_limit: Option<Rate>,
    pub reboot_command: Option<Vec<String>>,
    pub reboot_timeout: Option<Span>,
}

#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slots {
    #[default(Locator::Label("rootfs.a".into()))]
    pub a: Locator,
    #[default(Locator::Label("rootfs.b".into()))]
    pub b: Locator,
}

#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Env {
    pub config: Option<PathBuf>,
    #[default("slot")]
    pub slot_variable: String,
    /// Lets an install start although a power cut could then lose the environment.
    pub allow_single_copy: bool,
}

#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Cluster {
    pub kubeconfig: Option<PathBuf>,
    #[default("mono-system")]
    pub namespace: String,
    pub node_name: Option<String>,
    pub kubeadm: Option<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub kubeadm_args: Vec<String>,
    pub kubelet: Option<PathBuf>,
}

#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Download {
    #[default(Span::seconds(30))]
    pub stall_timeout: Span,
    #[default(Span::seconds(30 * 60))]
    pub give_up_after: Span,
    pub limit: Option<Rate>,
    pub ca_file: Option<PathBuf>,
    /// The default is filled in when the root is known.
    pub auth: Option<PathBuf>,
}

#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Health {
    #[default(Span::seconds(10 * 60))]
    pub timeout: Span,
    #[default(Span::seconds(60))]
    pub min_uptime: Span,
}

#[derive(Clone, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    #[default(Span::seconds(2 * 60))]
    pub timeout: Span,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    #[serde(deserialize_with = "text::unless_empty")]
    pub file: Option<String>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(&Tree::parse(text)?)
    }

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
            "cluster.kubeadmArgs must begin with a flag, such as [--patches, /etc/kubernetes/patches]"
        );
        check_variable_name(&config.env.slot_variable).context("env.slotVariable")?;
        check_object_name(&config.cluster.namespace).context("cluster.namespace")?;
        if let Some(name) = &config.cluster.node_name {
            check_object_name(name).context("cluster.nodeName")?;
        }
        Ok(config)
    }
}

/// Refuses the names that U-Boot would read back as something else.
pub fn check_variable_name(name: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && !name.contains(['=', '\0']) && !name.starts_with([' ', '\t', '#']),
        "{name:?} is not a variable name: it may not be empty, hold '=', or start with a \
         blank or '#'"
    );
    Ok(())
}

/// Names become parts of URLs, so only those that Kubernetes allows pass.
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

/// How the configuration, or `root=`, names a slot's device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Locator {
    Label(String),
    Uuid(String),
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

/// A duration with its unit, such as `90s` or `1h 30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Span(pub Duration);

impl Span {
    pub const fn seconds(count: u64) -> Self {
        Self(Duration::from_secs(count))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl FromStr for Span {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let duration = humantime::parse_duration(text)
            .map_err(|_| anyhow!("{text:?} is not a duration such as 30s, 10m or 2h"))?;
        // To the parser a capital M is a month, which nobody means here.
        ensure!(!text.contains('M'), "{text:?}: write minutes as m");
        ensure!(duration.as_secs() < 1 << 32, "{text:?} is too long");
        Ok(Self(duration))
    }
}

/// Bytes a second, such as `20MiB`.
#[derive(Clone, Copy)]
pub struct Rate(pub u64);

impl FromStr for Rate {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim_end_matches("/s").parse::<bytesize::ByteSize>() {
            Ok(size) if size.0 > 0 => Ok(Self(size.0)),
            _ => Err(anyhow!("{text:?} is not a rate such as 20MiB (a second)")),
        }
    }
}

deserialize_from_str!(Locator, Span, Rate);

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
