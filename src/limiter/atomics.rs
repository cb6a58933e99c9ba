//! The table's atomic types. `tests/models` substitutes loom's atomics for this module.

pub use std::sync::atomic::{AtomicU32, AtomicU64};

pub use portable_atomic::AtomicU128;
