//! Wraps loom's atomics in the API that the limiter uses.
//!
//! Loom treats a `SeqCst` access as `AcqRel`, but models a `SeqCst` fence. Each `SeqCst` access is
//! therefore surrounded by fences, and weaker orderings stay as weak as the memory model allows.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::atomic::fence;

fn with_fences<T>(order: Ordering, access: impl FnOnce() -> T) -> T {
    let fence_if_needed = || (order == SeqCst).then(|| fence(SeqCst));
    fence_if_needed();
    let result = access();
    fence_if_needed();
    result
}

/// Loom has no 128-bit atomic, so each atomic stores an index into `values`.
pub struct Atomic<T> {
    value_index: loom::sync::atomic::AtomicUsize,
    values: Mutex<Vec<T>>,
}

pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicU128 = Atomic<u128>;

impl<T: Default> Default for Atomic<T> {
    fn default() -> Self {
        Self {
            value_index: Default::default(),
            values: Mutex::new(vec![T::default()]),
        }
    }
}

impl<T: Copy + PartialEq> Atomic<T> {
    pub fn load(&self, order: Ordering) -> T {
        self.get_value(with_fences(order, || self.value_index.load(order)))
    }

    pub fn store(&self, value: T, order: Ordering) {
        with_fences(order, || {
            self.value_index.store(self.intern_value(value), order)
        });
    }

    pub fn compare_exchange(
        &self,
        old: T,
        new: T,
        order: Ordering,
        failure: Ordering,
    ) -> Result<T, T> {
        let [old, new] = [old, new].map(|value| self.intern_value(value));
        let result = with_fences(order, || {
            self.value_index.compare_exchange(old, new, order, failure)
        });
        result
            .map(|old| self.get_value(old))
            .map_err(|actual| self.get_value(actual))
    }

    pub fn try_update(
        &self,
        order: Ordering,
        failure: Ordering,
        update: impl Fn(T) -> Option<T>,
    ) -> Result<T, T> {
        let mut old = self.load(failure);
        while let Some(new) = update(old) {
            match self.compare_exchange(old, new, order, failure) {
                Ok(old) => return Ok(old),
                Err(actual) => old = actual,
            }
        }
        Err(old)
    }

    fn get_value(&self, value_index: usize) -> T {
        self.values.lock().unwrap()[value_index]
    }

    fn intern_value(&self, value: T) -> usize {
        let mut values = self.values.lock().unwrap();
        values
            .iter()
            .position(|&stored| stored == value)
            .unwrap_or_else(|| {
                values.push(value);
                values.len() - 1
            })
    }
}

impl AtomicU128 {
    pub fn fetch_or(&self, bits: u128, order: Ordering) -> u128 {
        let updated = self.try_update(order, Ordering::Relaxed, |old| Some(old | bits));
        updated.expect("the update closure always returns Some")
    }
}

impl AtomicU64 {
    pub fn fetch_add(&self, amount: u64, order: Ordering) -> u64 {
        let added = self.try_update(order, Ordering::Relaxed, |old| Some(old + amount));
        added.expect("the update closure always returns Some")
    }
}
