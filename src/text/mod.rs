//! Text from outside: reading it as people save it, and showing it safely.

mod places;
mod tree;
mod untyped;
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

pub use self::tree::{Document, Tree};
pub use self::yaml::{yaml, yaml_documents, yaml_value};

/// No configuration file, catalog or OSUpgrade comes near this.
const MAX_DOCUMENT: u64 = 4 << 20;

pub fn read_file(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_file_bytes(path)?).into())
}

pub fn read(source: impl Read) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(source)?).into())
}

/// Like [`read_file`], but bytes that are not UTF-8 stay as they are.
pub fn read_file_bytes(path: &Path) -> Result<Vec<u8>> {
    let bytes = File::open(path).map_err(Into::into).and_then(read_bytes);
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

/// The bytes as they are.
pub fn read_saved(source: impl Read) -> Result<Vec<u8>> {
    let mut saved = Vec::new();
    source.take(MAX_DOCUMENT + 1).read_to_end(&mut saved)?;
    ensure!(saved.len() as u64 <= MAX_DOCUMENT, "it is over 4 MiB");
    Ok(saved)
}

/// Drops a byte order mark, turns UTF-16 into UTF-8, and ends every line with `\n`.
fn read_bytes(source: impl Read) -> Result<Vec<u8>> {
    let (saved, mut bytes) = (read_saved(source)?, Vec::new());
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

/// Implements `Deserialize` by [`scalar`].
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

/// Reads an explicit `null` like a missing key.
pub fn or_default<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: Default + Deserialize<'de>,
    D: Deserializer<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Reads an empty text like a missing key.
pub fn unless_empty<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.filter(|text| !text.is_empty()))
}

/// As a captive portal or a server's own error page begins.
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

/// In RFC 3339, to the second.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// One line of ASCII: everything else is escaped, so that it can neither
/// steer a terminal nor forge a log line.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            ' '..='~' => line.push(c),
            _ => line.extend(c.escape_default()),
        }
    }
    line
}

/// [`printable`], and with no URL's secrets, whoever may have quoted one.
pub fn loggable(text: &str) -> String {
    let words = text.split(' ').map(|word| match word.contains("://") {
        true => redact(word),
        false => word.into(),
    });
    printable(&words.collect::<Vec<_>>().join(" "))
}

/// A URL without its credentials and query, even if it is malformed.
pub fn redact(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    // A password with an unescaped `/`, `?` or `#` ends the authority early, and then
    // looks like a port that is not a number.
    let port = authority
        .rsplit(['@', ']'])
        .next()
        .and_then(|host| host.split_once(':'));
    let is_cut = port.is_some_and(|(_, port)| port.parse::<u16>().is_err());
    let host = if is_cut { rest } else { authority }
        .rfind('@')
        .map_or(0, |at| at + 1);
    format!(
        "{scheme}{}",
        rest[host..].split(['?', '#']).next().unwrap_or_default()
    )
}

/// [`loggable`], cut to at most `max` characters.
pub fn excerpt(text: &str, max: usize) -> String {
    let mut line = loggable(text.trim());
    if line.len() > max {
        line.truncate(max - 3);
        line.push_str("...");
    }
    line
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

    #[test]
    fn escapes_and_newlines_become_text() {
        assert_eq!(printable("a\x1b[2J\n\u{e9}"), r"a\u{1b}[2J\n\u{e9}");
        assert_eq!(excerpt("\u{e9}\u{e9}", 8), r"\u{e9...");
    }
}
