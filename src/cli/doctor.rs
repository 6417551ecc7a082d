//! `slotup doctor` prints a line for each finding, and a fix under each warning and failure.

use anyhow::{Result, ensure};

use super::output;
use crate::board::Board;
use crate::doctor::{Level, examine};
use crate::text::paragraph;

/// Runs the checks and prints their findings. Fails if any finding is a failure.
pub fn run(board: &Board) -> Result<()> {
    let mut failures = 0;
    let mut printed = Ok(());
    examine(board, &mut |finding| {
        let word = match finding.level {
            Level::Fine => "ok",
            Level::Warning => "warn",
            Level::Failure => "FAIL",
        };
        failures += usize::from(finding.level == Level::Failure);
        let mut text = paragraph(&format!("{word:<5}{:<12}", finding.topic), &finding.text);
        let labels = ["fix: "].into_iter().chain(std::iter::repeat(""));
        for (line, label) in finding.fix.lines().zip(labels) {
            text += &paragraph(&format!("{label:>17}"), line);
        }
        if printed.is_ok() {
            printed = output::raw(text.as_bytes());
        }
    });
    ensure!(failures == 0, "{failures} of the checks failed");
    printed
}
