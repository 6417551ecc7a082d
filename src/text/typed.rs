//! Deserializes a [`Tree`] into a type that derives `Deserialize`.

use std::{fmt, vec};

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::Tree;
use super::yaml::Content;

impl Tree {
    /// Deserializes this part of the document. An error names the keys and the line of the mistake.
    pub fn read<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        T::deserialize(TreeDeserializer(self))
            .map_err(|error| error.located(|what| self.mistake(what)))
    }
}

/// An error from deserializing a [`Tree`].
#[derive(Debug)]
enum ReadError {
    /// A message from serde, which does not know where in the document the mistake is.
    Unlocated(String),
    /// An error that already names the keys and the line of the mistake.
    Located(anyhow::Error),
}

type Result<T> = std::result::Result<T, ReadError>;

impl ReadError {
    /// Returns an error that says where the mistake is. `locate` adds that to a message which lacks
    /// it.
    fn located(self, locate: impl FnOnce(String) -> anyhow::Error) -> anyhow::Error {
        match self {
            Self::Unlocated(what) => locate(what),
            Self::Located(error) => error,
        }
    }
}

impl From<anyhow::Error> for ReadError {
    fn from(error: anyhow::Error) -> Self {
        Self::Located(error)
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unlocated(what) => what.fmt(f),
            Self::Located(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for ReadError {}

impl de::Error for ReadError {
    fn custom<T: fmt::Display>(what: T) -> Self {
        Self::Unlocated(what.to_string())
    }
}

/// The serde deserializer for one part of a document.
struct TreeDeserializer<'a>(&'a Tree);

impl TreeDeserializer<'_> {
    /// Returns the text of a scalar, and fails if it is missing. A missing mapping or list is read
    /// as an empty one, but a scalar has no such empty form.
    fn text(&self) -> Result<&str> {
        match self.0.is_missing() {
            true => Err(self.0.mistake("it has no value").into()),
            false => Ok(self.0.verbatim()?),
        }
    }
}

impl<'de> de::Deserializer<'de> for TreeDeserializer<'_> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0.usable()? {
            Content::Text(text) => visitor.visit_str(text),
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Mapping(_) => self.deserialize_map(visitor),
            Content::Null | Content::Unusable(_) => visitor.visit_unit(),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0.is_missing() {
            true => visitor.visit_none(),
            false => visitor.visit_some(self),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.text()? {
            "" => Err(self.0.mistake("expected true or false").into()),
            _ => visitor.visit_bool(self.0.flag()?),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(self.text()?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(self.text()?.into_deserializer())
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_seq(ListAccess(self.0.items()?.into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let mapping = &self.0.clone().mapping()?;
        visitor.visit_map(MappingAccess {
            mapping,
            keys: Vec::from_iter(mapping.keys()).into_iter(),
            value: Tree::default(),
        })
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &str,
        _fields: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct identifier ignored_any
    }
}

/// Deserializes an item of a list or a value of a mapping, and locates any error at that part.
fn read_part<'de, S: DeserializeSeed<'de>>(seed: S, part: &Tree) -> Result<S::Value> {
    let value = seed.deserialize(TreeDeserializer(part));
    Ok(value.map_err(|error| error.located(|what| part.mistake(what)))?)
}

/// The items of a list that serde has yet to read.
struct ListAccess(vec::IntoIter<Tree>);

impl<'de> de::SeqAccess<'de> for ListAccess {
    type Error = ReadError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.0.next().map(|item| read_part(seed, &item)).transpose()
    }
}

/// A mapping, with the keys that serde has yet to read.
struct MappingAccess<'a> {
    mapping: &'a Tree,
    keys: vec::IntoIter<&'a str>,
    /// The value of the key that was read last.
    value: Tree,
}

impl<'de> de::MapAccess<'de> for MappingAccess<'_> {
    type Error = ReadError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(key) = self.keys.next() else {
            return Ok(None);
        };
        self.value = self.mapping.get(key);
        self.value.usable()?;
        let locate =
            |error: ReadError| error.located(|it| self.value.mistake_in_key(self.mapping, it));
        Ok(Some(
            seed.deserialize(key.into_deserializer()).map_err(locate)?,
        ))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        read_part(seed, &self.value)
    }
}
