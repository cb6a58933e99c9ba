//! The zones and Redis servers of one configuration, which the `http` and `stream` blocks share.
//!
//! The registry is the configuration of a core module, so it exists before either block is parsed.
//! The first block to declare a name opens it, and the other must declare it identically.

mod capacity_log;
mod redis;
mod redis_state;
mod upgrade;
mod zone;

use std::collections::HashMap;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

use nginx_sys::{NGX_PROCESS_SIGNALLER, ngx_cycle_t, ngx_inherited, ngx_test_config};

pub use self::capacity_log::log_capacity_problems;
pub use self::redis::Redis;
pub use self::zone::{Zone, ZoneDeclaration};
use super::sys::log::Log;
use super::sys::parser::{ConfigFailure, Parser, to_path};
use super::sys::{pool, process};
use crate::admission::gate::GateQueue;
use crate::config::{ConfigError, RedisSpec};
use crate::limiter::queue::QueueHeads;
use crate::store::{Shared, StateFileAccess, StorageOpener};

/// The registry of the last accepted configuration. A reload migrates its state.
static CURRENT: AtomicPtr<Registry> = AtomicPtr::new(null_mut());

/// The core module's index in a cycle's `conf_ctx`.
static MODULE_INDEX: AtomicUsize = AtomicUsize::new(0);

/// It is mutable while the configuration is parsed, and immutable after [`Self::commit`].
#[derive(Default)]
pub struct Registry {
    zones: Vec<Rc<Zone>>,
    zone_index_by_name: HashMap<String, usize>,
    zone_name_by_state: HashMap<PathBuf, String>,
    redis_servers: Vec<Rc<Redis>>,
    /// Shared by all gate queues. `None` if there is no queue.
    pub queue_heads: Option<Rc<Shared<QueueHeads>>>,
    pub queues: Vec<&'static GateQueue>,
}

impl Registry {
    /// Creates an empty registry in the pool of `cycle`. Returns null if allocation fails.
    ///
    /// # Safety
    ///
    /// `cycle` is being configured, and nginx stores the result at `module_index` of its `conf_ctx`.
    pub unsafe fn create(cycle: &ngx_cycle_t, module_index: usize) -> *mut Self {
        MODULE_INDEX.store(module_index, Relaxed);
        // SAFETY: a cycle's pool is live while the cycle is configured.
        unsafe { pool::store_in_pool(cycle.pool, Self::default()) }.unwrap_or_default()
    }

    /// # Safety
    ///
    /// The registry of `cycle` is not committed yet, and no other reference to it is in use.
    pub unsafe fn from_cycle(cycle: &ngx_cycle_t) -> &'static mut Self {
        // SAFETY: `create` stored it at this index when the module was loaded.
        unsafe { &mut *(*cycle.conf_ctx.add(MODULE_INDEX.load(Relaxed))).cast() }
    }

    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: `drop` clears the pointer.
        unsafe { CURRENT.load(Relaxed).as_ref() }
    }

    pub fn iter_zones(&self) -> impl Iterator<Item = &Zone> {
        self.zones.iter().map(Rc::as_ref)
    }

    pub fn find_zone(&self, name: &str) -> Option<&Zone> {
        Some(&self.zones[*self.zone_index_by_name.get(name)?])
    }

    /// Returns the servers that at least one zone uses. No worker connects to the others.
    pub fn iter_used_redis_servers(&self) -> impl Iterator<Item = &Rc<Redis>> {
        (self.redis_servers.iter())
            .filter(|redis| self.iter_zones().any(|zone| zone.uses_redis(redis)))
    }

    /// Registers `spec`, or returns the server that the other block has registered under its name.
    pub fn open_redis(
        &mut self,
        parser: &Parser,
        spec: RedisSpec,
    ) -> Result<Rc<Redis>, ConfigFailure> {
        match (self.redis_servers.iter()).find(|redis| redis.spec.name == spec.name) {
            Some(redis) if redis.spec == spec => Ok(Rc::clone(redis)),
            Some(_) => Err(create_mismatch_error("origin_limit_redis", &spec.name).into()),
            None => {
                let running_servers = Self::current().map_or(&[][..], |old| &old.redis_servers);
                let redis = Rc::new(Redis::new(parser, spec, running_servers)?);
                Ok(Rc::clone(self.redis_servers.push_mut(redis)))
            }
        }
    }

    /// Creates the `opener` argument of [`Self::open_zone`].
    pub fn create_opener(parser: &Parser) -> StorageOpener<'_> {
        let running_zones = Self::current().into_iter().flat_map(Self::iter_zones);
        StorageOpener {
            access: get_state_file_access(),
            owner: to_path(&parser.cycle().conf_file),
            clocks: process::clocks(),
            open_files: running_zones.map(|zone| &zone.core.table.storage).collect(),
            new_secret: Default::default(),
        }
    }

    /// Opens a zone's storage, or returns the zone that the other block has opened under its name.
    /// It modifies nothing that the running configuration uses, since this one may be rejected.
    pub fn open_zone(
        &mut self,
        opener: &StorageOpener,
        declaration: ZoneDeclaration,
    ) -> Result<Rc<Zone>, ConfigFailure> {
        let ZoneDeclaration { spec, location, .. } = declaration;
        if let Some(&index) = self.zone_index_by_name.get(&spec.name) {
            let zone = &self.zones[index];
            return match zone.matches_declaration(&declaration) {
                true => Ok(Rc::clone(zone)),
                false => Err(location.attach_to_error(create_mismatch_error("zone", &spec.name))),
            };
        }
        if let Some(state_path) = &spec.state
            && let Some(other_name) =
                (self.zone_name_by_state).insert(state_path.clone(), spec.name.clone())
        {
            let state_path = state_path.display();
            let problem = format_args!("zone \"{other_name}\" has state={state_path} too");
            let error = ConfigError::conflict(problem, "give each zone its own file");
            return Err(location.attach_to_error(error));
        }
        let previous = Self::current().and_then(|registry| registry.find_zone(&spec.name));
        let zone = Zone::open(opener, declaration, previous).map_err(|error| {
            location.attach_to_error(format_args!("zone \"{}\": {error}", spec.name))
        })?;
        (self.zone_index_by_name).insert(spec.name.clone(), self.zones.len());
        Ok(Rc::clone(self.zones.push_mut(Rc::new(zone))))
    }

    /// Returns the state that all gate queues share. A reload reuses it.
    pub fn open_queue_heads(&mut self) -> std::io::Result<Rc<Shared<QueueHeads>>> {
        let running_heads = || Self::current()?.queue_heads.clone();
        let heads = match self.queue_heads.take().or_else(running_heads) {
            Some(heads) => heads,
            None => Rc::new(Shared::new()?),
        };
        Ok(Rc::clone(self.queue_heads.insert(heads)))
    }

    /// Migrates the zones' state, and makes this the current registry. Call it once nginx has
    /// accepted the configuration.
    pub fn commit(&'static self, log: Log) {
        self.iter_zones().for_each(|zone| zone.commit(log));
        CURRENT.store(std::ptr::from_ref(self).cast_mut(), Relaxed);
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = CURRENT.compare_exchange(self, null_mut(), Relaxed, Relaxed);
    }
}

fn create_mismatch_error(kind: &str, name: &str) -> ConfigError {
    ConfigError::conflict(
        format_args!("{kind} \"{name}\" is declared differently in http and in stream"),
        "declare it identically in both blocks, or rename one",
    )
}

/// Returns this process's access mode for state files.
fn get_state_file_access() -> StateFileAccess {
    // SAFETY: nginx sets these globals before it parses a configuration.
    let (is_test, is_upgrade) = unsafe { (ngx_test_config != 0, ngx_inherited != 0) };
    if process::has_role(NGX_PROCESS_SIGNALLER) {
        StateFileAccess::Ignore
    } else if is_test {
        StateFileAccess::Inspect
    } else if is_upgrade {
        StateFileAccess::Inherit
    } else {
        StateFileAccess::Own
    }
}
