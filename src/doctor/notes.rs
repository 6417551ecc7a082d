//! The findings that the checks make.

use anyhow::Result;

/// How serious a finding is.
#[derive(Clone, Copy, PartialEq)]
pub enum Level {
    Fine,
    /// Updates work, but not as safely as they could.
    Warning,
    /// Updates would fail or do harm. A finding of this level makes `doctor` exit with 1.
    Failure,
}

/// One thing that a check has found.
pub struct Finding {
    pub level: Level,
    /// The name of the check, such as `slots`.
    pub topic: &'static str,
    /// The words that say what was found.
    pub text: String,
    /// The words that say how to correct the fault. They are empty if the level is `Fine`.
    pub fix: String,
}

/// The handle through which one check reports its findings.
pub struct Notes<'a> {
    /// The name of the check, which each of its findings gets.
    pub topic: &'static str,
    /// The function that receives each finding.
    pub found: &'a mut dyn FnMut(Finding),
}

impl Notes<'_> {
    pub fn fine(&mut self, text: impl Into<String>) {
        self.note(Level::Fine, text, "");
    }

    pub fn warn(&mut self, text: impl Into<String>, fix: &str) {
        self.note(Level::Warning, text, fix);
    }

    pub fn fail(&mut self, text: impl Into<String>, fix: &str) {
        self.note(Level::Failure, text, fix);
    }

    /// Returns the value in `result`. If it holds an error instead, this reports that error as a
    /// failure with this `fix`, and returns `None`.
    pub fn require<T>(&mut self, result: Result<T>, fix: &str) -> Option<T> {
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
