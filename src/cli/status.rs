//! `slotup status`, for people and for scripts.

use anyhow::Result;
use log::warn;
use serde_json::{Value, json};

use super::output;
use crate::boot::{Record, Situation, State};
use crate::slot::Slot;
use crate::update::Board;

pub fn run(board: &Board, json: bool) -> Result<()> {
    let state = board.observe()?;
    let devices = Slot::BOTH.map(|slot| {
        board
            .layout
            .device(slot)
            .map(|path| path.display().to_string())
    });
    let troubles = devices.iter().filter_map(|device| device.as_ref().err());
    for trouble in troubles.chain(&board.layout.running().err()) {
        warn!("{trouble:#}");
    }
    let devices = devices.map(Result::ok);
    match json {
        true => output::raw(format!("{:#}\n", as_json(&state, devices)).as_bytes()),
        false => {
            let summary = board
                .layout
                .running()
                .map_or("cannot tell which slot is running".into(), |_| {
                    state.describe()
                });
            output::result(&as_text(&summary, &state, devices))
        }
    }
}

fn state_word(record: Option<&Record>) -> &'static str {
    record.map_or("unknown", |record| record.state.word())
}

fn as_json(state: &State, [a, b]: [Option<String>; 2]) -> Value {
    let describe = |slot: Slot, device| {
        let record = state.records[slot].as_ref();
        let why = record.and_then(|record| record.why.as_ref());
        json!({
            "device": device,
            "state": state_word(record),
            "version": record.and_then(|record| record.version.as_ref()),
            "sha256": record.and_then(|record| record.digest).map(|digest| digest.to_string()),
            "size": record.and_then(|record| record.size),
            "requestedBy": record.and_then(|record| record.by).map(|by| by.word()),
            "reason": why.map(|why| why.reason()),
            "message": why.map(|why| why.explain()),
        })
    };
    json!({
        "running": state.boot.running,
        "next": state.next,
        "trial": state.situation() == Situation::Trial,
        "hold": state.hold,
        "situation": state.situation(),
        "slots": {"a": describe(Slot::A, a), "b": describe(Slot::B, b)},
    })
}

fn as_text(summary: &str, state: &State, devices: [Option<String>; 2]) -> String {
    let mut lines = vec![format!("state   {summary}")];
    if state.hold {
        lines.push("hold    on: `run` starts no update until `slotup hold off`".into());
    }
    for (slot, device) in Slot::BOTH.into_iter().zip(devices) {
        let record = state.records[slot].as_ref();
        let version = record.and_then(|record| record.version.as_ref());
        let facts = [
            version.map(ToString::to_string),
            Some(state_word(record).into()),
            (state.boot.running == Some(slot)).then(|| "running".into()),
            (state.next == Some(slot)).then(|| "boots next".into()),
        ];
        lines.push(format!(
            "slot {slot}  {}",
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        ));
        let details = [
            record
                .and_then(|record| record.why.as_ref())
                .map(|why| why.explain()),
            device.map(|device| crate::text::printable(&device)),
            record
                .and_then(|record| record.digest)
                .map(|digest| format!("sha256:{digest}")),
        ];
        lines.extend(
            details
                .into_iter()
                .flatten()
                .map(|detail| format!("        {detail}")),
        );
    }
    lines.join("\n")
}
