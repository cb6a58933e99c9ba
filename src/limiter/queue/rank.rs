//! The order in which waiters are served.

/// The `priority=` value, from 0 to 9. Higher priorities are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(u8);

impl Priority {
    pub const COUNT: usize = 10;
    const MAX_VALUE: u8 = Self::COUNT as u8 - 1;

    /// Clamps `value` to 9.
    pub fn new(value: u64) -> Self {
        Self(value.min(Self::MAX_VALUE.into()) as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=Self::MAX_VALUE).map(Self)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A waiter's node-wide arrival sequence number, starting at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(super) u64);

/// A waiter's sort key: priority, then round, then ticket. The lowest rank is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(pub u128);

impl Rank {
    /// A rank uses 112 bits, which leaves 16 for a lane's tag.
    const TICKET_BITS: u32 = 54;
    const ROUND_BITS: u32 = 54;

    pub fn new(priority: Priority, round: u64, ticket: Ticket) -> Self {
        let inverted_priority = u128::from(Priority::MAX_VALUE - priority.0);
        let priority_and_round = inverted_priority << Self::ROUND_BITS | u128::from(round);
        Self(priority_and_round << Self::TICKET_BITS | u128::from(ticket.0))
    }

    pub fn priority(self) -> Priority {
        let inverted_priority = (self.0 >> (Self::ROUND_BITS + Self::TICKET_BITS)) as u8;
        Priority(Priority::MAX_VALUE.saturating_sub(inverted_priority))
    }

    pub fn round(self) -> u64 {
        (self.0 >> Self::TICKET_BITS) as u64 & ((1 << Self::ROUND_BITS) - 1)
    }

    pub fn ticket(self) -> Ticket {
        Ticket(self.0 as u64 & ((1 << Self::TICKET_BITS) - 1))
    }
}
