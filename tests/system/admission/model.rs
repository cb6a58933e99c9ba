//! The reference model: a log of every charge.

use origin_limit::limiter::{DAY, Millis, Permits, SECOND};

/// The limit and the window length of each zone, by index. A concurrency zone has no window.
const ZONE_LIMITS: [(Permits, Option<Millis>); 5] = [
    (6, Some(10 * SECOND)),
    (3, None),
    (8, Some(20 * SECOND)),
    (4, None),
    (10, Some(DAY)),
];

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub zone_index: usize,
    pub key: usize,
    pub cost: Permits,
    pub is_dry_run: bool,
    pub has_settle: bool,
}

struct ChargeEntry {
    request_id: usize,
    zone_index: usize,
    key: usize,
    permits: Permits,
    charged_at: Millis,
}

#[derive(Default)]
pub struct Model(Vec<ChargeEntry>);

impl Model {
    pub fn get_usage(&self, zone_index: usize, key: usize, now: Millis) -> Permits {
        let is_in_window = |entry: &&ChargeEntry| {
            ZONE_LIMITS[zone_index]
                .1
                .is_none_or(|window_ms| now < entry.charged_at + window_ms)
        };
        self.iter_entries(zone_index, key)
            .filter(is_in_window)
            .map(|entry| entry.permits)
            .sum()
    }

    /// Returns the time until `limit` admits, or `None` if it never does. A wait for a slot is 1 s.
    pub fn get_wait_ms(&self, limit: &Limit, now: Millis) -> Option<Millis> {
        let (max_usage, window_ms) = ZONE_LIMITS[limit.zone_index];
        let is_allowed = |time: &Millis| {
            self.get_usage(limit.zone_index, limit.key, *time) + limit.cost <= max_usage
        };
        let Some(window_ms) = window_ms else {
            return (limit.cost <= max_usage).then(|| if is_allowed(&now) { 0 } else { SECOND });
        };
        let expiry_times = self
            .iter_entries(limit.zone_index, limit.key)
            .map(|entry| entry.charged_at + window_ms);
        let candidate_times = expiry_times.filter(|&time| time > now).chain([now]);
        candidate_times
            .filter(is_allowed)
            .min()
            .map(|time| time - now)
    }

    pub fn charge(&mut self, request_id: usize, limit: &Limit, now: Millis) {
        self.0.push(ChargeEntry {
            request_id,
            zone_index: limit.zone_index,
            key: limit.key,
            permits: limit.cost,
            charged_at: now,
        });
    }

    pub fn refund(&mut self, request_id: usize, zone_index: usize, permits: Permits) {
        let mut entries = self.0.iter_mut();
        let request_entry =
            entries.find(|entry| (entry.request_id, entry.zone_index) == (request_id, zone_index));
        request_entry.unwrap().permits -= permits;
    }

    pub fn release_slots(&mut self, request_id: usize) {
        let request_entries = self
            .0
            .iter_mut()
            .filter(|entry| entry.request_id == request_id);
        request_entries
            .filter(|entry| ZONE_LIMITS[entry.zone_index].1.is_none())
            .for_each(|entry| entry.permits = 0);
    }

    pub fn count_admissions(&self, zone_index: usize) -> u64 {
        self.0
            .iter()
            .filter(|entry| entry.zone_index == zone_index)
            .count() as u64
    }

    fn iter_entries(&self, zone_index: usize, key: usize) -> impl Iterator<Item = &ChargeEntry> {
        self.0
            .iter()
            .filter(move |entry| (entry.zone_index, entry.key) == (zone_index, key))
    }
}
