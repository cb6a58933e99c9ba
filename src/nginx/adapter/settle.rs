//! Evaluates `settle=`.

use std::cell::RefCell;

use super::limits::validate_reading;
use crate::admission::RequestState;
use crate::config::parse_final_cost;
use crate::nginx::conf::zones::Zones;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::client::Client;

/// Settles all pending reservations. `get_source` takes a reservation's subrequest id, and returns
/// the client whose variables hold the final cost.
#[inline]
pub fn settle_reservations<C: Client>(
    state: &RefCell<RequestState>,
    zones: &Zones,
    get_source: impl Fn(Option<usize>) -> C,
) {
    let settle_next = || {
        let mut borrowed_state = state.borrow_mut();
        let (subrequest_id, check) = borrowed_state.find_reservation()?;
        let (zone, value) = (check.zone, zones.get_settle_value(check.settle?));
        // The value may refer to the module's variables, which borrow the state.
        drop(borrowed_state);
        let reading = parse_final_cost(&zone.rule, value.evaluate(&get_source(subrequest_id)));
        let final_cost = validate_reading(zone, "final cost", reading);
        (state.borrow_mut().find_reservation()?.1).settle(final_cost, &Worker);
        Some(())
    };
    while settle_next().is_some() {}
}
