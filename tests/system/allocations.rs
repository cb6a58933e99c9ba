//! A local decision makes no heap allocation and no system call, as valgrind counts them.

use std::fs;

use tempfile::TempDir;
use testbed::Config;
use testbed::batch::{self, Batch, WorkerConnections};

const REQUEST_COUNT: usize = 300;
/// Timers and the event loop add a few calls per batch. One call per request exceeds this
/// tolerance.
const CALL_COUNT_TOLERANCE: usize = REQUEST_COUNT / 3;

const ZONES: &str = "
    map $args $plan { default 1000; }
    origin_limit_zone $args zone=quota:1m quota=1000r/h;
    origin_limit_zone $args zone=rate:1m rate=1r/h;
    origin_limit_zone $args zone=slots:1m concurrency=5;
    origin_limit_zone $args zone=plans:1m quota=$plan default=1 window=1h tier=origin;
    origin_limit_zone $args zone=persistent:1m quota=1000r/h state=persistent.state;
    origin_limit_zone $args$request_length zone=full:32k quota=1000r/h;
    origin_limit_zone $origin_limit_addr zone=edge:1m quota=1r/h;
    origin_limit_zone $host zone=origin:1m quota=1r/h tier=origin;";

/// The directives of each location, and its expected status.
const LIMIT_CASES: [(&str, u16); 8] = [
    ("origin_limit zone=quota;", 200),
    ("origin_limit zone=rate burst=1000 nodelay;", 200),
    ("origin_limit zone=slots;", 200),
    ("origin_limit zone=plans;", 200),
    ("origin_limit zone=persistent;", 200),
    (
        "origin_limit zone=full; origin_limit zone=quota; origin_limit zone=slots;",
        200,
    ),
    ("origin_limit zone=edge;", 429),
    ("origin_limit zone=origin;", 429),
];

#[test]
fn local_decision_makes_no_allocation_or_syscall() {
    let trace_directory = TempDir::new().unwrap();
    let format_location =
        |(index, (limits, _))| format!("location = /{index} {{ {limits} empty_gif; }}");
    let limited_locations: String = LIMIT_CASES
        .into_iter()
        .enumerate()
        .map(format_location)
        .collect();
    let nginx = Config::new(format!(
        "{ZONES}
         server {{
             listen @ADDR@; access_log off; error_log logs/error.log crit;
             {limited_locations}
             location = /unlimited {{ empty_gif; }}
             location = /control {{ access_log /dev/null; set $long {text}; set $long $long$long; empty_gif; }}
         }}
         {}",
        batch::HTTP_DIRECTIVES,
        text = "x".repeat(3000),
    ))
    .wrapper(&format!(
        "valgrind --undef-value-errors=no --trace-malloc=yes --trace-syscalls=yes --log-file={}/%p",
        trace_directory.path().display()
    ))
    .start();

    // valgrind does not let the traced process raise RLIMIT_NOFILE.
    nginx.allow_log_message("setrlimit(RLIMIT_NOFILE");
    let mut connections = WorkerConnections::connect(&nginx);
    let trace_path = trace_directory
        .path()
        .join(nginx.worker_pids()[0].to_string());
    let mut measure_call_counts = |path: &str, status| {
        let build_batch =
            |keys: std::ops::Range<usize>| Batch::new("GET", path, keys.map(|key| key.to_string()));
        // Warm-up: a worker's first requests allocate buffers that later requests reuse.
        connections.send_and_count(&build_batch(0..2 * REQUEST_COUNT), status);
        let trace_offset = fs::metadata(&trace_path).unwrap().len() as usize;
        // Half of the keys exist from the warm-up, and half are new.
        let keys = 3 * REQUEST_COUNT / 2..5 * REQUEST_COUNT / 2;
        assert_eq!(
            connections.send_and_count(&build_batch(keys), status),
            REQUEST_COUNT,
            "{path}"
        );
        let new_trace =
            String::from_utf8_lossy(&fs::read(&trace_path).unwrap()[trace_offset..]).into_owned();
        let count_calls = |call: &str| new_trace.matches(call).count();
        (
            count_calls("alloc(") + count_calls("memalign("),
            count_calls("SYSCALL[") - count_calls("... [async]"),
        )
    };

    let (baseline_allocations, baseline_syscalls) = measure_call_counts("/unlimited", 200);
    let (max_allocations, max_syscalls) = (
        baseline_allocations + CALL_COUNT_TOLERANCE,
        baseline_syscalls + CALL_COUNT_TOLERANCE,
    );
    let control_counts = measure_call_counts("/control", 200);
    assert!(
        control_counts.0 > max_allocations && control_counts.1 > max_syscalls,
        "the control's extra calls were not detected: {control_counts:?}, baseline {:?}",
        (baseline_allocations, baseline_syscalls)
    );
    for (index, (limits, status)) in LIMIT_CASES.into_iter().enumerate() {
        let call_counts = measure_call_counts(&format!("/{index}"), status);
        assert!(
            call_counts.0 <= max_allocations && call_counts.1 <= max_syscalls,
            "{limits} makes {call_counts:?} allocations and system calls, baseline {:?}",
            (baseline_allocations, baseline_syscalls)
        );
    }
}
