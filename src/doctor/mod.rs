//! Checks all that an update needs, changing nothing.

mod cluster;
mod environment;
mod fallback;
mod hooks;
mod kubeadm;
mod kubelet;
mod system;

use anyhow::Result;

use crate::update::Board;

#[derive(Clone, Copy, PartialEq)]
pub enum Level {
    Fine,
    /// Updates work, but not as safely as they could.
    Warning,
    Failure,
}

pub struct Finding {
    pub level: Level,
    pub topic: &'static str,
    pub text: String,
    /// Empty if all is fine.
    pub fix: String,
}

/// Hands on each finding as it is made, since the network's may take a while.
pub fn examine(board: &Board, found: &mut dyn FnMut(Finding)) {
    type Check = fn(&Board, &mut Notes);
    let checks: [(&str, Check); 13] = [
        ("slots", system::slots),
        ("environment", environment::check),
        ("fallback", fallback::check),
        ("state", system::state),
        ("keys", system::keys),
        ("logins", system::logins),
        ("hooks", hooks::check),
        ("programs", system::reboot),
        ("clock", system::clock),
        ("node data", cluster::node_data),
        ("cluster", cluster::access),
        ("kubelet", kubelet::check),
        ("kubeadm", kubeadm::check),
    ];
    for (topic, check) in checks {
        check(board, &mut Notes { topic, found });
    }
}

struct Notes<'a> {
    topic: &'static str,
    found: &'a mut dyn FnMut(Finding),
}

impl Notes<'_> {
    fn fine(&mut self, text: impl Into<String>) {
        self.note(Level::Fine, text, "");
    }

    fn warn(&mut self, text: impl Into<String>, fix: &str) {
        self.note(Level::Warning, text, fix);
    }

    fn fail(&mut self, text: impl Into<String>, fix: &str) {
        self.note(Level::Failure, text, fix);
    }

    /// Notes an error as a failure, and passes anything else through.
    fn require<T>(&mut self, result: Result<T>, fix: &str) -> Option<T> {
        result
            .inspect_err(|error| self.fail(format!("{error:#}"), fix))
            .ok()
    }

    fn note(&mut self, level: Level, text: impl Into<String>, fix: &str) {
        (self.found)(Finding {
            level,
            topic: self.topic,
            text: text.into(),
            fix: fix.into(),
        });
    }
}
