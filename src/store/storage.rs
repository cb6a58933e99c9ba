//! `Storage`: the memory that holds a zone's usage, and its migration across a reload.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::backing::Backing;
use super::migration::Migration;
use super::persistent_clock::Clocks;
use super::state_file::{StateFileError, TempFile};
use super::system_host::is_alive;
use super::zone_memory::ZoneMemory;
use crate::limiter::{Fingerprint, HOUR, Millis, Rule, RuleKind, Slots, saturate_to_u32};

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("no shared memory: {0}")]
    Memory(io::Error),
    #[error("state file {} {cause}", .path.display())]
    File {
        path: PathBuf,
        cause: StateFileError,
    },
    #[error(
        "state file {} {edit}: undo the change, or, to start empty on purpose, move the file away \
         or give state= another path",
        .path.display()
    )]
    WouldLoseUsage {
        path: PathBuf,
        edit: DestructiveEdit,
    },
}

/// A configuration change that a state file's usage would not survive.
#[derive(Debug, thiserror::Error)]
pub enum DestructiveEdit {
    #[error("holds the usage of {}, which another kind of limit or period would discard", describe_kind(*.0))]
    Kind(RuleKind),
    #[error("holds {key_count} retained keys, and a zone of the new size has room for {capacity}")]
    Size { key_count: usize, capacity: usize },
    #[error(
        "holds the usage of a sliding window, which a change of redis=, of its prefix= or of the \
         zone's name would discard"
    )]
    Redis,
}

fn describe_kind(kind: RuleKind) -> String {
    match kind {
        RuleKind::Calendar { unit } => format!("a quota with period={}", unit.name()),
        RuleKind::Window { length } => format!("a quota with a window of {}h", length / HOUR),
        RuleKind::Bucket | RuleKind::Slots => "a rate or a concurrency limit".to_owned(),
    }
}

impl StorageError {
    pub(super) fn for_file(path: &Path) -> impl FnOnce(StateFileError) -> Self {
        move |problem| Self::File {
            path: path.to_owned(),
            cause: problem,
        }
    }
}

/// The work that is deferred until nginx has accepted the configuration.
pub(super) struct PendingActivation {
    pub opened_at: Clocks,
    /// The memory to copy from, if the zone has new memory.
    pub source: Option<Rc<Backing>>,
    /// `Some` if other processes may still charge `source`.
    pub migration: Option<Rc<Migration>>,
    pub temp_file: Option<TempFile>,
    pub should_back_up_file: bool,
}

pub struct Storage {
    pub(super) backing: Rc<Backing>,
    /// The memory of this concurrency zone before each resize. Old workers still release slots
    /// there.
    pub(super) predecessors: Vec<Rc<Backing>>,
    /// The migrations from the memory of this quota or rate zone before each resize.
    pub(super) migrations: RefCell<Vec<Rc<Migration>>>,
    activation: Cell<Option<PendingActivation>>,
    /// The zone's rule, which `activate` sets.
    rule: Cell<Option<Rule>>,
    is_registered: Cell<bool>,
    dropped_ban_count: Cell<usize>,
}

impl Storage {
    pub(super) fn new(
        backing: Rc<Backing>,
        predecessors: Vec<Rc<Backing>>,
        migrations: Vec<Rc<Migration>>,
        activation: PendingActivation,
    ) -> Self {
        Self {
            backing,
            predecessors,
            migrations: RefCell::new(migrations),
            activation: Cell::new(Some(activation)),
            rule: Cell::new(None),
            is_registered: Cell::new(false),
            dropped_ban_count: Cell::new(0),
        }
    }

    #[inline]
    pub fn memory(&self) -> &ZoneMemory {
        &self.backing.memory
    }

    /// Converts `monotonic` to the zone's monotonic time. Bans always use this clock.
    #[inline]
    pub fn to_zone_time(&self, monotonic: Millis) -> Millis {
        monotonic.wrapping_add(self.backing.clock_offset)
    }

    /// Returns the `now` argument for the `Limiter`. A process that holds slots passes
    /// `Holder::epoch` instead.
    #[inline]
    pub fn now(&self, clocks: Clocks) -> Millis {
        self.backing.now(clocks)
    }

    /// Returns whether workers may still use the memory from before a resize.
    pub fn has_unfinished_migration(&self) -> bool {
        (self.migrations.borrow().iter()).any(|migration| !migration.is_finished())
    }

    pub fn has_predecessors(&self) -> bool {
        !self.predecessors.is_empty()
    }

    /// Returns `slots` reduced by the slots that `key` still holds in `predecessors`.
    #[inline]
    pub fn subtract_predecessor_slots(&self, slots: Slots, key: Fingerprint) -> Slots {
        self.predecessors.iter().fold(slots, |slots, predecessor| {
            let rule = Rule::Slots(slots);
            let decision =
                predecessor
                    .memory
                    .limiter()
                    .peek_decision(key, &rule, 0, predecessor.epoch());
            Slots::new(saturate_to_u32(decision.remaining))
        })
    }

    /// Counts the slots held by all keys of a concurrency zone, including `predecessors`.
    pub fn count_held_slots(&self, epoch: Millis) -> u64 {
        let predecessor_counts = self.predecessors.iter().map(|predecessor| {
            predecessor
                .memory
                .limiter()
                .count_held_slots(predecessor.epoch())
        });
        self.memory().limiter().count_held_slots(epoch) + predecessor_counts.sum::<u64>()
    }

    /// Copies usage and bans into the zone's new memory, if any, and publishes a new state file.
    /// Returns the backup path if an existing state file with other usage was renamed.
    pub fn activate(
        &self,
        rule: &Rule,
        monotonic: Millis,
    ) -> Result<Option<PathBuf>, StorageError> {
        let Some(activation) = self.activation.take() else {
            return Ok(None);
        };
        self.rule.set(Some(*rule));
        let elapsed_ms = monotonic.saturating_sub(activation.opened_at.monotonic);
        let wall = activation.opened_at.wall + elapsed_ms;
        let clocks = Clocks { monotonic, wall };

        if let Some(source) = &activation.source {
            let (target_memory, source_memory) = (self.memory(), &source.memory);
            let memories = [source_memory, target_memory];
            Migration::copy_usage(
                activation.migration.as_deref(),
                memories,
                rule,
                self.now(clocks),
            );
            let dropped_count = target_memory
                .bans()
                .copy_from(source_memory.bans(), self.to_zone_time(monotonic));
            self.dropped_ban_count.set(dropped_count);
        }
        let mut migrations = self.migrations.borrow_mut();
        migrations.retain(|migration| migration.merge_all(&self.backing, rule, clocks, is_alive));
        migrations.extend(activation.migration);

        let Some((temp_file, file)) = activation.temp_file.zip(self.backing.file.as_ref()) else {
            return Ok(None);
        };
        temp_file
            .publish(file, activation.should_back_up_file)
            .map_err(|error| StorageError::for_file(temp_file.path())(error.into()))
    }

    /// The number of manual bans and overrides that did not fit after the zone was shrunk.
    pub fn dropped_ban_count(&self) -> usize {
        self.dropped_ban_count.get()
    }

    /// Runs periodic maintenance. Every process that charges the zone must call it once, and one of
    /// them a few times per second.
    pub fn run_maintenance(&self, clocks: Clocks, is_alive: impl Fn(u32) -> bool) {
        if !self.is_registered.replace(true) {
            self.backing.register_process(std::process::id(), &is_alive);
        }
        if self.backing.file.is_some() {
            self.memory().clock().checkpoint(clocks);
        }
        let predecessor_holders = self
            .predecessors
            .iter()
            .filter_map(|predecessor| predecessor.memory.holders());
        predecessor_holders.for_each(|holders| holders.advance_epoch(&is_alive));
        if let Some(rule) = self.rule.get() {
            for migration in self.migrations.borrow().iter() {
                migration.merge_next_sets(&self.backing, &rule, clocks, &is_alive);
            }
        }
    }
}
