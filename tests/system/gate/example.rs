//! The example configurations in `nginx-conf/` that use a gate.

use testbed::redis::Redis;
use testbed::{Backend, Config, Request};

use super::{enqueue_request, get_outcome, get_received_targets, send_held_request};

#[test]
fn isolates_api_upstream_from_saturated_image_upstream() {
    let (backend, latch) = Backend::start_blocking();
    let nginx = Config::from_example("shield.conf", backend.addr())
        .workers(2)
        .start();
    let build_image_request = |index| Request::get(format!("/images/hold{index}"));
    let _slot_holders: Vec<_> = (0..16)
        .map(|index| send_held_request(&nginx, &backend, &build_image_request(index)))
        .collect();
    let mut waiter = enqueue_request(&nginx, &build_image_request(16));
    assert_eq!(get_outcome(&nginx.get("/v1/")), (200, "passed"));
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
}

#[test]
fn shares_slots_across_two_nodes_and_admits_higher_priority_first() {
    let (redis, (backend, latch)) = (Redis::start(), Backend::start_blocking());
    // The long timeout prevents a Redis fallback under CPU load.
    let url = format!("{} timeout=10s", redis.url());
    let config = Config::from_example("shared-backend.conf", backend.addr()).set("REDIS", url);
    let [saturated_node, idle_node] = [(); 2].map(|()| config.clone().workers(2).start());
    let build_request = |key: &str, path: &str| {
        Request::get(format!("/v1/{path}")).header("Authorization", format!("Bearer {key}"))
    };
    let mut slot_holders: Vec<_> = (0..8)
        .map(|_| send_held_request(&saturated_node, &backend, &build_request("anyone", "hold")))
        .collect();
    let mut waiters = [("anyone", "free"), ("key-of-a-payer", "paid")]
        .map(|(key, path)| enqueue_request(&idle_node, &build_request(key, path)));
    // nginx releases the slot when the client disconnects.
    slot_holders.remove(0).abort();
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
    assert_eq!(
        get_received_targets(&backend)[8..],
        ["/v1/paid", "/v1/free"]
    );
    latch.open();
}
