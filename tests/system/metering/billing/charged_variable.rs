//! `$origin_limit_charged_ZONE`.

use super::*;

fn build_logging_config(variable: &str, backend: &Backend) -> Config {
    Config::new(format!(
        "origin_limit_zone $arg_key zone=My-Month:1m quota=100 period=month tier=origin;
         origin_limit_zone $arg_key zone=other:1m quota=1r/h tier=origin;
         origin_limit_zone $arg_key zone=slots:1m concurrency=1;
         origin_limit_zone $arg_key zone=a-b:64k rate=1r/s;
         origin_limit_zone $arg_key zone=a.b:64k rate=1r/s;
         log_format costs '$args {variable}';
         upstream gated {{ server {0} max_fails=0; server {0} max_fails=0; origin_limit zone=My-Month cost=7; }}
         server {{
             listen @ADDR@;
             access_log @DIR@/costs.log costs;
             location /         {{ origin_limit zone=My-Month cost=10 settle=$arg_final; empty_gif; }}
             location /redirect {{ origin_limit zone=My-Month cost=3; try_files /none /free; }}
             location /both     {{ origin_limit zone=My-Month cost=4; origin_limit zone=other; empty_gif; }}
             location /gate     {{ proxy_pass http://gated; proxy_next_upstream http_502; }}
             location /free     {{ empty_gif; }}
         }}",
        backend.addr()
    ))
}

#[test]
fn access_log_has_the_final_cost() {
    let backend = Backend::start(|_| testbed::BackendResponse::status(502));
    let nginx = build_logging_config("$origin_limit_charged_my_month", &backend).start();
    let cases = [
        ("/?key=a", 10),
        ("/?key=a&final=0", 0),
        ("/redirect?key=b", 3),
        ("/both?key=c", 4),
        ("/both?key=c", 0),
        ("/gate?key=d", 14),
        ("/free?key=a", 0),
        ("/?key=a&final=250", 250),
        ("/?key=a&final=5", 0),
    ];
    let mut connection = nginx.connect();
    cases
        .iter()
        .for_each(|(target, _)| _ = connection.send(&Request::get(*target)));
    wait_until("the log", || {
        nginx.read_file("costs.log").lines().count() == cases.len()
    });
    let log = nginx.read_file("costs.log");
    let costs = Vec::from_iter(
        log.lines()
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()),
    );
    assert_eq!(
        costs,
        cases.map(|(_, expected_cost)| expected_cost),
        "{log}"
    );
}

#[test]
fn name_must_select_one_zone_with_costs() {
    let backend = Backend::start_ok();
    for (suffix, expected_message) in [
        ("month", "names no zone"),
        ("slots", "concurrency="),
        ("a_b", "several zones"),
    ] {
        let check =
            build_logging_config(&format!("$origin_limit_charged_{suffix}"), &backend).check();
        assert!(
            !check.ok && check.output.contains(expected_message),
            "{}",
            check.output
        );
    }
}
