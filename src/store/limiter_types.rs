//! `Shareable` for the limiter's types that are not defined with `shared_struct!`.
#![allow(unsafe_code)]

use crate::limiter::billing::{ColdRow, HotRow, ReplicationRow, RowsHeader};
use crate::limiter::{Histogram, HolderRegistry, Lock, TableCounters};
use crate::shareable::Shareable;

// SAFETY: its fields are native atomics.
unsafe impl Shareable for TableCounters {}
// SAFETY: its fields are native atomics.
unsafe impl Shareable for HolderRegistry {}
// SAFETY: its fields are native atomics.
unsafe impl<const N: usize> Shareable for Histogram<N> {}
// SAFETY: its fields are native atomics.
unsafe impl Shareable for Lock {}
// SAFETY: its fields are native atomics.
unsafe impl Shareable for RowsHeader {}
// SAFETY: its fields are native atomics, and one lock-free `AtomicU128`.
unsafe impl Shareable for HotRow {}
// SAFETY: its fields are native atomics.
unsafe impl Shareable for ColdRow {}
// SAFETY: its fields are native atomics.
unsafe impl Shareable for ReplicationRow {}
