//! LiteLLM's proxy with one worker, which computes each request's cost but has no database or limit.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use testbed::process::{ProcessGroupGuard, read_cpu_time};
use testbed::{Port, project_root, run_concurrently};

use super::cpu::start_completion_server;
use super::*;

const STARTUP_TIMEOUT: Duration = Duration::from_secs(180);
const CLIENT_COUNT: usize = 8;
const REQUESTS_PER_CLIENT: usize = 50;

fn read_total_cpu_time(pid: Pid) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let thread_ids = threads.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    thread_ids.map(|id| read_cpu_time(Pid::from_raw(id))).sum()
}

/// `request_microseconds` is the module's CPU time for the same request.
pub fn print_throughput(request_microseconds: f64) {
    let (server, port, directory) = (
        start_completion_server(),
        Port::reserve(),
        tempfile::tempdir().unwrap(),
    );
    let config = json!({
        "model_list": [{"model_name": "large-1", "litellm_params": {
            "model": "openai/large-1", "api_base": server.url("/v1"), "api_key": "none",
            "input_cost_per_token": 3e-6, "output_cost_per_token": 15e-6,
        }}],
        "general_settings": {"master_key": "sk-benchmark"},
    });
    fs::write(directory.path().join("config.yaml"), config.to_string()).unwrap();
    let mut process = Command::new(project_root().join("build/litellm/bin/litellm"))
        .args([
            "--config=config.yaml",
            "--host=127.0.0.1",
            "--telemetry=False",
        ])
        .arg(format!("--port={}", port.addr().port()))
        // Without the first variable, it downloads a price list.
        .envs([
            ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
            ("LITELLM_LOG", "ERROR"),
            ("no_proxy", "*"),
        ])
        .current_dir(&directory)
        .stdout(Stdio::null())
        .process_group(0)
        .spawn()
        .expect("failed to run build/litellm/bin/litellm, which `make bench` installs");
    let pid = Pid::from_raw(process.id() as i32);
    let guard = ProcessGroupGuard::new(pid);
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    while Connection::try_open(port.addr()).is_err() {
        assert!(
            Instant::now() < deadline && process.try_wait().unwrap().is_none(),
            "LiteLLM failed to start"
        );
        std::thread::sleep(Duration::from_millis(100));
    }

    let request = build_request(CHAT_PATH, &build_body("Hello", false));
    let send_requests = |count| {
        run_concurrently(CLIENT_COUNT, |_| {
            let mut connection = Connection::open(port.addr());
            (0..count).for_each(|_| assert_eq!(connection.send(&request).status, 200));
        })
    };
    send_requests(10);
    let start = read_total_cpu_time(pid);
    send_requests(REQUESTS_PER_CLIENT);
    let seconds = (read_total_cpu_time(pid) - start).as_secs_f64();
    drop(guard);
    process.wait().unwrap();

    let (ours, theirs) = (
        1e6 / request_microseconds,
        (CLIENT_COUNT * REQUESTS_PER_CLIENT) as f64 / seconds,
    );
    println!(
        "Small requests per CPU second: {ours:.0} with `meter=`, {theirs:.0} with LiteLLM ({:.0} times).\n",
        ours / theirs
    );
}
