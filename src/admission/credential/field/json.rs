//! JSON. The elements of an array count as occurrences of the array's own path.

use std::fmt;
use std::io::{BufReader, Read};

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{Collector, UnparsableBody, truncate_at_nul};
use crate::config::Normalization;

pub(super) fn read_fields(
    body: impl Read,
    collector: &mut Collector,
) -> Result<(), UnparsableBody> {
    let mut deserializer = serde_json::Deserializer::from_reader(BufReader::new(body));
    let path = collector.field.path;
    (ValueVisitor { path, collector }.deserialize(&mut deserializer))
        .and_then(|()| deserializer.end())
        .map_err(|_| UnparsableBody)
}

/// Reads the field at `path` within one value. An empty `path` means the value itself.
struct ValueVisitor<'c, 'p> {
    path: &'p str,
    collector: &'c mut Collector<'p>,
}

impl ValueVisitor<'_, '_> {
    fn add_scalar<E: Error>(self, value: impl fmt::Display) -> Result<(), E> {
        self.visit_str(&value.to_string())
    }
}

impl<'de> DeserializeSeed<'de> for ValueVisitor<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        match self.path {
            "" => (self.collector.add_value(value.as_bytes()))
                .map_err(|_| E::custom("the value is too long")),
            _ => Ok(()),
        }
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.visit_str("")
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.add_scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.add_scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.add_scalar(value)
    }

    /// `7`, `7.0` and `0.7e1` are one key.
    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.add_scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        let Self { path, collector } = self;
        while (elements.next_element_seed(ValueVisitor { path, collector })?).is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let Self { path, collector } = self;
        // An object such as `{"$eq":"dana"}` may select an account in a database query.
        if path.is_empty() {
            return Err(A::Error::custom("the field is an object"));
        }
        while let Some(inner_path) = members.next_key_seed(NameVisitor { path })? {
            match inner_path {
                Some(path) => members.next_value_seed(ValueVisitor { path, collector })?,
                None => _ = members.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

/// Yields the rest of `path` if a member's name matches its start.
struct NameVisitor<'p> {
    path: &'p str,
}

impl<'de, 'p> DeserializeSeed<'de> for NameVisitor<'p> {
    type Value = Option<&'p str>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<'p> Visitor<'_> for NameVisitor<'p> {
    type Value = Option<&'p str>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a member name")
    }

    /// Go and .NET ignore letter case. Go also reads `ſ` as `s`, and the Kelvin sign as `k`.
    fn visit_str<E: Error>(self, name: &str) -> Result<Self::Value, E> {
        const CASE_FOLDING: Normalization = Normalization {
            is_url_encoded: false,
            ignores_case: true,
        };
        let name = truncate_at_nul(name.as_bytes());
        let name = match name.is_ascii() || name.len() > char::MAX_LEN_UTF8 * self.path.len() {
            true => name.into(),
            false => CASE_FOLDING.apply(name),
        };
        Ok(match self.path.split_at_checked(name.len()) {
            Some((start, _)) if !name.eq_ignore_ascii_case(start.as_bytes()) => None,
            Some((_, "")) => Some(""),
            Some((_, rest)) => rest.strip_prefix('.'),
            None => None,
        })
    }
}
