//! YAML and JSON as people type them, within limits that bound time and memory.

use std::cell::Cell;
use std::fmt;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::{self, Deserialize, DeserializeOwned, DeserializeSeed, Deserializer};

/// A catalog of a thousand images has a tenth of this.
const MAX_PUNCTUATION: usize = 150_000;
const MAX_DEPTH: usize = 32;
/// In bytes, with every alias spelt out, and [`NODE_COST`] for each value.
const MAX_EXPANDED: usize = 16 << 20;
const NODE_COST: usize = 64;

/// Parses one YAML or JSON document; `None` if there are only comments.
pub fn yaml<T: DeserializeOwned>(text: &str) -> Result<Option<T>> {
    let text = text.trim_start_matches('\u{feff}');
    check_punctuation(text)?;
    if let Ok(document) = serde_json::from_str(text) {
        return Ok(document);
    }
    let parsed = match parse::<de::IgnoredAny>(text) {
        Err(_) if text.lines().any(|line| indentation(line).contains('\t')) => {
            parse(&without_tabs(text)?)
        }
        _ => parse(text),
    };
    parsed.map_err(|error| match text.contains('\u{a0}') {
        true => anyhow!("{error} (it holds a no-break space, as pasted text often does)"),
        false => error,
    })
}

/// The parser's cost grows with these before it yields anything.
fn check_punctuation(text: &str) -> Result<()> {
    let (mut count, mut depth) = (0, 0_usize);
    for byte in text.bytes().filter(|byte| b"[]{},:?-".contains(byte)) {
        count += 1;
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        ensure!(depth <= MAX_DEPTH, "it is nested over {MAX_DEPTH} deep");
        ensure!(
            count <= MAX_PUNCTUATION,
            "it has over {MAX_PUNCTUATION} punctuation marks"
        );
    }
    Ok(())
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<Option<T>> {
    let documents = || serde_norway::Deserializer::from_str(text);
    let left = &Cell::new(MAX_EXPANDED);
    documents()
        .try_for_each(|document| Gauge { left, depth: 0 }.deserialize(document))
        .map_err(discreet)?;
    let mut found = None;
    for document in documents() {
        match Option::<T>::deserialize(document).map_err(discreet)? {
            None => {}
            Some(_) if found.is_some() => bail!("it holds more than one document"),
            document => found = document,
        }
    }
    Ok(found)
}

/// A misplaced string is quoted in the error, and may be a token.
fn discreet(error: serde_norway::Error) -> anyhow::Error {
    let message = error.to_string();
    match (
        message.split_once("string \""),
        message.rsplit_once("\", expected"),
    ) {
        (Some((before, _)), Some((_, after))) => anyhow!("{before}text, expected{after}"),
        _ => anyhow!(message),
    }
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
}

/// YAML forbids tabs here. Beside spaces, their width has to make no difference.
fn without_tabs(text: &str) -> Result<String> {
    let expanded = [2, 4, 8].map(|width| {
        let lines = text.lines().map(|line| {
            let indent = indentation(line);
            indent.replace('\t', &" ".repeat(width)) + &line[indent.len()..] + "\n"
        });
        lines.collect::<String>()
    });
    let mut readings = expanded
        .iter()
        .filter_map(|text| Some((text, parse::<serde_json::Value>(text).ok()?)));
    let Some((first, meaning)) = readings.next() else {
        return Ok(expanded[0].clone());
    };
    if text.lines().any(|line| line.starts_with(' ')) && readings.any(|(_, other)| other != meaning)
    {
        let line = text
            .lines()
            .position(|line| indentation(line).contains('\t'));
        let line = line.unwrap_or(0) + 1;
        bail!("line {line}: the meaning depends on how wide a tab is; indent with spaces alone");
    }
    Ok(first.clone())
}

/// Walks a document, aliases and all, and keeps nothing.
#[derive(Clone, Copy)]
struct Gauge<'a> {
    left: &'a Cell<usize>,
    depth: usize,
}

impl Gauge<'_> {
    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.left.get().checked_sub(bytes);
        self.left
            .set(left.ok_or_else(|| E::custom("its aliases make it over 16 MiB"))?);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Gauge<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format!(
                "it is nested over {MAX_DEPTH} deep"
            )));
        }
        self.spend(NODE_COST)?;
        from.deserialize_any(Self {
            depth: self.depth + 1,
            ..self
        })
    }
}

macro_rules! cost_nothing {
    ($($method:ident($($scalar:ty)?)),+) => {$(
        fn $method<E>(self $(, _: $scalar)?) -> Result<(), E> {
            Ok(())
        }
    )+};
}

impl<'de> de::Visitor<'de> for Gauge<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value without a tag")
    }

    cost_nothing!(visit_none(), visit_unit(), visit_bool(bool), visit_f64(f64));
    cost_nothing!(
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128)
    );

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn empty_documents_do_not_count() {
        assert_eq!(yaml::<u8>("# nothing\n").unwrap(), None);
        assert_eq!(yaml::<u8>("---\n7\n---\n").unwrap(), Some(7));
        assert!(yaml::<u8>("7\n---\n8\n").is_err());
    }

    #[test]
    fn tabs_indent_unless_their_width_matters() {
        for text in [
            "a:\n\t- b: 1\n\t\tc: 2",
            "a:\n\t- b: 1\n\t  c: 2",
            "a:\n      - b: 1\n\tc: 2",
            "{\n\t\"a\": [{\"b\": 1,\n\t\t\"c\": 2}]}",
        ] {
            assert_eq!(
                yaml(text).unwrap(),
                Some(json!({"a": [{"b": 1, "c": 2}]})),
                "{text:?}"
            );
        }
        let error = yaml::<Value>("a:\n  b:\n\tc: 1").unwrap_err().to_string();
        assert!(error.starts_with("line 3: the meaning depends"), "{error}");
    }
}
