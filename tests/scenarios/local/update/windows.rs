//! Windows in local time, by the zoneinfo of this host.

use serde_json::{Value, json};

use crate::rig::{AT_ONCE, Board, Image, tool};

pub fn install_zone(board: &Board, zone: &str) {
    let path = format!("usr/share/zoneinfo/{zone}");
    board.write(&path, std::fs::read(format!("/{path}")).unwrap());
}

/// It has been open for ten minutes, as `date` tells the time in `clock`, and lasts 25.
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
fn it_opens_when_the_clocks_of_its_zone_say_so() {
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
            board.spawn_run(&AT_ONCE[1..]).finish().exits(status, words);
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
        board.spawn_run(&AT_ONCE[1..]).finish().exits(status, words);
    }
}
