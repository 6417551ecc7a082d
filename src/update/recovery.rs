//! What a person can still do when the environment is lost.

use anyhow::{Result, ensure};

use super::board::{Board, fw_env_config};
use super::stage::Job;
use crate::boot::RECORDS;
use crate::image::Observer;
use crate::uboot::{Env, Store};

/// Stores `env` as the whole environment. The text may be an old backup, so
/// what it says of the slots is not believed.
pub fn init_environment(board: &Board, mut env: Env, replace: bool) -> Result<String> {
    ensure!(
        env.get("bootcmd").is_some(),
        "the file has no `bootcmd`: a stored environment replaces U-Boot's own, so the board \
         would not boot"
    );
    for name in RECORDS.0 {
        env.set(name, "")?;
    }
    if env.get("upgrade_available").is_some() {
        env.set("upgrade_available", "0")?;
    }
    let variable = &board.config.env.slot_variable;
    if let Ok(Some(running)) = board.layout.running() {
        env.set(variable, running.to_string())?;
    }
    match board.store() {
        Ok(store) => store.init(&env, replace)?,
        Err(_) => {
            let config = fw_env_config(&board.host, &board.config);
            Store::create(&config, &board.host)?.init(&env, replace)?;
        }
    }
    let slot = env
        .get(variable)
        .map_or("not set".into(), String::from_utf8_lossy);
    Ok(format!(
        "wrote the environment: {} variables; `{variable}` is {slot}",
        env.variables().len()
    ))
}

/// From a rescue system: writes and verifies a slot that cannot be armed.
pub(super) fn write_without_environment(
    board: &Board,
    job: &Job,
    observer: Observer,
) -> Result<String> {
    let (slot, config) = (job.slot, &board.config);
    job.check_slot_and_signature(board, observer)?;
    let (device, stream) = job.start(board, observer)?;
    job.write(board, &device, stream, observer)?;
    Ok(format!(
        "slot {slot} is written and verified, but NOT armed. At the U-Boot prompt:\n  \
         setenv {} {slot}; setenv {}; setenv upgrade_available 0; boot",
        config.env.slot_variable, RECORDS[slot]
    ))
}
