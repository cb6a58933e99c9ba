//! `origin-limit derive` and `explain` on generated logs: single-thread throughput and peak memory.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use testbed::process::measure_command;
use testbed::project_root;

const USER_AGENT: &str =
    "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/120.0 Safari/537.36";
const LINES_PER_SECOND: u32 = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
enum LogFormat {
    Combined,
    Gzip,
    Json,
    /// The format of docs/monitoring.md.
    Recommended,
}

pub fn run_derive_benchmark() -> Result<(), Box<dyn Error>> {
    println!("## derive and explain\n");
    println!("| Command | Log | Lines | Keys | Lines per CPU second | Peak memory |");
    println!("| --- | --- | ---: | ---: | ---: | ---: |");
    for (log_format, line_count, key_count) in [
        (LogFormat::Combined, 500_000, 10_000),
        (LogFormat::Combined, 5_000_000, 10_000),
        (LogFormat::Combined, 2_000_000, 200_000),
        (LogFormat::Gzip, 2_000_000, 10_000),
        (LogFormat::Json, 2_000_000, 10_000),
        (LogFormat::Recommended, 500_000, 10_000),
        (LogFormat::Recommended, 2_000_000, 10_000),
    ] {
        let directory = tempfile::tempdir()?;
        let mut log_path = directory.path().join("access.log");
        write_log(&log_path, log_format, line_count, key_count)?;
        if log_format == LogFormat::Gzip {
            assert!(Command::new("gzip").arg(&log_path).status()?.success());
            log_path.set_extension("log.gz");
        }
        let mut commands = vec![["derive", "--limit", "100r/m"]];
        if log_format == LogFormat::Recommended {
            commands.push(["explain", "--label", "customer-1"]);
        }
        for arguments in commands {
            let (report, cpu_seconds, peak_kilobytes) = measure_command(
                &project_root().join("build/origin-limit"),
                &[&arguments[..], &["--json", &log_path.to_string_lossy()]].concat(),
            );
            assert_eq!(
                serde_json::from_str::<serde_json::Value>(&report)?["requests"],
                line_count
            );
            println!(
                "| {} | {log_format:?} | {line_count} | {key_count} | {:.0} | {:.0} MB |",
                arguments[0],
                f64::from(line_count) / cpu_seconds,
                peak_kilobytes / 1024.0
            );
        }
    }
    println!();
    Ok(())
}

/// Keys are uniformly distributed, which maximizes CPU cache misses. Each address has two keys.
fn write_log(
    path: &Path,
    log_format: LogFormat,
    line_count: u32,
    key_count: u32,
) -> io::Result<()> {
    let mut writer = BufWriter::new(File::create(path)?);
    let mut rng = fastrand::Rng::with_seed(1);
    for line_index in 0..line_count {
        let (key_index, elapsed_seconds) = (rng.u32(..key_count), line_index / LINES_PER_SECOND);
        let address = Ipv4Addr::from_bits(0x0a00_0000 + key_index / 2);
        let timestamp = format!(
            "{:02}:{:02}:{:02}",
            elapsed_seconds / 3600,
            elapsed_seconds / 60 % 60,
            elapsed_seconds % 60
        );
        let request = format!("GET /v1/orders/{} HTTP/1.1", rng.u32(..));
        match log_format {
            LogFormat::Json => writeln!(
                writer,
                r#"{{"time_iso8601":"2026-03-01T{timestamp}+00:00","remote_addr":"{address}","remote_user":"key-{key_index:020}","request":"{request}","status":200,"body_bytes_sent":512,"http_user_agent":"{USER_AGENT}"}}"#
            ),
            LogFormat::Recommended => {
                let (status, limit, reason) = match line_index % 10 {
                    0 => (429, "REJECTED", "over_limit"),
                    _ => (200, "PASSED", "-"),
                };
                writeln!(
                    writer,
                    r#"{address} - - [01/Mar/2026:{timestamp} +0000] "{request}" {status} 512 "-" "{USER_AGENT}" rt=0.012 limit={limit} tier=origin zone=api source=local retry_after=- delay=0.000 reason={reason} id={key_index:016x} label="customer-{key_index}" used=42 max=100"#
                )
            }
            LogFormat::Combined | LogFormat::Gzip => writeln!(
                writer,
                r#"{address} - key-{key_index:020} [01/Mar/2026:{timestamp} +0000] "{request}" 200 512 "-" "{USER_AGENT}""#
            ),
        }?;
    }
    writer.flush()
}
