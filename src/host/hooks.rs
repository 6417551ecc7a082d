//! The integrator's executables in `/etc/slotup/hooks/POINT.d/`.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use log::warn;

use super::{Host, process, program, visible_files};
use crate::fault::{Because, Reason};
use crate::wait::KeepGoing;

#[derive(Clone, Copy, PartialEq)]
pub enum Point {
    PreInstall,
    PreReboot,
    Health,
    PostConfirm,
}

impl Point {
    pub const ALL: [Self; 4] = [
        Self::PreInstall,
        Self::PreReboot,
        Self::Health,
        Self::PostConfirm,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::PreInstall => "pre-install",
            Self::PreReboot => "pre-reboot",
            Self::Health => "health",
            Self::PostConfirm => "post-confirm",
        }
    }
}

pub struct Hook {
    pub name: String,
    pub point: Point,
    pub path: PathBuf,
}

impl Hook {
    /// Without it the gates would judge a kubelet that has not read what kubeadm wrote.
    pub fn restarts_kubelet(&self) -> bool {
        matches!(self.point, Point::PostConfirm) && self.name.contains("kubelet")
    }
}

/// Those that are run.
pub fn enabled(host: &Host, point: Point) -> Result<Vec<Hook>> {
    let mut hooks = list(host, point)?;
    hooks.retain(|hook| !hook.is_skipped());
    Ok(hooks)
}

pub fn warn_of_skipped(host: &Host, point: Point) {
    let hooks = list(host, point).unwrap_or_default();
    for hook in hooks.iter().filter(|hook| hook.is_skipped()) {
        warn!("skipping {}: it is not executable", hook.path.display());
    }
}

/// In name order, without hidden files and editors' backups.
pub fn list(host: &Host, point: Point) -> Result<Vec<Hook>> {
    let directory = host.path(&format!("/etc/slotup/hooks/{}.d", point.name()));
    let paths = match visible_files(&directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        paths => paths.with_context(|| format!("cannot list the hooks in {}", directory.display())),
    };
    let hook = |path: PathBuf| {
        let name = path.file_name()?.to_string_lossy().into_owned();
        (!name.ends_with('~') && !path.is_dir()).then_some(Hook { name, point, path })
    };
    let paths = paths.because(Reason::HookFailed)?;
    Ok(paths.into_iter().filter_map(hook).collect())
}

impl Hook {
    /// A link that leads nowhere is not skipped, and fails when run.
    pub fn is_skipped(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.permissions().mode() & 0o111 == 0)
    }

    /// Each of the `facts` becomes a `SLOTUP_` variable.
    pub fn run(
        &self,
        facts: &[(&str, String)],
        limit: Duration,
        keep_going: KeepGoing,
    ) -> Result<()> {
        let mut command = Command::new(&self.path);
        command.env("SLOTUP_HOOK", self.point.name());
        for (name, value) in facts {
            command.env(format!("SLOTUP_{name}"), value);
        }
        let name = format!("{} hook {}", self.point.name(), self.name);
        process::run(&name, command, limit, keep_going, process::last_line)
            .map_err(|error| match program::start_problem(&self.path) {
                Some(problem) if Reason::of(&error) == Reason::Error => {
                    anyhow!("{name} cannot run: {}", problem.cause)
                }
                _ => error,
            })
            .because(Reason::HookFailed)
    }
}
