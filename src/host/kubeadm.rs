//! The board's kubeadm.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::process;
use crate::fault::{Because, Reason};
use crate::release::Kubernetes;
use crate::wait::KeepGoing;

const LONGEST: Duration = Duration::from_secs(15 * 60);

pub struct Kubeadm(PathBuf);

impl Kubeadm {
    pub fn at(path: PathBuf) -> Option<Self> {
        path.exists().then_some(Self(path))
    }

    pub fn pull_images(&self, version: Kubernetes, keep_going: KeepGoing) -> Result<()> {
        let words = format!("config images pull --kubernetes-version {version}");
        self.run(&words, LONGEST, keep_going).map(drop)
    }

    pub fn pause_image(&self, version: Kubernetes, limit: Duration) -> Result<String> {
        // Without a version kubeadm would ask the internet for one.
        let words = format!("config images list --kubernetes-version {version}");
        let is_pause = |line: &String| {
            let name = line.rsplit('/').next().unwrap_or_default();
            name.split([':', '@']).next() == Some("pause") && !line.contains(' ')
        };
        let lines = self.run(&words, limit, &mut || Ok(()))?;
        lines
            .into_iter()
            .find(is_pause)
            .context("`kubeadm config images list` names no pause image")
    }

    /// On the first control plane. The preflight check that is left out wants
    /// to schedule a Job, which a cluster with every node cordoned cannot.
    pub fn upgrade_cluster(&self, version: Kubernetes) -> Result<()> {
        let words = format!("upgrade apply -y {version} --ignore-preflight-errors=CreateJob");
        self.run(&words, LONGEST, &mut || Ok(())).map(drop)
    }

    pub fn upgrade_node(&self) -> Result<()> {
        self.run("upgrade node", LONGEST, &mut || Ok(())).map(drop)
    }

    fn run(&self, words: &str, limit: Duration, keep_going: KeepGoing) -> Result<Vec<String>> {
        let mut command = Command::new(&self.0);
        command.args(words.split(' '));
        log::info!("running `kubeadm {words}`");
        process::run("kubeadm", command, limit, keep_going).because(Reason::KubeadmFailed)
    }
}
