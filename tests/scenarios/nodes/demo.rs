//! Tests board/nodes/demo, the demo on real nodes that the README offers to a newcomer.

use std::process::Command;

use crate::rig::Outcome;

#[test]
#[ignore = "needs root; tests/run field"]
fn the_demo_shows_an_update_and_a_rollback() {
    let mut demo = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/board/nodes/demo"));
    demo.env("SLOTUP", env!("CARGO_BIN_EXE_slotup"));
    let shown = Outcome::from(demo.output().unwrap()).ok().text();
    println!("{shown}");
    for words in [
        "cp1      v1.34.3 Completed",
        "w1       v1.34.3 Completed",
        "v1.34.3 Failed (RolledBack)",
        "(RolloutHalted)",
    ] {
        assert!(shown.contains(words), "{words}");
    }
}
