//! A load test with a cold cache: the gate, `limit_req` and no limiter.

use std::error::Error;
use std::path::Path;

use testbed::storm::{
    self, BUDGET, BURST, CAPACITY, CONCURRENCY_CAP, ClientGroup, HIT_RATE, LimiterKind,
    LoadRecording, MISS_RATE,
};

use crate::plot::{self, PlotPanel};

const STORM_SECONDS: f64 = 15.0;

pub fn run_storm_benchmark(output_directory: &Path) -> Result<(), Box<dyn Error>> {
    std::fs::create_dir_all(output_directory)?;
    println!(
        "## Cold-start storm\n\n{MISS_RATE} misses and {HIT_RATE} hits a second for {STORM_SECONDS} s, \
         at an origin that can serve {CAPACITY}. The budget is {BUDGET} a second with a burst of \
         {BURST}; the gate also allows {CONCURRENCY_CAP} in flight.\n"
    );
    let recordings = [LimiterKind::Gate, LimiterKind::None, LimiterKind::LimitReq]
        .map(|limiter| limiter.run_overload(STORM_SECONDS));
    println!("{}", storm::format_table(&recordings));
    let panels = [
        PlotPanel::with_log_scale("In flight at the origin", |recording, time_range| {
            recording.compute_peak_concurrency(time_range) as f64
        }),
        PlotPanel::with_linear_scale("Misses served per second", LoadRecording::compute_goodput),
        PlotPanel::with_linear_scale("Cache hits refused, %", |recording, time_range| {
            100.0 * recording.compute_failure_ratio(ClientGroup::Background, time_range)
        }),
    ];
    plot::write_plot(&output_directory.join("storm.svg"), &recordings, &panels)
}
