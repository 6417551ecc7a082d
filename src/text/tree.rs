//! A YAML or JSON document that is read part by part, so that a mistake in one part can be
//! passed over. Every mistake is named with its keys and its line.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};

use super::excerpt;
use super::yaml::{Content, Entries, Loader, Node, hint_at_pasted_spaces};

/// The longest real value is a bundle of certificates in a kubeconfig.
const LONGEST_VALUE: usize = 1 << 20;

/// A document, or a part of one. The part may be missing.
#[derive(Clone, Default)]
pub struct Tree {
    node: Node,
    /// The keys that lead here, such as `images[0].checksum`.
    path: String,
    /// This ends the message of each mistake in the document.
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

    /// Returns the top-level keys of the first document that come before any mistake in its syntax.
    pub fn parse_up_to_mistake(text: &str) -> Self {
        let mut loader = Loader::new(text);
        let node = match loader.next_document() {
            Ok(root) => root.unwrap_or_default(),
            Err(_) => Node::new(Default::default(), Content::Mapping(loader.before_mistake)),
        };
        Self::default().child(String::new(), node)
    }

    pub fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        let node = match self.content() {
            Content::Mapping(entries) => entries.get(key).cloned(),
            // What cannot be read may have held the key.
            Content::Unusable(_) => return self.clone(),
            _ => None,
        };
        let path = format!("{}{dot}{}", self.path, excerpt(key, 64));
        self.child(path, node.unwrap_or_default())
    }

    /// Returns a mapping's keys in the order of the alphabet.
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

    /// Returns the key that stands first in the text.
    pub fn first_key(&self) -> Option<&str> {
        self.keys()
            .min_by_key(|key| self.get(key).node.start.index())
    }

    /// Returns the same mapping with only these of its keys.
    pub fn with_only(&self, keys: &[&str]) -> Self {
        let mut entries = Entries::new();
        for &key in keys {
            entries.insert(key.into(), self.get(key).node);
        }
        let content = Content::Mapping(entries);
        self.child(self.path.clone(), Node::new(self.node.start, content))
    }

    /// A list that is missing has no items.
    pub fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, node)| self.child(format!("{}[{index}]", self.path), node);
        match self.usable()? {
            Content::Null => Ok(Vec::new()),
            Content::List(items) => Ok(items.iter().cloned().enumerate().map(item).collect()),
            _ => Err(self.mistake("expected a list")),
        }
    }

    /// Fails unless this is a mapping, or is missing.
    pub fn mapping(self) -> Result<Self> {
        match self.usable()? {
            Content::Null | Content::Mapping(_) => Ok(self),
            _ => Err(self.mistake("expected keys and their values")),
        }
    }

    /// A key whose value is `null` is missing too.
    pub fn is_missing(&self) -> bool {
        matches!(self.content(), Content::Null)
    }

    pub fn present(self) -> Result<Self> {
        match self.usable()? {
            Content::Null => Err(self.missing()),
            _ => Ok(self),
        }
    }

    /// Returns `None` also for an empty text.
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

    /// Returns the text as it was written, which is empty if it is missing.
    pub fn verbatim(&self) -> Result<&str> {
        match self.usable()? {
            Content::Null => Ok(""),
            Content::Text(text) => Ok(text),
            _ => Err(self.mistake("expected text")),
        }
    }

    /// Whether this is the given text.
    pub fn is(&self, text: &str) -> Result<bool> {
        Ok(self.verbatim()? == text)
    }

    /// A flag that is missing is false.
    pub fn flag(&self) -> Result<bool> {
        match self.verbatim()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" | "" => Ok(false),
            _ => Err(self.mistake("expected true or false")),
        }
    }

    pub fn mistake(&self, what: impl Display) -> anyhow::Error {
        self.mistake_at(&self.path, &what)
    }

    /// Names a mistake that is about this part's key, and so lies in the mapping round it.
    pub(super) fn mistake_in_key(&self, mapping: &Self, what: impl Display) -> anyhow::Error {
        self.mistake_at(&mapping.path, &what)
    }

    pub(super) fn usable(&self) -> Result<&Content> {
        match self.content() {
            Content::Unusable(why) => Err(self.mistake(why)),
            content => Ok(content),
        }
    }

    fn content(&self) -> &Content {
        &self.node.content
    }

    /// A part that is missing has the place of the mapping that lacks it.
    fn child(&self, path: String, mut node: Node) -> Self {
        if node.start.line() == 0 {
            node.start = self.node.start;
        }
        let hint = self.hint;
        Self { node, path, hint }
    }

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

    fn complaint(text: &str) -> String {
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
    fn a_mistake_is_named_with_its_line_and_its_cure() {
        for (text, expected) in [
            ("a: 1\nb: !edge", "b: unknown YAML tag !edge"),
            ("b: 1\nb: 2", "b: duplicate key"),
            ("b:\n\tc: 1", "indent with spaces"),
            ("b:\n\t- c", "indent with spaces"),
            ("a: 1\nb: [}", "column 4"),
            ("a: 1\n<<: 5", "`<<` may stand once"),
            ("a: 1\nb:\u{a0}2", "no-break space"),
        ] {
            let complaint = complaint(text);
            let is_named = complaint.contains(expected) && complaint.contains("at line 2");
            assert!(is_named, "{text}: {complaint}");
        }
        assert_eq!(complaint("b: &b [*b]"), "an alias stands inside its anchor");
    }
}
