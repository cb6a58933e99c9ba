//! The benchmarks of `make bench`. Each area prints its results as Markdown.

mod bandwidth;
mod billing;
mod capacity;
mod decision;
mod derive;
mod exactness;
mod fleet;
mod gate_cpu;
mod keys;
mod language_models;
mod machine;
mod plot;
mod scrape;
mod sharing;
mod stats;
mod storm;
mod stream;
mod websocket;

use std::error::Error;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(about = "Measures origin_limit and comparable limiters, on loopback")]
struct Arguments {
    /// The areas to measure [default: all]
    areas: Vec<BenchmarkArea>,
    /// The directory for plots, profiles and saved configurations
    #[arg(long, default_value = "build")]
    output_directory: PathBuf,
    #[command(flatten)]
    options: decision::Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum BenchmarkArea {
    /// Fixed and random locations, compared with their equivalents in nginx's own modules
    Matrix,
    /// A state file, eviction, two workers on one key, bans, and a logged refusal
    SpecialCases,
    /// One zone, compared with HAProxy's stick table
    Haproxy,
    /// The number of keys that a zone of 1m stores
    Capacity,
    /// Admissions in a compliant burst, and the maximum in any window
    Exactness,
    /// Zones in Redis: throughput against a Lua limiter, Redis operations and memory, outages, exactness
    Redis,
    /// A cold cache in front of an origin whose capacity is 10% of the miss rate
    Storm,
    /// One backend behind three nodes: the concurrency limit, fair queueing, priorities and the adaptive limit
    Sharing,
    /// The CPU time that the upstream gate adds to proxy_pass
    GateCpu,
    /// meter=: CPU time and memory against proxy_pass, a Lua filter and LiteLLM, and the cutoff's accuracy
    LanguageModels,
    /// The total and the shares of bandwidth=, from 1 to 200 connections on two workers
    Bandwidth,
    /// bandwidth= on three nodes with Redis, and in an outage
    BandwidthFleet,
    /// The CPU time of bandwidth=, compared with limit_rate and HAProxy 2.7 or later
    BandwidthCpu,
    /// A decision in the stream block, compared with limit_conn and HAProxy's conn_rate
    Stream,
    /// The CPU time that meter=messages adds to a proxied WebSocket
    Websocket,
    /// origin-limit derive on large logs
    Derive,
    /// origin-limit import and export, with a million customers
    Billing,
    /// A metrics scrape of large zones
    Scrape,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Arguments {
        areas,
        output_directory,
        options,
    } = Arguments::parse();
    let all_areas = areas.is_empty().then(BenchmarkArea::value_variants);
    machine::print_system_info()?;
    for area in all_areas.unwrap_or(&areas) {
        match area {
            BenchmarkArea::Matrix => decision::run_matrix(&options, &output_directory)?,
            BenchmarkArea::SpecialCases => decision::run_special_cases(options.round_count),
            BenchmarkArea::Haproxy => decision::run_haproxy_comparison(options.round_count),
            BenchmarkArea::Capacity => capacity::run_capacity_benchmark(),
            BenchmarkArea::Exactness => exactness::run_exactness_benchmark(),
            BenchmarkArea::Redis => fleet::run_redis_benchmarks(),
            BenchmarkArea::Storm => storm::run_storm_benchmark(&output_directory)?,
            BenchmarkArea::Sharing => sharing::run_sharing_benchmark(&output_directory)?,
            BenchmarkArea::GateCpu => gate_cpu::run_gate_cpu_benchmark(),
            BenchmarkArea::LanguageModels => language_models::run_language_model_benchmarks(),
            BenchmarkArea::Bandwidth => bandwidth::run_accuracy_benchmark(),
            BenchmarkArea::BandwidthFleet => bandwidth::run_fleet_benchmark(),
            BenchmarkArea::BandwidthCpu => bandwidth::run_cpu_benchmark(),
            BenchmarkArea::Stream => stream::run_stream_benchmark(),
            BenchmarkArea::Websocket => websocket::run_websocket_benchmark(),
            BenchmarkArea::Derive => derive::run_derive_benchmark()?,
            BenchmarkArea::Billing => billing::run_billing_benchmark()?,
            BenchmarkArea::Scrape => scrape::run_scrape_benchmark(),
        }
    }
    Ok(())
}
