//! Building a tree from the YAML parser's events, within limits that bound time and memory.
//!
//! Every scalar stays text, and the field that reads it decides what it means. As a number, the
//! version 24.10 would become 24.1.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use granit_parser::{Event, Marker, Parser, ScalarStyle, ScanError, StrInput};

use super::{MAX_DOCUMENT, MAX_VALUES, excerpt};

const MAX_DEPTH: usize = 12;
const PAST_A_LIMIT: &str = "it is past a limit: 12 levels, 65,000 values, or 4 MiB of text";

#[derive(Clone, Default)]
pub struct Node {
    /// Where the value begins or, in a mapping, where its key does.
    pub start: Marker,
    pub content: Rc<Content>,
}

#[derive(Default)]
pub enum Content {
    #[default]
    Null,
    Text(String),
    List(Vec<Node>),
    Mapping(Entries),
    /// This value is a mistake, for the given reason. It stops only those who read it.
    Unusable(String),
}

pub type Entries = BTreeMap<String, Node>;

impl Node {
    pub fn new(start: Marker, content: Content) -> Self {
        let content = Rc::new(content);
        Self { start, content }
    }
}

pub struct Loader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    /// An alias counts towards the limits as all that it stands for.
    values: usize,
    bytes: usize,
    /// Each anchor's node, with the number of values and bytes in it.
    anchors: HashMap<usize, (Node, usize, usize)>,
    /// The top-level keys that had been read whole when a mistake ended the parsing.
    pub before_mistake: Entries,
}

impl<'a> Loader<'a> {
    pub fn new(text: &'a str) -> Self {
        let text = text.trim_start_matches('\u{feff}');
        let options = granit_parser::options! { emit_comments: false };
        Self {
            text,
            parser: Parser::new_from_str_with_options(text, options),
            values: 0,
            bytes: 0,
            anchors: HashMap::new(),
            before_mistake: Entries::new(),
        }
    }

    /// Returns the next document that is not empty.
    pub fn next_document(&mut self) -> Result<Option<Node>> {
        while let Some((event, _)) = self.next_event()? {
            if let Event::DocumentStart(..) = event
                && let Some(root) = self.next_node(0)?
                && !matches!(*root.content, Content::Null)
            {
                return Ok(Some(root));
            }
        }
        Ok(None)
    }

    fn next_event(&mut self) -> Result<Option<(Event<'a>, Marker)>> {
        let event = self.parser.next().transpose();
        let event = event.map_err(|error| explain(&error, self.text))?;
        Ok(event.map(|(event, span)| (event, span.start)))
    }

    /// Returns `None` at the end of a list or a mapping.
    fn next_node(&mut self, depth: usize) -> Result<Option<Node>> {
        let (event, start) = self.next_event()?.context("it ends too early")?;
        let (values_before, bytes_before) = (self.values, self.bytes);
        let content = match &event {
            Event::Scalar(text, style, _, tag) => {
                self.count(1, text.len())?;
                let is_tagged = |name| {
                    tag.as_ref()
                        .is_some_and(|it| it.core_suffix() == Some(name))
                };
                let is_bare = *style == ScalarStyle::Plain && !is_tagged("str");
                let is_null = ["", "~", "null", "Null", "NULL"].contains(&&**text);
                match is_bare && is_null || is_tagged("null") {
                    true => Content::Null,
                    false => Content::Text(text.to_string()),
                }
            }
            Event::SequenceStart(..) => self.list(depth + 1)?,
            Event::MappingStart(..) => self.mapping(depth + 1)?,
            Event::Alias(id) => {
                let anchor = self.anchors.get(id).cloned();
                let (node, values, bytes) = anchor.context("an alias stands inside its anchor")?;
                self.count(values, bytes)?;
                return Ok(Some(Node { start, ..node }));
            }
            _ => return Ok(None),
        };
        // `!secret name` is for another program to fill in, and `!edge` would be no value at all.
        let foreign_tag = event.tag().filter(|tag| tag.handle() == "!");
        let content = foreign_tag.map_or(content, |tag| {
            let name = excerpt(tag.suffix(), 60);
            Content::Unusable(format!(
                "unknown YAML tag !{name} (as text, it needs quotes)"
            ))
        });
        let node = Node::new(start, content);
        if let Some(id) = event.anchor_id() {
            let (values, bytes) = (self.values - values_before, self.bytes - bytes_before);
            self.anchors.insert(id, (node.clone(), values, bytes));
        }
        Ok(Some(node))
    }

    fn count(&mut self, values: usize, bytes: usize) -> Result<()> {
        (self.values, self.bytes) = (self.values + values, self.bytes + bytes);
        let is_within = self.values <= MAX_VALUES && self.bytes as u64 <= MAX_DOCUMENT;
        ensure!(is_within, PAST_A_LIMIT);
        Ok(())
    }

    fn list(&mut self, depth: usize) -> Result<Content> {
        ensure!(depth <= MAX_DEPTH, PAST_A_LIMIT);
        self.count(1, 0)?;
        let items = std::iter::from_fn(|| self.next_node(depth).transpose());
        items.collect::<Result<_>>().map(Content::List)
    }

    fn mapping(&mut self, depth: usize) -> Result<Content> {
        ensure!(depth <= MAX_DEPTH, PAST_A_LIMIT);
        self.count(1, 0)?;
        let mut entries = Entries::new();
        if let Err(error) = self.read_entries(&mut entries, depth) {
            if depth == 1 {
                self.before_mistake = entries;
            }
            return Err(error);
        }
        if let Some(others) = entries.remove("<<") {
            match &*others.content {
                Content::List(all) => all.iter().try_for_each(|it| merge(it, &mut entries))?,
                _ => merge(&others, &mut entries)?,
            }
        }
        Ok(Content::Mapping(entries))
    }

    fn read_entries(&mut self, entries: &mut Entries, depth: usize) -> Result<()> {
        let unusable = |why: &str| Rc::new(Content::Unusable(why.into()));
        while let Some(key) = self.next_node(depth)? {
            let value = self.next_node(depth)?.unwrap_or_default().content;
            let (name, content) = match &*key.content {
                Content::Text(name) if entries.contains_key(name) => {
                    (&**name, unusable("duplicate key; write it only once"))
                }
                Content::Text(name) => (&**name, value),
                // A template's `{{ name }}` makes such a key.
                _ => ("?", unusable("expected text as a key")),
            };
            entries.insert(name.into(), Node { content, ..key });
        }
        Ok(())
    }
}

/// Adds the keys of `other` that are missing, as the merge key `<<` asks.
fn merge(other: &Node, entries: &mut Entries) -> Result<()> {
    let Content::Mapping(more) = &*other.content else {
        let line = other.start.line();
        bail!("`<<` may stand once, before a mapping or a list of them, at line {line}");
    };
    for (name, value) in more {
        entries.entry(name.clone()).or_insert_with(|| value.clone());
    }
    Ok(())
}

/// Names the place of a mistake in the syntax. It quotes no line, since one may hold a token.
fn explain(error: &ScanError, text: &str) -> anyhow::Error {
    let (line, column) = (error.marker().line(), error.marker().col() + 1);
    let what = excerpt(&error.info(), 200);
    let is_indented_with_tab = |line: &str| line.trim_start_matches(' ').starts_with('\t');
    let is_json = text.trim_start().starts_with('{');
    let hint = match !is_json && text.lines().any(is_indented_with_tab) {
        true => "; indent with spaces, since YAML allows no tabs there",
        false => hint_at_pasted_spaces(text),
    };
    anyhow!("{what} at line {line}, column {column}{hint}")
}

pub fn hint_at_pasted_spaces(text: &str) -> &'static str {
    match text.contains('\u{a0}') {
        true => " (it holds a no-break space, as pasted text often does)",
        false => "",
    }
}
