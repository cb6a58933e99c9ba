//! Evaluates a block's bandwidth limits, and adds their flows to the client's pacer.

use nginx_sys::ngx_int_t;

use super::LimitedClient;
use super::limits::validate_reading;
use crate::admission::pacing::Flow;
use crate::config::{Tier, parse_bandwidth_plan};
use crate::limiter::pacing::Bandwidth;
use crate::nginx::conf::bandwidth_limit::BandwidthLimit;
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::scope::Scope;
use crate::nginx::pacing::Pacer;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::status::{DECLINED, INTERNAL_SERVER_ERROR};

enum LimitError {
    /// The key is banned, missing or ambiguous.
    Refused,
    OutOfMemory,
}

/// Returns the phase handler's result. `enforce` runs the admission of a limit that refuses the
/// client, and returns that result. A zone that paces the client already is not added again.
///
/// No I/O is paced until the caller passes the connection to one of the `wrap_` methods of [`Pacer`].
#[inline]
pub fn add_flows(
    client: &impl LimitedClient,
    scope: &Scope,
    tier: Tier,
    enforce: impl Fn(&[Limit]) -> ngx_int_t,
) -> ngx_int_t {
    if scope.settings.is_bypassed(*client) {
        return DECLINED;
    }
    for limit in (scope.bandwidth_limits.iter()).filter(|limit| limit.tier == tier) {
        let code = match add_flow(client, limit) {
            Ok(()) => DECLINED,
            Err(LimitError::Refused) => enforce(std::slice::from_ref(&limit.admission)),
            Err(LimitError::OutOfMemory) => INTERNAL_SERVER_ERROR,
        };
        if code != DECLINED {
            return code;
        }
    }
    DECLINED
}

#[inline]
fn add_flow(client: &impl LimitedClient, limit: &BandwidthLimit) -> Result<(), LimitError> {
    let (zone, spec) = (limit.admission.zone, limit.spec);
    let key = client.evaluate_zone_key(&zone.key);
    let is_missing = key.is_empty() && zone.core.spec.rejects_empty_key && !client.is_preflight();
    if is_missing || client.is_key_ambiguous(&zone.key) {
        return Err(LimitError::Refused);
    }
    if key.is_empty() {
        client.count_empty_key(zone);
        return Ok(());
    }
    let plan = zone.plan.map_or(Some(spec.bandwidth), |plan| {
        let reading = parse_bandwidth_plan(spec.bandwidth, plan.evaluate(client));
        validate_reading(&zone.core, "plan", reading)
    });
    let plan = match plan {
        Some(plan) => plan,
        // An unlimited plan does not lift a ban or an override.
        None if zone.core.has_restrictions(key, &Worker) => {
            (spec.bandwidth).with_bytes_per_second(Bandwidth::MAX_BYTES_PER_SECOND)
        }
        None => return Ok(()),
    };
    let (connection, is_dry_run) = (client.connection(), limit.admission.is_dry_run());
    let flow = Flow::new(&zone.core, key, plan, is_dry_run);
    if flow.is_banned(&Worker) {
        return Err(LimitError::Refused);
    }
    // SAFETY: the client is live, and its pool is destroyed before its connection is reused.
    let pacer =
        unsafe { Pacer::find(connection).or_else(|| Pacer::create(connection, client.pool())) };
    let lane = (pacer.ok_or(LimitError::OutOfMemory)?).get_lane(spec.direction);
    if !lane.covers_zone(&zone.core, is_dry_run) {
        flow.track_top_key(client, &Worker);
        lane.add_flow(flow);
    }
    Ok(())
}
