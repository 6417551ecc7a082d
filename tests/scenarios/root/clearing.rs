//! Tests how slotup writes a run of zeros to a real block device, which it asks to clear that
//! range.

use serde_json::json;

use crate::local::images::writing::with_a_hole;
use crate::rig::{Board, Loop, SLOT_SIZE};

#[test]
#[ignore = "needs root for loop devices"]
fn zeros_are_written_if_a_device_cannot_clear_or_only_says_that_it_has() {
    let (board, image) = (Board::new(), with_a_hole());
    let (file, slot) = (
        board.write("image", &image.bytes),
        Loop::over(&board.path("slot-b"), 4096),
    );
    board.configure(json!({"slots": {"a": board.path("slot-a"), "b": slot.0}}));
    for (fault, calls, is_repaired) in [
        ("delay_exit=1", 6, false),
        ("error=EOPNOTSUPP", 1, false),
        ("retval=0", 6, true),
    ] {
        std::fs::write(&slot.0, vec![0xee; SLOT_SIZE]).unwrap();
        let fault = format!("inject=fallocate:{fault}");
        let faulty = ["strace", "-f", "-e", "trace=fallocate", "-e", &fault];
        let outcome = board
            .under(&faulty, &["install", &file, "--version=1.32.1"])
            .ok();
        assert_eq!(outcome.log().matches("fallocate(").count(), calls);
        assert_eq!(outcome.log().contains("reads back wrong"), is_repaired);
        assert!(board.holds("b", &image));
    }
}
