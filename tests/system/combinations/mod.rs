//! Seeded combinations of directives, traffic and faults on nginx, compared with a model.
//!
//! `docs/testing.md` describes the environment variables that select the seeds.

mod driver;
mod generator;
mod model;
mod scenario;

use std::env;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use testbed::run_concurrently;

use driver::{Coverage, Driver, PlantedFault, format_blocks};
use generator::generate_scenario;

/// By default this many seeds run, and further ones up to `MAX_DEFAULT_SEED_COUNT` until
/// `REQUIRED_COVERAGE` is complete.
const MIN_DEFAULT_SEED_COUNT: u64 = 16;
const MAX_DEFAULT_SEED_COUNT: u64 = 200;
/// Scenarios mostly wait, so more run at once than there are cores.
const THREAD_COUNT: usize = 4;

/// What the default seeds must exercise: steps, events, protocols, contents, statuses and reasons.
const REQUIRED_COVERAGE: &str = "CallApi,Reload,Restart,KillWorkers,StartOutage,FlushRedis,AdvanceClock,\
    Queued,Aborted,Lost,Http2,Return,LanguageModel,WebSocket,status 400,status 403,status 502,status 503,\
    reason banned,reason over_limit,reason over_override,reason exceeds_limit,reason queue_full";

const PLANTED_FAULTS: [PlantedFault; 6] = [
    (" settle=$arg_settle", ""),
    (" ignore_case", ""),
    (" dry_run;", ";"),
    (" state=", " label="),
    ("meter=input_tokens", "meter=output_tokens"),
    ("origin_limit_retry", "#"),
];

/// Returns the scenario's coverage, or a report with its configuration and trace.
fn run_seed(seed: u64) -> Result<Coverage, String> {
    let scenario = generate_scenario(seed, Timestamp::now());
    let (mut trace, mut coverage) = (Vec::new(), Coverage::new());
    let result = catch_unwind(AssertUnwindSafe(|| {
        let mut driver = Driver::start(&scenario, None);
        let result = catch_unwind(AssertUnwindSafe(|| driver.run_steps(&scenario.steps)));
        (trace, coverage) = (driver.trace.clone(), driver.coverage.clone());
        result
    }));
    let mismatch = match result.flatten() {
        Ok(Ok(())) => return Ok(coverage),
        Ok(Err(mismatch)) => mismatch,
        Err(panic) => format!(
            "panic: {}",
            panic.downcast_ref::<String>().map_or("", String::as_str)
        ),
    };
    let (http, stream) = format_blocks(&scenario.configuration, None);
    Err(format!(
        "=== seed {seed}, {} workers\n{http}\n{}\n{}\nseed {seed} failed: {mismatch}",
        scenario.configuration.worker_count,
        stream.unwrap_or_default(),
        trace.join("\n"),
    ))
}

/// Parses `N`, `FIRST..END` or `FIRST..`.
fn parse_seed_range(text: &str) -> Option<Range<u64>> {
    match text.split_once("..") {
        Some((first, "")) => Some(first.parse().ok()?..u64::MAX),
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?),
        None => text.parse().ok().map(|seed| seed..seed + 1),
    }
}

#[test]
fn nginx_matches_the_model() {
    let duration = env::var("ORIGIN_LIMIT_TEST_SECONDS").map(|text| {
        Duration::from_secs(
            text.parse()
                .expect("ORIGIN_LIMIT_TEST_SECONDS is not a number"),
        )
    });
    let text = env::var("ORIGIN_LIMIT_TEST_SEEDS").ok();
    let is_default = text.is_none() && duration.is_err();
    let seed_ranges: Option<Vec<_>> = (text.as_deref().unwrap_or("0..").split(','))
        .map(parse_seed_range)
        .collect();
    let seeds = seed_ranges
        .expect("ORIGIN_LIMIT_TEST_SEEDS is not a list of N, FIRST..END or FIRST..")
        .into_iter()
        .flatten();
    let (start_time, duration) = (Instant::now(), duration.unwrap_or(Duration::MAX));
    let coverage = Mutex::new(Coverage::new());
    let find_uncovered = || {
        let coverage = coverage.lock().unwrap();
        (REQUIRED_COVERAGE.split(',')).find(|name| !coverage.contains_key(*name))
    };
    let seeds = Mutex::new(seeds.take_while(|&seed| match is_default {
        true => {
            seed < MIN_DEFAULT_SEED_COUNT
                || seed < MAX_DEFAULT_SEED_COUNT && find_uncovered().is_some()
        }
        false => start_time.elapsed() < duration,
    }));
    let check_seed = |seed| {
        let counts = run_seed(seed).inspect_err(|report| println!("{report}"));
        for (name, count) in counts.iter().flatten() {
            *coverage.lock().unwrap().entry(name.clone()).or_default() += count;
        }
        counts.is_ok()
    };
    let results = run_concurrently(THREAD_COUNT, |_| {
        Vec::from_iter(std::iter::from_fn(|| seeds.lock().unwrap().next()).map(check_seed))
    })
    .concat();
    println!(
        "=== {} scenarios: {:?}",
        results.len(),
        coverage.lock().unwrap()
    );
    assert!(!results.contains(&false), "scenarios differ from the model");
    assert_eq!(
        find_uncovered().filter(|_| is_default),
        None,
        "no default seed exercises it"
    );
}

#[test]
fn model_detects_planted_faults() {
    run_concurrently(PLANTED_FAULTS.len(), |index| {
        let fault = PLANTED_FAULTS[index];
        // These seeds need neither Redis nor a fake clock.
        let mut scenarios = (0..200)
            .step_by(4)
            .map(|seed| generate_scenario(seed, Timestamp::now()))
            .filter(|scenario| {
                format_blocks(&scenario.configuration, None)
                    .0
                    .contains(fault.0)
            });
        let is_detected = scenarios.any(|scenario| {
            Driver::start(&scenario, Some(fault))
                .run_steps(&scenario.steps)
                .is_err()
        });
        assert!(is_detected, "no scenario detects {fault:?}");
    });
}
