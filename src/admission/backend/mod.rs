//! The stores in which a zone can count. Each zone selects one at startup.

mod interface;
mod local;
mod local_billing;
mod local_slots;
mod redis;
mod redis_slots;

pub(super) use interface::Backend;
pub(super) use local::LocalUsage;
pub(super) use local_billing::LocalBilling;
pub(super) use local_slots::LocalSlots;
pub(super) use redis::{RedisUsage, RedisZone};
pub(super) use redis_slots::RedisSlots;
