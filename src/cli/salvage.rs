//! The usable part of a configuration that has a mistake in it, so that a person
//! can still rescue the board.

use serde_json::{Map, Value};

use crate::config::{Config, Locator};

/// A broken part with one of these words may have been meant to say where the
/// environment is, or the slots are.
const ENVIRONMENT_WORDS: [&str; 3] = ["env", "config", "slotvariable"];
const SLOT_WORDS: [&str; 4] = ["slots", "slot", "a", "b"];

const MAX_PARTS: usize = 200;

pub struct Salvage {
    pub config: Config,
    /// The slots lead nowhere, so only `slotup.slot=` can say which one runs.
    pub has_lost_slots: bool,
    /// The broken part may have named another environment than the default one.
    pub is_environment_in_doubt: bool,
}

/// Keeps the top-level keys that are right by themselves.
pub fn salvage(text: &str) -> Option<Salvage> {
    let parts = Some(parts(text)).filter(|parts| parts.len() < MAX_PARTS)?;
    let key = |part: &str| part.split(':').next().map(str::to_owned);
    let is_sound = |part: &&str| {
        parts.iter().filter(|other| key(other) == key(part)).count() == 1
            && Config::parse(part).is_ok()
    };
    let (sound, broken): (Vec<_>, Vec<_>) = parts.iter().map(String::as_str).partition(is_sound);
    let broken = broken.concat().to_lowercase();
    let lines = broken.lines().flat_map(|line| line.split('#').next());
    // A path is one word.
    let words =
        lines.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"/_-".contains(c)));
    let words: Vec<_> = words.collect();
    let mentions = |wanted: &[&str]| wanted.iter().any(|word| words.contains(word));
    let mut config = Config::parse(&sound.concat()).ok()?;
    let has_lost_slots = mentions(&SLOT_WORDS);
    if has_lost_slots {
        config.slots.a = Locator::Path("".into());
        config.slots.b = Locator::Path("".into());
    }
    Some(Salvage {
        config,
        has_lost_slots,
        is_environment_in_doubt: mentions(&ENVIRONMENT_WORDS),
    })
}

/// Cuts the text before each top-level key, without parsing it as YAML.
fn parts(text: &str) -> Vec<String> {
    if let Ok(keys) = serde_json::from_str::<Map<String, Value>>(text)
        // Of a repeated key, the map would show only the last.
        && ["\"env\"", "\"slots\""].iter().all(|key| text.matches(key).count() < 2)
    {
        return keys
            .iter()
            .map(|(key, value)| format!("{key}: {value}\n"))
            .collect();
    }
    let lines: Vec<_> = text.lines().collect();
    let is_key = |line: &str| line.starts_with(|c: char| c.is_alphabetic() || c == '"');
    let parts = lines.chunk_by(|_, next| !is_key(next));
    parts.map(|lines| lines.join("\n") + "\n").collect()
}
