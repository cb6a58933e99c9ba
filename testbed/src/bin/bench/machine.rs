//! Reports the CPU, memory, kernel, nginx version and load average.

use std::error::Error;
use std::process::Command;
use std::{fs, thread};

pub fn print_system_info() -> Result<(), Box<dyn Error>> {
    let read_proc_field = |path: &str, name: &str| -> Option<String> {
        let text = fs::read_to_string(path).ok()?;
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let cpu_model =
        read_proc_field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let total_memory =
        read_proc_field("/proc/meminfo", "MemTotal").ok_or("/proc/meminfo has no MemTotal")?;
    let gibibytes = total_memory.trim_end_matches(" kB").parse::<f64>()? / f64::from(1 << 20);
    let core_count = thread::available_parallelism()?;
    let kernel_release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let load_average = fs::read_to_string("/proc/loadavg")?;
    let nginx_version = Command::new(testbed::nginx_path())
        .arg("-v")
        .output()?
        .stderr;
    println!(
        "{cpu_model}, {core_count} cores, {gibibytes:.0} GiB, Linux {}, {}. Load average at the start: {}.\n",
        kernel_release.trim(),
        String::from_utf8(nginx_version)?
            .trim()
            .trim_start_matches("nginx version: "),
        load_average.split(' ').next().unwrap_or_default(),
    );
    Ok(())
}
