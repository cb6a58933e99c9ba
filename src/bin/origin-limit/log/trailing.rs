//! The `name=value` fields that follow the combined format.

use super::decision::DECISION_FIELDS;
use super::layout::RawFields;

/// Stores the duration, and with `reads_decision` the module's variables. Of a repeated name, the
/// last value counts.
pub(super) fn read_trailing_fields<'a>(
    text: &'a [u8],
    reads_decision: bool,
    values: &mut RawFields<'a>,
) {
    let mut duration = None;
    for (name, value) in iter_fields_backwards(text) {
        if matches!(name, b"rt" | b"request_time") {
            values.duration = duration.get_or_insert(value);
            if !reads_decision {
                return;
            }
        } else if reads_decision
            && let Some(&(field, ..)) =
                (DECISION_FIELDS.iter()).find(|(_, _, known)| known.as_bytes() == name)
            && values.decision[field as usize].is_empty()
        {
            values.decision[field as usize] = value;
        }
    }
}

/// Skips quoted text, which the client controls. It scans backwards, because `text` may start
/// inside quotes.
fn iter_fields_backwards(mut text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        loop {
            let (before, quoted_value) = match text {
                [rest @ .., b'"'] => {
                    let is_unescaped = |&index: &usize| index == 0 || rest[index - 1] != b'\\';
                    let start = memchr::memrchr_iter(b'"', rest).find(is_unescaped)?;
                    (&rest[..start], Some(&rest[start + 1..]))
                }
                _ => (text, None),
            };
            let start = before
                .iter()
                .rposition(|byte| matches!(byte, b' ' | b'\t' | b'"'))?;
            let word = &before[start + 1..];
            text = &before[..start + usize::from(before[start] == b'"')];
            if let Some(index) = word.iter().position(|&byte| byte == b'=') {
                return Some((&word[..index], quoted_value.unwrap_or(&word[index + 1..])));
            }
        }
    })
}
