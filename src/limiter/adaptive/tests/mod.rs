//! Tests the controller against a simulated backend, on a fake clock.

mod model;
mod steps;

use model::{Backend, Scenario, SecondStats, compute_goodput, simulate};

use super::*;
use crate::store::Shared;

const RATE: ConfiguredLimit = ConfiguredLimit::Rate {
    per_second: Some(180.0),
};

fn build_error_policy() -> AdaptivePolicy {
    AdaptivePolicy {
        errors: Some(0.01),
        ..AdaptivePolicy::default()
    }
}

fn build_latency_policy() -> AdaptivePolicy {
    AdaptivePolicy {
        latency: Some(LatencyBound::Multiple(2.0)),
        ..AdaptivePolicy::default()
    }
}

/// Serves 200 requests per second, slows down under overload, and fails requests that are queued
/// for 400 ms.
const HEALTHY_BACKEND: Backend = Backend {
    handler_count: 10,
    service_ms: 50.0,
    jitter: 0.2,
    slowdown_per_queued: 0.01,
    queue_timeout_ms: 400,
};
const REDUCED_CONCURRENCY_BACKEND: Backend = Backend {
    handler_count: 5,
    ..HEALTHY_BACKEND
};
const SLOW_BACKEND: Backend = Backend {
    service_ms: 100.0,
    ..HEALTHY_BACKEND
};

fn compute_error_rate(seconds: &[SecondStats]) -> f64 {
    let failure_count: u64 = seconds.iter().map(|second| second.failure_count).sum();
    failure_count as f64 / (failure_count as f64 + compute_goodput(seconds) * seconds.len() as f64)
}

/// Formats each second as `succeeded/failed@scale_percent`.
fn format_history(history: &[SecondStats]) -> String {
    let format_second = |second: &SecondStats| {
        format!(
            "{}/{}@{:.0} ",
            second.success_count,
            second.failure_count,
            second.scale * 100.0
        )
    };
    history.iter().map(format_second).collect()
}

fn make_scenario(policy: AdaptivePolicy, limit: ConfiguredLimit, seconds: u64) -> Scenario {
    Scenario {
        policy,
        limit,
        seconds,
        demand: 2000.0,
        seed: 0,
        node_count: 1,
        is_shared: false,
    }
}

#[test]
fn restores_stable_goodput_within_five_seconds_after_capacity_halves() {
    let high_limit = ConfiguredLimit::Rate {
        per_second: Some(1000.0),
    };
    let cases = [
        (RATE, 2000.0),
        (high_limit, 170.0),
        (ConfiguredLimit::Concurrency { slots: 15 }, 2000.0),
        (ConfiguredLimit::Concurrency { slots: 200 }, 170.0),
    ];
    let mut failures = Vec::new();
    for (limit, demand) in cases {
        for policy in [build_error_policy(), build_latency_policy()] {
            for (degraded, seed) in [REDUCED_CONCURRENCY_BACKEND, SLOW_BACKEND]
                .into_iter()
                .cycle()
                .zip(0..8)
            {
                let scenario = Scenario {
                    demand,
                    seed,
                    ..make_scenario(policy, limit, 60)
                };
                // Vary the time of the degradation within an interval.
                let degradation_time = 10_000 - seed * 61;
                let history = simulate(&scenario, |now| {
                    if now < degradation_time {
                        HEALTHY_BACKEND
                    } else {
                        degraded
                    }
                });
                let steady_state = &history[15..];
                let min_goodput = steady_state
                    .windows(2)
                    .map(compute_goodput)
                    .fold(f64::MAX, f64::min);
                if min_goodput < 80.0
                    || compute_error_rate(steady_state) >= 0.01
                    || history[7].scale < 1.0
                {
                    failures.push(format!(
                        "{limit:?} {:?} {} {seed}: {min_goodput} {}",
                        policy.latency,
                        degraded.handler_count,
                        format_history(&history)
                    ));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn keeps_high_utilization_with_variable_service_times() {
    let with_high_jitter = |backend| Backend {
        jitter: 1.0,
        ..backend
    };
    for limit in [RATE, ConfiguredLimit::Concurrency { slots: 15 }] {
        for policy in [build_error_policy(), build_latency_policy()] {
            let goodputs = [0, 1, 2, 3, 4].map(|seed| {
                let scenario = Scenario {
                    seed,
                    ..make_scenario(policy, limit, 60)
                };
                let history = simulate(&scenario, |now| {
                    with_high_jitter(if now < 10_000 {
                        HEALTHY_BACKEND
                    } else {
                        SLOW_BACKEND
                    })
                });
                assert!(compute_error_rate(&history[15..]) < 0.01, "{scenario:?}");
                compute_goodput(&history[15..])
            });
            assert!(
                goodputs.iter().all(|goodput| *goodput >= 70.0),
                "{goodputs:?}"
            );
            assert!(goodputs.iter().sum::<f64>() / 5.0 >= 80.0, "{goodputs:?}");
        }
    }
}

#[test]
fn keeps_high_utilization_with_three_independent_nodes() {
    let per_node_limit = ConfiguredLimit::Rate {
        per_second: Some(60.0),
    };
    let limits = [
        (per_node_limit, false),
        (ConfiguredLimit::Concurrency { slots: 5 }, false),
        (ConfiguredLimit::Concurrency { slots: 20 }, true),
    ];
    for (limit, is_shared) in limits {
        for policy in [build_error_policy(), build_latency_policy()] {
            for (degraded, seed) in [REDUCED_CONCURRENCY_BACKEND, SLOW_BACKEND]
                .into_iter()
                .cycle()
                .zip(0..2)
            {
                let scenario = Scenario {
                    seed,
                    node_count: 3,
                    is_shared,
                    demand: 600.0,
                    ..make_scenario(policy, limit, 60)
                };
                let history = simulate(&scenario, |now| {
                    if now < 10_000 - seed * 41 {
                        HEALTHY_BACKEND
                    } else {
                        degraded
                    }
                });
                assert!(
                    compute_goodput(&history[15..]) >= 80.0,
                    "{scenario:?} {}",
                    format_history(&history)
                );
                assert!(compute_error_rate(&history[15..]) < 0.01, "{scenario:?}");
            }
        }
    }
}

#[test]
fn raises_limit_monotonically_after_recovery() {
    for policy in [build_error_policy(), build_latency_policy()] {
        let is_degraded = |now| (10_000..30_000).contains(&now);
        let history = simulate(&make_scenario(policy, RATE, 70), |now| {
            if is_degraded(now) {
                SLOW_BACKEND
            } else {
                HEALTHY_BACKEND
            }
        });
        assert!(
            history[16..].is_sorted_by(|earlier, later| earlier.scale <= later.scale),
            "{policy:?}"
        );
        assert_eq!(history[69].scale, 1.0);
    }
}

#[test]
fn keeps_high_utilization_when_backend_has_no_queue() {
    let unqueued_backend = |handler_count| Backend {
        handler_count,
        jitter: 0.0,
        queue_timeout_ms: 0,
        ..HEALTHY_BACKEND
    };
    for limit in [RATE, ConfiguredLimit::Concurrency { slots: 10 }] {
        let history = simulate(&make_scenario(build_error_policy(), limit, 120), |now| {
            unqueued_backend(if now < 10_000 { 10 } else { 5 })
        });
        assert!(
            compute_goodput(&history[15..]) >= 80.0,
            "{limit:?} {}",
            format_history(&history)
        );
        assert!(
            compute_error_rate(&history[15..]) < 0.01,
            "{limit:?} {}",
            format_history(&history)
        );
    }
}

#[test]
fn keeps_baseline_under_slowly_growing_overload() {
    // One handler is removed every 10 seconds, so each removal adds only a few percent of latency.
    let shrinking_backend = |now: Millis| Backend {
        handler_count: 40 - now as usize / 10_000,
        queue_timeout_ms: 60_000,
        ..HEALTHY_BACKEND
    };
    let history = simulate(
        &make_scenario(
            build_latency_policy(),
            ConfiguredLimit::Concurrency { slots: 40 },
            330,
        ),
        shrinking_backend,
    );
    for second in &history[2..] {
        assert!((110..140).contains(&second.latency_bound), "{second:?}");
    }
    assert!(history[329].scale < 0.5);
    assert!(compute_goodput(&history[320..]) > 0.8 * 160.0);
}

#[test]
fn rejects_baseline_measured_during_initial_overload() {
    let long_timeout_backend = |_| Backend {
        queue_timeout_ms: 60_000,
        ..HEALTHY_BACKEND
    };
    let history = simulate(
        &make_scenario(
            build_latency_policy(),
            ConfiguredLimit::Concurrency { slots: 100 },
            20,
        ),
        long_timeout_backend,
    );
    assert!(
        history[19].latency_bound < 150,
        "{}",
        format_history(&history)
    );
    assert!(
        compute_goodput(&history[10..]) > 160.0,
        "{}",
        format_history(&history)
    );
}

#[test]
fn restores_full_limit_when_latency_is_independent_of_load() {
    let scenario = Scenario {
        demand: 40.0,
        ..make_scenario(build_latency_policy(), RATE, 25)
    };
    let slow_backend = Backend {
        handler_count: 100,
        service_ms: 300.0,
        ..HEALTHY_BACKEND
    };
    let history = simulate(&scenario, |now| {
        if now < 5000 {
            HEALTHY_BACKEND
        } else {
            slow_backend
        }
    });
    assert_eq!(history[24].scale, 1.0, "{}", format_history(&history));
    assert!(history[24].latency_bound > 600);
}

#[test]
fn enforces_fixed_bound_with_multi_second_requests() {
    let policy = AdaptivePolicy {
        latency: Some(LatencyBound::Fixed(3500)),
        ..AdaptivePolicy::default()
    };
    let backend_at = |now| Backend {
        handler_count: if now < 30_000 { 16 } else { 8 },
        service_ms: 2000.0,
        queue_timeout_ms: 60_000,
        ..HEALTHY_BACKEND
    };
    let history = simulate(
        &make_scenario(policy, ConfiguredLimit::Concurrency { slots: 20 }, 300),
        backend_at,
    );
    assert!(
        compute_goodput(&history[60..]) > 0.8 * 4.0,
        "{}",
        compute_goodput(&history[60..])
    );
    let mean_scale = history[60..].iter().map(|second| second.scale).sum::<f64>() / 240.0;
    assert!(mean_scale < 0.7, "{mean_scale}");
}
