//! Measures the selected rows at each key count, and prints the ratios beside their targets.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use super::measurement::{BATCH_SIZE, Measurement};
use super::profiling::{compare_instructions, run_load};
use super::row::{Row, Scenario};
use super::rows::{generate_rows, list_fixed_rows};
use crate::keys::KeyDistribution;
use crate::stats::compute_geometric_mean;

const GEOMETRIC_MEAN_TARGET: f64 = 0.5;
/// The first round under callgrind is a warm-up.
const CALLGRIND_ROUND_COUNT: usize = 2;
const LOAD_ROUND_COUNT: usize = 2000;

#[derive(clap::Args)]
#[command(next_help_heading = "Options of the matrix")]
pub struct Options {
    /// The seed of the random rows
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The number of random rows
    #[arg(long = "rows", default_value_t = 16)]
    row_count: usize,
    /// Measure only the rows with these names, such as readme,random-3
    #[arg(long = "only", value_delimiter = ',')]
    row_names: Vec<String>,
    /// The numbers of distinct keys, one per column
    #[arg(long = "keys", value_delimiter = ',', default_value = "1,1000,100000",
          value_parser = RangedU64ValueParser::<usize>::from(1..=100_000))]
    key_counts: Vec<usize>,
    /// The number of batches that each limiter receives per ratio
    #[arg(long = "rounds", default_value_t = 78,
          value_parser = RangedU64ValueParser::<usize>::from(1..=2000))]
    pub round_count: usize,
    /// Count instructions with callgrind instead of CPU time, and save the profiles
    #[arg(long = "instructions")]
    counts_instructions: bool,
    /// Instead of measuring, save each nginx.conf and send requests for this many seconds
    #[arg(long = "load", conflicts_with = "counts_instructions")]
    load_seconds: Option<u16>,
}

pub fn run_matrix(options: &Options, output_directory: &Path) -> Result<(), Box<dyn Error>> {
    let rows = select_rows(options)?;
    let build_output_prefix = |row: &Row, key_count: usize| -> std::io::Result<PathBuf> {
        let directory = output_directory.join("matrix");
        fs::create_dir_all(&directory)?;
        Ok(directory.join(format!("{}-{key_count}", row.name)))
    };
    if let Some(seconds) = options.load_seconds {
        for row in &rows {
            for &key_count in &options.key_counts {
                let distribution = KeyDistribution::Uniform(key_count);
                let measurement = Measurement::new(row, distribution, LOAD_ROUND_COUNT);
                let duration = Duration::from_secs(seconds.into());
                run_load(
                    &measurement,
                    &build_output_prefix(row, key_count)?,
                    duration,
                )?;
            }
        }
        return Ok(());
    }

    print_table_header(options);
    let mut ratio_columns = vec![Vec::new(); options.key_counts.len()];
    let mut miss_count = 0;
    for row in &rows {
        if let Some(error) = find_lua_error(row) {
            eprintln!("{error}");
            println!(
                "| {} | not measured: it needs Debian's nginx and `make module` |",
                row.name
            );
            continue;
        }
        let mut line = format!("| {} |", row.name);
        for (&key_count, ratios) in options.key_counts.iter().zip(&mut ratio_columns) {
            if key_count > 1 && (row.exceeds_limit() || row.scenario == Scenario::Lua) {
                line += " |";
                continue;
            }
            let distribution = KeyDistribution::Uniform(key_count);
            let comparison = if options.counts_instructions {
                let measurement = Measurement::new(row, distribution, CALLGRIND_ROUND_COUNT);
                compare_instructions(&measurement, &build_output_prefix(row, key_count)?)?
            } else {
                Measurement::new(row, distribution, options.round_count).compare_cpu_time()
            };
            let ratio = comparison.get_ratio();
            let target = get_target(row, key_count).filter(|_| !options.counts_instructions);
            let (module, peer) = (comparison.module, comparison.peer);
            line += &format!(
                " {module:.0} / {peer:.0} = {} |",
                format_ratio(ratio, target)
            );
            miss_count += usize::from(target.is_some_and(|target| ratio > target));
            ratios.extend((row.scenario != Scenario::Control).then_some(ratio));
        }
        println!("{line}");
    }
    print_summary(options, &ratio_columns, miss_count);
    println!("| Row | Zones |\n| --- | --- |");
    for row in &rows {
        println!("| {} | `{}` |", row.name, row.format_zones());
    }
    println!();
    Ok(())
}

fn select_rows(options: &Options) -> Result<Vec<Row>, String> {
    let mut rows = list_fixed_rows();
    rows.extend(generate_rows(options.seed, options.row_count));
    let known_names = Vec::from_iter(rows.iter().map(|row| row.name.clone()));
    if let Some(name) = (options.row_names.iter()).find(|name| !known_names.contains(name)) {
        let known_names = known_names.join(", ");
        return Err(format!("--only {name}: expected one of {known_names}"));
    }
    rows.retain(|row| options.row_names.is_empty() || options.row_names.contains(&row.name));
    Ok(rows)
}

/// The output of `nginx -t` if `row` needs Lua and its configuration does not load.
fn find_lua_error(row: &Row) -> Option<String> {
    if row.scenario != Scenario::Lua {
        return None;
    }
    let measurement = Measurement::new(row, KeyDistribution::Uniform(1), 1);
    let result = measurement.build_config(0).check();
    (!result.ok).then_some(result.output)
}

/// The highest acceptable ratio. `limit_conn` stores no idle keys, so its target is constant.
fn get_target(row: &Row, key_count: usize) -> Option<f64> {
    match key_count {
        _ if row.scenario == Scenario::Control => None,
        _ if row.has_only_concurrency_zones() => Some(1.0),
        ..1000 => Some(1.0),
        1000..100_000 => Some(0.6),
        _ => Some(0.25),
    }
}

fn format_ratio(ratio: f64, target: Option<f64>) -> String {
    match target {
        Some(target) if ratio > target => format!("**{ratio:.2}** > {target}"),
        Some(target) => format!("{ratio:.2} ≤ {target}"),
        None => format!("{ratio:.2}"),
    }
}

fn print_table_header(options: &Options) {
    let unit = match options.counts_instructions {
        true => "instructions per request".to_owned(),
        false => format!(
            "nanoseconds per request, the median of {} rounds of {BATCH_SIZE}",
            options.round_count
        ),
    };
    println!("## The matrix\n");
    println!(
        "Seed {}. origin_limit / nginx's modules, in {unit}.\n",
        options.seed
    );
    let format_heading = |&key_count: &usize| match key_count {
        1 => " One client |".to_owned(),
        _ => format!(" {key_count} keys |"),
    };
    let headings = String::from_iter(options.key_counts.iter().map(format_heading));
    let alignments = " ---: |".repeat(options.key_counts.len());
    println!("| Row |{headings}\n| --- |{alignments}");
}

fn print_summary(options: &Options, ratio_columns: &[Vec<f64>], miss_count: usize) {
    let format_mean = |ratios: &Vec<f64>| match compute_geometric_mean(ratios) {
        Some(mean) => format!(" {mean:.2} |"),
        None => " |".to_owned(),
    };
    let means = String::from_iter(ratio_columns.iter().map(format_mean));
    println!("| Geometric mean |{means}\n");
    let ratios = ratio_columns.concat();
    if let Some(mean) = compute_geometric_mean(&ratios).filter(|_| !options.counts_instructions) {
        println!(
            "Geometric mean of all {} ratios: {}. Ratios above their target: {miss_count}.\n",
            ratios.len(),
            format_ratio(mean, Some(GEOMETRIC_MEAN_TARGET)),
        );
    }
}
