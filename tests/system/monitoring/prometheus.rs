//! The alert rules and the dashboard, on a real Prometheus.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use testbed::process::{Pid, ProcessGroupGuard};
use testbed::{Connection, Port, project_root, wait_until};

use super::*;

fn read_monitoring_file(name: &str) -> String {
    fs::read_to_string(project_root().join("nginx-conf/monitoring").join(name)).unwrap()
}

#[test]
fn alert_rules_pass_promtool_tests() {
    let promtool = Command::new("promtool")
        .args(["test", "rules", "alerts.test.yml", "idle.test.yml"])
        .current_dir(project_root().join("nginx-conf/monitoring"))
        .output()
        .expect("promtool is installed");
    let output = [promtool.stdout, promtool.stderr].concat();
    assert!(
        promtool.status.success(),
        "{}",
        String::from_utf8_lossy(&output)
    );
}

/// Returns the series of a query, or `None` until Prometheus responds.
fn run_query(prometheus: &Port, expression: &str) -> Option<Vec<Value>> {
    let encoded: String = expression
        .bytes()
        .map(|byte| format!("%{byte:02X}"))
        .collect();
    let request = Request::get(format!("/api/v1/query?query={encoded}"));
    let response = Connection::try_open(prometheus.addr())
        .ok()?
        .try_send(&request)
        .ok()?;
    assert!(
        matches!(response.status, 200 | 503),
        "{expression}: {}",
        response.text()
    );
    (response.status == 200).then(|| {
        response.json()["data"]["result"]
            .as_array()
            .unwrap()
            .clone()
    })
}

#[test]
fn every_dashboard_query_and_alert_metric_has_data() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let first_zone = "origin_limit_zone $arg_key";
    let zones = format!("origin_limit_zone all zone=month:64k quota=9 period=month; {first_zone}");
    let config = || build_full_config(&redis, &backend).replace(first_zone, &zones);
    let nodes = [(); 2].map(|()| config().start());
    let (dir, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    let config = json!({
        "global": {"scrape_interval": "1s"},
        "rule_files": [project_root().join("nginx-conf/monitoring/alerts.yml")],
        "scrape_configs": [{"job_name": "nginx", "static_configs": [{"targets": nodes.each_ref().map(Nginx::addr)}]}],
    });
    fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = Command::new("prometheus")
        .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
        .arg(format!("--web.listen-address={}", port.addr()))
        .current_dir(&dir)
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .expect("Prometheus is installed");
    let reaper = ProcessGroupGuard::new(Pid::from_raw(prometheus.id() as i32));

    for node in &nodes {
        send_requests(node, "/api?key=a", 10);
    }
    let refusals = |tier| {
        let series = run_query(
            &port,
            &format!("sum(origin_limiter_rejected_total{{tier=\"{tier}\"}})"),
        )?;
        series.first().map(|series| series["value"][1].clone())
    };
    wait_until("two scrapes of both nodes", || {
        let scraped = run_query(&port, "count_over_time(origin_limiter_redis_up[1m]) > 1");
        scraped.is_some_and(|nodes| nodes.len() == 2) && refusals("edge") == Some("4".into())
    });
    assert_eq!(refusals("origin").unwrap(), "13");

    let dashboard: Value = serde_json::from_str(&read_monitoring_file("dashboard.json")).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"])
        .iter()
        .flat_map(|panel| list(&panel["targets"]))
        .collect::<Vec<_>>();
    assert!(targets.len() >= 20);
    let one_node = nodes[1].addr().to_string();
    for target in targets {
        let expression = target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$zone", ".*");
        let has_data = |node: &str| {
            !run_query(&port, &expression.replace("$instance", node))
                .unwrap()
                .is_empty()
        };
        assert_eq!(
            [".*", &one_node, "no-such-node"].map(has_data),
            [true, true, false],
            "{expression}"
        );
    }

    let text = read_monitoring_file("alerts.yml") + &dashboard["templating"].to_string();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    for name in words.filter(|word| word.starts_with("origin_limiter_")) {
        assert!(!run_query(&port, name).unwrap().is_empty(), "{name}");
    }
    drop(reaper);
    prometheus.wait().unwrap();
}
