//! The messages between a worker's client and its link. None borrows from a request.

use std::ops::Range;
use std::time::Duration;

/// A Lua script that takes one argument for each operation, and returns one string.
#[derive(Debug)]
pub struct Script {
    text: &'static str,
    hash: String,
}

/// Operations for one script, each a key and its argument.
///
/// Any range of them can run as one `EVALSHA`, in which `KEYS[i]` goes with `ARGV[i]`. Companion
/// keys follow the others. The link splits a call where its keys may be on different shards.
#[derive(Debug)]
pub struct Call {
    pub id: u64,
    pub script: &'static Script,
    bytes: Vec<u8>,
    /// The ranges of each operation's key, companion key and argument in `bytes`.
    ranges: Vec<[Range<usize>; 3]>,
}

/// Each operation of a call is in exactly one `Reply` or `Failed`, up to a minute after the send.
#[derive(Debug)]
pub enum Event {
    Reply {
        id: u64,
        ops: Range<usize>,
        reply: Vec<u8>,
        latency: Duration,
    },
    /// Redis may or may not have applied the operations.
    Failed {
        id: u64,
        ops: Range<usize>,
        scope: Scope,
        /// An error message without credentials.
        reason: String,
    },
    /// A connection was closed, or a shard has recovered. Redis may have lost data.
    Disconnected,
}

/// The set of keys that a failure affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    /// Keys on other shards may be available.
    Shard,
}

impl Script {
    pub fn new(text: &'static str) -> Self {
        let hash = redis::Script::new(text).get_hash().to_owned();
        Self { text, hash }
    }

    pub fn text(&self) -> &'static str {
        self.text
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }
}

impl Call {
    pub fn new(id: u64, script: &'static Script) -> Self {
        Self {
            id,
            script,
            bytes: Vec::with_capacity(256),
            ranges: Vec::new(),
        }
    }

    pub fn push(&mut self, key: &[u8], argument: &[u8]) {
        self.push_with_companion(key, &[], argument);
    }

    /// `companion` must be in the cluster slot of `key`. All operations of a call have one, or none.
    pub fn push_with_companion(&mut self, key: &[u8], companion: &[u8], argument: &[u8]) {
        let mut append = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        self.ranges
            .push([append(key), append(companion), append(argument)]);
    }

    pub fn op_count(&self) -> usize {
        self.ranges.len()
    }

    pub fn key(&self, op: usize) -> &[u8] {
        &self.bytes[self.ranges[op][0].clone()]
    }

    pub fn argument(&self, op: usize) -> &[u8] {
        &self.bytes[self.ranges[op][2].clone()]
    }

    /// Returns the command for `ops`: `EVALSHA` if `by_hash`, otherwise `EVAL`.
    pub fn build_command(&self, ops: Range<usize>, by_hash: bool) -> redis::Cmd {
        let mut command = redis::Cmd::with_capacity(3 + 3 * ops.len(), 64 + 400 * ops.len());
        match by_hash {
            true => command.arg("EVALSHA").arg(self.script.hash()),
            false => command.arg("EVAL").arg(self.script.text()),
        };
        self.append_arguments(ops, &mut command);
        command
    }

    /// Appends the number of keys, the keys and the arguments of `ops` to `command`.
    pub fn append_arguments(&self, ops: Range<usize>, command: &mut redis::Cmd) {
        let ranges = &self.ranges[ops];
        let columns: &[usize] = match ranges[0][1].is_empty() {
            true => &[0, 2],
            false => &[0, 1, 2],
        };
        command.arg(ranges.len() * (columns.len() - 1));
        for &column in columns {
            for op in ranges {
                command.arg(&self.bytes[op[column].clone()]);
            }
        }
    }
}
