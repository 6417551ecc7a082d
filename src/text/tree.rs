//! A YAML document that is read part by part, so that a mistake in one part can be
//! passed over. serde stops at the first.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::places::{Place, places};
use super::untyped::Untyped;
use super::yaml::{checked, only_document};

/// The longest real value is a bundle of certificates in a kubeconfig.
const LONGEST_VALUE: usize = 1 << 20;

pub struct Document {
    text: String,
    root: Value,
    /// By path.
    lines: OnceCell<HashMap<String, usize>>,
    /// By path: why a part cannot be used.
    flawed: HashMap<String, String>,
}

/// A part of a document, which may be missing.
#[derive(Clone)]
pub struct Tree<'a> {
    document: &'a Document,
    path: String,
    value: &'a Value,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self> {
        let text = with_numbers_quoted(&checked(text)?);
        let Untyped(root) = only_document(&text)?.unwrap_or_default();
        let flawed = places(&text).filter_map(|it| Some((it.path, it.flaw?)));
        Ok(Self {
            root,
            flawed: flawed.collect(),
            text,
            lines: OnceCell::new(),
        })
    }

    pub fn root(&self) -> Tree<'_> {
        Tree {
            document: self,
            path: String::new(),
            value: &self.root,
        }
    }

    pub fn first_key(&self) -> Option<String> {
        places(&self.text).find_map(|it| Some(it.path).filter(|path| !path.is_empty()))
    }

    fn line_of(&self, path: &str) -> Option<usize> {
        let lines = self.lines.get_or_init(|| {
            let mut lines = HashMap::new();
            for Place { path, line, .. } in places(&self.text) {
                lines.entry(path).or_insert(line);
            }
            lines
        });
        lines.get(path).copied()
    }
}

/// As a number, the version 1.10 would become 1.1.
fn with_numbers_quoted(text: &str) -> String {
    let mut starts = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let is_numeric = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
        if let Event::Scalar(word, ScalarStyle::Plain, ..) = event
            && word.contains(|c: char| c.is_ascii_digit())
            && word.chars().all(is_numeric)
        {
            starts.extend([span.start.index(), span.start.index() + word.len()]);
        }
    }
    let (mut quotes, mut quoted) = (starts.into_iter().peekable(), String::new());
    for (index, c) in text.chars().chain(['\n']).enumerate() {
        quoted.extend(quotes.next_if_eq(&index).map(|_| '"'));
        quoted.push(c);
    }
    quoted
}

impl<'a> Tree<'a> {
    pub fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            document: self.document,
            path: format!("{}{dot}{key}", self.path),
            value: &self.value[key],
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let keys = self.value.as_object().into_iter().flat_map(|it| it.keys());
        keys.map(String::as_str)
    }

    /// None if it is missing.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, value)| Self {
            document: self.document,
            path: format!("{}[{index}]", self.path),
            value,
        };
        match self.usable()? {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => Ok(items.iter().enumerate().map(item).collect()),
            _ => Err(self.mistake("expected a list")),
        }
    }

    /// It may be missing.
    pub fn mapping(self) -> Result<Self> {
        match self.usable()? {
            Value::Null | Value::Object(_) => Ok(self),
            _ => Err(self.mistake("expected keys and their values")),
        }
    }

    pub fn present(self) -> Result<Self> {
        match self.usable()? {
            Value::Null if self.document.root.is_null() => Err(anyhow!("it is empty")),
            Value::Null => Err(self.missing()),
            _ => Ok(self),
        }
    }

    /// `None` also for `null` and an empty text.
    pub fn optional<T: FromStr<Err: Display>>(&self) -> Result<Option<T>> {
        let text = Some(self.verbatim()?.trim()).filter(|text| !text.is_empty());
        if text.is_some_and(|text| text.len() > LONGEST_VALUE) {
            return Err(self.mistake("it is over 1 MiB long"));
        }
        let parsed = text.map(str::parse);
        parsed.transpose().map_err(|error| self.mistake(error))
    }

    pub fn required<T: FromStr<Err: Display>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.missing())
    }

    pub fn mistake(&self, what: impl Display) -> anyhow::Error {
        self.mistake_at(&self.path, &what)
    }

    /// Empty if it is missing.
    pub fn verbatim(&self) -> Result<&'a str> {
        match self.usable()? {
            Value::Null => Ok(""),
            Value::Bool(truth) => Ok(if *truth { "true" } else { "false" }),
            Value::String(text) => Ok(text),
            _ => Err(self.mistake("expected text")),
        }
    }

    /// False if it is missing.
    pub fn flag(&self) -> Result<bool> {
        match self.verbatim()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" | "" => Ok(false),
            _ => Err(self.mistake("expected true or false")),
        }
    }

    fn usable(&self) -> Result<&'a Value> {
        let flaw = self.document.flawed.get(&self.path);
        flaw.map_or(Ok(self.value), |flaw| Err(self.mistake(flaw)))
    }

    fn missing(&self) -> anyhow::Error {
        let (parent, key) = self.path.rsplit_once('.').unwrap_or(("", &self.path));
        self.mistake_at(parent, &format_args!("missing field `{key}`"))
    }

    fn mistake_at(&self, path: &str, what: &dyn Display) -> anyhow::Error {
        let what = super::excerpt(&what.to_string(), 300);
        match self.document.line_of(path) {
            _ if path.is_empty() => anyhow!(what),
            Some(line) => anyhow!("{path}: {what} at line {line}"),
            None => anyhow!("{path}: {what}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scalar_keeps_its_spelling() {
        let text =
            "# \u{e9}\u{1f600}\nz: &z {a: 1.10, b: !!str 0x10, 7: -007}\nb: {<<: *z, c: 1e3}";
        let document = Document::parse(text).unwrap();
        let b = document.root().get("b");
        let values = ["a", "b", "7", "c"].map(|key| b.get(key).required::<String>().unwrap());
        assert_eq!(values, ["1.10", "0x10", "-007", "1e3"]);
        assert_eq!(document.first_key().unwrap(), "z");
    }
}
