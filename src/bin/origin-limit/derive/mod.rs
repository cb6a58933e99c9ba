//! `origin-limit derive`.

mod clients;
mod distribution;
mod pending;
mod replay;
mod report;
mod text;
mod timeline;
mod traffic;

use std::path::PathBuf;

use origin_limit::config::{ConfigError, Guard, Rate};
use origin_limit::limiter::{DAY, Millis, Rule, SECOND};

use crate::error::CommandError;
use crate::limits;
use crate::log::{self, Layout, LineCounts, ReadPurpose};
use crate::output::format_timestamp;
use distribution::Distribution;
use replay::Replay;
use report::{Edge, Report};
use traffic::{Traffic, TrafficBuilder};

/// For windows shorter than this, a timestamp error of one second is significant.
const SHORT_WINDOW: Millis = 10 * SECOND;

/// Measure keys per address in access logs, and print the edge limit that fits them
///
/// Replays the logs through the module's own limiter, to count the requests of compliant clients
/// that the edge would have refused. Never prints a key.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  origin-limit derive /var/log/nginx/access.log* --limit 100r/m")]
pub struct Options {
    /// Access logs, plain or gzipped, in any order; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,

    /// The published limit per key: 100r/m, or "100 window=10s"
    #[arg(long, value_name = "QUOTA", value_parser = limits::parse_quota)]
    limit: Rate,

    /// Also replay this edge limit: 4000r/m, or "rate=67r/s burst=200"; may be repeated
    #[arg(long, value_name = "LIMIT", value_parser = parse_edge_option)]
    edge: Vec<(String, Rule)>,

    /// The edge's headroom over limit x keys per address
    #[arg(long, value_name = "F", default_value_t = Guard::DEFAULT_BURST_FACTOR, value_parser = limits::parse_burst_factor)]
    burst_factor: f64,

    /// Also take a response with this status as proof of a valid key, as 2xx, 101 and 304 are;
    /// may be repeated
    #[arg(long, value_name = "STATUS", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(..1000))]
    accept: Vec<u16>,

    #[command(flatten)]
    layout: Layout,
}

fn parse_edge_option(text: &str) -> Result<(String, Rule), ConfigError> {
    if text.contains("period=") {
        return Err(ConfigError::invalid_value(
            text,
            "a sliding quota, or rate=",
        ));
    }
    Ok((text.to_owned(), limits::parse_rule(text)?))
}

pub fn run(options: &Options) -> Result<Report, CommandError> {
    let mut builder = TrafficBuilder::new(&options.accept)?;
    let lines = log::read_logs(&options.logs, &options.layout, ReadPurpose::Keys, |entry| {
        builder.add_entry(entry)
    })?;
    let mut traffic = builder
        .finish()
        .map_err(traffic::format_temporary_file_error)?;
    let addresses = traffic.clients.addresses();
    let keys_per_address = Distribution::from_addresses(addresses)
        .ok_or_else(|| format_no_key_error(&traffic, &options.layout))?;
    let guard = Guard {
        published: options.limit,
        keys_per_ip: keys_per_address.p99,
        burst_factor: options.burst_factor,
    };
    let derived = guard.derive_edge_limit()?;

    let mut edges = vec![(derived.to_string(), Rule::Window(derived.to_window()))];
    edges.extend_from_slice(&options.edge);
    let rules: Vec<_> = edges.iter().map(|&(_, rule)| rule).collect();
    let published = adjust_for_rounding(options.limit, &lines);
    let replay = Replay::run(&mut traffic.timeline, &traffic.clients, published, &rules)?;

    Ok(Report {
        from: format_timestamp(replay.start_time)?,
        to: format_timestamp(replay.end_time)?,
        warnings: collect_warnings(&lines, &replay, options.limit, &rules),
        lines,
        requests_without_key: traffic.requests_without_key,
        keys: traffic.clients.key_count(),
        keys_over_limit: replay.keys_over_limit,
        compliant_requests: replay.compliant_requests,
        addresses: addresses.len(),
        keys_per_address,
        most_keys: report::rank_by_keys(addresses),
        most_requests: report::rank_by_requests(addresses),
        most_refused: report::rank_by_refusals(report::iter_logged_refusals(addresses)),
        directive: format_directive(&guard, derived, replay.peak_addresses),
        keys_per_ip: guard.keys_per_ip,
        burst_factor: guard.burst_factor,
        published_limit: options.limit.to_string(),
        edges: (edges.into_iter().zip(&replay.refusals))
            .map(|((limit, _), refusals)| Edge::new(limit, refusals, addresses))
            .collect(),
    })
}

fn format_no_key_error(traffic: &Traffic, layout: &Layout) -> String {
    let (requests, name) = (traffic.requests_without_key, layout.key_name());
    match traffic.requests_with_unaccepted_key {
        0 => format!(
            "none of the {requests} requests has a key in \"{name}\" (one answered 401 does not \
             count): name the variable or field that holds it with --key"
        ),
        _ => format!(
            "no key in \"{name}\" ever got a 2xx, 101 or 304 response, so all of them may be \
             guesses: name the status of a successful request with --accept"
        ),
    }
}

/// Returns the limit to replay. Rounded start times can put two requests up to 1 s closer than they
/// were, so the window is shortened by 1 s if it is at least `SHORT_WINDOW` long.
fn adjust_for_rounding(published: Rate, lines: &LineCounts) -> Rate {
    let is_shortened = lines.with_rounded_start > 0 && published.period >= SHORT_WINDOW;
    Rate {
        period: published.period - if is_shortened { SECOND } else { 0 },
        ..published
    }
}

fn collect_warnings(
    lines: &LineCounts,
    replay: &Replay,
    published: Rate,
    edges: &[Rule],
) -> Vec<&'static str> {
    let needs_millis = |rule: &Rule| match rule {
        Rule::Window(window) => !window.length().is_multiple_of(SECOND),
        _ => true,
    };
    let is_too_coarse = replay.has_only_whole_seconds && edges.iter().any(needs_millis)
        || lines.with_rounded_start > 0 && published.period < SHORT_WINDOW;
    let warnings = [
        (
            replay.end_time - replay.start_time < 7 * DAY - SECOND,
            "The log covers under a week, and may miss a customer's busiest day.",
        ),
        (
            is_too_coarse,
            "The log has whole seconds, so the replay sends each second's requests at once. Log $msec for a closer count.",
        ),
        (
            lines.has_ids_of_several_zones,
            "The keys are ids of several zones, so a client counts once per zone and the edge limit may be too high. Give those zones the same label=, or name the key with --key.",
        ),
        (
            lines.with_status == 0,
            "The log has no status, so guessed keys count as customers. Log $status, or name its field with --status.",
        ),
        (
            lines.with_duration == 0 && replay.keys_over_limit > 0,
            "The log shows only when requests ended, so slow responses can make a key seem over its limit. Log $request_time, and point to it with --format or --duration.",
        ),
    ];
    (warnings.into_iter())
        .filter_map(|(applies, warning)| applies.then_some(warning))
        .collect()
}

fn format_directive(guard: &Guard, derived: Rate, peak_addresses: usize) -> String {
    const KEYS_PER_MEGABYTE: usize = 12_000;
    // A sliding window overlaps two fixed windows, so double `peak_addresses`. Double it again as
    // headroom for growth.
    let megabytes = (4 * peak_addresses).div_ceil(KEYS_PER_MEGABYTE).max(10);
    let Guard {
        published,
        keys_per_ip,
        burst_factor,
    } = guard;
    // `guards=` accepts only a limit that can be written as a rate, such as `100r/m`.
    let limit = match published.to_string().parse::<Rate>() {
        Ok(_) => {
            format!("guards={published} keys_per_ip={keys_per_ip} burst_factor={burst_factor}")
        }
        Err(_) => format!("quota={derived}"),
    };
    format!("origin_limit_zone $origin_limit_addr zone=edge:{megabytes}m {limit};")
}
