//! Kubernetes label selectors.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::text::or_default;

/// The labels of a Kubernetes object, by key.
pub type Labels = BTreeMap<String, String>;

/// A Kubernetes label selector. An empty selector selects everything, so a misspelt key is an error
/// and is not ignored.
#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    #[serde(deserialize_with = "labels")]
    match_labels: Labels,
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Expression>,
}

/// One item of a selector's `matchExpressions`.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
struct Expression {
    key: String,
    operator: Operator,
    #[serde(default, deserialize_with = "or_default")]
    values: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// Deserializes `matchLabels`, and reads a null value as the empty text. A node role's label has an
/// empty value, and people often write it with nothing after the colon.
fn labels<'de, D: Deserializer<'de>>(from: D) -> Result<Labels, D::Error> {
    let labels: BTreeMap<String, Option<String>> = or_default(from)?;
    let filled = |(key, value): (_, Option<_>)| (key, value.unwrap_or_default());
    Ok(labels.into_iter().map(filled).collect())
}

impl Selector {
    /// Returns a selector that also needs the label `key` to have this value.
    pub fn and_label(mut self, key: &str, value: String) -> Self {
        self.match_labels.insert(key.into(), value);
        self
    }

    /// Returns a selector that also needs the label `key`, with any value but this one.
    pub fn and_other_value(mut self, key: &str, value: String) -> Self {
        let terms = [
            (Operator::Exists, Vec::new()),
            (Operator::NotIn, vec![value]),
        ];
        self.match_expressions
            .extend(terms.map(|(operator, values)| Expression {
                key: key.into(),
                operator,
                values,
            }));
        self
    }

    /// Selects the objects that have the label `key`, with any value.
    pub fn of_key(key: String) -> Self {
        let (operator, values) = (Operator::Exists, Vec::new());
        Self {
            match_expressions: vec![Expression {
                key,
                operator,
                values,
            }],
            ..Self::default()
        }
    }

    /// Whether an object with these labels meets every term of the selector.
    pub fn matches(&self, labels: &Labels) -> bool {
        let holds = |expression: &Expression| {
            let value = labels.get(&expression.key);
            let listed = value.is_some_and(|value| expression.values.contains(value));
            match expression.operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        self.match_labels
            .iter()
            .all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }

    /// Returns a copy of this selector without the terms about the labels `keys`.
    pub fn without(&self, keys: &[&str]) -> Self {
        let mut rest = self.clone();
        rest.match_labels
            .retain(|key, _| !keys.contains(&key.as_str()));
        rest.match_expressions
            .retain(|term| !keys.contains(&term.key.as_str()));
        rest
    }

    /// Returns a key or a value that the selector requires and that no label can have, such as one
    /// with a space in it. Such a selector matches no object.
    pub fn impossible_text<'a>(&'a self) -> Option<&'a String> {
        let mut labels = self.match_labels.iter();
        let in_labels = labels.find_map(|(key, value)| match is_label_key(key) {
            true => Some(value).filter(|value| !is_label_value(value)),
            false => Some(key),
        });
        let in_term = |term: &'a Expression| match term.operator {
            Operator::NotIn | Operator::DoesNotExist => None,
            _ if !is_label_key(&term.key) => Some(&term.key),
            _ if term.values.iter().any(|value| is_label_value(value)) => None,
            _ => term.values.first(),
        };
        in_labels.or_else(|| self.match_expressions.iter().find_map(in_term))
    }

    /// Returns the selector in the syntax that `kubectl -l` takes, provided that it has no
    /// [`Self::impossible_text`]. Any other key or value that no label can have makes no
    /// difference. It is left out, because the apiserver would refuse the whole query.
    pub fn query(&self) -> String {
        let expressions = self.match_expressions.iter().filter_map(|term| {
            let values = term.values.iter().filter(|value| is_label_value(value));
            let values: Vec<_> = values.map(String::as_str).collect();
            let key = Some(&term.key).filter(|key| is_label_key(key))?;
            match term.operator {
                Operator::Exists => Some(key.clone()),
                Operator::DoesNotExist => Some(format!("!{key}")),
                _ if values.is_empty() => None,
                Operator::In => Some(format!("{key} in ({})", values.join(","))),
                Operator::NotIn => Some(format!("{key} notin ({})", values.join(","))),
            }
        });
        let labels = self
            .match_labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"));
        labels.chain(expressions).collect::<Vec<_>>().join(",")
    }
}

/// Whether Kubernetes allows `text` as the value of a label.
pub(super) fn is_label_value(text: &str) -> bool {
    let is_inner = |c: char| "-_.".contains(c);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || is_inner(c);
    text.len() < 64 && text.trim_matches(is_inner) == text && text.chars().all(is_allowed)
}

/// Whether Kubernetes allows `text` as the key of a label, which is a name or `DOMAIN/NAME`.
pub(super) fn is_label_key(text: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && is_label_value(name);
    let Some((domain, name)) = text.split_once('/') else {
        return is_name(text);
    };
    let is_foreign = |c: char| c == '_' || c.is_ascii_uppercase();
    is_name(name)
        && domain.len() < 254
        && domain.split('.').all(is_name)
        && !domain.contains(is_foreign)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_no_label_can_have_is_impossible_only_if_the_selector_requires_it() {
        let selector = |operator: &str, values: &[&str]| {
            let term = serde_json::json!({"key": "ring", "operator": operator, "values": values});
            Selector::deserialize(serde_json::json!({"matchExpressions": [term]})).unwrap()
        };
        assert_eq!(selector("In", &["a b"]).impossible_text().unwrap(), "a b");
        for (possible, query) in [
            (selector("In", &["a b", "c"]), "ring in (c)"),
            (selector("NotIn", &["a b"]), ""),
            (
                Selector::default().and_label("my.org/a_B", "".into()),
                "my.org/a_B=",
            ),
        ] {
            assert_eq!(
                (possible.impossible_text(), &*possible.query()),
                (None, query)
            );
        }
    }

    #[test]
    fn every_term_must_hold() {
        let labels = Labels::from([("zone".into(), "east".into()), ("spare".into(), "".into())]);
        let expression = |terms: &str| format!("matchExpressions: [{{{terms}}}]");
        for (text, expected) in [
            ("{}".to_owned(), true),
            ("matchLabels: {zone: east}".into(), true),
            ("matchLabels: {spare: }".into(), true),
            ("matchLabels: {zone: east, role: edge}".into(), false),
            (
                expression("key: zone, operator: In, values: [west, east]"),
                true,
            ),
            (expression("key: role, operator: In, values: [edge]"), false),
            (
                expression("key: zone, operator: NotIn, values: [east]"),
                false,
            ),
            (
                expression("key: role, operator: NotIn, values: [edge]"),
                true,
            ),
            (expression("key: zone, operator: Exists"), true),
            (expression("key: zone, operator: DoesNotExist"), false),
            (
                expression("key: role, operator: Exists") + "\nmatchLabels: {zone: east}",
                false,
            ),
        ] {
            let selector: Selector = crate::text::Tree::parse(&text).unwrap().read().unwrap();
            assert_eq!(selector.matches(&labels), expected, "{text}");
        }
    }
}
