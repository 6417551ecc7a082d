//! Edits a YAML document, and keeps its comments and the keys that slotup does not know.
//!
//! The document is written back in block style, with its aliases expanded.

use std::collections::{BTreeMap, HashMap};
use std::iter::Peekable;
use std::{fmt, mem, vec};

use anyhow::{Context, Result, bail, ensure};
use granit_parser::{Event, Parser, ScalarStyle};
use serde_json::json;

use crate::text;

/// A value of the document, with the comments that belong to it.
#[derive(Clone, Default)]
pub struct Node {
    /// The comments on the lines before the value.
    above: Vec<String>,
    value: Value,
    /// The comment after the value, on the same line.
    beside: Option<String>,
}

#[derive(Clone, Default)]
enum Value {
    #[default]
    Null,
    /// The scalar as it is written, with any quotes.
    Scalar(String),
    List(Vec<Node>),
    /// Each key without its quotes, and its value.
    Mapping(Vec<(String, Node)>),
}

/// A whole document.
pub struct Document {
    pub root: Node,
    /// The comments after the last value.
    last_comments: Vec<String>,
}

impl Document {
    /// Parses a text that [`text::Tree`] has accepted, and which is therefore within the limits.
    pub fn parse(text: &str) -> Result<Self> {
        let (mut events, mut comments) = (Vec::new(), BTreeMap::new());
        for parsed in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
            match parsed? {
                (Event::Comment(text, _), span) => {
                    _ = comments.insert(span.start.line(), text.into())
                }
                (Event::StreamStart | Event::DocumentStart(..), _) => {}
                (event, span) => events.push((event, span.start.line())),
            }
        }
        let mut reader = Reader {
            events: events.into_iter().peekable(),
            comments,
            anchors: HashMap::new(),
        };
        Ok(Self {
            root: reader.node()?,
            last_comments: reader.comments.into_values().collect(),
        })
    }
}

impl Node {
    /// Parses a value that slotup itself has formatted.
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Document::parse(text)?.root)
    }

    /// Returns the value of `key`. If there is no such key, it is added before the key `images`, or
    /// else at the end.
    fn value_of(&mut self, key: &str) -> Result<&mut Self> {
        let Value::Mapping(entries) = &mut self.value else {
            bail!("it has a value where keys are expected");
        };
        let place_of = |key: &str| entries.iter().position(|(its, _)| its == key);
        if let Some(place) = place_of(key) {
            return Ok(&mut entries[place].1);
        }
        let place = place_of("images").unwrap_or(entries.len());
        entries.insert(place, (key.into(), Self::default()));
        Ok(&mut entries[place].1)
    }

    /// Sets each key of the mapping `keys`, which is YAML text, and keeps the comments of those keys.
    pub fn set(&mut self, keys: &str) -> Result<()> {
        if let Value::Mapping(entries) = Self::parse(keys)?.value {
            for (key, new) in entries {
                self.value_of(&key)?.value = new.value;
            }
        }
        Ok(())
    }

    /// Returns the items of the list at `key`, which is added if it is missing.
    pub fn list(&mut self, key: &str) -> Result<&mut Vec<Self>> {
        let is_merged =
            matches!(&self.value, Value::Mapping(all) if all.iter().any(|it| it.0 == "<<"));
        ensure!(!is_merged, "slotup cannot edit `{key}` beside a `<<` key");
        let value = &mut self.value_of(key)?.value;
        if let Value::Null = value {
            *value = Value::List(Vec::new());
        }
        match value {
            Value::List(items) => Ok(items),
            _ => bail!("`{key}` is not a list"),
        }
    }

    /// Writes the value after `lead`, which is its key or its dash with all that comes before that
    /// on its line. The value's own lines start at the column `indent`.
    fn write(&self, f: &mut fmt::Formatter, lead: &str, indent: usize) -> fmt::Result {
        let children: Vec<(String, &Self)> = match &self.value {
            Value::List(items) => items.iter().map(|item| ("-".into(), item)).collect(),
            Value::Mapping(all) => all.iter().map(|(key, it)| (as_key(key), it)).collect(),
            Value::Null | Value::Scalar(_) => Vec::new(),
        };
        let beside = self.beside.as_ref().map(|it| format!(" #{it}"));
        let beside = beside.unwrap_or_default();
        match (&self.value, children.first()) {
            (Value::Null, _) => return writeln!(f, "{lead}{beside}"),
            (Value::Scalar(text), _) => return writeln!(f, "{lead} {text}{beside}"),
            (Value::List(_), None) => return writeln!(f, "{lead} []{beside}"),
            (Value::Mapping(_), None) => return writeln!(f, "{lead} {{}}{beside}"),
            _ => {}
        }
        // The first key of an item shares the line of the item's dash.
        let mut start = format!("{lead} ");
        if !lead.ends_with('-') || !children[0].1.above.is_empty() || !beside.is_empty() {
            start = " ".repeat(indent);
            if !lead.is_empty() {
                writeln!(f, "{lead}{beside}")?;
            }
        }
        for (key, child) in children {
            write_comments(f, &child.above, indent)?;
            let start = mem::replace(&mut start, " ".repeat(indent));
            child.write(f, &(start + &key), indent + 2)?;
        }
        Ok(())
    }
}

impl fmt::Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_comments(f, &self.root.above, 0)?;
        self.root.write(f, "", 0)?;
        write_comments(f, &self.last_comments, 0)
    }
}

fn write_comments(f: &mut fmt::Formatter, comments: &[String], indent: usize) -> fmt::Result {
    let mut comments = comments.iter();
    comments.try_for_each(|comment| writeln!(f, "{:indent$}#{comment}", ""))
}

/// Returns a key with its colon. It is quoted unless it is one word.
fn as_key(key: &str) -> String {
    match key == "<<" || !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric()) {
        true => format!("{key}:"),
        false => format!("{}:", text::json(&json!(key))),
    }
}

/// Builds the nodes from the parser's events, and gives each comment to a node.
struct Reader<'a> {
    /// The events that have yet to be read, each with its line.
    events: Peekable<vec::IntoIter<(Event<'a>, usize)>>,
    /// The comments that no node has taken yet, by their lines.
    comments: BTreeMap<usize, String>,
    anchors: HashMap<usize, Value>,
}

impl Reader<'_> {
    /// Takes the comments on the lines before the next event.
    fn comments_above(&mut self) -> Vec<String> {
        let line = self.events.peek().map_or(0, |(_, line)| *line);
        let later = self.comments.split_off(&line);
        let above = mem::replace(&mut self.comments, later);
        above.into_values().collect()
    }

    /// Takes the end of a list or a mapping, and returns whether that was next.
    fn take_end(&mut self) -> bool {
        let is_end = |(event, _): &_| matches!(event, Event::SequenceEnd | Event::MappingEnd);
        self.events.next_if(is_end).is_some()
    }

    /// Reads the next value, with the comments before it.
    fn node(&mut self) -> Result<Node> {
        let above = self.comments_above();
        Ok(Node {
            above,
            ..self.value()?
        })
    }

    fn value(&mut self) -> Result<Node> {
        let (event, line) = self.events.next().context("it ends too early")?;
        let tag = event.tag().map(|tag| tag.core_suffix());
        ensure!(
            tag != Some(None),
            "slotup cannot keep the YAML tag at line {line}"
        );
        let value = match &event {
            Event::Scalar(text, ScalarStyle::Plain, ..)
                if tag.flatten() != Some("str") && !text.contains('\n') =>
            {
                match &**text {
                    "" | "~" | "null" | "Null" | "NULL" => Value::Null,
                    text => Value::Scalar(text.into()),
                }
            }
            Event::Scalar(text, ..) => Value::Scalar(text::json(&json!(text))),
            Event::SequenceStart(..) => {
                let mut items = Vec::new();
                while !self.take_end() {
                    items.push(self.node()?);
                }
                Value::List(items)
            }
            Event::MappingStart(..) => {
                let mut entries = Vec::new();
                while !self.take_end() {
                    let above = self.comments_above();
                    let Some((Event::Scalar(key, ..), _)) = self.events.next() else {
                        bail!("a key in the mapping at line {line} is not text");
                    };
                    entries.push((
                        key.into(),
                        Node {
                            above,
                            ..self.value()?
                        },
                    ));
                }
                Value::Mapping(entries)
            }
            Event::Alias(id) => self.anchors.get(id).cloned().unwrap_or_default(),
            _ => bail!("it has no value at line {line}"),
        };
        if let Some(id) = event.anchor_id() {
            self.anchors.insert(id, value.clone());
        }
        // The comment on the first line of a list or a mapping with items has gone to an item.
        Ok(Node {
            above: Vec::new(),
            beside: self.comments.remove(&line),
            value,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_the_comments_and_the_unknown_keys() {
        let before = "\
# Our releases.
blocked: [v1.0.1]  # It hangs.
x-owner: {team: 'os', \"7\": \"7\", n: 7, none: }
images:
# The first.
- version: \"1.10\"
  # Why this URL.
  url: a
# The end.
";
        let after = "\
# Our releases.
blocked:
  - v1.0.1 # It hangs.
  - v1.0.2
\"x-owner\":
  team: \"os\"
  7: \"7\"
  n: 7
  none:
stable: v2
images:
  # The first.
  - version: \"1.10\"
    # Why this URL.
    url: b
# The end.
";
        let mut document = Document::parse(before).unwrap();
        let root = &mut document.root;
        root.list("blocked")
            .unwrap()
            .push(Node::parse("v1.0.2").unwrap());
        root.set("stable: v2").unwrap();
        root.list("images").unwrap()[0].set("url: b").unwrap();
        assert_eq!(document.to_string(), after);
        assert_eq!(Document::parse(after).unwrap().to_string(), after);
    }

    #[test]
    fn the_comment_after_an_empty_list_stays_with_its_key() {
        let mut document = Document::parse("blocked: [] # Bad ones.\nimages: []\n").unwrap();
        let blocked = document.root.list("blocked").unwrap();
        blocked.push(Node::parse("v1").unwrap());
        assert_eq!(
            document.to_string(),
            "blocked: # Bad ones.\n  - v1\nimages: []\n"
        );
    }

    #[test]
    fn any_style_of_yaml_or_json_keeps_its_meaning() {
        for text in [
            r#"{"a": [[1, 2], [], {}, {"b c": null}], "d": "x: #y\n\u0085"}"#,
            "a: &x {b: 1}\nc: [*x, {<<: *x, d: !!str 2}]",
            "---\na: |\n  one\n  two\nb: one\n\n  two\nc: one\n  two-\n...\n",
            "a:\n  - # before\n    b: 1\n  - - c\n    - [] # empty\n  -\n  - -1\nd-: [e]",
        ] {
            let written = Document::parse(text).unwrap().to_string();
            let [before, after] = [text, &written].map(serde_norway::from_str::<serde_json::Value>);
            assert_eq!(before.unwrap(), after.unwrap(), "{written}");
        }
    }
}
