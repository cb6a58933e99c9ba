//! No change of the configuration loses a billing zone's usage, bans or overrides silently.

use std::fs;
use std::time::Duration;

use testbed::{FakeClock, project_root};

use super::*;
use crate::bans::call_api;

const KEY_COUNT: usize = 4;
const BANNED_KEY: &str = "banned";
const OVERRIDDEN_KEY: &str = "k0";

/// Each placeholder, and the values that an edit may give it.
const CONFIG_EDITS: [(&str, &[&str]); 7] = [
    ("KEY", &["$arg_key", "$renamed"]),
    ("NAME", &["api", "renamed"]),
    ("SIZE", &["64k", "32k", "1m"]),
    ("TIMEZONE", &["UTC", "Europe/Berlin"]),
    ("ANCHOR", &["20", "19", "$arg_day"]),
    ("STATE", &["api.state"]),
    (
        "REDIS",
        &["", "redis=first", "redis=second", "redis=prefixed"],
    ),
];

fn build_config(redis_directives: &str) -> Config {
    let config = Config::new(format!(
        "{redis_directives}
         map $arg_key $renamed {{ default $arg_key; }}
         keepalive_requests 10000;
         origin_limit_zone @KEY@ zone=@NAME@:@SIZE@ quota=1000 @PERIOD@ timezone=@TIMEZONE@
                           anchor=@ANCHOR@ tier=origin state=@STATE@ @REDIS@;
         server {{ listen @ADDR@; location / {{ origin_limit zone=@NAME@ cost=$arg_cost; empty_gif; }} }}
         server {{ listen @ADDR2@; location = /status {{ origin_limit_api write=on; }} }}"
    ));
    let config = config.set("PERIOD", "period=month").workers(2);
    (CONFIG_EDITS.iter()).fold(config, |config, (name, values)| config.set(name, values[0]))
}

/// Charges `cost`, and returns the key's limit and its usage afterwards.
fn charge(nginx: &Nginx, key: &str, cost: u64) -> (u64, u64) {
    let response = nginx.get(&format!("/?key={key}&cost={cost}&day=21"));
    let limit = response.parse_integer_header("X-RateLimit-Limit");
    (
        limit,
        limit - response.parse_integer_header(REMAINING_HEADER),
    )
}

#[test]
fn keeps_usage_bans_and_overrides_through_generated_edits() {
    let servers = [Redis::start(), Redis::start()];
    let [first, second] = servers.each_ref().map(Redis::url);
    for seed in 0..3 {
        servers
            .iter()
            .for_each(|redis| redis.run_command("FLUSHALL"));
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut nginx = build_config(&format!(
            "origin_limit_redis first {first} timeout=5s;
             origin_limit_redis second {second} timeout=5s;
             origin_limit_redis prefixed {first} timeout=5s prefix=other;"
        ))
        .start();
        nginx.allow_log_message("of zone");
        call_api(&nginx, "ban", json!({"key": BANNED_KEY, "for": "1h"}));
        call_api(
            &nginx,
            "override",
            json!({"key": OVERRIDDEN_KEY, "limit": 2000, "for": "1h"}),
        );
        let (mut expected_usage, mut history) = ([0; KEY_COUNT], Vec::new());
        for _ in 0..10 {
            for (index, usage) in expected_usage.iter_mut().enumerate() {
                // A key that skips an edit moves from an earlier id.
                let (key, cost) = (format!("k{index}"), rng.u64(..10));
                let expected = (if key == OVERRIDDEN_KEY { 2000 } else { 1000 }, *usage);
                if cost > 2 {
                    let description = format!("{key} to have {expected:?} after {history:?}");
                    wait_until(&description, || charge(&nginx, &key, 0) == expected);
                    *usage += cost;
                    assert_eq!(
                        charge(&nginx, &key, cost).1,
                        *usage,
                        "{key} after {history:?}"
                    );
                }
            }
            assert_eq!(
                nginx.get(&format!("/?key={BANNED_KEY}")).status,
                429,
                "{history:?}"
            );
            for (name, values) in CONFIG_EDITS
                .into_iter()
                .filter(|_| rng.u8(..5) < 2)
                .collect::<Vec<_>>()
            {
                let value = rng.choice(values).unwrap();
                nginx.set(name, value);
                history.push(format!("{name}={value}"));
            }
            let is_restart = rng.bool();
            history.push(if is_restart { "restart" } else { "reload" }.to_owned());
            if is_restart {
                nginx.restart()
            } else {
                nginx.reload()
            }
        }
    }
}

#[test]
fn keeps_id_of_key_on_other_node_and_with_redis() {
    let redis = Redis::start();
    let directive = format!("origin_limit_redis first {} timeout=5s;", redis.url());
    let ids = ["", "", "redis=first"].map(|parameter| {
        let nginx = build_config(&directive).set("REDIS", parameter).start();
        call_api(&nginx, "lookup", json!({"key": "a"}))["id"].take()
    });
    assert_eq!(ids[0].as_str().unwrap().len(), 32);
    assert_eq!([&ids[0], &ids[0]], [&ids[1], &ids[2]]);
}

#[test]
fn rejects_edit_that_would_empty_state_file() {
    let mut nginx = build_config("").set("ANCHOR", 1).start();
    charge(&nginx, "a", 7);
    nginx.set("PERIOD", "period=week");
    for message in [nginx.check().output, nginx.try_reload().unwrap_err()] {
        assert!(
            message.contains("period=month") && message.contains("to start empty"),
            "{message}"
        );
    }
    nginx.set("STATE", "weekly.state").reload();
    assert_eq!(charge(&nginx, "a", 1).1, 1);
    nginx
        .set("PERIOD", "period=month")
        .set("STATE", "api.state")
        .reload();
    assert_eq!(charge(&nginx, "a", 1).1, 8);
}

#[test]
fn rejects_size_below_retained_keys() {
    let mut nginx = build_config("").start();
    let mut connection = nginx.connect();
    for index in 0..2100 {
        assert_eq!(
            connection
                .send(&Request::get(format!("/?key={index}")))
                .status,
            200
        );
    }
    let check = nginx.set("SIZE", "32k").check();
    assert!(
        !check.ok && check.output.contains("holds 2100 retained keys"),
        "{}",
        check.output
    );
}

#[test]
fn moves_usage_and_ban_from_format_2_file_when_key_appears() {
    // The fixture was written on 15 January 2027: key "a" has used 3, and key "b" is banned.
    let fixture = fs::read(project_root().join("tests/fixtures/calendar-v2.state")).unwrap();
    let clock = FakeClock::create_frozen_at(Duration::from_secs(1_800_010_000));
    let mut nginx = build_config("")
        .set("ANCHOR", 1)
        .file("api.state", fixture)
        .clock(&clock)
        .start();
    nginx.allow_log_message("of zone");
    for expected_usage in [4, 5] {
        assert_eq!(charge(&nginx, "a", 1).1, expected_usage);
        assert_eq!(nginx.get("/?key=b").status, 429);
        nginx.restart();
    }
}
