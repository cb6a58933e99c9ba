//! End-to-end tests of the `origin-limit` binary.

mod admin;
mod derive;
mod derive_formats;
mod derive_traffic;
mod explain;
mod migration;
mod verify;

use std::io::{Seek, Write};
use std::process::Command;

use serde_json::Value;

#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"))
    }

    #[track_caller]
    pub fn assert_fatal_error(&self, expected_message: &str) {
        assert!(
            self.exit_code == 2 && self.stdout.is_empty() && self.stderr.contains(expected_message),
            "{self:?}"
        );
    }
}

/// The prefix of every key in these tests. It must never appear in stdout or stderr.
const SECRET: &str = "s3cret";

pub fn run_command(arguments: &[&str], input: &[u8]) -> CommandOutput {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin
        .write_all(input)
        .and_then(|()| stdin.rewind())
        .unwrap();
    // Clear the environment so that no proxy variable applies.
    let mut command = Command::new(env!("CARGO_BIN_EXE_origin-limit"));
    let process_output = command
        .args(arguments)
        .env_clear()
        .stdin(stdin)
        .output()
        .unwrap();
    let output = CommandOutput {
        exit_code: process_output.status.code().unwrap(),
        stdout: String::from_utf8(process_output.stdout).unwrap(),
        stderr: String::from_utf8(process_output.stderr).unwrap(),
    };
    assert!(
        !output.stdout.contains(SECRET) && !output.stderr.contains(SECRET),
        "{output:?}"
    );
    output
}

#[test]
fn help_shows_an_example_of_each_subcommand() {
    for name in
        "derive explain verify top bans lookup reset ban unban override credit export import"
            .split(' ')
    {
        let output = run_command(&[name, "--help"], b"");
        assert!(
            output.exit_code == 0
                && output
                    .stdout
                    .contains(&format!("Example:\n  origin-limit {name} ")),
            "{output:?}"
        );
    }
}
