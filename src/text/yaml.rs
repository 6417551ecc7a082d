//! Builds a tree from the YAML parser's events, within limits that bound time and memory.
//!
//! Every scalar stays text, and the field that reads it decides what it means. If it were read as a
//! number, the version 24.10 would become 24.1.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use granit_parser::{Event, Marker, Parser, ScalarStyle, ScanError, StrInput};

use super::{MAX_DOCUMENT, MAX_VALUES, excerpt};

const MAX_DEPTH: usize = 12;
const PAST_A_LIMIT: &str = "it is past a limit: 12 levels, 65,000 values, or 4 MiB of text";

/// One value in a document, with its position in the text.
#[derive(Clone, Default)]
pub struct YamlNode {
    /// Where the value begins. For a value in a mapping, this is where its key begins.
    pub start: Marker,
    pub content: Rc<Content>,
}

/// What a [`YamlNode`] holds.
#[derive(Default)]
pub enum Content {
    #[default]
    Null,
    Text(String),
    List(Vec<YamlNode>),
    Mapping(YamlMapping),
    /// A value that cannot be used, with a message that says why. It causes an error only when it
    /// is read.
    Unusable(String),
}

/// The values of a mapping, by key.
pub type YamlMapping = BTreeMap<String, YamlNode>;

impl YamlNode {
    pub fn new(start: Marker, content: Content) -> Self {
        let content = Rc::new(content);
        Self { start, content }
    }
}

/// The state of parsing one text, which may hold several documents.
pub struct Loader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    /// How many values have been read so far. An alias counts as all the values that it stands for.
    values: usize,
    /// How many bytes of scalars have been read so far. An alias counts as all the bytes that it
    /// stands for.
    bytes: usize,
    /// Each anchor's node, with the number of values and bytes in it.
    anchors: HashMap<usize, (YamlNode, usize, usize)>,
    /// The top-level entries that had been read completely when a mistake ended the parsing.
    pub before_mistake: YamlMapping,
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
            before_mistake: YamlMapping::new(),
        }
    }

    /// Returns the next document that is not empty.
    pub fn next_document(&mut self) -> Result<Option<YamlNode>> {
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
        let event = event.map_err(|error| syntax_error(&error, self.text))?;
        Ok(event.map(|(event, span)| (event, span.start)))
    }

    /// Reads the next value with all that it contains. Returns `None` at the end of a list or a
    /// mapping.
    fn next_node(&mut self, depth: usize) -> Result<Option<YamlNode>> {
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
                let (node, values, bytes) =
                    anchor.context("an alias is used inside its own anchor")?;
                self.count(values, bytes)?;
                return Ok(Some(YamlNode { start, ..node }));
            }
            _ => return Ok(None),
        };
        // A local tag makes the value unusable. `!secret name` is for another program to fill in,
        // and an unquoted `!edge` would be read as a tag with no value at all.
        let foreign_tag = event.tag().filter(|tag| tag.handle() == "!");
        let content = foreign_tag.map_or(content, |tag| {
            let name = excerpt(tag.suffix(), 60);
            Content::Unusable(format!(
                "unknown YAML tag !{name} (as text, it needs quotes)"
            ))
        });
        let node = YamlNode::new(start, content);
        if let Some(id) = event.anchor_id() {
            let (values, bytes) = (self.values - values_before, self.bytes - bytes_before);
            self.anchors.insert(id, (node.clone(), values, bytes));
        }
        Ok(Some(node))
    }

    /// Adds to the totals of values and bytes, and fails if either is past its limit.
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
        let mut entries = YamlMapping::new();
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

    fn read_entries(&mut self, entries: &mut YamlMapping, depth: usize) -> Result<()> {
        let unusable = |why: &str| Rc::new(Content::Unusable(why.into()));
        while let Some(key) = self.next_node(depth)? {
            let value = self.next_node(depth)?.unwrap_or_default().content;
            let (name, content) = match &*key.content {
                Content::Text(name) if entries.contains_key(name) => {
                    (&**name, unusable("duplicate key; write it only once"))
                }
                Content::Text(name) => (&**name, value),
                // A key that is not text usually comes from a template's unexpanded `{{ name }}`.
                _ => ("?", unusable("expected text as a key")),
            };
            entries.insert(name.into(), YamlNode { content, ..key });
        }
        Ok(())
    }
}

/// Adds the keys of `other` that are missing, as the merge key `<<` asks.
fn merge(other: &YamlNode, entries: &mut YamlMapping) -> Result<()> {
    let Content::Mapping(more) = &*other.content else {
        let line = other.start.line();
        bail!(
            "`<<` may appear only once, and needs a mapping or a list of mappings, at line {line}"
        );
    };
    for (name, value) in more {
        entries.entry(name.clone()).or_insert_with(|| value.clone());
    }
    Ok(())
}

/// Returns an error that gives the line and the column of a syntax error. It does not quote the
/// line, because a line may hold a token.
fn syntax_error(error: &ScanError, text: &str) -> anyhow::Error {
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

/// Returns a hint to append to error messages if `text` holds a no-break space, and otherwise the
/// empty text.
pub fn hint_at_pasted_spaces(text: &str) -> &'static str {
    match text.contains('\u{a0}') {
        true => " (it holds a no-break space, as pasted text often does)",
        false => "",
    }
}
