//! The ledger and the Redis settings of a zone with `redis=`.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::rc::Rc;

use super::redis::Redis;
use crate::admission;
use crate::config::{FallbackSpec, SharingSpec};
use crate::fleet::leases::{SlotFallback, SlotZone};
use crate::fleet::{
    Fallback, KeyPrefix, Ledger, LedgerDraft, LedgerFile, LegacyLedger, SharedZone,
};
use crate::limiter::Bucket;
use crate::nginx::sys::process;
use crate::store::StateFileAccess;

pub struct RedisState {
    pub redis: Rc<Redis>,
    pub ledger: Rc<Ledger>,
    /// The zone's ledgers before each resize, which old workers may still charge.
    retired_ledgers: Vec<Rc<Ledger>>,
    sharing: SharingSpec,
    prefix: KeyPrefix,
    file: Option<LedgerFile>,
    /// See [`Ledger::set_owner`].
    owner: u64,
    /// The migration source and the draft file, consumed when the configuration is committed.
    source: Cell<Option<Rc<Ledger>>>,
    legacy_source: Cell<Option<LegacyLedger>>,
    draft: Cell<Option<LedgerDraft>>,
}

impl RedisState {
    /// `previous` is the running configuration's zone of this name, if it is in Redis.
    pub fn open(
        zone: &admission::Zone,
        redis_servers: &[Rc<Redis>],
        previous: Option<(&admission::Zone, &Self)>,
        access: StateFileAccess,
    ) -> Result<Option<Self>, String> {
        let (bytes, Some(sharing)) = (zone.spec.bytes, zone.spec.sharing.clone()) else {
            return Ok(None);
        };
        let name = &sharing.redis;
        let redis = redis_servers
            .iter()
            .find(|redis| redis.spec.name == *name)
            .cloned();
        let redis = redis.ok_or_else(|| {
            format!("unknown \"redis={name}\": declare it with origin_limit_redis")
        })?;
        let (kind, secret) = (zone.rule.kind(), zone.table.limiter().secret());
        let prefix = KeyPrefix::new(&redis.spec.prefix, zone.name(), kind);
        let has_rows = zone.table.storage.memory().rows().is_some();
        let rows_identity = has_rows.then_some((bytes, &zone.spec.state));
        let owner =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((&redis.spec.urls, rows_identity));
        // Slots are counted in the zone's local table, and a billing zone's usage in its rows.
        let bytes = bytes * usize::from(!zone.is_concurrency_limit() && !has_rows);
        let state = zone
            .spec
            .state
            .as_deref()
            .filter(|_| !zone.is_concurrency_limit());
        let state =
            state.filter(|_| matches!(access, StateFileAccess::Own | StateFileAccess::Inherit));
        let file = state.map(|state| LedgerFile::for_state_file(state, secret, &prefix));
        let format_error = |error: io::Error| match &file {
            Some(file) => format!("{} cannot be used: {error}", file.path().display()),
            None => format!("no shared memory: {error}"),
        };

        // A table with another secret was recreated, and has another clock.
        let reusable = previous.filter(|(old, reusable)| {
            old.table.limiter().secret() == secret && reusable.prefix == prefix
        });
        let (source, has_same_file) = match (reusable, &file) {
            (Some((_, reusable)), _) => (Some(reusable.ledger.clone()), reusable.file == file),
            (None, Some(file)) => {
                let ledger = file.open().map_err(format_error)?;
                if access == StateFileAccess::Own {
                    ledger.iter().for_each(Ledger::clear_locks);
                }
                (ledger.map(Rc::new), true)
            }
            (None, None) => (None, false),
        };
        let legacy_source = match (&source, &file) {
            (None, Some(file)) => file.open_legacy().map_err(format_error)?,
            _ => None,
        };
        let (ledger, source, draft) = match (source, &file) {
            (Some(source), _) if has_same_file && source.has_size_for(bytes) => {
                (source, None, None)
            }
            (source, Some(file)) => {
                let (ledger, draft) = file.create(bytes).map_err(format_error)?;
                (Rc::new(ledger), source, Some(draft))
            }
            (source, None) => (
                Rc::new(Ledger::new(bytes).map_err(format_error)?),
                source,
                None,
            ),
        };
        let mut retired_ledgers = Vec::new();
        if let Some((_, reusable)) = reusable.filter(|_| bytes > 0) {
            let unfreed = reusable
                .retired_ledgers
                .iter()
                .filter(|old| old.is_retired());
            retired_ledgers.extend(unfreed.chain(&source).cloned());
        }
        Ok(Some(Self {
            redis,
            ledger,
            retired_ledgers,
            sharing,
            prefix,
            file,
            owner,
            source: Cell::new(source),
            legacy_source: Cell::new(legacy_source),
            draft: Cell::new(draft),
        }))
    }

    /// Migrates the entries if the ledger was reallocated, and publishes its new file.
    pub fn commit_migration(&self, zone: &admission::Zone) -> io::Result<()> {
        let now = zone.table.storage.now(process::clocks());
        if let Some(source) = self.source.take() {
            self.ledger.migrate_from(&source, &zone.rule, now);
            self.retired_ledgers.last().inspect(|old| old.retire());
            // The new workers also send what the old ones add to their copy.
            source.set_owner(self.owner);
        }
        if let Some(source) = self.legacy_source.take() {
            source.migrate_to(
                &self.ledger,
                zone.table.storage.memory().rows(),
                &zone.rule,
                now,
            );
        }
        for ledger in self.retired_ledgers.iter().chain([&self.ledger]) {
            ledger.set_owner(self.owner);
        }
        self.draft.take().map_or(Ok(()), LedgerDraft::publish)
    }

    /// Frees the retired ledgers whose workers have exited, and whose changes Redis has confirmed.
    pub fn free_retired_ledgers(&self, zone: &admission::Zone) {
        let storage = &zone.table.storage;
        for ledger in &self.retired_ledgers {
            if !storage.has_unfinished_migration() {
                ledger.free_if_confirmed(&zone.rule, storage.now(process::clocks()));
            }
        }
    }

    /// Returns zones that receive no requests, and only synchronize the retired ledgers.
    pub fn iter_retired_zones<'m>(
        &'m self,
        zone: &'m admission::Zone,
    ) -> impl Iterator<Item = SharedZone<'m>> {
        self.retired_ledgers.iter().map(|ledger| SharedZone {
            ledger,
            slack: 0,
            ..self.to_shared_zone(zone)
        })
    }

    pub fn to_slot_zone(&self) -> SlotZone {
        SlotZone {
            prefix: self.prefix.clone(),
            fallback: match self.sharing.fallback {
                FallbackSpec::Auto | FallbackSpec::Rate { .. } => SlotFallback::Share,
                FallbackSpec::Allow => SlotFallback::Allow,
                FallbackSpec::Deny => SlotFallback::Deny,
            },
        }
    }

    pub fn to_shared_zone<'m>(&'m self, zone: &'m admission::Zone) -> SharedZone<'m> {
        let fallback = match self.sharing.fallback {
            FallbackSpec::Auto => Fallback::Auto,
            FallbackSpec::Rate { rate, burst } => Fallback::Rate {
                rate: Bucket::new(rate.requests.into(), rate.period),
                requests: rate.requests,
                burst,
            },
            FallbackSpec::Allow => Fallback::Allow,
            FallbackSpec::Deny => Fallback::Deny,
        };
        let clocks = process::clocks();
        SharedZone {
            prefix: self.prefix.clone(),
            rule: zone.rule,
            secret: zone.table.limiter().secret(),
            ledger: &self.ledger,
            rows: zone.table.storage.memory().rows().copied(),
            owner: self.owner,
            clock_offset: zone
                .table
                .storage
                .now(clocks)
                .wrapping_sub(clocks.monotonic),
            slack: self.sharing.slack(zone.spec.tier, zone.rule.kind()),
            fallback,
        }
    }
}
