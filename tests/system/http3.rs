//! Limits, rejections and the gate over HTTP/3.

use std::thread;

use testbed::redis::Redis;
use testbed::{Backend, Certificates, Config, Nginx, Request, Response, http3, wait_until};

fn start_nginx(http: &str, server: &str) -> Nginx {
    let certificates = Certificates::generate();
    let listen = http3::format_listen_directives(&certificates);
    Config::new(format!(
        "{http} server {{ listen @ADDR@; {listen} {server} }}"
    ))
    .workers(2)
    .start()
}

fn collect_sorted_statuses(responses: &[Response]) -> Vec<u16> {
    let mut statuses = Vec::from_iter(responses.iter().map(|response| response.status));
    statuses.sort();
    statuses
}

#[testbed::requires(http3)]
#[test]
fn each_stream_is_counted_delayed_or_rejected() {
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_key $client header=X-Api-Key;
         origin_limit_zone $client zone=local:64k  quota=3r/h tier=origin;
         origin_limit_zone $client zone=shared:64k quota=3r/h tier=origin redis=main;
         origin_limit_zone $client zone=paced:64k  rate=20r/s;",
        redis.url()
    );
    let server = "add_header X-Status $origin_limit_status always;
         location /local  { origin_limit zone=local cost=$arg_cost; empty_gif; }
         location /shared { origin_limit zone=shared cost=$arg_cost; empty_gif; }
         location /paced  { origin_limit zone=paced burst=9; empty_gif; }";
    let nginx = start_nginx(&http, server);
    for path in ["/local", "/shared"] {
        let responses = http3::get(&nginx, &[path; 5]);
        assert_eq!(
            collect_sorted_statuses(&responses),
            [200, 200, 200, 429, 429]
        );
        for response in responses {
            assert_eq!(response.parse_integer_header("X-RateLimit-Limit"), 3);
            assert_eq!(
                response.header("Retry-After").is_some(),
                response.status == 429
            );
        }
        // A TCP request from the same address has the same key.
        assert_eq!(nginx.get(path).status, 429);
        let over_limit_response = &http3::get(&nginx, &[&format!("{path}?cost=4")])[0];
        assert_eq!(
            (
                over_limit_response.status,
                over_limit_response.header("Retry-After")
            ),
            (429, None)
        );
    }
    let delayed_responses = http3::get(&nginx, &["/paced"; 5]);
    assert_eq!(collect_sorted_statuses(&delayed_responses), [200; 5]);
    assert!(
        delayed_responses
            .iter()
            .any(|response| response.header("X-Status") == Some("DELAYED"))
    );
}

#[testbed::requires(http3)]
#[test]
fn gate_queues_or_rejects_streams_and_releases_their_slots() {
    let (backend, latch) = Backend::start_blocking();
    let http = format!(
        "origin_limit_zone $proxy_host zone=slot:64k concurrency=1;
         upstream gated {{ server {}; origin_limit zone=slot; origin_limit_queue 3 timeout=1m; }}",
        backend.addr()
    );
    let nginx = start_nginx(&http, "location / { proxy_pass http://gated; }");
    let responses = thread::scope(|scope| {
        let streams = scope.spawn(|| http3::get(&nginx, &["/hold"; 6]));
        wait_until("two refusals", || {
            nginx.find_log_lines("limiting fetches").len() == 2
        });
        latch.open();
        streams.join().unwrap()
    });
    assert_eq!(
        collect_sorted_statuses(&responses),
        [200, 200, 200, 200, 503, 503]
    );
    let count_outcome = |outcome| {
        let has_outcome =
            |response: &&Response| response.header("X-Origin-Limiter") == Some(outcome);
        responses.iter().filter(has_outcome).count()
    };
    assert_eq!(
        ["passed", "delayed", "exhausted"].map(count_outcome),
        [1, 3, 2]
    );
    assert_eq!(backend.peak_in_flight(), 1);
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 2), [200; 2]);
}
