//! Reads a YAML or JSON document part by part, so that a caller can skip a part that has a mistake.
//! Every error names the keys and the line of its mistake.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};

use super::excerpt;
use super::yaml::{Content, Loader, YamlMapping, YamlNode, hint_at_pasted_spaces};

/// The most bytes that a parsed scalar may have. The longest real value is a bundle of certificates
/// in a kubeconfig.
const LONGEST_VALUE: usize = 1 << 20;

/// A YAML or JSON document, or a part of one. A part may be *missing*, which means that its key is
/// absent or its value is `null`.
#[derive(Clone, Default)]
pub struct Tree {
    node: YamlNode,
    /// The keys that lead to this part, such as `images[0].checksum`.
    path: String,
    /// The text that is appended to the message of every mistake in the document. It may be empty.
    hint: &'static str,
}

impl Tree {
    /// Parses one document. A text that has only comments gives a tree that is missing.
    pub fn parse(text: &str) -> Result<Self> {
        let mut documents = Self::parse_all(text)?;
        ensure!(documents.len() < 2, "it holds more than one document");
        Ok(documents.pop().unwrap_or_default())
    }

    /// Parses all documents that are not empty.
    pub fn parse_all(text: &str) -> Result<Vec<Self>> {
        let (mut loader, mut documents) = (Loader::new(text), Vec::new());
        let hint = hint_at_pasted_spaces(text);
        while let Some(node) = loader.next_document()? {
            let path = String::new();
            documents.push(Self { node, path, hint });
        }
        Ok(documents)
    }

    /// Parses the first document as far as its syntax is valid. The result has the top-level keys
    /// that were read completely before the first syntax error.
    pub fn parse_up_to_mistake(text: &str) -> Self {
        let mut loader = Loader::new(text);
        let node = match loader.next_document() {
            Ok(root) => root.unwrap_or_default(),
            Err(_) => YamlNode::new(Default::default(), Content::Mapping(loader.before_mistake)),
        };
        Self::default().child(String::new(), node)
    }

    /// Returns the value of `key`. The result is missing if there is no such key, or if this part
    /// is not a mapping.
    pub fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        let node = match self.content() {
            Content::Mapping(entries) => entries.get(key).cloned(),
            // A value that cannot be read may have held the key, so its mistake is passed on.
            Content::Unusable(_) => return self.clone(),
            _ => None,
        };
        let path = format!("{}{dot}{}", self.path, excerpt(key, 64));
        self.child(path, node.unwrap_or_default())
    }

    /// Returns the keys of a mapping in alphabetical order. Any other part has no keys.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let entries = match self.content() {
            Content::Mapping(entries) => Some(entries.keys()),
            _ => None,
        };
        entries.into_iter().flatten().map(String::as_str)
    }

    /// Fails if this mapping has a key that is not one of the `known` ones.
    pub fn check_keys(&self, known: &[&str]) -> Result<()> {
        let Some(key) = self.keys().find(|key| !known.contains(key)) else {
            return Ok(());
        };
        let what = format!(
            "unknown field `{}`, expected one of {}",
            excerpt(key, 64),
            known.join(", ")
        );
        Err(self.get(key).mistake_in_key(self, what))
    }

    /// Returns the key of this mapping that comes first in the text.
    pub fn first_key(&self) -> Option<&str> {
        self.keys()
            .min_by_key(|key| self.get(key).node.start.index())
    }

    /// Returns a copy of this mapping that has only the given keys.
    pub fn with_only(&self, keys: &[&str]) -> Self {
        let mut entries = YamlMapping::new();
        for &key in keys {
            entries.insert(key.into(), self.get(key).node);
        }
        let content = Content::Mapping(entries);
        self.child(self.path.clone(), YamlNode::new(self.node.start, content))
    }

    /// Returns the items of a list. A list that is missing has no items.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, node)| self.child(format!("{}[{index}]", self.path), node);
        match self.usable()? {
            Content::Null => Ok(Vec::new()),
            Content::List(items) => Ok(items.iter().cloned().enumerate().map(item).collect()),
            _ => Err(self.mistake("expected a list")),
        }
    }

    /// Returns this part if it is a mapping or is missing, and fails otherwise.
    pub fn mapping(self) -> Result<Self> {
        match self.usable()? {
            Content::Null | Content::Mapping(_) => Ok(self),
            _ => Err(self.mistake("expected keys and their values")),
        }
    }

    /// Whether this part is absent or `null`.
    pub fn is_missing(&self) -> bool {
        matches!(self.content(), Content::Null)
    }

    /// Returns this part, and fails if it is missing or cannot be read.
    pub fn present(self) -> Result<Self> {
        match self.usable()? {
            Content::Null => Err(self.missing()),
            _ => Ok(self),
        }
    }

    /// Parses this scalar, without the whitespace around it. Returns `None` if it is missing or
    /// empty.
    pub fn optional<T: FromStr<Err: Display>>(&self) -> Result<Option<T>> {
        let text = Some(self.verbatim()?.trim()).filter(|text| !text.is_empty());
        if text.is_some_and(|text| text.len() > LONGEST_VALUE) {
            return Err(self.mistake("it is over 1 MiB long"));
        }
        let parsed = text.map(str::parse);
        parsed.transpose().map_err(|error| self.mistake(error))
    }

    /// Parses this scalar, without the whitespace around it. Fails if it is missing or empty.
    pub fn required<T: FromStr<Err: Display>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.missing())
    }

    /// Returns the text of this scalar as it was written. A missing scalar gives the empty text.
    pub fn verbatim(&self) -> Result<&str> {
        match self.usable()? {
            Content::Null => Ok(""),
            Content::Text(text) => Ok(text),
            _ => Err(self.mistake("expected text")),
        }
    }

    /// Whether this scalar is exactly `text`.
    pub fn is(&self, text: &str) -> Result<bool> {
        Ok(self.verbatim()? == text)
    }

    /// Parses this scalar as a boolean. A scalar that is missing or empty is false.
    pub fn flag(&self) -> Result<bool> {
        match self.verbatim()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" | "" => Ok(false),
            _ => Err(self.mistake("expected true or false")),
        }
    }

    /// Returns an error that says `what` is wrong, with the keys and the line of this part.
    pub fn mistake(&self, what: impl Display) -> anyhow::Error {
        self.mistake_at(&self.path, &what)
    }

    /// Returns an error about this part's key. It names the line of the key, and the keys that lead
    /// to the enclosing `mapping`.
    pub(super) fn mistake_in_key(&self, mapping: &Self, what: impl Display) -> anyhow::Error {
        self.mistake_at(&mapping.path, &what)
    }

    /// Returns the content of this part, and fails if it cannot be read.
    pub(super) fn usable(&self) -> Result<&Content> {
        match self.content() {
            Content::Unusable(why) => Err(self.mistake(why)),
            content => Ok(content),
        }
    }

    fn content(&self) -> &Content {
        &self.node.content
    }

    /// Wraps `node` as a part of this document. A missing node has no position of its own, so it
    /// gets that of the mapping which lacks it.
    fn child(&self, path: String, mut node: YamlNode) -> Self {
        if node.start.line() == 0 {
            node.start = self.node.start;
        }
        let hint = self.hint;
        Self { node, path, hint }
    }

    /// Returns the error for a required part that is missing.
    fn missing(&self) -> anyhow::Error {
        let (parent, key) = self.path.rsplit_once('.').unwrap_or(("", &self.path));
        match self.node.start.line() {
            0 => anyhow!("it is empty"),
            _ => self.mistake_at(parent, &format_args!("missing field `{key}`")),
        }
    }

    fn mistake_at(&self, path: &str, what: &dyn Display) -> anyhow::Error {
        let (what, line) = (excerpt(&what.to_string(), 300), self.node.start.line());
        let colon = if path.is_empty() { "" } else { ": " };
        anyhow!("{path}{colon}{what} at line {line}{}", self.hint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_message(text: &str) -> String {
        let value = Tree::parse(text).and_then(|tree| tree.get("b").required::<String>());
        value.unwrap_err().to_string()
    }

    #[test]
    fn every_scalar_keeps_its_spelling_whatever_its_tag() {
        let text = "z: &z {a: 24.10, b: !!int 0x10, 7: -007}\nb: {<<: *z, c: 1e3, d: !!str null}";
        let tree = Tree::parse(text).unwrap();
        let value = |key| tree.get("b").get(key).required::<String>().unwrap();
        let values = ["a", "b", "7", "c", "d"].map(value);
        assert_eq!(values, ["24.10", "0x10", "-007", "1e3", "null"]);
        assert_eq!(tree.first_key(), Some("z"));
    }

    #[test]
    fn empty_documents_do_not_count() {
        assert!(Tree::parse("# nothing\n").unwrap().is_missing());
        assert!(Tree::parse("---\n7\n---\n").unwrap().is("7").unwrap());
        assert!(Tree::parse("7\n---\n8\n").is_err());
    }

    #[test]
    fn brackets_in_comments_and_strings_are_not_nesting() {
        let text = "# range [0, 5)\n".repeat(99) + &format!("'{}'", "{".repeat(99));
        assert!(Tree::parse(&text).unwrap().is(&"{".repeat(99)).unwrap());
    }

    #[test]
    fn json_is_read_with_all_its_escapes_and_may_be_indented_with_tabs() {
        let text = "{\n\t\"a\":\t\"\\/\\u00e9\\ud83d\\ude00\",\n\t\"b\":[\n\t\tnull,\"null\"]\n}";
        let tree = Tree::parse(text).unwrap();
        let items = tree.get("b").items().unwrap();
        assert_eq!(tree.get("a").verbatim().unwrap(), "/\u{e9}\u{1f600}");
        assert!(items[0].is_missing() && items[1].is("null").unwrap());
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_how_to_fix_it() {
        for (text, expected) in [
            ("a: 1\nb: !edge", "b: unknown YAML tag !edge"),
            ("b: 1\nb: 2", "b: duplicate key"),
            ("b:\n\tc: 1", "indent with spaces"),
            ("b:\n\t- c", "indent with spaces"),
            ("a: 1\nb: [}", "column 4"),
            ("a: 1\n<<: 5", "`<<` may appear only once"),
            ("a: 1\nb:\u{a0}2", "no-break space"),
        ] {
            let message = error_message(text);
            let is_named = message.contains(expected) && message.contains("at line 2");
            assert!(is_named, "{text}: {message}");
        }
        assert_eq!(
            error_message("b: &b [*b]"),
            "an alias is used inside its own anchor"
        );
    }
}
