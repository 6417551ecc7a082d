//! YAML and JSON as people type them, within limits that bound time and memory.

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser};
use serde_saphyr::{Error, UserMessageFormatter};

use super::places::places;
use super::untyped::Untyped;

/// Parses one YAML or JSON document; `None` if there are only comments.
pub fn yaml<T: DeserializeOwned>(text: &str) -> Result<Option<T>> {
    only_document(&flawless(text)?)
}

/// Whatever the one document holds; null if there are only comments.
pub fn yaml_value(text: &str) -> Result<Value> {
    Ok(yaml::<Untyped>(text)?.unwrap_or_default().0)
}

pub fn yaml_documents(text: &str) -> Result<Vec<Value>> {
    let documents = documents::<Untyped>(&flawless(text)?)?;
    Ok(documents.into_iter().map(|it| it.0).collect())
}

fn flawless(text: &str) -> Result<String> {
    let text = checked(text)?;
    if let Some((line, flaw)) = places(&text).find_map(|it| Some((it.line, it.flaw?))) {
        bail!("{flaw} at line {line}");
    }
    Ok(text)
}

/// Of a text that has been `checked`.
pub(super) fn only_document<T: DeserializeOwned>(text: &str) -> Result<Option<T>> {
    let mut documents = documents(text)?;
    ensure!(documents.len() < 2, "it holds more than one document");
    Ok(documents.pop())
}

fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    parse(text).map_err(|error| explain(text, &error, keys_to(text, &error)))
}

/// The text as it is to be parsed, once all of its syntax and its limits are checked.
pub(super) fn checked(text: &str) -> Result<String> {
    let mut text = without_type_tags(text.trim_start_matches('\u{feff}'));
    let mut checked = parse::<Untyped>(&text).map(drop);
    if checked.is_err() && text.contains('\t') {
        text = without_tabs(&text)?;
        checked = parse::<Untyped>(&text).map(drop);
    }
    checked.map_err(|error| explain(&text, &error, None))?;
    Ok(text)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        // An alias counts as what it stands for. Each anchor keeps a copy of all that
        // is inside it, so memory can grow as the depth times the other two limits.
        budget: serde_saphyr::budget! {
            max_depth: 12,
            max_events: super::MAX_VALUES,
            max_total_scalar_bytes: 4 << 20,
            enforce_alias_anchor_ratio: false,
        },
        emit_comments: false,
        strict_booleans: true,
        // A digest such as 12e999 looks like a number that is too large.
        reject_non_finite_typeless_float: false,
        // The lines round a mistake may hold a token.
        with_snippet: false,
    };
    serde_saphyr::from_multiple_with_options(text, options)
}

fn explain(text: &str, error: &Error, keys: Option<String>) -> anyhow::Error {
    let mut message = super::excerpt(&error.render_with_formatter(&UserMessageFormatter), 300);
    if message.contains(" breached: ") {
        message = "it is past a limit: 12 levels, 65,000 values, or 4 MiB of text".into();
    }
    if keys.is_some() {
        // The syntax is checked by then.
        message = message.replace("unexpected end of file", "expected text as a key");
    }
    if let Some(keys) = keys.filter(|keys| !keys.is_empty()) {
        message = format!("{keys}: {message}");
    }
    if text.contains('\u{a0}') {
        message += " (it holds a no-break space, as pasted text often does)";
    }
    anyhow!(message)
}

/// The way to a mistake, such as `images[0].checksum`. serde_path_to_error would
/// give the same, but adds over 100 KiB to the binary.
fn keys_to(text: &str, error: &Error) -> Option<String> {
    let place = error
        .location()
        .map(|at| (at.line() as usize, at.column() as usize))?;
    places(text).find_map(|it| ((it.line, it.column) >= place).then_some(it.path))
}

/// The field decides what a value is. serde_saphyr would refuse a tag such as `!!int`
/// wherever it does not know the field's type, even under a key that is ignored.
/// `!!str` and `!!null` stay, since they tell the text "null" from no value.
fn without_type_tags(text: &str) -> String {
    let (mut kept, mut from) = (String::new(), 0);
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        if let Event::Scalar(value, .., Some(tag)) = event
            && let Some(name) = tag.suffix_in_namespace("tag:yaml.org,2002:")
            && !matches!(&*name, "str" | "null")
            && let Some(start) = span.tag_start.and_then(|at| at.byte_offset())
        {
            kept += &text[from..start];
            let after = match &text[start..] {
                // It merges only by the bare key.
                _ if name == "merge" && value == "<<" => {
                    kept += "<<";
                    &text[span.end.byte_offset().unwrap_or(start)..]
                }
                long if long.starts_with("!<") => long.split_once('>').unwrap_or_default().1,
                short => short.trim_start_matches(|c| !" \t\r\n,]}".contains(c)),
            };
            from = text.len() - after.trim_start_matches([' ', '\t']).len();
        }
    }
    kept + &text[from..]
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
        without_type_tags(&lines.collect::<String>())
    });
    let mut readings = expanded
        .iter()
        .filter_map(|text| Some((text, parse::<Untyped>(text).ok()?)));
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn empty_documents_do_not_count() {
        assert_eq!(yaml::<u8>("# nothing\n").unwrap(), None);
        assert_eq!(yaml::<u8>("---\n7\n---\n").unwrap(), Some(7));
        assert!(yaml::<u8>("7\n---\n8\n").is_err());
    }

    #[test]
    fn brackets_in_comments_and_strings_are_not_nesting() {
        let text = "# range [0, 5)\n".repeat(99) + &format!("- '{}'", "{".repeat(99));
        assert_eq!(yaml(&text).unwrap(), Some(json!(["{".repeat(99)])));
    }

    #[test]
    fn json_is_read_with_all_its_escapes() {
        let text = r#"{"a":"\/\u00e9\ud83d\ude00","b":[null,"null",1e3]}"#;
        assert_eq!(yaml::<Value>(text).unwrap(), text.parse().ok());
    }

    #[test]
    fn a_key_need_not_be_text() {
        let text = "~: 1\nb: {{ name }}\n!!merge '<<': {c: !!timestamp ''}";
        let expected = json!({"null": 1, "b": {"?": null}, "c": ""});
        assert_eq!(yaml_value(text).unwrap(), expected);

        #[derive(Debug, serde::Deserialize)]
        struct Fields {}
        let error = yaml::<Fields>("a: 1\n{{ b }}: 2").unwrap_err().to_string();
        assert!(
            error.starts_with("expected text as a key at line 2"),
            "{error}"
        );
    }

    #[test]
    fn another_programs_tag_is_refused() {
        for text in ["a: 1\nb: !edge", "a:\n- !secret name", "a:\n- !not {b: c}"] {
            let error = yaml_value(text).unwrap_err().to_string();
            assert!(error.starts_with("unknown YAML tag !"), "{error}");
            assert!(error.ends_with("at line 2"), "{error}");
        }
    }

    #[test]
    fn a_type_tag_changes_nothing() {
        let clean = json!({"\u{e9}": [5, 1.5, true], "b": {"7": "2026-01-02", "c": null, "d": 5}});
        for text in [
            "\u{e9}: [!!int 5, !!float 1.5, !!bool true]\nb: {!!int 7: !!timestamp 2026-01-02, c: !!int, d: !!python/long 5}",
            "\u{e9}:\n\t- !!int &a 5\n\t- !!float\n\t  1.5\n\t- !<tag:yaml.org,2002:bool> true\n\
             b: !!map\n\t!!int 7: !!binary 2026-01-02\n\tc: !!null ''\n\td: *a",
        ] {
            assert_eq!(yaml(text).unwrap(), Some(clean.clone()), "{text:?}");
        }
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
