//! Load test bounds that are independent of machine speed. `make bench` measures the others.

use testbed::storm::{BUDGET, CONCURRENCY_CAP, ClientGroup, ENTIRE_RUN, LimiterKind};

#[test]
fn enforces_concurrency_and_serves_cache_hits_under_cold_cache_load() {
    let result = LimiterKind::Gate.run_overload(1.5);
    assert!(result.compute_peak_concurrency(ENTIRE_RUN) <= CONCURRENCY_CAP);
    assert_eq!(
        result.compute_failure_ratio(ClientGroup::Background, ENTIRE_RUN),
        0.0
    );
    assert!(result.compute_peak_rate() > BUDGET as usize / 10);
}
