//! Numbers the operations that one node sends for one key.
//!
//! Redis applies a sequence number at most once (`sequence.lua`). When the result of an operation
//! is unknown, the node sets a **fence**. Its next operation makes Redis reject all earlier ones,
//! and revert the debits that the node has not confirmed. So the node never guesses: it ignores the
//! replies to fenced operations, and reports whatever it admitted in their place.

const ID_BITS: u32 = 40;
const MAX_SINCE_FENCE: u32 = (1 << 22) - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Writer {
    /// Random, and 0 before the first operation.
    pub id: u64,
    /// The number of the last operation.
    pub sequence: u32,
    /// The number of operations since the last fence.
    pub since_fence: u32,
    /// No operation after the last fence has been confirmed.
    pub has_unconfirmed_fence: bool,
}

/// Identifies an operation. The default is that of a read, which has no number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct OpId {
    pub writer_id: u64,
    pub sequence: u32,
}

impl Writer {
    /// Numbers the next operation. A writer without an ID takes the high bits of `random`.
    #[inline]
    pub fn start_op(&mut self, random: u64) -> OpId {
        if self.id == 0 {
            self.id = (random >> (u64::BITS - ID_BITS)).max(1);
        }
        self.sequence = self.sequence.wrapping_add(1);
        self.since_fence = (self.since_fence + 1).min(MAX_SINCE_FENCE);
        OpId {
            writer_id: self.id,
            sequence: self.sequence,
        }
    }

    pub fn has_sent(&self, op: OpId) -> bool {
        op.writer_id == self.id && self.id != 0
    }

    pub fn has_fenced(&self, op: OpId) -> bool {
        self.has_sent(op) && self.count_later_ops(op) >= self.since_fence
    }

    pub fn set_fence(&mut self) {
        (self.since_fence, self.has_unconfirmed_fence) = (0, true);
    }

    /// Sets a fence after `op` has failed, unless there is one already.
    pub fn fence_op(&mut self, op: OpId) {
        if !self.has_fenced(op) {
            self.set_fence();
        }
    }

    pub fn has_unsent_fence(&self) -> bool {
        self.has_unconfirmed_fence && self.since_fence == 0
    }

    /// Returns whether Redis, which is `lead` numbers ahead of `op`, has a number that this writer
    /// has not used. The writer was then loaded from an outdated or copied file.
    pub fn is_outdated(&self, op: OpId, lead: u64) -> bool {
        self.has_sent(op) && lead > self.count_later_ops(op).into()
    }

    /// Returns a word with the ID and the fence. The sequence number is stored separately.
    pub fn to_word(self) -> u64 {
        self.id << 24 | u64::from(self.since_fence) << 1 | u64::from(self.has_unconfirmed_fence)
    }

    pub fn from_word(word: u64, sequence: u32) -> Self {
        Self {
            id: word >> 24,
            sequence,
            since_fence: (word >> 1) as u32 & MAX_SINCE_FENCE,
            has_unconfirmed_fence: word & 1 == 1,
        }
    }

    fn count_later_ops(&self, op: OpId) -> u32 {
        self.sequence.wrapping_sub(op.sequence)
    }
}
