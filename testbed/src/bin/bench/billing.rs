//! `origin-limit import` and `export`: their duration, and the longest response time meanwhile.

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::redis::Redis;
use testbed::{Config, Nginx, Request, project_root};

const CUSTOMER_COUNT: u64 = 1_000_000;
const FIRST_IMPORT_COUNT: u64 = 100_000;
const PROBE_INTERVAL: Duration = Duration::from_millis(1);

pub fn run_billing_benchmark() -> Result<(), Box<dyn Error>> {
    println!("## Import and export\n");
    println!("| Store | Command | Customers | Duration | Longest response meanwhile |");
    println!("| --- | --- | ---: | ---: | ---: |");
    measure_store("state file", "", "state=month.state")?;
    let redis = Redis::start();
    measure_store(
        "Redis",
        &format!("origin_limit_redis main {};", redis.url()),
        "redis=main",
    )?;
    println!();
    Ok(())
}

fn measure_store(
    store_name: &str,
    redis_directive: &str,
    parameter: &str,
) -> Result<(), Box<dyn Error>> {
    let nginx = Config::new(format!(
        "{redis_directive}
         origin_limit_zone $args zone=month:32m quota=10000 period=month label=$args {parameter};
         server {{ listen @ADDR@; keepalive_requests 1000000; location / {{ empty_gif; }} }}
         server {{ listen @ADDR2@; location / {{ origin_limit_api write=on; }} }}"
    ))
    .start();
    let [input_path, output_path] =
        ["input.csv", "output.csv"].map(|name| nginx.directory().join(name));
    let measure = |command_name: &str, arguments: &[&Path], customer_count: u64| {
        let (duration, longest_response) =
            measure_command(&nginx, command_name, arguments, &output_path)?;
        let (seconds, milliseconds) =
            (duration.as_secs_f64(), longest_response.as_secs_f64() * 1e3);
        println!(
            "| {store_name} | `{command_name}` | {customer_count} | {seconds:.1} s | {milliseconds:.1} ms |"
        );
        Ok::<_, Box<dyn Error>>(())
    };
    for indices in [0..FIRST_IMPORT_COUNT, FIRST_IMPORT_COUNT..CUSTOMER_COUNT] {
        let rows = (indices.clone())
            .map(|index| format!("key-{index:016x},Customer {index} Ltd,{}\n", index + 1));
        fs::write(
            &input_path,
            format!("key,label,used\n{}", String::from_iter(rows)),
        )?;
        measure("import", &[&input_path], indices.end - indices.start)?;
    }
    measure("export", &[], CUSTOMER_COUNT)?;

    let export = fs::read_to_string(&output_path)?;
    let usages = export
        .lines()
        .skip(1)
        .map(|line| line.rsplit(',').nth(1)?.parse::<u64>().ok());
    assert_eq!(
        usages.sum::<Option<u64>>(),
        Some((1..=CUSTOMER_COUNT).sum())
    );
    Ok(())
}

/// Returns the command's duration, and the longest response time of nginx's only worker during it.
fn measure_command(
    nginx: &Nginx,
    command_name: &str,
    arguments: &[&Path],
    output_path: &Path,
) -> Result<(Duration, Duration), Box<dyn Error>> {
    let (mut connection, mut longest_response) = (nginx.connect(), Duration::ZERO);
    let mut command = Command::new(project_root().join("build/origin-limit"));
    command.args([
        command_name,
        &format!("http://{}/", nginx.addr2()),
        "--zone",
        "month",
    ]);
    let started_at = Instant::now();
    let mut child = command
        .args(arguments)
        .env_clear()
        .stdout(File::create(output_path)?)
        .spawn()?;
    while child.try_wait()?.is_none() {
        let sent_at = Instant::now();
        assert_eq!(connection.send(&Request::get("/")).status, 200);
        longest_response = longest_response.max(sent_at.elapsed());
        sleep(PROBE_INTERVAL);
    }
    assert!(
        child.wait()?.success(),
        "origin-limit {command_name} failed"
    );
    Ok((started_at.elapsed(), longest_response))
}
