//! The node-wide accounts of the tenants of a weighted queue.
//!
//! Updates are single atomic operations. A race with an eviction can apply one charge to the wrong
//! tenant, which affects only the order of a few waiters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::tenant_table::TenantId;
use crate::shared_struct;

const BUCKET_COUNT: usize = 1024;
const WAYS: usize = 8;

shared_struct! {
    pub(super) struct AccountTable {
        buckets: [[Account; WAYS]; BUCKET_COUNT],
    }
}

shared_struct! {
    pub(super) struct Account {
        /// 0 for a free way.
        tenant_id: AtomicU64,
        /// The virtual time at which the tenant's next fetch may start.
        pub tag: AtomicU64,
        /// The part of `tag` that running fetches have prepaid.
        pub prepayment: AtomicU64,
        /// The moving average of the usage of the tenant's fetches, or 0 before the first has ended.
        pub mean_usage: AtomicU64,
    }
}

impl AccountTable {
    pub fn find(&self, id: TenantId) -> Option<&Account> {
        (self.get_bucket(id).iter()).find(|account| account.tenant_id.load(Relaxed) == id.0)
    }

    /// A new account has `initial_tag`. It replaces the account with the lowest tag, which is the
    /// one that has been idle for longest or owes least.
    pub fn find_or_insert(&self, id: TenantId, initial_tag: u64) -> &Account {
        self.find(id).unwrap_or_else(|| {
            let get_eviction_order = |account: &&Account| {
                let is_used = account.tenant_id.load(Relaxed) != 0;
                (is_used, account.tag.load(Relaxed))
            };
            let account = self.get_bucket(id).iter().min_by_key(get_eviction_order);
            let account = account.expect("a bucket has at least one way");
            account.tag.store(initial_tag, Relaxed);
            account.prepayment.store(0, Relaxed);
            account.mean_usage.store(0, Relaxed);
            account.tenant_id.store(id.0, Relaxed);
            account
        })
    }

    pub fn reset_tags(&self) {
        (self.buckets.as_flattened().iter()).for_each(|account| account.tag.store(0, Relaxed));
    }

    fn get_bucket(&self, id: TenantId) -> &[Account; WAYS] {
        &self.buckets[id.0 as usize % BUCKET_COUNT]
    }
}
