//! Seeded mutation fuzzing of the directives. Each mutation must load or produce a diagnostic.

use std::time::Duration;

use fastrand::Rng;
use origin_limit::config::{
    AdaptiveSpec, ApiSpec, BackoffSpec, ConfigError, HeaderStyle, KeySpec, LimitSpec, LogLevel,
    QueueSpec, RedisSpec, RetrySpec, StalePolicy, UsageSpec, ZoneSpec, parse_anchor,
    parse_bandwidth_plan, parse_burst, parse_cost, parse_final_cost, parse_plan, parse_price,
    parse_status, parse_switch,
};
use origin_limit::limiter::billing::{self, RowKey};
use origin_limit::limiter::{DAY, Decision, Reservation, Rule};
use origin_limit::store::ZoneMemory;
use testbed::{Backend, Config, ConfigCheckResult, Request};

/// Tokens with an `@` placeholder are addresses, paths or file sizes. They are never mutated for
/// nginx.
const SEED_CONFIGURATION: &str = "
    origin_limit_redis main redis://@ADDR3@ timeout=45ms prefix=fuzz nodes=3
    origin_limit_key $client header=X-Api-Key ipv4=24 ipv6=56
    origin_limit_key $token bearer
    origin_limit_key $account field=user.name ignore_case
    origin_limit_price large-* input=3 cached_input=0.3 cache_write=3.75 output=15
    origin_limit_price small input=0.15 output=0.6
    origin_limit_key $network address ipv6=48
    origin_limit_zone $client$uri zone=api:1m quota=100r/m tier=origin
    origin_limit_zone $uri zone=plans:64k quota=$arg_plan default=5 window=1m30s tier=origin
    origin_limit_zone $network zone=shield:64k guards=api keys_per_ip=20 burst_factor=1.5
    origin_limit_zone $uri zone=paced:64k rate=67r/s guards=100r/m keys_per_ip=20
    origin_limit_zone $uri zone=budget:64k rate=50r/s redis=main slack=50% fallback=25r/s fallback_burst=5
    origin_limit_zone $uri zone=shared:64k quota=7 window=100ms redis=main fallback=auto slack=10%
    origin_limit_zone $uri zone=kept:@SIZE@ quota=3r/d state=@DIR@/kept
    origin_limit_zone all zone=slots:32k concurrency=9
    origin_limit_zone $token$uri zone=month:64k quota=$arg_plan default=1000 period=month timezone=Europe/Berlin anchor=$arg_day tier=origin overage=$arg_cost notify=80%,100%
    origin_limit_zone $account$uri zone=week:64k quota=50 period=week anchor=7 tier=origin overage=20%
    origin_limit_zone $uri zone=speeds:64k rate=$arg_plan default=10r/s ban=100ms ban_max=1d label=$arg_plan
    origin_limit_zone $uri zone=streams:32k concurrency=$arg_plan default=4 redis=main
    origin_limit_zone $uri zone=bytes:64k bandwidth=$arg_bandwidth default=100g
    upstream gated {
        server @BACKEND@
        origin_limit zone=budget burst=60 delay=30
        origin_limit zone=slots
        origin_limit_retry zone=kept if=$arg_hedged
        origin_limit_queue 100 timeout=2s priority=$arg_day fair=$client fair_by=time weight=$arg_cost
        origin_limit_backoff zone=slots max=60s
        origin_limit_stale 10m
        origin_limit_adaptive zone=budget load_header=X-Load latency=800ms errors=1% min=5% max=100% low=0.6 high=0.8 interval=500ms recover=30s
        origin_limit_adaptive zone=slots latency=2x
    }
    server {
        listen @ADDR@
        origin_limit zone=shield
        origin_limit_status 429
        origin_limit_log_level warn
        origin_limit_jitter 3s
        location /status {
            origin_limit_api write=on remote=off token_file=@DIR@/token
        }
        location /v1/ {
            origin_limit zone=month meter=price cutoff
            origin_limit zone=speeds burst=5000 nodelay meter=output_tokens
            origin_limit_request_usage off
            proxy_pass http://gated
        }
        location /files/ {
            origin_limit zone=bytes burst=2m
            origin_limit zone=bytes direction=upload
            proxy_pass http://gated
        }
        location /usage {
            origin_limit_usage zone=month zone=api zone=speeds
        }
        location / {
            origin_limit zone=paced burst=200 nodelay cost=2
            origin_limit zone=api cost=$arg_cost settle=$arg_settle
            origin_limit zone=month cost=10 settle=$arg_settle
            origin_limit zone=week dry_run
            origin_limit zone=speeds burst=$arg_day nodelay settle=$arg_settle
            origin_limit zone=streams
            origin_limit zone=plans
            origin_limit zone=shared
            origin_limit_bypass $arg_monitor 0
            origin_limit_dry_run off
            origin_limit_headers x-ratelimit tier draft-10
            proxy_pass http://gated
        }
    }";

/// The `http` block declares the zone `both` too.
const STREAM_SEED_CONFIGURATION: &str = "
    origin_limit_redis main redis://@ADDR3@ timeout=45ms prefix=fuzz
    origin_limit_key $network address ipv4=24
    origin_limit_zone $remote_addr zone=both:64k quota=100r/m ban=100ms
    origin_limit_zone $network zone=shield:64k guards=both keys_per_ip=20 label=$protocol
    origin_limit_zone $remote_port zone=paced:64k rate=$server_port default=50r/s redis=main
    origin_limit_zone $server_port$protocol zone=month:64k quota=1000 period=month tier=origin
    origin_limit_zone $binary_remote_addr zone=open:32k concurrency=9 empty_key=reject
    origin_limit zone=shield
    origin_limit_log_level warn
    server {
        listen @ADDR@
        origin_limit zone=both dry_run
        origin_limit zone=paced burst=20 delay=10
        origin_limit zone=month cost=2 settle=$bytes_sent
        origin_limit zone=open
        origin_limit_bypass $proxy_protocol_addr 0
        origin_limit_dry_run off
        return hello
    }";

/// A mutation of these could refer to another host or file, so they are parsed but never loaded.
const PARSER_ONLY_DIRECTIVES: &str = "
    origin_limit_redis tls rediss://u:p@a.test:6380/2 rediss://b.test sentinel=m ca_file=ca cert_file=c key_file=k
    origin_limit_redis shards redis://a.test redis://[::1]:7000 cluster password_file=p
    origin_limit_zone $uri zone=shared_bytes:64k bandwidth=500k redis=main fallback=deny
    origin_limit_adaptive zone=budget probe=https://a.test/load probe_format=byte";

const BOUNDARY_NUMBERS: &str = "0 1 2 10 999 65535 65536 16777216 99999999 100000000 100000001 2147483648 \
    4294967295 4294967296 18446744073709551615 99999999999999999999999 -1 +1 007 0.1 1.0 1e308 1e-320 NaN inf";
const UNITS: &str = "ms s m h d w M y k g % x r/s r/m r/h r/d";
const EDGE_CASE_TOKENS: &[&str] = &[
    "",
    " ",
    "=",
    ":",
    "/",
    "$",
    "${",
    "$1",
    "$nothing",
    "%s%n",
    "\"",
    "\\",
    "{",
    ";",
    "#",
    "\n",
    "\0",
    "é",
    "日本",
    "off",
    "unlimited",
    "cluster",
    "sentinel=x",
    "probe_format=byte",
    "deny",
    "allow",
    "day",
    "UTC",
    "../../etc/passwd",
    "$upstream_http_x",
];

type DirectiveTokens = Vec<String>;

fn tokenize_lines(text: &str) -> Vec<DirectiveTokens> {
    let tokens = |line: &str| line.split_whitespace().map(str::to_owned).collect();
    text.trim().lines().map(tokens).collect()
}

fn is_module_directive(line: &DirectiveTokens) -> bool {
    line[0].starts_with("origin_limit")
}

fn choose_token<'a>(random: &mut Rng, tokens: &'a str) -> &'a str {
    random.choice(Vec::from_iter(tokens.split(' '))).unwrap()
}

/// Changes one argument, or adds or removes one.
fn mutate_directive(line: &mut DirectiveTokens, donor_arguments: &[String], random: &mut Rng) {
    let argument_index = random.usize(1..=line.len());
    let edge_case_token = *random.choice(EDGE_CASE_TOKENS).unwrap();
    let donor = random.choice(donor_arguments).unwrap();
    let Some(token) = line
        .get_mut(argument_index)
        .filter(|token| !token.contains('@'))
    else {
        return line.insert(
            argument_index,
            if random.bool() {
                donor
            } else {
                edge_case_token
            }
            .to_owned(),
        );
    };
    let value_start = token.find('=').map_or(0, |equals_index| equals_index + 1);
    let boundary = random
        .choice(Vec::from_iter(token.char_indices()))
        .map_or(0, |(offset, _)| offset);
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    match random.u8(..10) {
        0 => drop(line.remove(argument_index)),
        1 => token.replace_range(value_start.., edge_case_token),
        2 => token.replace_range(value_start.., donor.rsplit('=').next().unwrap()),
        3 => token.insert_str(boundary, edge_case_token),
        4 => token.truncate(boundary),
        5 => token.replace_range(
            value_start..,
            &[
                choose_token(random, BOUNDARY_NUMBERS),
                choose_token(random, UNITS),
            ]
            .concat(),
        ),
        6 => token.push_str(&edge_case_token.repeat(300)),
        // An extreme number in an otherwise valid token passes the most validation.
        _ => {
            let end = token[value_start..]
                .find(|c| !is_numeric(c))
                .map_or(token.len(), |end| value_start + end);
            token.replace_range(value_start..end, choose_token(random, BOUNDARY_NUMBERS));
        }
    }
}

fn collect_arguments(lines: &[DirectiveTokens]) -> Vec<String> {
    let arguments = lines
        .iter()
        .filter(|line| is_module_directive(line))
        .flat_map(|line| &line[1..]);
    arguments
        .filter(|token| !token.contains('@'))
        .cloned()
        .collect()
}

/// Parses the arguments `zone` and `limit`, then runs decisions to detect arithmetic overflow.
/// `values` are a request's plan, burst, anchor, cost and final cost.
fn exercise_limiter(
    zone: &[&str],
    limit: &[&str],
    values: &[String; 5],
) -> Result<(), ConfigError> {
    let guarded_zone = ZoneSpec::parse(&["$uri", "zone=api:1m", "quota=100r/m"])?;
    let zone = ZoneSpec::parse(zone)?;
    let resolved = zone.resolve(|name| (name == "api").then_some(&guarded_zone))?;
    let rule = LimitSpec::parse(limit)?.build_rule(&resolved, zone.plan_variable().is_some())?;

    let [plan, burst, anchor, cost, final_cost] = values.each_ref().map(String::as_bytes);
    if let Some(pacing) = LimitSpec::parse(limit)?.build_pacing(&resolved)?
        && let Some(bandwidth) = parse_bandwidth_plan(pacing.bandwidth, plan).value
    {
        let max_cost = bandwidth.to_lease_cost(u64::MAX);
        assert!(
            max_cost <= bandwidth.to_lease_rule().capacity(),
            "{bandwidth:?}"
        );
    }
    let request_rule = parse_plan(&rule, plan).value.unwrap_or(rule);
    let request_rule = parse_anchor(&parse_burst(&request_rule, burst, None).value, anchor).value;
    let (cost, final_cost) = (parse_cost(&rule, cost), parse_final_cost(&rule, final_cost));

    let memory = ZoneMemory::new(rule.kind(), 32 << 10).unwrap();
    let (limiter, mut now) = (memory.limiter(), 20_000 * DAY);
    let key = limiter.compute_fingerprint(b"key");
    for (cost, time_step) in [(1, 0), (cost.value, 1), (1000, 99), (0, 40 * DAY), (1, 0)] {
        now += time_step;
        for rule in [&rule, &request_rule] {
            if let (Some(rows), Rule::Calendar(calendar)) = (memory.rows(), rule) {
                let key = RowKey {
                    fingerprint: key,
                    id: 1,
                };
                let request = billing::Request {
                    key,
                    calendar,
                    plan: calendar.into(),
                    cost,
                };
                let mut decision = Decision::default();
                let receipt = rows.acquire(&request, now, &mut decision);
                assert!(
                    decision.allowed || decision.wait_ms > 0,
                    "{rule:?}: {decision:?}"
                );
                if let Some((receipt, final_cost)) = receipt.zip(final_cost.value) {
                    rows.settle(key, calendar, receipt, final_cost, now);
                }
                continue;
            }
            let decision = limiter.acquire_permits(key, rule, cost, now);
            assert!(
                decision.allowed || decision.wait_ms > 0,
                "{rule:?}: {decision:?}"
            );
            let is_reserved = decision.allowed && !matches!(rule, Rule::Slots(_));
            if let Some(final_cost) = final_cost.value.filter(|_| is_reserved) {
                limiter.settle_reservation(
                    key,
                    rule,
                    Reservation::from_charge_time(cost, now),
                    final_cost,
                    now,
                );
            }
        }
    }
    Ok(())
}

/// Generates a random value for an nginx variable.
fn generate_variable_value(random: &mut Rng) -> String {
    match random.u8(..4) {
        0 => random.choice(EDGE_CASE_TOKENS).unwrap().to_string(),
        1 => [
            choose_token(random, BOUNDARY_NUMBERS),
            choose_token(random, UNITS),
        ]
        .concat(),
        _ => choose_token(random, BOUNDARY_NUMBERS).to_owned(),
    }
}

#[test]
fn parsers_do_not_panic_on_mutated_arguments() {
    let lines = [SEED_CONFIGURATION, PARSER_ONLY_DIRECTIVES]
        .map(tokenize_lines)
        .concat();
    let mut random = Rng::with_seed(1);
    let donor_arguments = collect_arguments(&lines);
    let find_directives = |name: &str| Vec::from_iter(lines.iter().filter(|line| line[0] == name));
    let (zones, limits) = (
        find_directives("origin_limit_zone"),
        find_directives("origin_limit"),
    );
    let module_directives = Vec::from_iter(lines.iter().filter(|line| is_module_directive(line)));
    let mut generate_mutation = |lines: &[&DirectiveTokens]| {
        // The parsers do no I/O, so addresses and paths can be mutated too.
        let text = random
            .choice(lines)
            .unwrap()
            .join(" ")
            .replace("@SIZE@", "1m")
            .replace('@', "");
        let mut line = text.split(' ').map(str::to_owned).collect();
        (0..random.u8(..4))
            .for_each(|_| mutate_directive(&mut line, &donor_arguments, &mut random));
        line.split_off(1)
    };

    let mut accepted_counts = [0; 15];
    let mut random_values = Rng::with_seed(2);
    const CASE_COUNT: usize = 30_000;
    for _ in 0..CASE_COUNT {
        let case = [
            generate_mutation(&zones),
            generate_mutation(&limits),
            generate_mutation(&module_directives),
        ];
        let [zone, limit, tokens] = case
            .each_ref()
            .map(|line| Vec::from_iter(line.iter().map(String::as_str)));
        let token = tokens.first().unwrap_or(&"");
        let values = [(); 5].map(|()| generate_variable_value(&mut random_values));
        let errors = std::panic::catch_unwind(|| {
            [
                exercise_limiter(&zone, &limit, &values).err(),
                KeySpec::parse(&tokens).err(),
                UsageSpec::parse(&tokens).err(),
                BackoffSpec::parse(&tokens).err(),
                RedisSpec::parse(&tokens).err(),
                ApiSpec::parse(&tokens).err(),
                QueueSpec::parse(&tokens).err(),
                RetrySpec::parse(&tokens).err(),
                AdaptiveSpec::parse(&tokens).err(),
                HeaderStyle::parse(&tokens).err(),
                StalePolicy::parse(token).err(),
                LogLevel::parse(token).err(),
                parse_status(token).err(),
                parse_switch(token).err(),
                parse_price(&tokens).err(),
            ]
        });
        let errors = errors.unwrap_or_else(|_| panic!("a panic on {case:?} with {values:?}"));
        for (count, error) in accepted_counts.iter_mut().zip(errors) {
            *count += usize::from(error.is_none());
        }
    }
    let has_both_outcomes = |count: &usize| (100..CASE_COUNT - 100).contains(count);
    assert!(
        accepted_counts.iter().all(has_both_outcomes),
        "a parser accepted or rejected fewer than 100 cases; accepted: {accepted_counts:?}"
    );
}

fn render_config(lines: &[DirectiveTokens]) -> String {
    let quote_token =
        |token: &String| format!("\"{}\"", token.replace('\\', "\\\\").replace('"', "\\\""));
    let line = |line: &DirectiveTokens| match line.last().unwrap().as_str() {
        _ if is_module_directive(line) => {
            Vec::from_iter(line.iter().map(quote_token)).join(" ") + ";\n"
        }
        "{" | "}" => line.join(" ") + "\n",
        _ => line.join(" ") + ";\n",
    };
    lines.iter().map(line).collect()
}

/// Removes, repeats or mutates one of the module's directives, and renders the result.
fn mutate_configuration(
    seed_lines: &[DirectiveTokens],
    donor_arguments: &[String],
    random: &mut Rng,
) -> String {
    let mut lines = seed_lines.to_vec();
    let module_directives = Vec::from_iter(
        (0..lines.len()).filter(|&line_index| is_module_directive(&lines[line_index])),
    );
    let (line_index, insert_index) = (
        random.choice(module_directives).unwrap(),
        random.usize(..lines.len()),
    );
    match random.u8(..10) {
        0 => drop(lines.remove(line_index)),
        1 => lines.insert(insert_index, seed_lines[line_index].clone()),
        _ => mutate_directive(&mut lines[line_index], donor_arguments, random),
    }
    println!(
        "{:?}",
        Vec::from_iter(lines.iter().filter(|line| !seed_lines.contains(line)))
    );

    render_config(&lines)
}

fn assert_has_source_location(check: &ConfigCheckResult) {
    // nginx reports an unknown variable without a line number, and truncates long messages.
    let has_source_location =
        check.output.contains("nginx.conf:") || check.output.contains("\" variable");
    assert!(
        has_source_location || check.output.len() > 1000,
        "{}",
        check.output
    );
}

#[test]
fn mutated_configuration_fails_with_a_location_or_serves_requests() {
    let (seed_lines, mut random, backend) = (
        tokenize_lines(SEED_CONFIGURATION),
        Rng::with_seed(1),
        Backend::start_ok(),
    );
    let donor_arguments = collect_arguments(&seed_lines);
    let config = |http: &str| {
        Config::new(http)
            .set("BACKEND", backend.addr())
            .set("SIZE", "64k")
            .file("token", "0123456789abcdef0123456789abcdef")
    };
    let mut nginx = config(&render_config(&seed_lines)).start();

    let (case_count, mut accepted_count) = (150, 0);
    for _ in 0..case_count {
        let http = mutate_configuration(&seed_lines, &donor_arguments, &mut random);
        let check = config(&http).check();
        if !check.ok {
            assert_has_source_location(&check);
            continue;
        }
        // The reload also migrates the previous case's counts to this case's limits.
        accepted_count += 1;
        nginx.set_http(http).reload();
        let mut connection = nginx.connect();
        // A valid limit may delay a request for days.
        let read_timeout = Some(Duration::from_millis(200));
        connection
            .stream()
            .get_ref()
            .set_read_timeout(read_timeout)
            .unwrap();
        let mut choose_number = || choose_token(&mut random, BOUNDARY_NUMBERS);
        let targets = [
            format!("/{accepted_count}"),
            format!(
                "/{accepted_count}?cost={}&plan={}",
                choose_number(),
                choose_number()
            ),
            format!(
                "/{accepted_count}?settle={}&day={}",
                choose_number(),
                choose_number()
            ),
            format!("/usage?plan={}&day={}", choose_number(), choose_number()),
            format!("/{accepted_count}?hedged=1&plan=0"),
        ];
        for target in targets {
            let Ok(response) = connection.try_send(&Request::get(target)) else {
                break;
            };
            assert_ne!(response.status, 500, "{}", nginx.read_error_log());
        }
    }
    assert!(
        (case_count / 10..case_count * 9 / 10).contains(&accepted_count),
        "{accepted_count} of {case_count} were accepted"
    );
}

#[testbed::requires(stream)]
#[test]
fn mutated_stream_block_fails_with_a_location_or_accepts_connections() {
    let (seed_lines, mut random) = (tokenize_lines(STREAM_SEED_CONFIGURATION), Rng::with_seed(1));
    let donor_arguments = collect_arguments(&tokenize_lines(SEED_CONFIGURATION));
    let mut nginx =
        Config::new("origin_limit_zone $remote_addr zone=both:64k quota=100r/m ban=100ms;")
            .stream("@STREAM@")
            .set("STREAM", render_config(&seed_lines))
            .start();
    let (case_count, mut greeted_count) = (100, 0);
    for _ in 0..case_count {
        let stream = mutate_configuration(&seed_lines, &donor_arguments, &mut random);
        let check = nginx.set("STREAM", stream).check();
        if !check.ok {
            assert_has_source_location(&check);
            continue;
        }
        nginx.reload();
        let mut connection = nginx.connect();
        // A valid limit may refuse the connection, or delay it for days.
        let socket = connection.stream().get_ref();
        socket
            .set_read_timeout(Some(Duration::from_secs(1)))
            .unwrap();
        greeted_count += usize::from(socket.peek(&mut [0]).is_ok_and(|length| length == 1));
    }
    assert!(
        (case_count / 10..case_count * 9 / 10).contains(&greeted_count),
        "{greeted_count}"
    );
}
