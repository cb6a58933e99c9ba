//! A soak test: three nodes, Redis and a backend under mixed traffic and injected faults.
//!
//! A run consists of rounds. In each, clients send requests while nginx processes are killed,
//! reloaded and upgraded, and Redis fails and recovers. Then the traffic stops and the leak checks
//! run.

mod billing;
mod checker;
mod connections;
mod deployment;
mod faults;
mod history;
mod leaks;
mod report;
mod shared_backend;
mod traffic;
mod usage;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;

pub use self::billing::run_billing_soak;
use self::deployment::Deployment;
use self::faults::{NodeFaults, RedisFault};
use self::history::History;
use self::leaks::LeakDetector;
pub use self::report::{Report, Rule};

#[derive(Clone, Debug)]
pub struct Soak {
    /// The minimum duration. A run also continues until each `RedisFault` has been injected.
    pub seconds: f64,
    pub seed: u64,
    /// Rules to violate deliberately, to test that the checker detects the violations.
    pub injected_violations: Vec<Rule>,
}

impl Soak {
    /// Runs the soak test, and calls `on_progress` with a status line at the start of each round.
    pub fn run(&self, on_progress: impl Fn(&str)) -> Report {
        let mut rng = Rng::with_seed(self.seed);
        let history = History::start();
        let mut deployment = Deployment::start(&history, &self.injected_violations);
        let mut leak_detector = LeakDetector::default();
        let mut node_faults = NodeFaults::new(rng.fork());
        let mut _leaked_connections = None;

        let mut round = 0;
        while round < RedisFault::ALL.len() || history.now() < self.seconds {
            let redis_faults = match RedisFault::ALL.get(round) {
                Some(&fault) => vec![fault],
                None => (0..rng.usize(1..=2))
                    .map(|_| RedisFault::choose_random(&mut rng))
                    .collect(),
            };
            round += 1;
            on_progress(&format!(
                "{:4.0} s: round {round}, {redis_faults:?}",
                history.now()
            ));

            let (addresses, should_stop) = (deployment.list_addresses(), &AtomicBool::new(false));
            let (seed, mut redis_rng) = (rng.u64(..), rng.fork());
            let Deployment {
                nodes,
                redis,
                shared_backend,
                connections,
                ..
            } = &mut deployment;
            let redis_addresses = redis.servers.each_ref().map(|server| server.addr());
            thread::scope(|scope| {
                let _stop = SetOnDrop(should_stop);
                if round == 1 && self.injected_violations.contains(&Rule::NoHang) {
                    scope.spawn(|| traffic::send_hanging_request(&history, &addresses));
                }
                scope.spawn(|| traffic::send_traffic(&history, &addresses, seed, should_stop));
                scope
                    .spawn(|| shared_backend.send_traffic(&history, &addresses, seed, should_stop));
                scope.spawn(|| connections.send_traffic(&history, &addresses, seed, should_stop));
                scope.spawn(|| faults::detect_stalls(&history, redis_addresses, should_stop));
                scope.spawn(|| node_faults.inject_until_stopped(&history, nodes, should_stop));
                faults::inject_redis_faults(&history, redis, &redis_faults, &mut redis_rng);
            });

            deployment.shared_backend.check_concurrency_limit(&history);
            if round >= RedisFault::ALL.len() {
                deployment
                    .shared_backend
                    .check_idle_state(&history, &deployment.nodes);
            }
            if round == RedisFault::ALL.len() {
                _leaked_connections =
                    Some(deployment.inject_violations(
                        &self.injected_violations,
                        &mut node_faults.exiting_pids,
                    ));
            }
            usage::check_usage(&history, &deployment);
            leak_detector.check_leaks(&history, &deployment, &mut node_faults.exiting_pids);
        }
        deployment.shared_backend.check_coverage(&history);
        deployment.connections.check_coverage(&history);
        deployment.stop(&history);
        checker::check_history(&history)
    }
}

/// Sets the stop flag on drop, so that the round's threads also exit after a panic.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
