//! Parses the ids of a zone's keys, and finds their labels.

use super::check::Check;
use super::event_loop::EventLoop;
use super::key_id::KeyId;
use super::zone::Zone;
use crate::limiter::KeyName;

impl Zone {
    /// Returns `None` if `text` is not a valid id for this zone.
    pub fn parse_id(&self, text: &str) -> Option<KeyId> {
        let id = KeyId(u128::from_str_radix(text, 16).ok()?);
        (self.is_valid_id(id) && id.to_string().eq_ignore_ascii_case(text)).then_some(id)
    }

    /// Returns false for an id that was stored before `redis=` was added or removed. A billing
    /// zone keeps the former ids of its keys, so it accepts both forms.
    pub fn is_valid_id(&self, id: KeyId) -> bool {
        id.is_local() == self.spec.sharing.is_none() || self.table.storage.memory().rows().is_some()
    }

    /// Whether this node has usage, a ban, an override or recent requests for `id`.
    pub fn has_stored_key(&'static self, id: KeyId, events: &dyn EventLoop) -> bool {
        // Any usage refuses a request that costs the whole limit.
        let mut probe = Check::from_id(self, id, self.rule);
        probe.cost = self.rule.capacity();
        let is_in_top_list =
            |is_refused| self.counters.top_keys(is_refused).find_name(id.0).is_some();
        (self
            .backend()
            .find_refusal(&self.table, &probe, &self.rule, events))
        .is_some()
            || (self.table.storage.memory().rows())
                .is_some_and(|rows| rows.read_summary(probe.row_key()).is_some())
            || self.get_restrictions(id, events) != Default::default()
            || [true, false].into_iter().any(is_in_top_list)
    }

    /// Returns `name`, with the label of the key's recent requests if `name` has none.
    pub fn add_label(&self, name: KeyName) -> KeyName {
        if !name.label().is_empty() || self.spec.label.is_none() {
            return name;
        }
        self.find_key_name(KeyId(name.id), None)
    }

    /// Looks up the label of `id` in its row, the top lists and the bans. The default label is `address`.
    pub fn find_key_name(&self, id: KeyId, address: Option<String>) -> KeyName {
        let top_names = [true, false]
            .into_iter()
            .filter_map(|is_refused| self.counters.top_keys(is_refused).find_name(id.0));
        let rows = self.table.storage.memory().rows();
        let row_name = rows.map(|rows| KeyName::new(id.0, rows.get_label(id.0).as_bytes()));
        let mut names = (row_name.into_iter().chain(top_names))
            .chain(self.bans().get_name(id.to_fingerprint()));
        (names.find(|name| !name.label().is_empty()))
            .unwrap_or_else(|| KeyName::new(id.0, address.unwrap_or_default().as_bytes()))
    }
}
