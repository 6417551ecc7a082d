//! Tests maintenance windows in local time. The time zones come from this host's zoneinfo.

use serde_json::{Value, json};

use crate::rig::{Board, Image, RUN_WITHOUT_WAITING, tool};

/// Copies a time zone's file from this host to the board.
pub fn install_zone(board: &Board, zone: &str) {
    let path = format!("usr/share/zoneinfo/{zone}");
    board.write(&path, std::fs::read(format!("/{path}")).unwrap());
}

/// Returns a window of 25 minutes in the time zone `zone`. Its start is the local time of ten
/// minutes ago in the time zone `clock`, so it is open if the two zones are the same.
pub fn window_by(clock: &str, zone: &str) -> Value {
    let now = tool(
        "env",
        &[
            "LC_ALL=C",
            &format!("TZ={clock}"),
            "date",
            "-d",
            "10 minutes ago",
            "+%a %H:%M",
        ],
    );
    let (day, start) = now.split_once(' ').unwrap();
    json!({"days": [day], "start": start, "duration": "25m", "timeZone": zone})
}

#[test]
fn a_window_opens_by_the_local_time_of_its_zone() {
    for zone in [
        "Asia/Kolkata",
        "Pacific/Kiritimati",
        "America/St_Johns",
        "Australia/Lord_Howe",
    ] {
        let board = Board::new();
        install_zone(&board, zone);
        let mut document = board.ask_for(&Image::new("v1.32.1"));
        for (clock, status, words) in [("UTC", 75, zone), (zone, 0, "rebooting")] {
            document["spec"]["window"] = window_by(clock, zone);
            board.ask(&document);
            board
                .spawn_run(&RUN_WITHOUT_WAITING[1..])
                .finish()
                .exits(status, words);
        }
    }
}

#[test]
fn a_zone_names_no_file_outside_the_zoneinfo_and_utc_needs_none() {
    let board = Board::new();
    let mut document = board.ask_for(&Image::new("v1.32.1"));
    for (zone, status, words) in [
        ("/usr/share/zoneinfo/UTC", 75, "is not a name such as"),
        ("../../../env", 75, "is not a name such as"),
        ("UTC", 0, "rebooting"),
    ] {
        document["spec"]["window"] = window_by("UTC", zone);
        board.ask(&document);
        board
            .spawn_run(&RUN_WITHOUT_WAITING[1..])
            .finish()
            .exits(status, words);
    }
}
