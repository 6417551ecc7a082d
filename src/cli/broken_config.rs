//! What slotup still does when its configuration has a mistake: it lets a person rescue the
//! board, and it ends a trial.

use anyhow::Result;

use super::args::{EnvCommand, OnBoard};
use crate::board::Board;
use crate::config::{Config, Locator};
use crate::fault::fail;
use crate::health::next_update;
use crate::host::Host;
use crate::host::reboot::reboot;
use crate::rollout::Change;
use crate::text::Tree;

/// Opens the board with the sections of `text` that are right by themselves, or returns the
/// `mistake` if the `command` needs more than those.
pub fn open_board(
    host: Host,
    text: &str,
    mistake: anyhow::Error,
    command: &OnBoard,
) -> Result<Board> {
    let whole = Tree::parse_up_to_mistake(text);
    let is_sound = |key: &&str| Config::read(&whole.with_only(&[key])).is_ok();
    let sections: Vec<_> = whole.keys().filter(is_sound).collect();
    let sound = whole.with_only(&sections);
    let mut config = Config::read(&sound)?;

    // A default is no substitute for a setting that the file has and that could not be read.
    let is_lost = |section: &str, keys: [&str; 2]| {
        let is_unread = |key: &&str| has_key(text, key) && sound.get(section).get(key).is_missing();
        has_key(text, section) && !sections.contains(&section) || keys.iter().any(is_unread)
    };
    let has_lost_env = is_lost("env", ["config", "slotVariable"]);
    let has_lost_slots = is_lost("slots", ["a", "b"]);
    if has_lost_slots {
        // These lead nowhere, so only `slotup.slot=` can say which slot runs.
        config.slots.a = Locator::Path("".into());
        config.slots.b = Locator::Path("".into());
    }
    let board = Board::open(host, config);

    let needs_running_slot = match command {
        OnBoard::Status { .. } | OnBoard::Rollback { .. } | OnBoard::Hold { .. } => true,
        OnBoard::Env(command) => matches!(command, EnvCommand::Init { .. }),
        // If `env` cannot be read, U-Boot's slot variable may not be the default one. `run` then ends
        // the trial only if `altbootcmd` sets the default one, and otherwise leaves that to U-Boot.
        OnBoard::Run(run)
            if !run.dry_run && (!has_lost_env || board.store.check_fallback().is_ok()) =>
        {
            fail_trial(&board, &mistake, !run.no_reboot)?;
            return Err(mistake);
        }
        _ => return Err(mistake),
    };
    let knows_running_slot = || !has_lost_slots || matches!(board.layout.running(), Ok(Some(_)));
    if has_lost_env || needs_running_slot && !knows_running_slot() {
        return Err(mistake.context(
            "the place of the environment or the slots cannot be read; correct the file, or name \
             another with --config",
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
    // This is tried on a copy first, since with no fallback it would confirm the image.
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

/// Whether this word begins a line or stands before a colon, outside a comment.
fn has_key(text: &str, key: &str) -> bool {
    // A path is one word, but `env.config` is two.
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
