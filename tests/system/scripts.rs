//! The Makefile, and the scripts behind `make demo` and `make run`.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use testbed::process::{Pid, ProcessGroupGuard, Signal, send_signal};
use testbed::{Connection, Port, Request, module_path, nginx_path};

fn build_demo_command(port: &Port, api_port: &Port) -> Command {
    let mut command = Command::new("ci/demo.sh");
    command
        .args([nginx_path(), module_path()])
        .env("PORT", port.to_string())
        .env("API_PORT", api_port.to_string());
    command
}

#[test]
fn make_run_prints_working_lookup_and_reset_commands() {
    let (port, api_port) = (Port::reserve(), Port::reserve());
    let mut server = build_demo_command(&port, &api_port)
        .arg("--serve")
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .unwrap();
    let pid = Pid::from_raw(server.id() as i32);
    let _reaper = ProcessGroupGuard::new(pid);
    let lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let printed_lines = Vec::from_iter(lines.take(4).map(Result::unwrap));
    let [request, lookup, reset, _] = &printed_lines[..] else {
        panic!("{printed_lines:?}");
    };
    let run_shell_command =
        |line: &str| capture_output(Command::new("sh").args(["-c", line]).env("no_proxy", "*"));

    for remaining in [99, 98] {
        assert!(
            run_shell_command(request).contains(&format!("X-RateLimit-Remaining: {remaining}"))
        );
    }
    assert!(run_shell_command(lookup).contains(r#""used":2"#));
    run_shell_command(reset);
    assert!(run_shell_command(request).contains("X-RateLimit-Remaining: 99"));
    for path in ["/status", "/metrics"] {
        let get_status = |port: &Port| {
            Connection::open(port.addr())
                .send(&Request::get(path))
                .status
        };
        assert_eq!([&port, &api_port].map(get_status), [404, 200]);
    }
    send_signal(pid, Signal::SIGTERM);
    server.wait().unwrap();
}

#[test]
fn demo_prints_an_admission_and_a_rejection_by_each_tier() {
    let (port, api_port) = (Port::reserve(), Port::reserve());
    let output = build_demo_command(&port, &api_port).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "{stdout}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    for text in [
        "X-RateLimit-Remaining: 99",
        "99 x 200",
        "Retry-After",
        r#""used":100"#,
        "X-RateLimit-Tier: edge",
    ] {
        assert!(stdout.contains(text), "no {text:?} in {stdout}");
    }
    assert!(
        Connection::try_open(port.addr()).is_err(),
        "nginx is still listening after the demo"
    );
}

/// Runs `command`, asserts that it succeeds, and returns its stdout followed by its stderr.
fn capture_output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

#[test]
fn nginx_variable_is_not_exported_to_child_processes() {
    let nginx = nginx_path().display().to_string();
    let build_make_command = || {
        let mut make = Command::new("make");
        make.args(["--eval", "environment: ; @env", "environment"]);
        make
    };
    for command in [
        build_make_command().arg(format!("NGINX={nginx}")),
        build_make_command().env("NGINX", &nginx),
    ] {
        let environment = capture_output(command);
        assert!(environment.contains("RUST_TEST_THREADS="));
        assert!(!environment.lines().any(|line| line.starts_with("NGINX=")));
    }

    let mut script = Command::new("bash");
    script.args(["-c", r#". ci/lib.sh; check_module_loads "$0" "$1""#, &nginx]);
    assert_eq!(
        capture_output(script.arg(module_path()).env("NGINX", &nginx)),
        ""
    );
}
