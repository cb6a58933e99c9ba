//! The tokens that parallel streams receive from one budget with `cutoff`.

use testbed::redis::Redis;
use testbed::{ModelServer, run_concurrently};

use super::*;

const STREAM_COUNT: usize = 50;
const LIMIT: usize = 100_000;
const PROMPT_TOKENS: usize = 100;

pub fn print_budget_accuracy() {
    let (server, redis) = (ModelServer::start(), Redis::start());
    println!(
        "| {STREAM_COUNT} streams on one budget | Tokens used, against the limit |\n| --- | ---: |"
    );
    for (name, node_count, parameter) in [("local", 1, ""), ("3 nodes with Redis", 3, "redis=main")]
    {
        let config = Config::new(format!(
            "origin_limit_redis main {} timeout=1s;
             origin_limit_zone all zone=z:1m quota={LIMIT} period=month {parameter};
             server {{
                 listen @ADDR@; proxy_http_version 1.1;
                 location / {{ origin_limit zone=z meter=tokens cutoff; proxy_pass http://{}; }}
             }}",
            redis.url(),
            server.addr()
        ));
        let nodes = Vec::from_iter(
            (0..node_count).map(|_| config.clone().on_system_nginx().workers(2).start()),
        );
        let request = build_request(
            CHAT_PATH,
            &build_body(&"word".repeat(PROMPT_TOKENS - 1), true),
        )
        .header("X-Output-Tokens", "20000")
        .header("X-Interval-Us", "1000");
        let token_counts = run_concurrently(STREAM_COUNT, |index| {
            let response = nodes[index % node_count].send(&request);
            assert_eq!(response.status, 200);
            PROMPT_TOKENS + response.text().matches("\"word\"").count()
        });
        println!(
            "| {name} | {:.3} |",
            token_counts.iter().sum::<usize>() as f64 / LIMIT as f64
        );
    }
    println!();
}
