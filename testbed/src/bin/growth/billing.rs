//! Billing rows, and the commands that read or write many of them.

use std::fs;
use std::path::Path;

use testbed::process::measure_command;
use testbed::project_root;

use super::*;

const MONTHLY_QUOTA: &str = "quota=1 period=month label=$args";

pub const CASES: &[GrowthCase] = &[
    ("billing rows, in Redis", 5_000, |size| {
        measure_new_keys(size, &format!("{MONTHLY_QUOTA} redis=main"), "")
    }),
    (
        "billing rows, carried into a larger state file",
        20_000,
        |size| measure_resize(size, &format!("{MONTHLY_QUOTA} state=z.state")),
    ),
    (
        "billing rows, of a flood over a full zone",
        10_000,
        |size| measure_flood(size, MONTHLY_QUOTA),
    ),
    ("billing rows, imported and exported", 10_000, |size| {
        measure_import_and_export(size, "")
    }),
    (
        "billing rows, imported and exported in Redis",
        2_000,
        |size| measure_import_and_export(size, "redis=main"),
    ),
    ("log lines that explain reads", 50_000, measure_explain),
];

/// Returns the cost and the output of `origin-limit`.
fn run_command(arguments: &[&str], input_path: Option<&Path>) -> (ResourceCost, String) {
    let mut arguments = arguments.to_vec();
    arguments.extend(input_path.and_then(Path::to_str));
    let (output, seconds, kilobytes) =
        measure_command(&project_root().join("build/origin-limit"), &arguments);
    ([1000.0 * seconds, kilobytes], output)
}

/// Returns the sum of nginx's cost and the commands'.
fn measure_import_and_export(row_count: usize, options: &str) -> ResourceCost {
    let zone = format!(
        "origin_limit_zone $args zone=z:{}m {MONTHLY_QUOTA} {options};",
        row_count.div_ceil(10_000)
    );
    let (nginx, _redis) = start_servers(&zone, "location / { origin_limit_api write=on; }");
    let (url, path) = (nginx.url("/"), nginx.directory().join("usage.csv"));
    let csv = "key,label,used\n".to_owned() + &repeat_template(row_count, "key-#,Customer #,1");
    fs::write(&path, csv).expect("failed to write to the temporary directory");
    let mut costs = Vec::new();
    let nginx_cost = measure_cost(&nginx, || {
        costs.push(run_command(&["import", &url, "--zone", "z"], Some(&path)).0);
        let (cost, export) = run_command(&["export", &url, "--zone", "z"], None);
        assert_eq!(export.lines().count(), 1 + row_count);
        costs.push(cost);
    });
    [0, 1].map(|index| nginx_cost[index] + costs.iter().map(|cost| cost[index]).sum::<f64>())
}

/// Each line is a refusal of the same client, and starts a new interval.
fn measure_explain(line_count: usize) -> ResourceCost {
    let format_line = |index: usize| {
        let time = jiff::Timestamp::from_second(1_800_000_000 + 100 * index as i64).unwrap();
        format!(
            "192.0.2.1 - - [{}] \"GET / HTTP/1.1\" 429 0 \"-\" \"-\" rt=0.000 limit=REJECTED tier=origin zone=z{} \
             source=local retry_after=1 delay=0.000 reason=over_limit id=0000000000000001 label=\"acme\" used=1 max=1\n",
            time.strftime("%d/%b/%Y:%H:%M:%S +0000"),
            index % 50,
        )
    };
    let log = tempfile::NamedTempFile::new().expect("failed to create a temporary file");
    fs::write(&log, String::from_iter((0..line_count).map(format_line)))
        .expect("failed to write the log");
    let (cost, report) = run_command(&["explain", "--json", "--label", "acme"], Some(log.path()));
    let report: serde_json::Value = serde_json::from_str(&report).expect("the report is not JSON");
    assert_eq!(report["refused"], line_count);
    cost
}
