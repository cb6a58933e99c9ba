//! Keys of layout `v1`, written here byte by byte. Every later release must count them.

use testbed::redis::Redis;

use super::nodes::{
    build_api_config, build_keyed_request, build_node_config, format_redis_with_long_timeout,
};

fn encode_time(millis: u64) -> Vec<u8> {
    millis.to_le_bytes()[..6].to_vec()
}

fn encode_count(permits: u32) -> Vec<u8> {
    permits.to_le_bytes().to_vec()
}

fn get_redis_time(redis: &Redis) -> u64 {
    redis.query::<(u64, u64)>("TIME").0 * 1000
}

fn store_value(redis: &Redis, name: &str, fields: &[Vec<u8>]) {
    let mut command = redis::cmd("SET");
    command.arg(name).arg(fields.concat()).arg("EX").arg(3600);
    command.exec(&mut redis.connect()).unwrap();
}

#[test]
fn reads_stored_window_batches() {
    let redis = Redis::start();
    let ago = |minutes: u64| encode_time(get_redis_time(&redis) - minutes * 60_000);
    store_value(
        &redis,
        "origin_limit:v1:api:w3600000:b6349f30d9ce3b09e4e45dc504b28e34",
        &[
            ago(90),
            encode_count(12),
            ago(70),
            encode_count(5),
            ago(50),
            encode_count(5),
            ago(10),
            encode_count(2),
        ],
    );
    let nginx = build_api_config(&format_redis_with_long_timeout(&redis), "quota=100r/h").start();
    let response = nginx.send(&build_keyed_request("alice"));
    assert_eq!(response.parse_integer_header("X-RateLimit-Remaining"), 92);
    assert!((500..=600).contains(&response.parse_integer_header("X-RateLimit-Reset")));
}

#[test]
fn reads_stored_bucket_level() {
    let redis = Redis::start();
    let an_hour_ago = encode_time(get_redis_time(&redis) - 3_600_000);
    store_value(
        &redis,
        "origin_limit:v1:api:r:db69ce994919676451a8f77bfa071b13",
        &[an_hour_ago.clone(), an_hour_ago, encode_time(7 * 60_000)],
    );
    let zone = "origin_limit_zone $arg_key zone=api:1m rate=1r/h tier=origin redis=main;";
    let nginx = build_node_config(
        &format_redis_with_long_timeout(&redis),
        zone,
        "origin_limit zone=api burst=9 nodelay;",
    )
    .start();
    assert_eq!(
        nginx
            .send(&build_keyed_request("alice"))
            .parse_integer_header("X-RateLimit-Remaining"),
        3
    );
}
