//! What slotup still does when its configuration has a mistake. It lets a person rescue the board,
//! and it rolls back an image that is on trial.

use anyhow::Result;

use super::args::{BoardCommand, EnvCommand};
use crate::board::Board;
use crate::config::{Config, Locator};
use crate::fault::fail;
use crate::health::next_update;
use crate::host::Host;
use crate::host::reboot::reboot;
use crate::rollout::Change;
use crate::text::Tree;

/// Opens the board with those sections of the configuration's `text` that are valid by themselves.
/// Returns the `mistake` as an error if the `command` needs more than those sections. For `run`, it
/// first fails the trial if there is one.
pub fn open_board(
    host: Host,
    text: &str,
    mistake: anyhow::Error,
    command: &BoardCommand,
) -> Result<Board> {
    let whole = Tree::parse_up_to_mistake(text);
    let is_valid = |key: &&str| Config::read(&whole.with_only(&[key])).is_ok();
    let sections: Vec<_> = whole.keys().filter(is_valid).collect();
    let valid = whole.with_only(&sections);
    let mut config = Config::read(&valid)?;

    // If the file has a setting that could not be read, the default must not be used in its place.
    let is_lost = |section: &str, keys: [&str; 2]| {
        let is_unread = |key: &&str| has_key(text, key) && valid.get(section).get(key).is_missing();
        has_key(text, section) && !sections.contains(&section) || keys.iter().any(is_unread)
    };
    let has_lost_env = is_lost("env", ["config", "slotVariable"]);
    let has_lost_slots = is_lost("slots", ["a", "b"]);
    if has_lost_slots {
        // The empty paths match no device, so only `slotup.slot=` can say which slot is running.
        config.slots.a = Locator::Path("".into());
        config.slots.b = Locator::Path("".into());
    }
    let board = Board::open(host, config);

    let needs_running_slot = match command {
        BoardCommand::Status { .. } | BoardCommand::Rollback { .. } | BoardCommand::Hold { .. } => {
            true
        }
        BoardCommand::Env(command) => matches!(command, EnvCommand::Init { .. }),
        // If `env` cannot be read, U-Boot's slot variable may not be the default one. `run` then
        // ends the trial only if `altbootcmd` sets the default variable. Otherwise it leaves the
        // fallback to U-Boot.
        BoardCommand::Run(run)
            if !run.dry_run && (!has_lost_env || board.store.check_fallback().is_ok()) =>
        {
            board.store.note_boot();
            fail_trial(&board, &mistake, !run.no_reboot)?;
            return Err(mistake);
        }
        _ => return Err(mistake),
    };
    let knows_running_slot = || !has_lost_slots || matches!(board.layout.running(), Ok(Some(_)));
    if has_lost_env || needs_running_slot && !knows_running_slot() {
        return Err(mistake.context(
            "the configuration's settings for the environment or the slots cannot be read; correct \
             the file, or name another with --config",
        ));
    }
    let kept = match sections.is_empty() {
        true => "the defaults".into(),
        false => format!("only its sections {}", sections.join(", ")),
    };
    log::warn!("{mistake:#}; going on with {kept}");
    Ok(board)
}

/// Ends a trial with the configuration's `mistake` as the cause, so that the old image reports it.
/// Outside a trial this changes nothing.
fn fail_trial(board: &Board, mistake: &anyhow::Error, should_reboot: bool) -> Result<()> {
    let failure = next_update::failure(mistake);
    // The transition is tried on a copy of the state first, because it would confirm the image if
    // there were no fallback.
    let state = board.store.read();
    let would_roll_back = state.and_then(|mut state| state.fail_trial(failure.why.clone()));
    if !would_roll_back.unwrap_or(false) {
        return Ok(());
    }
    board
        .store
        .change(|state| Change::FailTrial(failure.clone()).apply(state))?;
    if should_reboot {
        reboot(&board.host, &board.config)?;
    }
    fail!(
        RolledBack,
        "the running image failed its trial: {}",
        failure.message
    )
}

/// Whether `text` seems to set `key`, even if it is not valid YAML. That is so if the word begins a
/// line or stands before a colon, outside a comment.
fn has_key(text: &str, key: &str) -> bool {
    // A path counts as one word, but `env.config` counts as two.
    let is_between_words = |c: char| !c.is_alphanumeric() && !"/_-".contains(c);
    let is_key = |word: &str| word.eq_ignore_ascii_case(key);
    let words = |text| str::split(text, is_between_words).filter(|word| !word.is_empty());
    let mut lines = text.lines().flat_map(|line| line.split('#').next());
    lines.any(|line| {
        let before_colons = line
            .rsplit(':')
            .skip(1)
            .flat_map(|it| words(it).next_back());
        words(line).take(1).chain(before_colons).any(is_key)
    })
}
