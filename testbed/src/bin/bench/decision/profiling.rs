//! Tuning aids that do not need an idle machine: instruction counts, and a load for `perf`.

use std::fs;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::config::Side;
use super::measurement::{BATCH_SIZE, Comparison, Measurement};

/// Only the last request of a batch runs `return`, so callgrind writes one profile per batch.
const CALLGRIND_COMMAND: &str = "valgrind -q --tool=callgrind --vgdb=no \
    --dump-before=ngx_http_script_return_code";

/// Counts user-space instructions per request in the last round of `measurement`.
/// Saves each side's profile as `output_prefix` + `.HOST.callgrind`.
pub fn compare_instructions(
    measurement: &Measurement,
    output_prefix: &Path,
) -> io::Result<Comparison> {
    let directory = tempfile::tempdir()?;
    let profile_prefix = directory.path().display();
    let command = format!("{CALLGRIND_COMMAND} --callgrind-out-file={profile_prefix}/%p");
    let config = measurement.build_config(0).wrapper(&command);
    let (nginx, mut connections) = measurement.start_nginx(config);
    // valgrind does not let its client raise the limit on open files.
    nginx.allow_log_message("setrlimit(RLIMIT_NOFILE");
    let worker = nginx.worker_pids()[0];
    let mut instruction_counts = [0.0; 3];
    for side in Side::ALL {
        for key_indices in measurement.key_indices.chunks(BATCH_SIZE) {
            measurement.run_batch(&mut connections, side, key_indices);
        }
        let paths = (1..).map(|part| directory.path().join(format!("{worker}.{part}")));
        let last_path = paths.take_while(|path| path.exists()).last();
        let profile = fs::read_to_string(last_path.expect("callgrind has written a profile"))?;
        let total = (profile.lines())
            .find_map(|line| line.strip_prefix("totals: ")?.parse::<f64>().ok())
            .expect("the profile has a `totals:` line");
        instruction_counts[side as usize] = total / BATCH_SIZE as f64;
        let extension = format!("{}.callgrind", side.get_host());
        fs::write(output_prefix.with_extension(extension), profile)?;
    }
    Ok(measurement.subtract_baseline(instruction_counts))
}

/// Writes the configuration to `output_prefix` + `.conf`, and sends requests to origin_limit's
/// server for `duration`. nginx restarts after the last round, before a key reaches its limit.
pub fn run_load(
    measurement: &Measurement,
    output_prefix: &Path,
    duration: Duration,
) -> io::Result<()> {
    let config_path = output_prefix.with_extension("conf");
    let deadline = Instant::now() + duration;
    loop {
        let (nginx, mut connections) = measurement.start_nginx(measurement.build_config(0));
        fs::write(&config_path, nginx.read_file("nginx.conf"))?;
        println!(
            "{}: worker {}",
            config_path.display(),
            nginx.worker_pids()[0]
        );
        for key_indices in measurement.key_indices.chunks(BATCH_SIZE) {
            if Instant::now() >= deadline {
                return Ok(());
            }
            measurement.run_batch(&mut connections, Side::Module, key_indices);
        }
    }
}
