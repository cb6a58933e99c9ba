//! Connects a request to the shared parts of the adapter.

use std::cell::RefCell;

use super::state::Context;
use super::{keys, meter};
use crate::admission::{Check, RequestState};
use crate::config::MeterSpec;
use crate::nginx::adapter::LimitedClient;
use crate::nginx::conf::key::{DefinedKey, ZoneKey};
use crate::nginx::conf::zone::Zone;
use crate::nginx::sys::request::Request;

impl LimitedClient for Request {
    const IS_CONNECTION: bool = false;

    #[inline(always)]
    fn find_state(&self) -> Option<&RefCell<RequestState>> {
        Context::find(self).map(|context| &context.state)
    }

    #[inline(always)]
    fn evaluate_zone_key(&self, key: &ZoneKey) -> &[u8] {
        keys::evaluate_zone_key(key, self)
    }

    fn evaluate_defined_key(&self, key: &DefinedKey) -> &[u8] {
        keys::evaluate_defined_key(key, self)
    }

    #[inline(always)]
    fn is_key_ambiguous(&self, key: &ZoneKey) -> bool {
        keys::is_ambiguous(key, self)
    }

    fn is_preflight(&self) -> bool {
        keys::is_preflight(self)
    }

    fn count_empty_key(&self, zone: &'static Zone) {
        keys::count_empty_key(zone, Some(self));
    }

    fn reserve_metered_cost(&self, spec: MeterSpec, check: Check) -> Option<Check> {
        meter::reserve(spec, check, self)
    }
}
