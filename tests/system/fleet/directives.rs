//! Validation of the Redis directives and parameters by `nginx -t`.

use testbed::Config;

const REDIS_DIRECTIVE: &str = "origin_limit_redis main redis://127.0.0.1:1;";

#[track_caller]
fn assert_config_error(http: &str, expected_message: &str) {
    let check = Config::new(http).file("empty", "\n").check();
    assert!(
        !check.ok && check.output.contains(expected_message),
        "{http}: {}",
        check.output
    );
    assert!(
        !check.output.contains("hunter2"),
        "{http}: {}",
        check.output
    );
}

#[test]
fn rejects_invalid_redis_directive_without_printing_password() {
    for (arguments, expected_message) in [
        ("redis://:hunter2@localhost", "the name is missing"),
        ("main", "start them all with redis://"),
        (
            "main http://:hunter2@localhost",
            "start them all with redis://",
        ),
        ("main :hunter2@localhost", "start them all with redis://"),
        (
            "main redis://localhost rediss://:hunter2@localhost cluster",
            "mixed",
        ),
        (
            "main redis://:hunter2@localhost:99999",
            "URL number 1 is invalid",
        ),
        (
            "main rediss://:hunter2@localhost/#insecure",
            "URL number 1 is invalid",
        ),
        (
            "main redis://localhost password=hunter2",
            "use password_file=PATH",
        ),
        (
            "main redis://localhost:1 redis://localhost:2",
            "add cluster or sentinel=MASTER",
        ),
        ("main redis://localhost cluster sentinel=a", "keep one"),
        (
            "main redis://a:hunter2@localhost:1 redis://b:x@localhost:2 cluster",
            "check the URLs",
        ),
        (
            "main unix:///redis.sock cluster",
            "use redis:// or rediss://",
        ),
        (
            "main redis://localhost sentinel=",
            "the name of the primary",
        ),
        (
            "main redis://localhost timeout=0",
            "\"timeout=0\": use a time from 1ms to 1m",
        ),
        ("main redis://localhost 'prefix={a}'", "other than braces"),
        (
            "main redis://localhost tiemout=1s",
            "unknown parameter \"tiemout=1s\"",
        ),
        (
            "main redis://localhost password_file=absent",
            "cannot read \"password_file=absent\"",
        ),
        (
            "main redis://localhost password_file=empty",
            "holds no password",
        ),
        (
            "main redis://localhost sentinel_user=a",
            "add sentinel=MASTER",
        ),
        (
            "main redis://localhost sentinel=m sentinel_user=a",
            "add sentinel_password_file=PATH",
        ),
        (
            "main redis://localhost sentinel=m sentinel_password=hunter2",
            "use sentinel_password_file=PATH",
        ),
        (
            "main redis://localhost sentinel=m sentinel_password_file=empty",
            "\"sentinel_password_file=empty\" holds no password",
        ),
        ("main redis://localhost ca_file=empty", "use rediss://"),
        (
            "main rediss://localhost ca_file=empty",
            "holds no certificate",
        ),
    ] {
        assert_config_error(
            &format!("origin_limit_redis {arguments};"),
            expected_message,
        );
    }
    assert_config_error(
        &[REDIS_DIRECTIVE; 2].concat(),
        "duplicate origin_limit_redis \"main\"",
    );
}

#[test]
fn rejects_invalid_zone_redis_parameters() {
    for (arguments, expected_message) in [
        (
            "quota=1r/s redis=other",
            "unknown \"redis=other\": declare it",
        ),
        (
            "concurrency=5 redis=main fallback=5r/s",
            "has concurrency= with slack=",
        ),
        ("quota=1r/s slack=5%", "\"slack=5%\" is for a zone in Redis"),
        ("quota=1r/s redis=main slack=5", "or a percentage up to 50%"),
        (
            "quota=1r/s redis=main slack=51%",
            "or a percentage up to 50%",
        ),
        (
            "quota=1r/s redis=main lease=1h",
            "unknown parameter \"lease=1h\"",
        ),
        (
            "quota=1r/s redis=main fallback=open",
            "use auto, allow, deny or a rate",
        ),
        (
            "quota=1r/s redis=main fallback_burst=5",
            "add one, as in fallback=25r/s",
        ),
    ] {
        assert_config_error(
            &format!("{REDIS_DIRECTIVE} origin_limit_zone $uri zone=a:1m {arguments};"),
            expected_message,
        );
    }
}

#[test]
fn accepts_unreachable_redis_declared_after_its_zones() {
    let check = Config::new(format!(
        "origin_limit_zone $uri zone=a:1m rate=1r/s redis=main; {REDIS_DIRECTIVE}"
    ))
    .check();
    assert!(check.ok, "{}", check.output);
}
