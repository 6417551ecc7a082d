//! `slotup status` shows the state of the slots, as text for people or as JSON for scripts.

use anyhow::{Result, bail};
use log::warn;
use serde_json::{Value, json};

use super::{backlog, output};
use crate::board::Board;
use crate::boot::{Record, Situation, State};
use crate::slot::Slot;
use crate::text;

pub fn run(board: &Board, json: bool) -> Result<()> {
    let state = board.store.read()?;
    let devices = Slot::BOTH.map(|slot| Ok(board.layout.device(slot)?.display().to_string()));
    let running = board.layout.running();
    let errors = devices
        .iter()
        .filter_map(|device: &Result<_>| device.as_ref().err());
    for error in errors.chain(running.as_ref().err()) {
        warn!("{error:#}");
    }
    let devices = devices.map(Result::ok);
    if json {
        return output::raw((text::json(&as_json(&state, devices)) + "\n").as_bytes());
    }
    let summary = match running {
        Ok(_) => state.describe(),
        Err(_) => "cannot tell which slot is running".into(),
    };
    output::result(&as_text(&summary, &state, devices))
}

/// Exits with a status that tells slotup-service whether the running slot is on trial: 10 if it is,
/// and 11 if not. Neither a crash nor a program that does nothing could give these statuses.
pub fn exit_by_trial(board: &Board) -> Result<()> {
    let state = board.store.read()?;
    let status = match state.situation() {
        Situation::Rescue => bail!("{}", state.describe()),
        Situation::Trial => 10,
        _ => 11,
    };
    backlog::drain();
    std::process::exit(status)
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
            "detail": state.failure_of(slot),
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
        let facts: Vec<_> = facts.into_iter().flatten().collect();
        lines.push(format!("slot {slot}  {}", facts.join(", ")));
        let why = record.and_then(|record| Some(record.why.as_ref()?.explain()));
        let device = device.as_deref().map(crate::text::printable);
        let digest = record.and_then(|record| Some(format!("sha256:{}", record.digest?)));
        for detail in [why, state.failure_of(slot), device, digest]
            .into_iter()
            .flatten()
        {
            lines.push(format!("        {detail}"));
        }
    }
    lines.join("\n")
}
