//! Replays the logged requests through the module's limiter.

use std::io;

use origin_limit::config::Rate;
use origin_limit::limiter::{Millis, Rule, SECOND};
use origin_limit::store::ZoneMemory;

use super::clients::Clients;
use super::timeline::Timeline;
use crate::progress;

/// Three times the memory that a key needs, so that a replay never evicts a key.
const BYTES_PER_KEY: usize = 256;
const PROGRESS_STEP: u64 = 1 << 16;

pub struct Replay {
    pub start_time: Millis,
    pub end_time: Millis,
    pub has_only_whole_seconds: bool,
    /// The maximum number of distinct addresses in any fixed window of the published length.
    pub peak_addresses: usize,
    pub keys_over_limit: usize,
    /// The number of requests from keys that never exceeded the published limit.
    pub compliant_requests: u64,
    /// One element per edge rule.
    pub refusals: Vec<Refusals>,
}

/// Refusal counts, each indexed by address ID.
pub struct Refusals {
    pub all: Vec<u64>,
    pub compliant: Vec<u64>,
}

struct Limiter {
    memory: ZoneMemory,
    rule: Rule,
}

impl Limiter {
    fn new(rule: Rule, key_count: usize) -> io::Result<Self> {
        Ok(Self {
            memory: ZoneMemory::new(rule.kind(), (key_count + 256) * BYTES_PER_KEY)?,
            rule,
        })
    }

    fn try_admit(&self, id: u32, now: Millis) -> bool {
        let zone = self.memory.limiter();
        zone.acquire_permits(
            zone.compute_fingerprint(&id.to_ne_bytes()),
            &self.rule,
            1,
            now,
        )
        .allowed
    }
}

impl Replay {
    pub fn run(
        timeline: &mut Timeline,
        clients: &Clients,
        published: Rate,
        edges: &[Rule],
    ) -> io::Result<Self> {
        let address_count = clients.addresses().len();
        let progress = progress::create_replay_bar(
            2 * clients
                .addresses()
                .iter()
                .map(|address| address.requests)
                .sum::<u64>(),
        );
        let mut replayed_count = 0u64;
        let mut advance_progress = || {
            replayed_count += 1;
            if replayed_count.is_multiple_of(PROGRESS_STEP) {
                progress.set_position(replayed_count);
            }
        };

        // Key compliance is known only after a full pass, so the edge rules need a second pass.
        let origin = Limiter::new(Rule::Window(published.to_window()), clients.key_count())?;
        let mut is_compliant = vec![true; clients.key_count()];
        timeline.replay(|request| {
            advance_progress();
            if let Some(key) = request.key.filter(|&key| is_compliant[key as usize]) {
                is_compliant[key as usize] = origin.try_admit(key, request.unix_millis);
            }
        })?;
        drop(origin);

        let limiters = edges
            .iter()
            .map(|&rule| Limiter::new(rule, address_count))
            .collect::<io::Result<Vec<_>>>()?;
        let mut replay = Self {
            start_time: Millis::MAX,
            end_time: 0,
            has_only_whole_seconds: true,
            peak_addresses: 0,
            keys_over_limit: is_compliant
                .iter()
                .filter(|&&is_compliant| !is_compliant)
                .count(),
            compliant_requests: 0,
            refusals: edges
                .iter()
                .map(|_| Refusals {
                    all: vec![0; address_count],
                    compliant: vec![0; address_count],
                })
                .collect(),
        };
        let (mut window_end, mut active_addresses) = (0, 0);
        let mut active_until = vec![0; address_count];
        timeline.replay(|request| {
            advance_progress();
            let (now, address) = (request.unix_millis, request.address as usize);
            (replay.start_time, replay.end_time) = (replay.start_time.min(now), now);
            replay.has_only_whole_seconds &= now.is_multiple_of(SECOND);
            if now >= window_end {
                (window_end, active_addresses) = (now + published.period, 0);
            }
            active_addresses += usize::from(
                std::mem::replace(&mut active_until[address], window_end) != window_end,
            );
            replay.peak_addresses = replay.peak_addresses.max(active_addresses);

            let compliant = u64::from(request.key.is_some_and(|key| is_compliant[key as usize]));
            replay.compliant_requests += compliant;
            for (limiter, refusals) in limiters.iter().zip(&mut replay.refusals) {
                if !limiter.try_admit(request.address, now) {
                    refusals.all[address] += 1;
                    refusals.compliant[address] += compliant;
                }
            }
        })?;
        Ok(replay)
    }
}
