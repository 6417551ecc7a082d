//! Handles text that comes from outside slotup. This module reads such text however an editor has
//! saved it, parses it as YAML or JSON within limits, and shows it safely.

mod show;
mod span;
mod tree;
mod typed;
mod yaml;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{self, Deserialize, Deserializer};

pub use self::show::{COLUMNS, excerpt, json, loggable, paragraph, printable, redact, wrap};
pub use self::span::Span;
pub use self::tree::Tree;

/// The most bytes that a document may have. No real configuration file, catalog or OSUpgrade comes
/// near this size.
const MAX_DOCUMENT: u64 = 4 << 20;
/// The most values that a YAML or JSON document may have.
const MAX_VALUES: usize = 65_000;

/// Reads a text file of at most 4 MiB, and normalizes it as [`read`] does.
pub fn read_file(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_file_bytes(path)?).into())
}

/// Reads a text of at most 4 MiB. It drops a byte order mark, decodes UTF-16, turns each line
/// ending into `\n`, and replaces bytes that are not UTF-8.
pub fn read(source: impl Read) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_normalized(source)?).into())
}

/// Reads and normalizes a text file as [`read_file`] does, but keeps bytes that are not UTF-8.
pub fn read_file_bytes(path: &Path) -> Result<Vec<u8>> {
    let bytes = File::open(path)
        .map_err(Into::into)
        .and_then(read_normalized);
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

/// Reads all bytes of `source` unchanged. Fails if there are more than 4 MiB.
pub fn read_raw(source: impl Read) -> Result<Vec<u8>> {
    let mut saved = Vec::new();
    source.take(MAX_DOCUMENT + 1).read_to_end(&mut saved)?;
    ensure!(saved.len() as u64 <= MAX_DOCUMENT, "it is over 4 MiB");
    Ok(saved)
}

/// Parses JSON from a server. A parsed value takes up to a hundred times the memory of its text, so
/// the number of values is limited, as it is in YAML.
pub fn json_value(bytes: &[u8]) -> Result<serde_json::Value> {
    let separators = bytes.iter().filter(|byte| b",:[{".contains(byte));
    ensure!(
        separators.count() <= MAX_VALUES,
        "it has over 65,000 values"
    );
    Ok(serde_json::from_slice(bytes)?)
}

/// Reads `source`, drops a byte order mark, turns UTF-16 into UTF-8, and turns each line ending
/// into `\n`.
fn read_normalized(source: impl Read) -> Result<Vec<u8>> {
    let (saved, mut bytes) = (read_raw(source)?, Vec::new());
    DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(&saved[..])
        .read_to_end(&mut bytes)?;
    let mut previous = 0;
    let unix = |byte| match (std::mem::replace(&mut previous, byte), byte) {
        (b'\r', b'\n') => None,
        (_, b'\r') => Some(b'\n'),
        _ => Some(byte),
    };
    Ok(bytes.into_iter().filter_map(unix).collect())
}

/// Deserializes a scalar, quoted or not, through its `FromStr`.
pub fn scalar<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: FromStr<Err: Display>,
    D: Deserializer<'de>,
{
    let text = String::deserialize(deserializer)?;
    text.trim().parse().map_err(de::Error::custom)
}

/// Implements `Deserialize` for each of the given types by calling [`scalar`].
macro_rules! deserialize_from_str {
    ($($name:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::text::scalar(from)
            }
        }
    )+};
}
pub(crate) use deserialize_from_str;

/// Deserializes an explicit `null` as the type's default, as if the key were missing.
pub fn or_default<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: Default + Deserialize<'de>,
    D: Deserializer<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Deserializes an empty text as `None`, as if the key were missing.
pub fn unless_empty<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.filter(|text| !text.is_empty()))
}

/// Whether these first bytes of a file look like HTML, such as a captive portal or a server's error
/// page sends.
pub fn is_web_page(start: &[u8]) -> bool {
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    let start = start.trim_ascii_start();
    let lower = start[..start.len().min(512)].to_ascii_lowercase();
    let has = |tag: &str| lower.windows(tag.len()).any(|it| it == tag.as_bytes());
    let tags = [
        "<!doctype html",
        "<html",
        "<head",
        "<body",
        "<meta",
        "<script",
    ];
    lower.starts_with(b"<") && tags.into_iter().any(has)
}

/// Formats a time in RFC 3339, to the second.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Whether `typed` is the lower-case `word` with at most two typos, ignoring case. A word of up to
/// five letters may have only one typo.
pub fn is_typo_of(typed: &str, word: &str) -> bool {
    let max_typos = if word.len() > 5 { 2 } else { 1 };
    typed.len() <= word.len() + 8 && strsim::osa_distance(&typed.to_lowercase(), word) <= max_typos
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_saved_on_windows_read_like_clean_ones() {
        let utf16: Vec<u8> = "\u{feff}a: 1\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for bytes in [&b"\xef\xbb\xbfa: 1\r\n"[..], &utf16] {
            assert_eq!(read(bytes).unwrap(), "a: 1\n");
        }
    }
}
