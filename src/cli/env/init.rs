//! `slotup env init` rebuilds an environment that is lost.

use anyhow::{Result, ensure};

use super::import;
use crate::board::{Board, fw_env_config, overlap};
use crate::boot::{RECORDS, initial_environment, mistyped, script};
use crate::fault::fail;
use crate::slot::Slot;
use crate::uboot::{Assignment, Env, EnvText, Store};

/// Writes a new A/B state to the state partition, and returns the result in words. The running slot
/// boots next, and neither slot has a record. A valid state is overwritten only with `replace`.
pub fn init_state_partition(board: &Board, replace: bool) -> Result<String> {
    if !board.store.is_in_state_partition() {
        fail!(
            InvalidConfig,
            "this board has no state partition, so give the FILE that holds its whole environment"
        );
    }
    let slot = board.layout.running()?.unwrap_or(Slot::A);
    let env = initial_environment(slot)?;
    board.store.environment()?.init(&env, replace)?;
    Ok(format!("wrote the A/B state; slot {slot} boots next"))
}

/// Stores `file` as the whole environment, and returns the result in words. The file may be an old
/// backup, so its slot records and its trial are dropped, and the running slot boots next. A valid
/// environment is overwritten only with `replace`.
pub fn init_environment(board: &Board, file: &EnvText, replace: bool) -> Result<String> {
    let mut env = file.to_env();
    check_would_boot(board, file, &env)?;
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
    match board.store.environment() {
        Ok(store) => store.init(&env, replace)?,
        Err(_) => {
            let store = Store::create(&fw_env_config(&board.host, &board.config), &board.host)?;
            overlap::check_environment(&store)?;
            store.init(&env, replace)?;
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

/// Fails if the board would not boot with `env`. A stored environment replaces U-Boot's built-in
/// one, which may be what boots the board now.
fn check_would_boot(board: &Board, file: &EnvText, env: &Env) -> Result<()> {
    ensure!(
        env.get("bootcmd").is_some(),
        "the file has no `bootcmd`: a stored environment replaces U-Boot's own, so the board \
         would not boot"
    );
    mistyped::check_boot_values(file, env)?;
    import::check_script_is_whole(env)?;
    let is_for_booting =
        |(name, _): &Assignment| name.ends_with("bootcmd") || script::reads(env, name);
    if file.assignments.last().is_some_and(is_for_booting) {
        import::check_last_line_is_whole(file)?;
    }
    // A vendor's script may run variables that it sets only at boot, and a simulated board loads no
    // kernel. In those two cases, the file has to set a variable only if the stored environment has
    // it.
    let stored = board
        .store
        .environment()
        .and_then(Store::read)
        .unwrap_or_default();
    let is_shipped = !board.host.is_simulated() && !script::is_elsewhere(env);
    let mut unset = script::undefined(env);
    // Without `altbootcmd` the board still boots, and only an install is refused.
    unset.remove("altbootcmd");
    unset.extend(
        script::missing_from_the_board(env)
            .into_iter()
            .map(String::from),
    );
    let is_needed = |name: &String| {
        name != script::WATCHDOG
            && (stored.get(name).is_some() || is_shipped && name.starts_with("ab_"))
    };
    let unset: Vec<_> = unset.into_iter().filter(is_needed).collect();
    ensure!(
        unset.is_empty(),
        "the board would not boot without {}; the file has to hold all of the boot script, and \
         the board's own variables",
        unset.join(", ")
    );
    Ok(())
}
