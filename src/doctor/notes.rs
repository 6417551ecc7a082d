//! The findings of the checks.

use anyhow::Result;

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

pub struct Notes<'a> {
    pub topic: &'static str,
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

    /// Notes an error as a failure, and passes anything else through.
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
