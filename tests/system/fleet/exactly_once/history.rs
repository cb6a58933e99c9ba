//! An independent count of what the nodes admitted for one key.

use std::ops::RangeInclusive;

use origin_limit::limiter::{Millis, Permits};

/// A billing row keeps the times of this many charges. Later ones may be merged with a neighbour.
const TIMED_CHARGE_COUNT: usize = 6;

#[derive(Debug)]
pub struct Charge {
    pub at: Millis,
    pub node: usize,
    /// The end of the period that the client was told, or 0 outside a billing zone.
    pub period_end: Millis,
    pub permits: Permits,
}

#[derive(Debug, Default)]
pub struct KeyHistory {
    pub charges: Vec<Charge>,
    /// Each `set_usage`, with the new usage as its permits.
    pub resets: Vec<Charge>,
}

impl KeyHistory {
    /// Returns the usage of a period. It is a range only if a node may have merged charges from
    /// before and after another node's reset.
    pub fn get_expected_usage(&self, period_end: Millis) -> RangeInclusive<Permits> {
        let reset = self
            .resets
            .iter()
            .rfind(|reset| reset.period_end == period_end);
        let counted = self.charges.iter().filter(|charge| {
            charge.period_end == period_end && reset.is_none_or(|reset| charge.at > reset.at)
        });
        let may_be_discarded = |charge: &Charge| {
            let of_node = || {
                self.charges
                    .iter()
                    .filter(|other| other.node == charge.node)
            };
            reset.is_some_and(|reset| {
                reset.node != charge.node
                    && of_node().count() > TIMED_CHARGE_COUNT
                    && of_node().any(|other| other.at <= reset.at)
            })
        };
        let base = reset.map_or(0, |reset| reset.permits);
        let (certain, total) = counted.fold((base, base), |(certain, total), charge| {
            let is_certain = Permits::from(!may_be_discarded(charge));
            (
                certain + is_certain * charge.permits,
                total + charge.permits,
            )
        });
        certain..=total
    }

    /// Removes the usage of `node`, which has left the fleet, after Redis has lost it.
    pub fn forget_node(&mut self, node: usize) {
        let of_node = self.charges.iter_mut().filter(|charge| charge.node == node);
        of_node.for_each(|charge| charge.permits = 0);
    }
}
