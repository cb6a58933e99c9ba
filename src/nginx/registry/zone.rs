//! A zone's storage and counters, and their migration at a reload.

use std::cell::RefCell;
use std::error::Error;
use std::rc::Rc;

use nginx_sys::{NGX_LOG_ALERT, NGX_LOG_ERR, NGX_LOG_WARN};

use super::capacity_log::log_capacity_problems;
use super::redis::Redis;
use super::redis_state::RedisState;
use crate::admission;
use crate::api::AppliedLimit;
use crate::config::{KeyFormat, RedisSpec, Tier, ZoneSpec};
use crate::limiter::Rule;
use crate::metrics::Counters;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::Log;
use crate::nginx::sys::parser::SourceLocation;
use crate::nginx::sys::process;
use crate::store::{IdPrefix, StorageOpener, StorageSpec};

/// One `origin_limit_zone` directive, with its references resolved in its block.
#[derive(Clone, Copy)]
pub struct ZoneDeclaration<'a> {
    pub spec: &'a Rc<ZoneSpec>,
    pub rule: Rule,
    /// Identifies how keys are computed. Stored usage is valid only for the same identity.
    pub key_identity: &'a str,
    pub key_format: KeyFormat,
    /// The servers that the block declares.
    pub redis_servers: &'a [Rc<Redis>],
    pub location: &'a SourceLocation,
}

impl ZoneDeclaration<'_> {
    fn find_id_prefix(&self) -> Option<IdPrefix> {
        let redis_name = self.spec.sharing.as_ref().map(|sharing| &sharing.redis);
        let redis = (self.redis_servers.iter()).find(|redis| Some(&redis.spec.name) == redis_name);
        let redis_prefix = match (redis, self.rule) {
            (Some(redis), rule) if rule.kind().is_long_lived() => &redis.spec.prefix,
            (None, Rule::Calendar(_)) => RedisSpec::DEFAULT_PREFIX,
            _ => return None,
        };
        Some(IdPrefix {
            redis_prefix: redis_prefix.to_owned(),
            zone_name: self.spec.name.clone(),
        })
    }
}

pub struct Zone {
    pub core: admission::Zone,
    pub key_format: KeyFormat,
    key_identity: String,
    pub redis_state: Option<RedisState>,
    /// The tier and the rule of each `origin_limit` that refers to this zone.
    pub applied_rules: RefCell<Vec<(Tier, Rule)>>,
    /// The distinct ways in which blocks apply those directives, for lookups.
    pub applied_limits: RefCell<Vec<AppliedLimit>>,
}

impl Zone {
    /// `previous` is the running configuration's zone of the same name.
    pub(super) fn open(
        opener: &StorageOpener,
        declaration: ZoneDeclaration,
        previous: Option<&Self>,
    ) -> Result<Self, Box<dyn Error>> {
        let ZoneDeclaration { spec, rule, .. } = declaration;
        let storage_spec = StorageSpec {
            key: declaration.key_identity,
            kind: rule.kind(),
            size_bytes: spec.bytes,
            path: spec.state.as_deref(),
            id_prefix: declaration.find_id_prefix(),
        };
        let storage = opener.open(&storage_spec, previous.map(|zone| &zone.core.table.storage))?;
        let counters = match previous {
            Some(zone) => Rc::clone(&zone.core.counters),
            None => Rc::new(Counters::new()?),
        };
        let core = admission::Zone::new(Rc::clone(spec), rule, storage, counters);
        admission::attach_default_hooks(&core, &Worker);
        if !spec.billing.thresholds.is_empty() {
            core.add_hook(admission::billing::Notifications {
                write_log: |message| Log::from_cycle().write(NGX_LOG_ERR, message),
            });
        }
        let previous = previous.and_then(|zone| Some((&zone.core, zone.redis_state.as_ref()?)));
        let redis_servers = declaration.redis_servers;
        Ok(Self {
            redis_state: RedisState::open(&core, redis_servers, previous, opener.access)?,
            core,
            key_format: declaration.key_format,
            key_identity: declaration.key_identity.to_owned(),
            applied_rules: RefCell::default(),
            applied_limits: RefCell::default(),
        })
    }

    pub fn name(&self) -> &str {
        self.core.name()
    }

    pub fn uses_redis(&self, redis: &Rc<Redis>) -> bool {
        (self.redis_state.as_ref()).is_some_and(|state| Rc::ptr_eq(&state.redis, redis))
    }

    pub fn add_applied_limit(&self, limit: AppliedLimit) {
        let mut limits = self.applied_limits.borrow_mut();
        if !limits.contains(&limit) {
            limits.push(limit);
        }
    }

    /// Returns the rule for a lookup: of all `origin_limit` directives, that with the largest burst.
    pub fn get_lookup_rule(&self) -> Rule {
        let applied_rules = self.applied_rules.borrow();
        let rules = applied_rules.iter().map(|&(_, rule)| rule);
        rules.max_by_key(Rule::capacity).unwrap_or(self.core.rule)
    }

    pub(super) fn matches_declaration(&self, declaration: &ZoneDeclaration) -> bool {
        let has_redis = |redis| self.uses_redis(redis);
        (&self.core.spec, self.core.rule) == (declaration.spec, declaration.rule)
            && (&*self.key_identity, self.key_format)
                == (declaration.key_identity, declaration.key_format)
            && self.redis_state.is_some() == declaration.redis_servers.iter().any(has_redis)
    }

    /// Migrates the usage and the bans if the storage was reallocated, and logs any failure.
    pub(super) fn commit(&self, log: Log) {
        let (core, name) = (&self.core, self.name());
        if let Some(Err(error)) =
            (self.redis_state.as_ref()).map(|state| state.commit_migration(core))
        {
            let message = format_args!("origin_limit zone \"{name}\" has no .fleet file: {error}");
            log.write(NGX_LOG_ALERT, message);
        }
        let log_message = |level, message: std::fmt::Arguments| {
            log.write(
                level,
                format_args!("origin_limit zone \"{name}\": {message}"),
            );
        };
        let result = core.table.storage.activate(&core.rule, process::now());
        if let lost_count @ 1.. = core.table.storage.dropped_ban_count() {
            let message = format_args!("{lost_count} bans and overrides do not fit its new size");
            log_message(NGX_LOG_WARN, message);
        }
        log_capacity_problems(core, log, process::clocks().wall);
        match result {
            Ok(None) => {}
            Ok(Some(backup_path)) => {
                let backup_path = backup_path.display();
                let message =
                    format_args!("its state file held other counts, now kept as {backup_path}");
                log_message(NGX_LOG_WARN, message);
            }
            Err(error) => log_message(NGX_LOG_ALERT, format_args!("{error}")),
        }
    }
}
