//! Limits that a fleet of nodes shares through Redis.
//!
//! Every module but `link` is a state machine without a clock or I/O. `usage`, `leases`, `policy`
//! and `heartbeat` send [`Call`]s through one `client`, and consume the resulting [`Event`]s.
//! A [`Link`] transports both. The workers of a node share a [`Membership`], a [`Health`], and one
//! [`Ledger`] per zone.

mod client;
mod evictions;
mod health;
mod heartbeat;
mod key;
pub mod leases;
mod link;
mod listing;
mod member;
mod membership;
mod message;
mod policy;
mod policy_cursor;
mod queries;
mod restore_schedule;
mod usage;

pub use client::{Client, Notice, Source, Tickets};
pub use health::{Health, LATENCY_BOUNDS};
pub use key::{Digest, KeyPrefix, ZoneId};
pub use link::{Endpoint, Link};
pub use listing::{Listing, ListingError, ScanCursor};
pub use member::Member;
pub use membership::Membership;
pub use message::{Call, Event, Scope, Script};
pub use policy::{PolicyKey, PolicyZone, Topic};
pub use queries::{PendingQuery, Queries, ScriptQuery};
pub use usage::{
    Fallback, KeyRequest, Ledger, LedgerDraft, LedgerFile, LegacyLedger, Receipt, ReconcileScope,
    RowCommand, SharedZone, StoredPeriod, StoredRow, Submission, Usage, UsageResult,
};
