//! Generates JSON text in every syntax that a parser must accept.

use fastrand::Rng;
use serde_json::{Map, Value};

/// Keys that mean something at other paths.
const KEYS: [&str; 9] = [
    "usage",
    "total_tokens",
    "input_tokens",
    "eval_count",
    "usageMetadata",
    "model",
    "stream",
    "",
    "\"}\\",
];
const STRING_PARTS: [&str; 9] = [
    "\\",
    "\"",
    "}",
    "]",
    "{[",
    "\n\ndata: ",
    "é",
    "sixteen bytes of text",
    r#""usage":{"total_tokens":1}"#,
];

pub fn generate_value(rng: &mut Rng, max_depth: u32) -> Value {
    let length = rng.usize(0..4);
    match rng.u32(0..if max_depth == 0 { 4 } else { 7 }) {
        0 => [Value::Null, true.into(), false.into()][rng.usize(0..3)].clone(),
        1 => (f64::from(rng.i16(..)) / 8.0).into(),
        2 => rng.u16(..).into(),
        3 => Value::String(
            (0..length)
                .filter_map(|_| rng.choice(STRING_PARTS))
                .collect(),
        ),
        4 => (0..length)
            .map(|_| generate_value(rng, max_depth - 1))
            .collect(),
        _ => Map::from_iter((0..length).map(|_| {
            let key = KEYS[rng.usize(..KEYS.len())];
            (key.to_owned(), generate_value(rng, max_depth - 1))
        }))
        .into(),
    }
}

/// Serializes `value` on one line, with random key order, white space and escapes in keys.
pub fn serialize_randomly(rng: &mut Rng, value: &Value) -> String {
    let pad = |rng: &mut Rng| ["", "", " ", "\t "][rng.usize(0..4)];
    let text = match value {
        Value::Array(values) => {
            let values = values.iter().map(|value| serialize_randomly(rng, value));
            format!("[{}{}]", values.collect::<Vec<_>>().join(","), pad(rng))
        }
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| {
                let key = match rng.u32(0..8) {
                    0 => {
                        let escapes = key.bytes().map(|byte| format!("\\u{byte:04x}"));
                        format!("\"{}\"", escapes.collect::<String>())
                    }
                    _ => Value::from(key.as_str()).to_string(),
                };
                format!("{key}{}:{}", pad(rng), serialize_randomly(rng, value))
            });
            let mut members: Vec<_> = members.collect();
            rng.shuffle(&mut members);
            format!("{{{}{}}}", pad(rng), members.join(","))
        }
        scalar => scalar.to_string(),
    };
    format!("{}{text}{}", pad(rng), pad(rng))
}

/// Overwrites, inserts or removes a few bytes.
pub fn mutate_bytes(rng: &mut Rng, bytes: &mut Vec<u8>) {
    const SYNTAX: &[u8] = b"{}[]\":,\\\r\n 0-e\0\xff";
    for _ in 0..rng.usize(1..6) {
        let (index, byte) = (rng.usize(..bytes.len()), SYNTAX[rng.usize(..SYNTAX.len())]);
        match rng.u32(0..3) {
            0 => bytes[index] = byte,
            1 => bytes.insert(index, byte),
            _ => _ = bytes.remove(index),
        }
    }
}

pub fn split_randomly<'a>(rng: &mut Rng, mut bytes: &'a [u8]) -> Vec<&'a [u8]> {
    let next_chunk = || bytes.split_off(..rng.usize(1..40).min(bytes.len().max(1)));
    std::iter::from_fn(next_chunk).collect()
}
