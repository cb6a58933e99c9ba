//! Renders a configuration as directives.

use crate::combinations::scenario::*;

/// `text` if `condition` holds, and otherwise an empty string.
fn include_if(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

fn format_key_directive(index: usize, zone: &Zone) -> String {
    let source = match zone.key {
        KeySource::Header => "header=X-User",
        KeySource::Bearer => "bearer",
        KeySource::Query => "query=user",
        KeySource::Cookie => "cookie=user",
        KeySource::Field => "field=account",
        _ => return String::new(),
    };
    format!(
        "origin_limit_key $key{index} {source}{};\n",
        include_if(zone.ignores_case, " ignore_case")
    )
}

fn format_zone(index: usize, zone: &Zone) -> String {
    let key = match zone.key {
        KeySource::Address => "$origin_limit_addr".to_owned(),
        KeySource::Argument => "$arg_user".to_owned(),
        KeySource::Constant => "all".to_owned(),
        _ => format!("$key{index}"),
    };
    let limit = format!(
        "{}{}",
        include_if(zone.has_plans, "$arg_plan default="),
        zone.limit
    );
    let mut text = format!(
        "origin_limit_zone {key} zone=z{index}:{}k ",
        zone.size_kilobytes
    );
    text += &match zone.kind {
        Kind::Window { seconds } => format!("quota={limit} window={seconds}s"),
        Kind::Calendar(Calendar {
            period,
            timezone,
            anchor,
            overage_percent,
        }) => format!(
            "quota={limit} period={} timezone={timezone}{}{}",
            format!("{period:?}").to_lowercase(),
            include_if(period != Period::Day, &format!(" anchor={anchor}")),
            include_if(overage_percent > 0, &format!(" overage={overage_percent}%")),
        ),
        Kind::Rate => format!(
            "rate={}{DEFAULT_RATE}r/d",
            include_if(zone.has_plans, "$rate_plan default=")
        ),
        Kind::Concurrency => format!("concurrency={limit}"),
        Kind::Delay => "rate=100r/s".to_owned(),
        Kind::Bandwidth { .. } => "bandwidth=500k".to_owned(),
    };
    text += include_if(zone.tier == Tier::Origin, " tier=origin");
    text += include_if(zone.rejects_empty_key, " empty_key=reject");
    text += include_if(zone.has_state_file, &format!(" state=z{index}.state"));
    if let Some(seconds) = zone.ban_seconds {
        text += &format!(" ban={seconds}s ban_max={MAX_BAN}s");
    }
    if let Some(fallback) = zone.fallback {
        text += &format!(" redis=main fallback={fallback:?}").to_lowercase();
        if zone.has_final_costs() {
            text += if zone.has_slack {
                " slack=30%"
            } else {
                " slack=0"
            };
        }
    }
    text + ";\n"
}

fn format_limit(limit: &Limit, zones: &[Zone]) -> String {
    let zone = &zones[limit.zone];
    let mut text = format!("  origin_limit zone=z{}", limit.zone);
    text += &match zone.kind {
        Kind::Rate => format!(" burst={} nodelay", zone.limit - 1),
        Kind::Delay => " burst=1000".to_owned(),
        Kind::Bandwidth { is_upload } => {
            format!(" burst=5k{}", include_if(is_upload, " direction=upload"))
        }
        _ => String::new(),
    };
    text += &match limit.cost {
        Cost::Fixed(1) => String::new(),
        Cost::Fixed(cost) => format!(" cost={cost}"),
        Cost::Variable => " cost=$arg_cost".to_owned(),
        Cost::Messages => " meter=messages".to_owned(),
        Cost::Metered { meter, has_cutoff } => {
            let name = ["tokens", "input_tokens", "output_tokens", "price"][meter as usize];
            format!(" meter={name}{}", include_if(has_cutoff, " cutoff"))
        }
    };
    text + include_if(limit.has_settle, " settle=$arg_settle")
        + include_if(limit.is_dry_run, " dry_run")
        + ";\n"
}

fn format_limits(limits: &[Limit], zones: &[Zone]) -> String {
    limits
        .iter()
        .map(|limit| format_limit(limit, zones))
        .collect()
}

fn format_block(block: &Block, zones: &[Zone]) -> String {
    format_limits(&block.limits, zones)
        + include_if(block.is_dry_run, "  origin_limit_dry_run on;\n")
        + include_if(block.has_bypass, "  origin_limit_bypass $arg_bypass;\n")
        + &(block.status).map_or(String::new(), |status| {
            format!("  origin_limit_status {status};\n")
        })
}

fn format_upstream(index: usize, gate: &Gate, zones: &[Zone]) -> String {
    let mut text = format!(
        "upstream gate{index} {{ {}\n",
        "server @BACKEND@ max_fails=0; ".repeat(2)
    );
    text += &format_block(&gate.block, zones);
    if let Some(queue) = gate.queue {
        text += &format!("  origin_limit_queue {} timeout=2m", queue.capacity);
        text += include_if(queue.has_priorities, " priority=$arg_priority");
        text.extend(
            queue
                .fair_by
                .map(|unit| format!(" fair=$proxy_host fair_by={unit}")),
        );
        text += ";\n";
    }
    text.extend(
        gate.retry_zone
            .map(|zone| format!("  origin_limit_retry zone=z{zone};\n")),
    );
    text + "}\n"
}

fn format_location_body(index: usize, location: &Location, zones: &[Zone]) -> String {
    let HeaderStyle {
        has_x_ratelimit,
        has_tier,
        draft,
    } = location.header_style;
    let mut words =
        include_if(has_x_ratelimit, " x-ratelimit").to_owned() + include_if(has_tier, " tier");
    words.extend(draft.map(|draft| format!(" draft-{draft}")));
    let mut text = format_block(&location.block, zones);
    text += &format!(
        "  origin_limit_headers{words}{};\n",
        include_if(words.is_empty(), " off")
    );
    text += include_if(location.is_off, "  origin_limit off;\n");
    text += include_if(location.has_auth_request, "  auth_request /auth;\n");
    text.extend(location.redirect.map(|redirect| match redirect {
        Redirect::TryFiles => "  try_files /missing @target;\n".to_owned(),
        Redirect::Accel => "  # The backend sends X-Accel-Redirect.\n".to_owned(),
        Redirect::BackendError => {
            "  proxy_intercept_errors on; error_page 500 = @target;\n".to_owned()
        }
        Redirect::Refusal => format!(
            "  error_page {} @target;\n",
            location.block.status.unwrap_or(429)
        ),
    }));
    text + &match (location.content, &location.gate) {
        (Content::Return, _) => "  return 200 ok;\n".to_owned(),
        (Content::WebSocket, _) => format!(
            "  {}\n",
            testbed::websocket::PROXY_DIRECTIVES.replace("BACKEND", "WEBSOCKET_BACKEND")
        ),
        (_, None) => {
            format!("  proxy_set_header X-Location {index}; proxy_pass http://@BACKEND@;\n")
        }
        (_, Some(gate)) => format!(
            "  proxy_set_header X-Location {index}; proxy_pass http://gate{index};{}\n",
            include_if(
                gate.has_retries,
                " proxy_next_upstream http_502 non_idempotent;"
            ),
        ),
    }
}

const REDIS_DIRECTIVE: &str = "origin_limit_redis main @REDIS@ timeout=10s;\n";

/// The contents of the `http` block. Each line of `requests.log` is a JSON object.
pub fn format_http_block(configuration: &Configuration) -> String {
    let Configuration {
        zones, locations, ..
    } = configuration;
    let has_redis = zones.iter().any(Zone::is_in_redis);
    let mut text = include_if(has_redis, REDIS_DIRECTIVE).to_owned();
    for (index, zone) in zones.iter().enumerate() {
        text += &(format_key_directive(index, zone) + &format_zone(index, zone));
    }
    for (name, prices) in PRICES {
        let [input, cached, output] = prices.map(|tenths| tenths as f64 / 10.0);
        text += &format!(
            "origin_limit_price {name} input={input} cached_input={cached} output={output};\n"
        );
    }
    for (index, location) in locations.iter().enumerate() {
        text.extend(
            location
                .gate
                .as_ref()
                .map(|gate| format_upstream(index, gate, zones)),
        );
    }
    text += "server { listen @ADDR@ reuseport; listen @ADDR2@ http2 reuseport; @QUIC@\n";
    text += &format_limits(&configuration.server_limits, zones);
    for (index, location) in locations.iter().enumerate() {
        let body = format_location_body(index, location, zones);
        text += include_if(
            location.content != Content::Stream,
            &format!(" location /{index}/ {{\n{body} }}\n"),
        );
        text += include_if(index == 0, &format!(" location @target {{\n{body} }}\n"));
    }
    let charges = String::from_iter(
        (0..zones.len())
            .filter(|&index| zones[index].has_final_costs())
            .map(|index| format!(r#","z{index}":"$origin_limit_charged_z{index}""#)),
    );
    let probe_zone = include_if(
        has_redis,
        "origin_limit_zone all zone=probe:32k quota=1000000r/s slack=0 redis=main;",
    );
    let probe_limit = if has_redis { "zone=probe" } else { "off" };
    text + &format!(
        r#" location = /auth {{ origin_limit off; proxy_pass http://@BACKEND@; proxy_pass_request_body off;
  proxy_set_header Content-Length ""; proxy_set_header X-Original-Uri $request_uri; }}
 location = /api {{ origin_limit off; access_log off; origin_limit_api write=on remote=on; }}
 }}
server {{ listen @ADDR@; server_name probe; access_log off;
 location / {{ origin_limit {probe_limit}; return 200 "$pid $origin_limit_source"; }} }}
{probe_zone}
map $arg_plan $rate_plan {{ ~^[1-9] {RAISED_RATE}r/d; default $arg_plan; }}
map $request_uri $id {{ ~id=(\d+) $1; }}
set_real_ip_from 127.0.0.1; proxy_read_timeout 5m;
log_format result escape=json '{{"id":"$id","status":"$status","outcome":"$origin_limit_status",'
  '"reason":"$origin_limit_reason","zone":"$origin_limit_zone"{charges}}}';
access_log requests.log result;"#
    )
}

/// The contents of the `stream` block, if there is one. It logs the client's port as the id.
pub fn format_stream_block(configuration: &Configuration) -> Option<String> {
    let Configuration {
        zones, locations, ..
    } = configuration;
    let server = locations
        .iter()
        .find(|location| location.content == Content::Stream)?;
    let block = Block {
        status: None,
        ..server.block.clone()
    };
    let mut text = include_if(zones.iter().any(Zone::is_in_redis), REDIS_DIRECTIVE).to_owned();
    text.extend(
        block
            .limits
            .iter()
            .map(|limit| format_zone(limit.zone, &zones[limit.zone])),
    );
    Some(
        text + &format!(
            r#"server {{ listen @ADDR3@ reuseport; proxy_pass @BACKEND@;
{}}}
log_format result escape=json '{{"id":"$remote_addr:$remote_port","status":"$status","outcome":"$origin_limit_status",'
  '"reason":"$origin_limit_reason","zone":"$origin_limit_zone"}}';
access_log requests.log result;"#,
            format_block(&block, zones)
        ),
    )
}
