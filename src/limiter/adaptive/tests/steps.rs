//! Tests single steps, with measurements that contain no throughput data.

use super::super::controller::{Controller, Measurement};
use super::super::health::FetchCounts;
use super::*;

const RATE: ConfiguredLimit = ConfiguredLimit::Rate { per_second: None };

/// Returns the scale after each of `measurements`, which are one interval apart.
fn compute_scales(
    policy: AdaptivePolicy,
    measurements: impl IntoIterator<Item = Measurement>,
) -> Vec<f64> {
    let mut controller = Controller::new(&policy);
    let step = |(measurement, interval): (Measurement, u64)| {
        controller.update_scale(&policy, RATE, &measurement, interval * policy.interval_ms);
        controller.scale
    };
    measurements.into_iter().zip(1..).map(step).collect()
}

fn fetch_measurement(total: u64, failed: u64, slow: u64) -> Measurement {
    Measurement {
        samples: FetchCounts {
            total,
            failed,
            slow,
        },
        ..Measurement::default()
    }
}

fn load_measurement(load: f64) -> Measurement {
    Measurement {
        load: Some(load),
        ..Measurement::default()
    }
}

#[test]
fn ignores_single_bad_fetch_at_any_traffic_level() {
    let policy = AdaptivePolicy {
        latency: Some(LatencyBound::Fixed(100)),
        ..build_error_policy()
    };
    for total in 1..200 {
        let measurements = [
            fetch_measurement(total, 1, 1),
            fetch_measurement(0, 0, 0),
            fetch_measurement(20, 0, 0),
        ];
        assert_eq!(compute_scales(policy, measurements), [1.0; 3]);
    }
}

#[test]
fn cuts_limit_after_sparse_failures_accumulate() {
    let history = compute_scales(build_error_policy(), [fetch_measurement(1, 1, 0); 10]);
    assert_eq!(history[8..], [1.0, 0.5]);
    let history = compute_scales(build_error_policy(), [fetch_measurement(50, 1, 0); 60]);
    assert!(history[59] < 1.0, "2% against a bound of 1%");
}

#[test]
fn keeps_limit_under_random_errors_at_half_the_bound() {
    let mut seed = 1u64;
    let mut should_fail = move |_: &u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33).is_multiple_of(200)
    };
    for total in [5, 500] {
        let interval =
            |_| fetch_measurement(total, (0..total).filter(&mut should_fail).count() as u64, 0);
        let history = compute_scales(build_error_policy(), (0..7200).map(interval));
        assert!(history.iter().all(|scale| *scale == 1.0), "{total} a step");
    }
}

#[test]
fn decreases_above_high_load_and_increases_after_recovery_period() {
    let policy = AdaptivePolicy {
        recover_ms: 1500,
        ..AdaptivePolicy::default()
    };
    let measurements = [0.9, 0.9, 0.7, 0.5, 0.5, 0.5, 0.5, 0.7, 0.5].map(load_measurement);
    let per_mille = |scale: f64| (scale * 1000.0).round() as u32;
    let history: Vec<u32> = compute_scales(policy, measurements)
        .into_iter()
        .map(per_mille)
        .collect();
    assert_eq!(history, [900, 810, 810, 810, 810, 851, 893, 893, 893]);
}

#[test]
fn clamps_scale_between_min_and_max() {
    let policy = AdaptivePolicy {
        min: 0.2,
        max: 0.9,
        ..AdaptivePolicy::default()
    };
    let history = compute_scales(
        policy,
        (0..400).map(|step| load_measurement(if step < 200 { 1.0 } else { 0.0 })),
    );
    assert_eq!((history[199], history[399]), (0.2, 0.9));
}

#[test]
fn holds_limit_while_probe_fails() {
    let failed = Measurement {
        has_probe_failed: true,
        ..Measurement::default()
    };
    let history = compute_scales(
        AdaptivePolicy::default(),
        [load_measurement(1.0)]
            .into_iter()
            .chain(std::iter::repeat_n(failed, 200)),
    );
    assert_eq!(history[200], 0.9);
}

#[test]
fn runs_each_step_in_one_worker() {
    let state = Shared::<ControllerState>::new().unwrap();
    let policy = AdaptivePolicy::default();
    let workers = [SharedController::new(&policy, &state); 4];
    let attempts = || (0..5000).flat_map(|now| workers.map(|worker| (worker, now)));
    assert_eq!(
        attempts()
            .filter_map(|(worker, now)| worker.run_step_if_due(RATE, true, now))
            .count(),
        10
    );
}
