//! Reading a [`Tree`] into a type that derives `Deserialize`.

use std::{fmt, vec};

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::Tree;
use super::yaml::Content;

impl Tree {
    pub fn read<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        T::deserialize(Reader(self)).map_err(|error| error.placed(|what| self.mistake(what)))
    }
}

#[derive(Debug)]
enum Error {
    /// serde made this message, and does not know where in the document it belongs.
    Unplaced(String),
    Placed(anyhow::Error),
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn placed(self, place: impl FnOnce(String) -> anyhow::Error) -> anyhow::Error {
        match self {
            Self::Unplaced(what) => place(what),
            Self::Placed(error) => error,
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Placed(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unplaced(what) => what.fmt(f),
            Self::Placed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl de::Error for Error {
    fn custom<T: fmt::Display>(what: T) -> Self {
        Self::Unplaced(what.to_string())
    }
}

struct Reader<'a>(&'a Tree);

impl Reader<'_> {
    /// Unlike a mapping or a list, a scalar has no empty form that could stand for a missing one.
    fn text(&self) -> Result<&str> {
        match self.0.is_missing() {
            true => Err(self.0.mistake("it has no value").into()),
            false => Ok(self.0.verbatim()?),
        }
    }
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Error;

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
        visitor.visit_seq(Items(self.0.items()?.into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let mapping = &self.0.clone().mapping()?;
        visitor.visit_map(Entries {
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

fn read_part<'de, S: DeserializeSeed<'de>>(seed: S, part: &Tree) -> Result<S::Value> {
    let value = seed.deserialize(Reader(part));
    Ok(value.map_err(|error| error.placed(|what| part.mistake(what)))?)
}

struct Items(vec::IntoIter<Tree>);

impl<'de> de::SeqAccess<'de> for Items {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.0.next().map(|item| read_part(seed, &item)).transpose()
    }
}

struct Entries<'a> {
    mapping: &'a Tree,
    keys: vec::IntoIter<&'a str>,
    /// The value of the key that was read last.
    value: Tree,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(key) = self.keys.next() else {
            return Ok(None);
        };
        self.value = self.mapping.get(key);
        self.value.usable()?;
        let place = |error: Error| error.placed(|it| self.value.mistake_in_key(self.mapping, it));
        Ok(Some(
            seed.deserialize(key.into_deserializer()).map_err(place)?,
        ))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        read_part(seed, &self.value)
    }
}
