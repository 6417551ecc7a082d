//! Collects what `slotup catalog DIR check` has found.

use std::fmt::Display;

use crate::text;

#[derive(Default)]
pub struct Report {
    /// One line for each fault and each warning.
    pub lines: String,
    pub faults: usize,
}

impl Report {
    pub fn fail(&mut self, fault: impl Display) {
        self.faults += 1;
        self.lines += &format!("FAIL {}\n", text::loggable(&format!("{fault:#}")));
    }

    /// Notes something that stops no board, and may still be a mistake.
    pub fn warn(&mut self, warning: String) {
        self.lines += &format!("warn {}\n", text::loggable(&warning));
    }
}
