//! The refunds of a key that Redis has not confirmed, in the order in which they are reported.

use smallvec::SmallVec;

use crate::fleet::usage::limit::Limit;
use crate::limiter::{Millis, Permits};

/// Further refunds are merged with the nearest one.
pub const MAX_REFUNDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refund {
    /// The admission time.
    pub at: Millis,
    pub permits: Permits,
    /// In a window, the timestamp of the permits' batch in Redis, or 0 if it is unknown. In a
    /// bucket, the time at which the permits have leaked.
    pub position: Millis,
    pub is_sent: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Refunds {
    pub items: SmallVec<Refund, 4>,
    /// The running total of the refunds before `items`.
    pub base: Permits,
}

impl Refunds {
    pub fn total(&self) -> Permits {
        self.items.iter().map(|refund| refund.permits).sum()
    }

    pub fn push(&mut self, refund: Refund, limit: &Limit) {
        self.items.push(refund);
        let distances =
            (self.items.array_windows()).map(|[left, right]| left.at.abs_diff(right.at));
        if let Some((_, index)) = distances.zip(0..).min()
            && self.items.len() > MAX_REFUNDS
        {
            let next = self.items.remove(index + 1);
            self.items[index] = merge_refunds(self.items[index], next, limit);
        }
    }

    /// Removes the refunds up to the running `total`, and passes each part to `on_removed`.
    pub fn confirm(&mut self, total: Permits, mut on_removed: impl FnMut(Millis, Permits)) {
        while self.base < total
            && let Some(first) = self.items.first_mut()
        {
            let permits = first.permits.min(total - self.base);
            (first.permits, self.base) = (first.permits - permits, self.base + permits);
            on_removed(first.at, permits);
            if first.permits == 0 {
                self.items.remove(0);
            }
        }
    }

    /// Removes the leading refunds for which `is_obsolete` holds. The order of the rest is fixed.
    #[inline]
    pub fn skip_while(&mut self, is_obsolete: impl Fn(&Refund) -> bool) {
        while self.items.first().is_some_and(&is_obsolete) {
            self.base += self.items.remove(0).permits;
        }
    }
}

fn merge_refunds(left: Refund, right: Refund, limit: &Limit) -> Refund {
    let mut pair = [left, right];
    pair.sort_by_key(|refund| refund.position);
    let [first, last] = pair;
    let position = match limit {
        // Treat the permits as adjacent, so that none between them is refunded in their place.
        Limit::Bucket(_) => {
            (last.position).min(first.position + limit.get_drain_ms(last.permits * limit.unit()))
        }
        _ if first.position == 0 => 0,
        _ => last.position,
    };
    Refund {
        at: left.at.max(right.at),
        permits: left.permits + right.permits,
        position,
        is_sent: left.is_sent && right.is_sent,
    }
}
