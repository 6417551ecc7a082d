//! What slotup still does when its configuration has a mistake: it lets a person rescue the
//! board, and it ends a trial.

use anyhow::Result;

use super::args::{Env, OnBoard};
use crate::config::{Config, Locator};
use crate::host::Host;
use crate::text::Tree;
use crate::update::{Board, console};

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
    let has_lost_slots = is_lost("slots", ["a", "b"]);
    if has_lost_slots {
        // These lead nowhere, so only `slotup.slot=` can say which slot runs.
        config.slots.a = Locator::Path("".into());
        config.slots.b = Locator::Path("".into());
    }
    let board = Board::open(host, config);

    let needs_running_slot = match command {
        OnBoard::Status { .. } | OnBoard::Rollback { .. } | OnBoard::Hold { .. } => true,
        OnBoard::Env(command) => matches!(command, Env::Init { .. }),
        OnBoard::Run(run) if !run.dry_run => {
            // Only the right environment can show this boot's trial, so it may be a lost one.
            console::fail_trial(&board, &mistake, !run.no_reboot)?;
            return Err(mistake);
        }
        _ => return Err(mistake),
    };
    let knows_running_slot = || !has_lost_slots || matches!(board.layout.running(), Ok(Some(_)));
    if is_lost("env", ["config", "slotVariable"]) || needs_running_slot && !knows_running_slot() {
        return Err(mistake.context(
            "the place of the environment or the slots cannot be read; correct the file, or name \
             another with --config",
        ));
    }
    log::warn!("{mistake:#}; going on without that part");
    Ok(board)
}

/// Whether this word stands anywhere outside a comment. A path is one word.
fn has_key(text: &str, key: &str) -> bool {
    let lines = text.lines().flat_map(|line| line.split('#').next());
    let is_between_words = |c: char| !c.is_alphanumeric() && !"/_-.".contains(c);
    let mut words = lines.flat_map(|line| line.split(is_between_words));
    words.any(|word| word.eq_ignore_ascii_case(key))
}
