//! `nginx -t` errors for invalid gate directives.

use super::build_gate_config;

#[test]
fn reports_invalid_directive_with_value_and_remedy() {
    let format_adaptive_gate = |parameters: &str| {
        format!("origin_limit zone=quota_10; origin_limit_adaptive {parameters};")
    };
    let cases = [
        ("origin_limit zone=nowhere;".into(), "\"nowhere\""),
        (
            "origin_limit zone=quota_10; origin_limit zone=quota_10;".into(),
            "duplicate",
        ),
        (
            "origin_limit zone=quota_10 burst=5;".into(),
            "\"burst=5\" is for rate= zones",
        ),
        ("origin_limit off;".into(), "inherits no limits"),
        ("origin_limit_queue 5;".into(), "add origin_limit"),
        ("origin_limit_stale 5m;".into(), "add origin_limit"),
        (
            "origin_limit_queue 0;".into(),
            "\"0\": use a whole number from 1",
        ),
        (
            "origin_limit_queue 5 timeout=soon;".into(),
            "\"timeout=soon\": use a time",
        ),
        (
            "origin_limit_queue 5; origin_limit_queue 6;".into(),
            "duplicate",
        ),
        (
            "origin_limit_stale on;".into(),
            "\"on\": use a time from 1s to 3650d, or off",
        ),
        (
            "origin_limit_queue 5 priority=3;".into(),
            "\"priority=3\": use a variable",
        ),
        (
            "origin_limit_queue 5 fair=on;".into(),
            "\"fair=on\": use a variable",
        ),
        ("origin_limit_queue 5 fair_by=time;".into(), "\"fair_by=time\" needs fair="),
        ("origin_limit_queue 5 weight=$arg_w;".into(), "\"weight=$arg_w\" needs fair="),
        ("origin_limit_queue 5 fair=$uri fair_by=bytes;".into(), "\"fair_by=bytes\": use "),
        ("origin_limit_queue 5 fair=$uri weight=2;".into(), "\"weight=2\": use a variable"),
        (
            "origin_limit zone=quota_10 cost=2; origin_limit_queue 5 fair=$uri fair_by=cost;".into(),
            "fair_by=cost has no costs to share",
        ),
        (
            "origin_limit zone=slot; origin_limit_queue 5 fair=$uri fair_by=time; server 127.0.0.1:9; }
             upstream other { origin_limit zone=slot; origin_limit_queue 5 fair=$uri;".into(),
            "give their queues the same fair_by=",
        ),
        (
            "origin_limit zone=quota_10; origin_limit_queue 5 fair=$nothing;".into(),
            "unknown \"nothing\" variable",
        ),
        (
            "origin_limit zone=quota_10; origin_limit_backoff max=5s;".into(),
            "add zone=NAME",
        ),
        (
            "origin_limit zone=quota_10; origin_limit_backoff zone=quota_2;".into(),
            "add origin_limit zone=quota_2",
        ),
        (
            "origin_limit_backoff zone=quota_10 max=0;".into(),
            "\"max=0\": use a time",
        ),
        (
            "origin_limit zone=quota_10; origin_limit_backoff zone=quota_10; origin_limit_backoff zone=quota_10;"
                .into(),
            "duplicate",
        ),
        (format_adaptive_gate("zone=quota_10 latency=1x"), "a multiple from 1.2x"),
        ("origin_limit_retry burst=5;".into(), "add zone=NAME"),
        ("origin_limit_retry zone=nowhere;".into(), "\"nowhere\""),
        (
            "origin_limit_retry zone=quota_2 if=1;".into(),
            "\"if=1\": use a variable",
        ),
        (
            "origin_limit_retry zone=quota_2 if=$nothing;".into(),
            "unknown \"nothing\" variable",
        ),
        (
            "origin_limit zone=slot; origin_limit_retry zone=slot;".into(),
            "a zone of its own",
        ),
        (
            format_adaptive_gate("zone=quota_10"),
            "add load_header=, probe=, latency= or errors=",
        ),
        (format_adaptive_gate("zone=quota_2 errors=1%"), "add origin_limit zone=quota_2"),
        (
            format_adaptive_gate("zone=quota_10 errors=1"),
            "\"errors=1\": use a percentage",
        ),
        (format_adaptive_gate("zone=quota_10 errors=1% min=60% max=50%"), "lower min="),
        (
            format_adaptive_gate("zone=quota_10 errors=1% high=0.9"),
            "\"high=0.9\" has no load",
        ),
        (
            format_adaptive_gate("zone=quota_10 load_header=X high=0.5"),
            "low=0.6 does not suit high=0.5",
        ),
        (format_adaptive_gate("zone=quota_10 load_header=a:b"), "the name of a header"),
        (
            format_adaptive_gate("zone=quota_10 probe=/load"),
            "an http:// or https:// URL",
        ),
        (
            format_adaptive_gate("zone=quota_10 errors=1% probe_format=byte"),
            "add probe=URL",
        ),
        (
            format_adaptive_gate("zone=quota_10 errors=1%; origin_limit_adaptive zone=quota_10 latency=1s"),
            "adapts already",
        ),
    ];
    for (gate, expected) in cases {
        let check = build_gate_config("unix:unused", &gate, "").check();
        assert!(
            !check.ok && check.output.contains(expected),
            "{gate}\n{}",
            check.output
        );
        assert!(
            check.output.contains("nginx.conf:") || expected.contains("variable"),
            "{}",
            check.output
        );
    }
}

#[test]
fn rejects_gate_directives_outside_upstream_block() {
    let check = build_gate_config("unix:unused", "", "origin_limit_queue 5;").check();
    assert!(
        check.output.contains("not allowed here"),
        "{}",
        check.output
    );
}
