//! Tests the metrics file, and provides helpers that read metrics and check them with the real
//! promtool.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use serde_json::json;

use crate::rig::{Board, Image, Running, tool};

/// The value of each series, by its name and labels as they are printed.
pub type Samples = BTreeMap<String, u64>;

pub fn promtool() -> Command {
    Command::new(tool(
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promtool"),
        &[],
    ))
}

/// Asserts that promtool accepts the metrics file at `path`, and returns its samples.
pub fn samples_in(path: &str) -> Samples {
    Running::start(
        promtool()
            .args(["check", "metrics"])
            .stdin(File::open(path).unwrap()),
    )
    .finish()
    .ok();
    let text = fs::read_to_string(path).unwrap();
    let samples = text
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| line.rsplit_once(' '));
    samples
        .map(|(series, value)| (series.into(), value.parse().unwrap()))
        .collect()
}

/// Returns the samples that `slotup status --prometheus` prints, once promtool has accepted them.
pub fn samples(board: &Board) -> Samples {
    samples_in(&board.write(
        "printed",
        board.slotup(&["status", "--prometheus"]).ok().0.stdout,
    ))
}

#[test]
fn a_file_that_cannot_be_written_stops_nothing_and_is_named_once() {
    let board = Board::new();
    std::os::unix::fs::symlink(board.path("env"), board.path("link")).unwrap();
    board.configure(json!({"metrics": {"file": board.path("link")}}));
    board.ask_for(&Image::new("v1.32.1"));
    let outcome = board.run().exits(0, "rebooting");
    assert_eq!(
        outcome.log().matches("metrics.file").count(),
        1,
        "{}",
        outcome.log()
    );
    assert!(fs::read_link(board.path("link")).is_ok());
}
