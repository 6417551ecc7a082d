//! Text from outside: reading it as people save it, and showing it safely.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer};

/// No configuration file, catalog or OSUpgrade comes near this.
const MAX_DOCUMENT: u64 = 4 << 20;

pub fn read_file(path: &Path) -> Result<String> {
    let text = File::open(path).map_err(Into::into).and_then(read);
    text.with_context(|| format!("cannot read {}", path.display()))
}

/// Reads UTF-8 or, after a byte order mark, UTF-16.
pub fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DOCUMENT, "it is over 4 MiB");
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = rest.chunks_exact(2).map(|pair| unit([pair[0], pair[1]]));
        String::from_utf16_lossy(&units.collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses one YAML or JSON document; `None` if there are only comments.
pub fn yaml<T: DeserializeOwned>(text: &str) -> Result<Option<T>> {
    let text = text.trim_start_matches('\u{feff}');
    // JSON may be indented with tabs, which YAML forbids.
    if let Ok(document) = serde_json::from_str(text) {
        return Ok(document);
    }
    let mut found = None;
    for document in serde_norway::Deserializer::from_str(text) {
        match Option::<T>::deserialize(document) {
            Ok(None) => {}
            Ok(Some(_)) if found.is_some() => bail!("it holds more than one document"),
            Ok(document) => found = document,
            Err(error) if text.lines().any(|line| line.starts_with('\t')) => {
                bail!("{error} (YAML is indented with spaces, not tabs)")
            }
            Err(error) if text.contains('\u{a0}') => {
                bail!("{error} (it holds a no-break space, as pasted text often does)")
            }
            Err(error) => bail!(error),
        }
    }
    Ok(found)
}

/// Deserializes a scalar, quoted or not, through its `FromStr`.
pub fn scalar<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: FromStr<Err: Display>,
    D: Deserializer<'de>,
{
    struct Scalar<T>(PhantomData<T>);

    impl<T: FromStr<Err: Display>> de::Visitor<'_> for Scalar<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a single value")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.trim().parse().map_err(E::custom)
        }
    }

    // JSON with a bare number fails here, and is then read as YAML.
    deserializer.deserialize_str(Scalar(PhantomData))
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

/// [`printable`], cut to at most `max` characters.
pub fn excerpt(text: &str, max: usize) -> String {
    let mut line = printable(text.trim());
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
    fn empty_documents_do_not_count() {
        assert_eq!(yaml::<u8>("# nothing\n").unwrap(), None);
        assert_eq!(yaml::<u8>("---\n7\n---\n").unwrap(), Some(7));
        assert!(yaml::<u8>("7\n---\n8\n").is_err());
    }

    #[test]
    fn escapes_and_newlines_become_text() {
        assert_eq!(printable("a\x1b[2J\n\u{e9}"), r"a\u{1b}[2J\n\u{e9}");
        assert_eq!(excerpt("\u{e9}\u{e9}", 8), r"\u{e9...");
    }
}
