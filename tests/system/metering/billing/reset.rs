//! The API's `reset` in a billing zone.

use super::*;

#[test]
fn reset_reports_the_cleared_usage() {
    let redis = Redis::start();
    for redis_url in [None, Some(redis.url())] {
        let nginx = build_config(redis_url.as_deref(), "quota=100").start();
        send_request(&nginx, "key=a&cost=24");
        for expected_cleared in [24, 0] {
            let answer = call_api(&nginx, "reset", json!({"key": "a"}));
            assert_eq!(answer["cleared"], expected_cleared, "{redis_url:?}");
        }
    }
}
