//! The encoding of a ban, an override or a back-off for `policy.lua`.
//!
//! A payload is a little-endian 64-bit value followed by the label. For an override, the value is
//! the limit. For a ban, it is `wait_after_ms << 16 | cause`, where `cause` is 256 for a manual ban
//! and otherwise the repeat count. A back-off and a removal have an empty payload.

use crate::fleet::client::wire::{read_numbers, write_numbers};
use crate::fleet::key::Digest;
use crate::limiter::KeyName;
use crate::limiter::bans::{Ban, BanCause, BanEntry, MAX_TTL, TOMBSTONE_TTL};

const MANUAL_CAUSE: u16 = 256;

/// The discriminants are stored in Redis, and must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Ban = 1,
    Override = 2,
    Backoff = 3,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct PolicyUpdate {
    /// Identifies the zone on every node.
    pub zone_tag: u64,
    pub topic: Topic,
    /// Its `id` is the key's digest.
    pub name: KeyName,
    /// Only `ttl_ms` is set for a back-off.
    pub entry: BanEntry,
}

impl PolicyUpdate {
    /// Appends the update to `bytes`, as `UPDATE` in `policy.lua`.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let (entry, payload) = (&self.entry, self.encode_payload());
        let ttl_ms = match entry.is_automatic {
            true => entry.ttl_ms,
            false => entry.ttl_ms.max(0),
        };
        bytes.extend(self.zone_tag.to_le_bytes());
        bytes.push(self.topic as u8);
        bytes.extend(self.name.id.to_le_bytes());
        bytes.extend((ttl_ms as f64).to_le_bytes());
        write_numbers(
            bytes,
            [entry.retention_ms, entry.version, entry.uncertainty_ms],
        );
        bytes.extend([entry.is_automatic.into(), payload.len() as u8]);
        bytes.extend(payload);
    }

    /// Removes one update from the start of `bytes`. The inner `None` is for an unknown topic.
    pub fn decode(bytes: &mut &[u8]) -> Option<Option<Self>> {
        let (&zone_tag, rest) = bytes.split_first_chunk()?;
        let (&topic_code, rest) = rest.split_first()?;
        let (&digest, rest) = rest.split_first_chunk()?;
        let (&ttl_ms, rest) = rest.split_first_chunk()?;
        let ([retention_ms, version, _], rest) = read_numbers(rest)?;
        let (&[_, payload_length], rest) = rest.split_first_chunk()?;
        let payload;
        (payload, *bytes) = rest.split_at_checked(payload_length.into())?;

        let mut topics = [Topic::Ban, Topic::Override, Topic::Backoff].into_iter();
        let Some(topic) = topics.find(|&topic| topic as u8 == topic_code) else {
            return Some(None);
        };
        let mut entry = BanEntry {
            ttl_ms: (f64::from_le_bytes(ttl_ms) as i64).min(MAX_TTL as i64),
            retention_ms,
            version,
            ..BanEntry::default()
        };
        let (value, label) = payload.split_first_chunk().unzip();
        match (topic, value.map(|&value| u64::from_le_bytes(value))) {
            (Topic::Ban, Some(value)) => {
                let cause = u8::try_from(value as u16)
                    .map_or(BanCause::Manual, |repeats| BanCause::Automatic { repeats });
                let ban = Ban {
                    ttl_ms: 0,
                    cause,
                    wait_after_ms: value >> u16::BITS,
                };
                (entry.value, entry.is_automatic) = (ban.to_bits(), cause != BanCause::Manual);
            }
            (Topic::Ban, None) => {
                (entry.value, entry.ttl_ms) = (Ban::manual(0).to_bits(), TOMBSTONE_TTL)
            }
            (Topic::Override, Some(limit)) => entry.value = limit,
            (Topic::Override, None) => entry.ttl_ms = TOMBSTONE_TTL,
            (Topic::Backoff, _) => {}
        }
        Some(Some(Self {
            zone_tag: u64::from_le_bytes(zone_tag),
            topic,
            name: KeyName::new(Digest::from_le_bytes(digest), label.unwrap_or_default()),
            entry,
        }))
    }

    fn encode_payload(&self) -> Vec<u8> {
        let value = match self.topic {
            _ if !self.entry.is_active() && !self.entry.is_automatic => return Vec::new(),
            Topic::Backoff => return Vec::new(),
            Topic::Override => self.entry.value,
            Topic::Ban => {
                let ban = Ban::from_bits(self.entry.value, 0);
                let cause = match ban.cause {
                    BanCause::Manual => MANUAL_CAUSE,
                    BanCause::Automatic { repeats } => repeats.into(),
                };
                ban.wait_after_ms << u16::BITS | u64::from(cause)
            }
        };
        [&value.to_le_bytes(), self.name.label().as_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nodes of other releases read the same bytes.
    #[test]
    fn keeps_payload_format_stable() {
        let automatic_ban = Ban {
            ttl_ms: 0,
            cause: BanCause::Automatic { repeats: 3 },
            wait_after_ms: 20,
        };
        let [automatic, manual] = [automatic_ban, Ban::manual(0)].map(Ban::to_bits);
        for (topic, value, ttl_ms, payload) in [
            (Topic::Ban, automatic, -9, &b"\x03\0\x14\0\0\0\0\0acme"[..]),
            (Topic::Ban, manual, 9, b"\0\x01\0\0\0\0\0\0acme"),
            (Topic::Override, 258, 9, b"\x02\x01\0\0\0\0\0\0acme"),
            (Topic::Ban, manual, TOMBSTONE_TTL, b""),
            (Topic::Override, 0, TOMBSTONE_TTL, b""),
            (Topic::Backoff, 0, 9, b""),
        ] {
            let update = PolicyUpdate {
                zone_tag: 1,
                topic,
                name: KeyName::new(7, payload.get(8..).unwrap_or_default()),
                entry: BanEntry {
                    value,
                    ttl_ms,
                    is_automatic: value == automatic,
                    version: 5,
                    retention_ms: 60,
                    ..BanEntry::default()
                },
            };
            assert_eq!(update.encode_payload(), payload);
            let mut bytes = Vec::new();
            update.encode(&mut bytes);
            assert_eq!(PolicyUpdate::decode(&mut &bytes[..]), Some(Some(update)));
        }
    }
}
