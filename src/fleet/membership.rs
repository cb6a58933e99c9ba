//! The node count, log cursors and counters that all workers of a node share.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::key::Digest;
use super::policy_cursor::PolicyCursor;
use super::restore_schedule::RestoreSchedule;
use crate::limiter::{MINUTE, Millis, SECOND};
use crate::shared_struct;
use crate::store::Mapping;

/// Redis undercounts nodes for two census periods after an outage. A lower count is accepted after
/// this time, if no gap between heartbeats exceeded `MAX_HEARTBEAT_GAP`.
const SHRINK_DELAY: Millis = 10 * SECOND;
const MAX_HEARTBEAT_GAP: Millis = 2500;

/// Nodes that start simultaneously have all registered after this time.
const JOIN_PERIOD: Millis = 900;

/// The minimum interval between two reads of the feeds by one node.
const FEED_READ_INTERVAL: Millis = 400;

/// A node's position among the nodes that share a key.
#[derive(Clone, Copy)]
pub(super) struct NodeRank {
    pub nodes: u64,
    /// Varies by key, so that the remainders of different keys' limits go to different nodes.
    pub rank: u64,
}

/// A read position in a log in Redis. `created_at` identifies the log's key.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub created_at: u64,
    pub offset: u64,
}

shared_struct! {
    /// A [`Position`] that the workers of a node share.
    pub(super) struct Cursor {
        created_at: AtomicU64,
        offset: AtomicU64,
    }
}

impl Cursor {
    pub fn position(&self) -> Position {
        Position {
            created_at: self.created_at.load(Relaxed),
            offset: self.offset.load(Relaxed),
        }
    }

    pub fn replace(&self, position: Position) -> Position {
        Position {
            created_at: self.created_at.swap(position.created_at, Relaxed),
            offset: self.offset.swap(position.offset, Relaxed),
        }
    }
}

shared_struct! {
    struct State {
        // `inherit` reads these two fields across binary upgrades, so their offsets are fixed.
        nodes: AtomicU64,
        rank: AtomicU64,
        id: AtomicU64,
        /// 0 before the first heartbeat reply, 1 during `JOIN_PERIOD`, then 2.
        join_phase: AtomicU64,
        invalidation_count: AtomicU64,

        joined_at: AtomicU64,
        counted_at: AtomicU64,
        /// The time at which `nodes` was last confirmed, or of the last outage.
        confirmed_at: AtomicU64,
        feeds_due_at: AtomicU64,
        evicting_until: AtomicU64,
        feed_cursors: [Cursor; 2],
        policy_cursor: PolicyCursor,
        /// The configuration hash of the newest workers.
        config_hash: AtomicU64,
        full_replies: AtomicU64,
        lost_keys: AtomicU64,
        restore_schedule: RestoreSchedule,
    }
}

/// Prevents workers from resizing the file, and identifies it in `inherit`.
const SEALS: SealFlag = SealFlag::F_SEAL_SHRINK
    .union(SealFlag::F_SEAL_GROW)
    .union(SealFlag::F_SEAL_SEAL);

pub struct Membership {
    memory: Mapping,
    file: File,
    configured_nodes: u64,
}

impl Membership {
    /// `nodes` is the configured node count, used until one is restored or read from Redis.
    pub fn new(nodes: Option<u32>) -> io::Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"origin_limit", flags)?);
        file.set_len(size_of::<State>() as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SEALS))?;
        let membership = Self {
            memory: Mapping::map_file(&file)?,
            file,
            configured_nodes: nodes.unwrap_or(1).into(),
        };
        let id = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        membership.state().id.store(id, Relaxed);
        membership.state().rank.store(id >> 32, Relaxed);
        Ok(membership)
    }

    #[inline]
    fn state(&self) -> &State {
        self.memory.get_ref(0)
    }

    /// Returns the backing memfd. A binary upgrade inherits it, so that the node count survives an
    /// upgrade during an outage.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Copies the node count from the previous binary's [`Self::file`]. Returns false for any other
    /// file.
    pub fn inherit(&self, file: BorrowedFd) -> bool {
        let mut words = [[0; 8]; 2];
        let has_expected_seals = fcntl(file, FcntlArg::F_GET_SEALS) == Ok(SEALS.bits());
        let read = |file| File::from(file).read_exact_at(words.as_flattened_mut(), 0);
        if has_expected_seals && file.try_clone_to_owned().and_then(read).is_ok() {
            let [nodes, rank] = words.map(u64::from_ne_bytes);
            self.state().nodes.store(nodes, Relaxed);
            self.state().rank.store(rank, Relaxed);
        }
        has_expected_seals
    }

    /// Sets the node count to the persisted `nodes`, unless one is already known.
    pub(super) fn restore_node_count(&self, nodes: u64) {
        let _ = (self.state().nodes).compare_exchange(0, nodes, Relaxed, Relaxed);
    }

    /// Returns the node's random ID, which changes on a restart.
    pub fn id(&self) -> u64 {
        self.state().id.load(Relaxed)
    }

    /// Returns the number of nodes that share the prefix.
    #[inline]
    pub fn node_count(&self) -> u64 {
        match self.state().nodes.load(Relaxed) {
            0 => self.configured_nodes,
            counted => counted.min(1 << 20),
        }
    }

    /// Returns the number of replies that reported an out-of-memory Redis.
    pub fn out_of_memory_count(&self) -> u64 {
        self.state().full_replies.load(Relaxed)
    }

    /// Returns the number of keys that Redis lost while they contained this node's usage.
    pub fn lost_key_count(&self) -> u64 {
        self.state().lost_keys.load(Relaxed)
    }

    pub(super) fn record_out_of_memory(&self) {
        self.state().full_replies.fetch_add(1, Relaxed);
    }

    pub(super) fn record_lost_key(&self) {
        self.state().lost_keys.fetch_add(1, Relaxed);
    }

    pub(super) fn get_node_rank(&self, digest: Digest) -> NodeRank {
        NodeRank {
            nodes: self.node_count(),
            rank: u64::from(self.state().rank.load(Relaxed) as u32) + u64::from(digest as u32),
        }
    }

    /// Returns the divisor of this node's slack, or `None` before the first heartbeat reply.
    #[inline]
    pub(super) fn slack_divisor(&self) -> Option<u64> {
        let nodes = self.node_count();
        match self.state().join_phase.load(Relaxed) {
            0 => None,
            // The n-th node to join sees n nodes, and the sum of 1 / (n * (n + 1)) is below 1.
            1 => Some(nodes * (nodes + 1)),
            _ => Some(nodes),
        }
    }

    /// Returns a counter whose increment invalidates the rejection caches of all workers.
    #[inline]
    pub(super) fn invalidation_count(&self) -> u64 {
        self.state().invalidation_count.load(Relaxed)
    }

    pub(super) fn invalidate_rejections(&self) {
        self.state().invalidation_count.fetch_add(1, Relaxed);
    }

    pub(super) fn feed_cursor(&self, index: usize) -> &Cursor {
        &self.state().feed_cursors[index]
    }

    pub(super) fn policy_cursor(&self) -> &PolicyCursor {
        &self.state().policy_cursor
    }

    /// Makes `config_hash` the current configuration, and a read of the feeds due.
    pub(super) fn register_worker(&self, config_hash: u64) {
        self.state().config_hash.store(config_hash, Relaxed);
        self.make_feeds_due();
    }

    pub(super) fn make_feeds_due(&self) {
        self.state().feeds_due_at.store(0, Relaxed);
    }

    pub(super) fn restore_schedule(&self) -> &RestoreSchedule {
        &self.state().restore_schedule
    }

    pub(super) fn is_current_config(&self, config_hash: u64) -> bool {
        self.state().config_hash.load(Relaxed) == config_hash
    }

    /// Returns true for at most one worker per `FEED_READ_INTERVAL`.
    pub(super) fn try_claim_feeds(&self, now: Millis) -> bool {
        let next = |due_at| (due_at <= now).then_some(now + FEED_READ_INTERVAL);
        let claim = (self.state().feeds_due_at).try_update(Relaxed, Relaxed, next);
        claim.is_ok()
    }

    /// Records data loss without a disconnect. Returns true if it also occurred in the last minute.
    /// Redis is then evicting, and a full restore would only evict other keys.
    pub(super) fn record_data_loss(&self, now: Millis) -> bool {
        now < self.state().evicting_until.swap(now + MINUTE, Relaxed)
    }

    /// Applies a heartbeat's result. A lower `nodes` takes effect only after `SHRINK_DELAY`.
    pub(super) fn update_node_count(&self, nodes: u64, rank: u64, now: Millis) {
        let state = self.state();
        let is_first = state.join_phase.fetch_max(1, Relaxed) == 0;
        if is_first {
            state.joined_at.store(now, Relaxed);
        } else if now >= state.joined_at.load(Relaxed) + JOIN_PERIOD {
            state.join_phase.store(2, Relaxed);
        }
        let has_gap = now > state.counted_at.swap(now, Relaxed) + MAX_HEARTBEAT_GAP;
        if is_first || has_gap || nodes >= self.node_count() {
            state.confirmed_at.store(now, Relaxed);
        }
        if nodes >= self.node_count() || now >= state.confirmed_at.load(Relaxed) + SHRINK_DELAY {
            state.nodes.store(nodes, Relaxed);
            state.rank.store(rank, Relaxed);
        }
    }

    /// Restarts `SHRINK_DELAY`, because counts after an outage are too low.
    pub(super) fn record_outage(&self, now: Millis) {
        self.state().confirmed_at.store(now, Relaxed);
    }
}
