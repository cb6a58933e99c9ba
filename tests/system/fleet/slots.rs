//! `concurrency=` with `redis=`: one cap for all nodes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use testbed::redis::{Cluster, Proxy, Redis, Sentinel, Twemproxy};
use testbed::{
    Backend, BackendResponse, Config, Connection, Nginx, Request, project_root, wait_for,
    wait_until,
};

use super::nodes::{LONG_TIMEOUT, format_redis_with_long_timeout, get_source};

/// `/` acquires a slot in a location, `/gate` at the gate, and `/free` releases its slot
/// immediately.
fn node(redis: &str, parameters: &str, backend: &Backend) -> Config {
    Config::new(
        "origin_limit_redis main @REDIS@;
         origin_limit_zone key$arg_key zone=slots:@SIZE@ tier=origin redis=main @PARAMETERS@;
         origin_limit_zone all zone=spent:1m tier=origin quota=1r/d;
         upstream gated {
             server @BACKEND@;
             origin_limit zone=slots;
             origin_limit_queue 100 timeout=25s;
         }
         add_header X-Source $origin_limit_source always;
         server {
             listen @ADDR@ reuseport;
             location / { origin_limit zone=slots cost=$arg_cost; proxy_pass http://@BACKEND@; }
             location /free { origin_limit zone=slots cost=$arg_cost; empty_gif; }
             location /spent { origin_limit zone=slots; origin_limit zone=spent; empty_gif; }
             location /gate { proxy_pass http://gated; }
             @MORE@
         }",
    )
    .set("REDIS", redis)
    .set("SIZE", "1m")
    .set("PARAMETERS", parameters)
    .set("BACKEND", backend.addr())
    .set("MORE", "")
    .workers(2)
}

fn nodes<const N: usize>(redis: &str, parameters: &str, backend: &Backend) -> [Nginx; N] {
    let nodes = [(); N].map(|()| node(redis, parameters, backend).start());
    for nginx in &nodes {
        wait_until("Redis to decide", || {
            get_source(&nginx.get("/free?key=probe")) == "redis"
        });
    }
    nodes
}

/// Starts a request that blocks in the backend, retrying until it gets a slot.
fn acquire_slot(nginx: &Nginx, backend: &Backend) -> Connection {
    wait_for("a free slot", || {
        let refusals = || nginx.find_log_lines("by zone \"slots\"").len();
        let (fetches, refused) = (backend.request_count(), refusals());
        let mut connection = nginx.connect();
        connection.write(&Request::get("/hold"));
        wait_until("a decision", || {
            backend.request_count() > fetches || refusals() > refused
        });
        (backend.request_count() > fetches).then_some(connection)
    })
}

/// Waits until Redis has exactly this many slots free.
#[track_caller]
fn wait_for_free_slots(nginx: &Nginx, slots: u64) {
    wait_until(&format!("{slots} free slots"), || {
        let response = nginx.get("/free?cost=0");
        get_source(&response) == "redis"
            && response.parse_integer_header("x-ratelimit-remaining") == slots
    });
}

fn slow_backend() -> Backend {
    Backend::start(|_| {
        sleep(Duration::from_millis(30));
        BackendResponse::ok()
    })
}

/// Saturates every node's queue while `events` runs. Returns the responses served per node.
fn run_under_load(nodes: &[Nginx], events: impl FnOnce()) -> Vec<usize> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_stopped = &AtomicBool::new(false);
    scope(|scope| {
        let client = |nginx: &Nginx| {
            let address = nginx.addr();
            scope.spawn(move || {
                let fetch = || Connection::try_open(address)?.try_send(&Request::get("/gate"));
                let responses =
                    std::iter::repeat_with(fetch).take_while(|_| !is_stopped.load(Relaxed));
                responses
                    .flatten()
                    .inspect(|response| assert_eq!(response.status, 200))
                    .count()
            })
        };
        // The first node has far more clients than the others.
        let clients = |(index, nginx)| {
            Vec::from_iter((0..if index == 0 { 24 } else { 6 }).map(|_| client(nginx)))
        };
        let clients = Vec::from_iter(nodes.iter().enumerate().map(clients));
        let stop = Stop(is_stopped);
        events();
        drop(stop);
        let served = |clients: Vec<_>| {
            clients
                .into_iter()
                .flat_map(std::thread::ScopedJoinHandle::join)
                .sum()
        };
        clients.into_iter().map(served).collect()
    })
}

fn wait_for_fetches(backend: &Backend, fetches: usize) {
    let before = backend.request_count();
    wait_until("the backend to be used", || {
        backend.request_count() >= before + fetches
    });
}

#[test]
fn shares_slots_on_every_topology() {
    let (redis, cluster) = (Redis::start(), Cluster::start());
    let shards = [(); 2].map(|()| Redis::start());
    let proxy = Twemproxy::start(&shards, "");
    for url in [
        redis.url(),
        format!("{} cluster", cluster.urls()),
        proxy.url(),
    ] {
        let (backend, latch) = Backend::start_blocking();
        let [a, b] = nodes(&format!("{url} {LONG_TIMEOUT}"), "concurrency=3", &backend);
        let mut held = [&a, &a, &b].map(|nginx| acquire_slot(nginx, &backend));
        for nginx in [&a, &b] {
            let refusal = nginx.get("/free");
            assert_eq!((refusal.status, get_source(&refusal)), (429, "redis"));
            assert_eq!(refusal.parse_integer_header("retry-after"), 1);
            assert_eq!(nginx.get("/free?key=other").status, 200);
        }
        latch.open();
        assert!(
            held.iter_mut()
                .all(|connection| connection.read().status == 200)
        );
        wait_for_free_slots(&b, 3);
        assert_eq!(b.get("/free?cost=3").status, 200);
    }
    wait_until("the keys to go", || redis.list_keys("*:slots:*").is_empty());
}

#[test]
fn releases_slot_on_disconnect_or_rejection_by_other_zone() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let [a, b] = nodes(
        &format_redis_with_long_timeout(&redis),
        "concurrency=2",
        &backend,
    );
    let _held_connection = acquire_slot(&a, &backend);
    assert_eq!(a.get("/free?cost=1e30").status, 429);
    acquire_slot(&a, &backend).abort();
    wait_for_free_slots(&b, 1);

    // This client disconnects before Redis replies.
    redis.suspend();
    let mut connection = a.connect();
    connection.write(&Request::get("/hold"));
    sleep(Duration::from_millis(100));
    connection.abort();
    redis.resume();
    wait_for_free_slots(&b, 1);

    wait_until("the quota to be spent", || a.get("/spent").status == 200);
    assert_eq!(a.collect_statuses(&Request::get("/spent"), 3), [429; 3]);
    wait_for_free_slots(&b, 1);
}

#[test]
fn keeps_slot_across_reload_and_expires_slot_of_killed_node() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let [mut reloaded, mut killed, other] = nodes(
        &format_redis_with_long_timeout(&redis),
        "concurrency=2",
        &backend,
    );
    let _held = [&reloaded, &killed].map(|nginx| acquire_slot(nginx, &backend));
    reloaded.set("SIZE", "2m").reload();
    killed.kill();
    let killed_at = Instant::now();
    assert_eq!(other.get("/free").status, 429);
    wait_for_free_slots(&other, 1);
    assert!(killed_at.elapsed() < Duration::from_secs(7));

    // The first request is now older than the lease TTL.
    sleep(Duration::from_secs(1));
    let _second = acquire_slot(&reloaded, &backend);
    assert_eq!(other.get("/free").status, 429);
}

#[test]
fn grants_waiter_slot_released_on_other_node() {
    let redis = Redis::start();
    let (backend, _latch) = Backend::start_blocking();
    let [a, b] = nodes(
        &format_redis_with_long_timeout(&redis),
        "concurrency=1",
        &backend,
    );
    let measure_handoff = |_| {
        let held = acquire_slot(&a, &backend);
        let (fetches, calls, mut waiter) = (
            backend.request_count(),
            redis.count_script_calls(),
            b.connect(),
        );
        waiter.write(&Request::get("/gate"));
        wait_until("the waiter to ask", || {
            redis.count_script_calls() > calls + 10
        });
        let freed_at = Instant::now();
        held.abort();
        wait_until("the waiter's fetch", || backend.request_count() > fetches);
        waiter.abort();
        freed_at.elapsed()
    };
    // The median, since a loaded machine delays some.
    let mut waits = [(); 9].map(measure_handoff);
    waits.sort();
    assert!(waits[4] < Duration::from_millis(50), "{waits:?}");
}

#[test]
fn limits_polling_rate_of_waiter() {
    let redis = Redis::start();
    let (backend, _latch) = Backend::start_blocking();
    let [a, b] = nodes(
        &format_redis_with_long_timeout(&redis),
        "concurrency=1",
        &backend,
    );
    let _held = acquire_slot(&a, &backend);
    let (since, calls, mut waiter) = (Instant::now(), redis.count_script_calls(), b.connect());
    waiter.write(&Request::get("/gate"));
    wait_until("the waiter to ask", || {
        redis.count_script_calls() > calls + 100
    });
    let (calls, millis) = (
        redis.count_script_calls() - calls,
        since.elapsed().as_millis() as u64,
    );
    assert!(calls < 20 + millis / 3, "{calls} in {millis} ms");
}

#[test]
fn gate_enforces_limit_fairly_across_reload_and_failover() {
    let (group, backend) = (Sentinel::start(), slow_backend());
    let url = format!(
        "{} sentinel={} {LONG_TIMEOUT}",
        group.sentinel.url(),
        Sentinel::MASTER
    );
    let nodes: [Nginx; 3] = nodes(&url, "concurrency=4", &backend);
    let served = run_under_load(&nodes, || {
        wait_for_fetches(&backend, 100);
        nodes[1].reload();
        wait_for_fetches(&backend, 100);
        group.fail_over();
        wait_until("the nodes to move", || {
            group.primary().get_info_field("cmdstat_evalsha:calls=") > 1000
        });
        wait_for_fetches(&backend, 300);
    });
    assert_eq!(backend.peak_in_flight(), 4);
    let all: usize = served.iter().sum();
    assert!(served.iter().all(|&count| count > all / 6), "{served:?}");
}

#[test]
fn reclaims_slots_of_killed_worker() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let [a, b] = nodes(
        &format_redis_with_long_timeout(&redis),
        "concurrency=2",
        &backend,
    );
    let _held = [(); 2].map(|()| acquire_slot(&a, &backend));
    a.worker_pids()
        .into_iter()
        .for_each(|worker| a.kill_worker(worker));
    let _held = [&a, &b].map(|nginx| acquire_slot(nginx, &backend));
    assert_eq!(b.get("/free").status, 429);
}

#[test]
fn applies_share_during_outage_and_resyncs_slots() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let network = Proxy::start(redis.addr());
    let [a, b] = nodes(
        &format!("{} nodes=2 {LONG_TIMEOUT}", network.url()),
        "concurrency=6",
        &backend,
    );
    let _before = [(); 2].map(|()| acquire_slot(&a, &backend));

    network.start_partition();
    redis.run_command("FLUSHALL");
    let _during = [&a, &b, &b, &b].map(|nginx| acquire_slot(nginx, &backend));
    for nginx in [&a, &b] {
        let refusal = nginx.get("/free");
        assert_eq!((refusal.status, get_source(&refusal)), (429, "fallback"));
    }

    network.end_partition();
    wait_for_free_slots(&a, 0);
    drop(_before);
    wait_for_free_slots(&b, 2);
}

#[test]
fn applies_allow_and_deny_fallbacks() {
    let (backend, _latch) = Backend::start_blocking();
    let unreachable_url = format!("redis://{}", testbed::Port::reserve().addr());
    let allowing = node(&unreachable_url, "concurrency=1 fallback=allow", &backend).start();
    let _held = [(); 3].map(|()| acquire_slot(&allowing, &backend));
    let denying = node(&unreachable_url, "concurrency=1 fallback=deny", &backend).start();
    assert_eq!(denying.get("/free").status, 429);
}

#[test]
fn counts_slots_above_maxmemory() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let [a, b] = nodes(
        &format_redis_with_long_timeout(&redis),
        "concurrency=2",
        &backend,
    );
    redis.run_command("CONFIG SET maxmemory 1");
    let _held = acquire_slot(&a, &backend);
    wait_for_free_slots(&b, 1);
}

#[testbed::requires(lua)]
#[test]
fn lua_takes_and_reads_shared_slots() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let lua = format!(
        "location /lua {{
             access_by_lua_block {{
                 package.path = '{}/lua/?.lua;' .. package.path
                 local limits = require 'resty.origin_limit'
                 local allowed, left, _, _, _, by = limits[ngx.var.arg_verb]('slots', 'key')
                 if not allowed or ngx.var.arg_verb == 'peek' then
                     return ngx.say(tostring(allowed), ' ', left, ' ', by)
                 end
             }}
             proxy_pass http://{}/hold;
         }}",
        project_root().display(),
        backend.addr()
    );
    let [a, b] = [(); 2].map(|()| {
        node(
            &format_redis_with_long_timeout(&redis),
            "concurrency=1",
            &backend,
        )
        .set("MORE", &lua)
        .start()
    });
    assert_eq!(b.get("/lua?verb=peek").text(), "true 1 redis\n");
    let mut held = a.connect();
    held.write(&Request::get("/lua?verb=incoming"));
    wait_until("the fetch", || backend.request_count() == 1);
    assert_eq!(b.get("/lua?verb=incoming").text(), "false 0 redis\n");
    held.abort();
    wait_for_free_slots(&b, 1);
}
