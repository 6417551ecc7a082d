//! Where each key and value of a YAML document stands.

use std::mem::replace;

use serde_saphyr::granit_parser::{Event, Parser};

pub(super) struct Place {
    /// Such as `images[0].checksum`. A key has the path of its mapping.
    pub path: String,
    pub line: usize,
    pub column: usize,
    /// Why it has no value that slotup could use.
    pub flaw: Option<String>,
}

/// What an open collection holds next.
enum Next {
    Item(usize),
    Key,
    ValueOf(String),
}

/// In their order in the text.
pub(super) fn places(text: &str) -> impl Iterator<Item = Place> {
    let mut open: Vec<(String, Next)> = Vec::new();
    let events = Parser::new_from_str(text).map_while(Result::ok);
    let events = events.filter(|(event, _)| !matches!(event, Event::Comment(..)));
    events.filter_map(move |(event, span)| {
        if matches!(event, Event::SequenceEnd | Event::MappingEnd) {
            open.pop();
            return None;
        }
        let path = open.last_mut().map(|(path, next)| next.take(path, &event));
        let path = path.unwrap_or_default();
        match event {
            Event::SequenceStart(..) => open.push((path.clone(), Next::Item(0))),
            Event::MappingStart(..) => open.push((path.clone(), Next::Key)),
            _ => {}
        }
        Some(Place {
            path: path.trim_start_matches('.').into(),
            line: span.start.line(),
            column: span.start.col() + 1,
            flaw: flaw(&event),
        })
    })
}

impl Next {
    /// The path of the node that `event` begins, in the collection at `path`.
    fn take(&mut self, path: &str, event: &Event) -> String {
        match replace(self, Self::Key) {
            Self::Item(index) => {
                *self = Self::Item(index + 1);
                format!("{path}[{index}]")
            }
            Self::Key => {
                *self = Self::ValueOf(match event {
                    // Each path below it holds a copy.
                    Event::Scalar(name, ..) => super::excerpt(name, 64),
                    _ => "?".into(),
                });
                path.into()
            }
            Self::ValueOf(key) => format!("{path}.{key}"),
        }
    }
}

/// `!secret name` is for another program to fill in, and `!edge` would be no value at all.
fn flaw(event: &Event) -> Option<String> {
    let tag = event.tag().filter(|tag| tag.handle() == "!")?;
    let name = super::excerpt(tag.suffix(), 60);
    Some(format!(
        "unknown YAML tag !{name} (as text, it needs quotes)"
    ))
}
