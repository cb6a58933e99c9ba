//! A short cold-cache overload test, run by `make demo`.

use testbed::storm::{
    self, CAPACITY, CONCURRENCY_CAP, ClientGroup, ENTIRE_RUN, HIT_RATE, LimiterKind, MISS_RATE,
};

fn main() {
    println!(
        "6. A cold cache sends {MISS_RATE} misses a second to an origin that can serve {CAPACITY},\n   \
         beside {HIT_RATE} hits. Three seconds each:\n"
    );
    let shields = [LimiterKind::None, LimiterKind::LimitReq, LimiterKind::Gate];
    let storms = shields.map(|shield| shield.run_overload(3.0));
    for line in storm::format_table(&storms).lines() {
        println!("    {line}");
    }
    let [.., gate] = &storms;
    assert!(
        gate.compute_peak_concurrency(ENTIRE_RUN) <= CONCURRENCY_CAP
            && gate.compute_failure_ratio(ClientGroup::Background, ENTIRE_RUN) == 0.0
    );
}
