//! Finds values in an environment's text that U-Boot would not read as their writer meant them.

use std::collections::BTreeSet;

use anyhow::Result;

use super::script;
use crate::fault::fail;
use crate::uboot::{Env, EnvText};

/// The characters into which a word processor or a web page turns blanks, dashes and quotes. The
/// last one is what an editor makes of a byte that it could not decode.
const PASTED_CHARACTERS: &str = "\u{a0}\u{2013}\u{2014}\u{2018}\u{2019}\u{201c}\u{201d}\u{fffd}";
/// The no-break space, the long dashes and the curly quotes, as Windows-1252 encodes them.
const PASTED_IN_WINDOWS_1252: &[u8] = b"\xa0\x96\x97\x91\x92\x93\x94";

/// Checks the values that `file` has put into `env`, as far as a boot depends on them. Fails if one
/// has pasted characters, is in quotes, or ends in a blank that would split a word.
pub fn check_boot_values(file: &EnvText, env: &Env) -> Result<()> {
    let mut names = BTreeSet::new();
    for start in ["bootcmd", "altbootcmd", "bootlimit"] {
        names.insert(start.to_owned());
        names.extend(script::words(env, start));
    }
    let texts = names.iter().filter_map(|name| env.get(name));
    let script: String = texts.map(|it| String::from_utf8_lossy(it) + "\n").collect();
    for (name, value) in &file.assignments {
        if !names.contains(name) || env.get(name) != Some(value) {
            continue;
        }
        check_typed_value(name, value)?;
        if value.trim_ascii_end() != value && begins_a_word(name, &script) {
            fail!(
                InvalidConfig,
                "the value of {name} ends in a blank, which would split a word of the boot script; \
                 retype it"
            );
        }
    }
    Ok(())
}

/// Parses a file that `boot.scr` imports, and checks each of its values.
#[cfg(feature = "workstation")]
pub fn parse_checked(text: &[u8]) -> Result<EnvText> {
    let file = EnvText::parse(text)?;
    for (name, value) in &file.assignments {
        check_typed_value(name, value)?;
    }
    Ok(file)
}

/// Fails if `value` has pasted characters, or is in quotes.
pub fn check_typed_value(name: &str, value: &[u8]) -> Result<()> {
    check_not_pasted(name, value)?;
    if is_quoted(value) {
        fail!(
            InvalidConfig,
            "the value of {name} is in quotes, which U-Boot would keep; retype it"
        );
    }
    Ok(())
}

/// Fails if `value` holds a character that usually comes from pasting or re-encoding text.
pub fn check_not_pasted(name: &str, value: &[u8]) -> Result<()> {
    for chunk in value.utf8_chunks() {
        let character = chunk
            .valid()
            .chars()
            .find(|&c| PASTED_CHARACTERS.contains(c));
        let mut bytes = chunk.invalid().iter();
        let byte = bytes.find(|byte| PASTED_IN_WINDOWS_1252.contains(byte));
        let byte = byte.map(|byte| format!("the byte {byte:#x}"));
        if let Some(sign) = character.map(String::from).or(byte) {
            fail!(
                InvalidConfig,
                "the value of {name} holds {sign}, as pasted or re-encoded text does; retype it"
            );
        }
    }
    Ok(())
}

/// Whether the whole value stands in one pair of quotes, as it would in a shell script.
fn is_quoted(value: &[u8]) -> bool {
    match value.trim_ascii_end() {
        [quote @ (b'"' | b'\''), inside @ .., last] => last == quote && !inside.contains(quote),
        _ => false,
    }
}

/// Whether `script` uses the variable `name` with more of the same word after it, as in
/// `${ab_disk}:1`.
fn begins_a_word(name: &str, script: &str) -> bool {
    let continues_word =
        |rest: &str| rest.starts_with(|c: char| c.is_alphanumeric() || ":/.,_-".contains(c));
    script
        .split(&format!("${{{name}}}"))
        .skip(1)
        .any(continues_word)
}
