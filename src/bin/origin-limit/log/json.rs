//! Extracts selected fields from a JSON line without allocating for the others.

use std::fmt;
use std::io::Write;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::decision::{DECISION_FIELDS, DecisionField};
use super::layout::{Layout, RawFields, ReadPurpose};

pub struct JsonLines {
    /// The selected field names, deduplicated. `a.b` matches a field `a.b`, or `b` in the object
    /// `a`.
    names: Vec<String>,
    /// The current line's value for each name.
    values: Vec<Vec<u8>>,
    address_index: usize,
    key_index: usize,
    status_index: usize,
    duration_index: usize,
    time_indices: Vec<usize>,
    decision_indices: [Option<usize>; DECISION_FIELDS.len()],
}

impl JsonLines {
    pub fn new(layout: &Layout, purpose: ReadPurpose) -> Self {
        let mut names: Vec<String> = Vec::new();
        let mut intern_name = |name: &str| {
            names
                .iter()
                .position(|existing| existing == name)
                .unwrap_or_else(|| {
                    names.push(name.to_owned());
                    names.len() - 1
                })
        };
        Self {
            address_index: intern_name(&layout.address),
            key_index: intern_name(layout.key_name()),
            status_index: intern_name(layout.status_name()),
            duration_index: intern_name(layout.duration_name()),
            time_indices: layout
                .time_names()
                .into_iter()
                .map(&mut intern_name)
                .collect(),
            decision_indices: DECISION_FIELDS.map(|(field, variable, _)| {
                let is_key = matches!(
                    field,
                    DecisionField::Tier
                        | DecisionField::Zone
                        | DecisionField::Id
                        | DecisionField::Label
                );
                (purpose != ReadPurpose::Keys || is_key && layout.key.is_none())
                    .then(|| intern_name(variable))
            }),
            values: vec![Vec::new(); names.len()],
            names,
        }
    }

    pub(super) fn extract_values(&mut self, line: &[u8]) -> Option<RawFields<'_>> {
        self.values.iter_mut().for_each(Vec::clear);
        match str::from_utf8(line) {
            Ok(text) => self.deserialize_line(text),
            Err(_) => self.deserialize_line(&decode_invalid_as_latin1(line)),
        }
        .ok()?;
        let mut times = self.time_indices.iter().map(|&index| &*self.values[index]);
        Some(RawFields {
            address: &self.values[self.address_index],
            key: &self.values[self.key_index],
            status: &self.values[self.status_index],
            duration: &self.values[self.duration_index],
            decision: (self.decision_indices)
                .map(|index| index.map_or(&[][..], |index| &self.values[index])),
            time: times.find(|time| !time.is_empty()).unwrap_or_default(),
        })
    }

    fn deserialize_line(&mut self, text: &str) -> serde_json::Result<()> {
        let mut json = serde_json::Deserializer::from_str(text);
        json.deserialize_map(ValueVisitor {
            names: &self.names,
            values: &mut self.values,
            field_match: FieldMatch::Parent(""),
        })?;
        json.end()
    }
}

/// Decodes `line`, mapping invalid UTF-8 bytes, which `escape=json` passes through, to Latin-1. A
/// replacement character would make keys that differ only in those bytes equal.
fn decode_invalid_as_latin1(line: &[u8]) -> String {
    let mut text = String::new();
    for chunk in line.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}

/// How a JSON value matches the selected field names.
#[derive(Clone, Copy)]
enum FieldMatch<'a> {
    /// The value is the selected field with this index.
    Field(usize),
    /// The value may contain selected fields with this path prefix: empty, or such as `a.`.
    Parent(&'a str),
}

/// Deserializes a field name in the object at `path`. Yields `None` if the field is not selected.
struct NameVisitor<'a> {
    names: &'a [String],
    path: &'a str,
}

impl<'a, 'de> DeserializeSeed<'de> for NameVisitor<'a> {
    type Value = Option<FieldMatch<'a>>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for NameVisitor<'a> {
    type Value = Option<FieldMatch<'a>>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        let end = self.path.len() + name.len();
        Ok(self.names.iter().enumerate().find_map(|(index, selected)| {
            let field_match = match selected.as_bytes().get(end) {
                None if selected.len() == end => FieldMatch::Field(index),
                Some(b'.') => FieldMatch::Parent(&selected[..=end]),
                _ => return None,
            };
            // Skip `starts_with` for an empty `path`: `memcmp` on its dangling pointer is slower
            // than parsing a whole line.
            let has_path = self.path.is_empty() || selected.starts_with(self.path);
            (has_path && selected[self.path.len()..].starts_with(name)).then_some(field_match)
        }))
    }
}

/// Deserializes any JSON value, and stores the text of the selected fields that it contains.
struct ValueVisitor<'a> {
    names: &'a [String],
    values: &'a mut [Vec<u8>],
    field_match: FieldMatch<'a>,
}

impl<'a> ValueVisitor<'a> {
    fn with_match<'b>(&'b mut self, field_match: FieldMatch<'b>) -> ValueVisitor<'b> {
        ValueVisitor {
            names: self.names,
            values: self.values,
            field_match,
        }
    }

    /// Clears and returns this value's output buffer, if the value is a selected field.
    fn take_buffer(self) -> Option<&'a mut Vec<u8>> {
        let FieldMatch::Field(index) = self.field_match else {
            return None;
        };
        self.values[index].clear();
        Some(&mut self.values[index])
    }

    fn store_number<E: Error>(self, number: impl fmt::Display) -> Result<(), E> {
        (self.take_buffer()).map_or(Ok(()), |text| write!(text, "{number}").map_err(E::custom))
    }
}

impl<'de> DeserializeSeed<'de> for ValueVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        let (names, path) = match self.field_match {
            FieldMatch::Parent(path) => (self.names, path),
            FieldMatch::Field(_) => (&[][..], ""),
        };
        while let Some(selected) = map.next_key_seed(NameVisitor { names, path })? {
            match selected {
                Some(field_match) => map.next_value_seed(self.with_match(field_match))?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    /// Some loggers write each header as an array. The last item is used, as for `X-Forwarded-For`.
    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        let field_match = self.field_match;
        while items
            .next_element_seed(self.with_match(field_match))?
            .is_some()
        {}
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        if let Some(buffer) = self.take_buffer() {
            buffer.extend_from_slice(text.as_bytes());
        }
        Ok(())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.store_number(number)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.store_number(number)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        // `{:?}` keeps the `.0` that marks a timestamp as having millisecond precision.
        self.store_number(format_args!("{number:?}"))
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
