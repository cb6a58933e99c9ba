//! Seeded fuzzing of API request bodies, for every zone type.

use fastrand::Rng;
use testbed::Connection;
use testbed::redis::Redis;

use super::*;

const ZONES: [&str; 7] = [
    "api",
    "rate",
    "slots",
    "month",
    "address",
    "shared",
    "shared_slots",
];
const ACTIONS: [&str; 10] = [
    "lookup",
    "reset",
    "ban",
    "unban",
    "override",
    "top",
    "bans",
    "usage",
    "credit",
    "set_usage",
];
const FIELDS: [&str; 21] = [
    "burst",
    "cost",
    "overage",
    "search",
    "period",
    "amount",
    "idempotency_key",
    "used",
    "rows",
    "dry_run",
    "action",
    "zone",
    "key",
    "key_hex",
    "id",
    "quota",
    "anchor",
    "for",
    "limit",
    "cursor",
    "page_size",
];
const FUZZ_VALUES: &str = r#"[null, true, 0, 1, -1, 0.5, 31, 255, 1000, 100000001, 1000000000000, 18446744073709551615, 1e308,
    "", " ", "s3cret", "192.0.2.1", "::1/64", "00ff", "1ms", "366d", "99999999999999999999y", "0.0",
    "ffffffffffffffff.ffffffffffffffff", "ffffffffffc00001", "ffffffffffffffffffffffffffffffff", "unlimited", "previous",
    [{"key": "s3cret", "used": 1, "credit": 2, "end": "9999-01-01T00:00:00Z"}], "\u0000", [], {"a": {}}]"#;

/// Generates a valid API request, mutates up to 2 fields, and corrupts one byte with probability
/// 1/8.
fn generate_body(random: &mut Rng, values: &[Value]) -> Vec<u8> {
    let action = random.choice(ACTIONS).unwrap();
    let mut query = match action {
        "top" | "bans" | "usage" => json!({}),
        "credit" => {
            json!({"key": "192.0.2.1", "amount": 5, "idempotency_key": random.u8(..).to_string()})
        }
        "set_usage" => json!({"key": "192.0.2.1", "used": 3}),
        "ban" => json!({"key": "192.0.2.1", "for": "1m"}),
        "override" => json!({"key": "192.0.2.1", "for": "1m", "limit": 7}),
        _ => json!({"key": "192.0.2.1"}),
    };
    let prefers_billing_zone =
        ["usage", "credit", "set_usage"].contains(&action) && random.u8(..4) > 0;
    let zone = random
        .choice(ZONES)
        .filter(|_| !prefers_billing_zone)
        .unwrap_or("month");
    (query["action"], query["zone"]) = (json!(action), json!(zone));
    for _ in 0..random.usize(..3) {
        let field = random.choice(FIELDS).unwrap();
        if ["id", "key_hex"].contains(&field) {
            query.as_object_mut().unwrap().remove("key");
        }
        query[field] = random.choice(values).unwrap().clone();
    }
    let mut body = query.to_string().into_bytes();
    if random.u8(..8) == 0 {
        *random.choice(&mut body).unwrap() = random.u8(..);
    }
    body
}

#[test]
fn responds_to_any_body_without_leaking_key() {
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {} timeout=5s;
         origin_limit_zone $arg_key zone=rate:64k rate=$arg_plan default=1r/h;
         origin_limit_zone $arg_key zone=slots:64k concurrency=2;
         origin_limit_zone $arg_key zone=month:64k quota=$arg_plan default=9 period=month anchor=$arg_day;
         origin_limit_zone $binary_remote_addr zone=address:64k quota=9r/s label=$arg_name;
         origin_limit_zone $arg_key zone=shared:64k quota=9r/m redis=main;
         origin_limit_zone $arg_key zone=shared_slots:64k concurrency=2 redis=main;",
        redis.url()
    );
    let limits: String = ZONES
        .iter()
        .map(|zone| format!("origin_limit zone={zone};"))
        .collect();
    let nginx = build_custom_site_config(
        &http,
        "quota=9r/s ban=1s",
        &format!("location /all {{ {limits} empty_gif; }}"),
    )
    .start();
    let (mut random, values) = (
        Rng::with_seed(15),
        serde_json::from_str::<Vec<Value>>(FUZZ_VALUES).unwrap(),
    );
    let mut accepted_count = 0;
    for _ in 0..15 {
        let mut connection = Connection::open(nginx.addr2());
        for _ in 0..100 {
            let body = generate_body(&mut random, &values);
            let response = connection
                .send(&Request::post("/status", &*body).header("Content-Type", "application/json"));
            let (response_json, escaped_body) = (response.json(), body.escape_ascii());
            assert!(
                matches!(response.status, 200 | 400 | 404 | 409),
                "{escaped_body}: {response_json}"
            );
            assert!(
                response_json["error"].is_string() != (response.status == 200)
                    && !response.text().contains("s3cret"),
                "{escaped_body}: {response_json}"
            );
            accepted_count += usize::from(response.status == 200);
        }
        assert!(matches!(nginx.get("/all?key=192.0.2.1").status, 200 | 429));
    }
    assert!(accepted_count > 400 && !nginx.read_error_log().contains("s3cret"));
}
