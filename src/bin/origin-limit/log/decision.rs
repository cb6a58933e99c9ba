//! The module's own variables in a log line.

use std::ops::Index;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecisionField {
    Status,
    Tier,
    Zone,
    Reason,
    Id,
    Label,
    Used,
    Limit,
}

/// Each field with its variable, and with its name in the recommended log format.
pub(super) const DECISION_FIELDS: [(DecisionField, &str, &str); 8] = [
    (DecisionField::Status, "origin_limit_status", "limit"),
    (DecisionField::Tier, "origin_limit_tier", "tier"),
    (DecisionField::Zone, "origin_limit_zone", "zone"),
    (DecisionField::Reason, "origin_limit_reason", "reason"),
    (DecisionField::Id, "origin_limit_id", "id"),
    (DecisionField::Label, "origin_limit_label", "label"),
    (DecisionField::Used, "origin_limit_used", "used"),
    (DecisionField::Limit, "origin_limit_limit", "max"),
];

/// The unparsed value of each [`DecisionField`], in their order.
pub(super) type RawDecision<'a> = [&'a [u8]; DECISION_FIELDS.len()];

impl DecisionField {
    pub fn variable(self) -> &'static str {
        DECISION_FIELDS[self as usize].1
    }
}

/// The decoded fields of one line. A field that is missing or unset is empty.
#[derive(Debug, Default, PartialEq)]
pub struct LoggedDecision([Vec<u8>; DECISION_FIELDS.len()]);

impl LoggedDecision {
    #[cfg(test)]
    pub const EMPTY: Self = Self([const { Vec::new() }; DECISION_FIELDS.len()]);

    /// `is_escaped` is false for values that a JSON parser has decoded already.
    pub(super) fn store(&mut self, raw_values: &RawDecision, is_escaped: bool) {
        for (buffer, &raw_value) in self.0.iter_mut().zip(raw_values) {
            buffer.clear();
            match raw_value {
                b"-" => {}
                _ if is_escaped && raw_value.contains(&b'\\') => {
                    append_unescaped(raw_value, buffer)
                }
                _ => buffer.extend_from_slice(raw_value),
            }
        }
    }
}

impl Index<DecisionField> for LoggedDecision {
    type Output = [u8];

    fn index(&self, field: DecisionField) -> &[u8] {
        &self.0[field as usize]
    }
}

/// Returns the field that identifies the client in an origin zone: its label, which all zones
/// share, or else its id.
pub(super) fn find_origin_key_field(raw_values: &RawDecision) -> Option<DecisionField> {
    [DecisionField::Label, DecisionField::Id]
        .into_iter()
        .find(|&field| !matches!(raw_values[field as usize], b"" | b"-"))
        .filter(|_| raw_values[DecisionField::Tier as usize] == b"origin")
}

/// Decodes nginx's `\xHH`, and the `\"` and `\\` of `escape=json`.
fn append_unescaped(mut text: &[u8], buffer: &mut Vec<u8>) {
    loop {
        let byte;
        (byte, text) = match text {
            [b'\\', b'x', high, low, rest @ ..]
                if let Ok(digits) = str::from_utf8(&[*high, *low])
                    && let Ok(byte) = u8::from_str_radix(digits, 16) =>
            {
                (byte, rest)
            }
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return,
        };
        buffer.push(byte);
    }
}
