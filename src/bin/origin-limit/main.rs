//! The CLI that sizes an edge limit, verifies a deployment over HTTP, and manages keys and bans.

mod admin;
mod derive;
mod error;
mod explain;
mod http_client;
mod limits;
mod log;
mod output;
mod progress;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use admin::{bans, export, import, key, top};
use error::{CommandError, EXIT_ERROR};
use output::print_report;

/// Size an edge rate limit, explain refusals, check a limited API from outside, find and stop clients, and export usage
#[derive(Parser)]
#[command(
    version,
    after_help = "Run 'origin-limit COMMAND --help' for a command's options and an example."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Derive(derive::Options),
    Explain(explain::Options),
    Verify(verify::Options),
    Top(top::Options),
    Bans(bans::Options),
    Export(export::Options),
    Import(import::Options),
    #[command(flatten)]
    Key(key::Command),
}

fn main() -> ExitCode {
    let status = run_command(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("origin-limit: {error}");
        EXIT_ERROR
    });
    status.into()
}

fn run_command(arguments: &Arguments) -> Result<u8, CommandError> {
    match &arguments.command {
        Command::Derive(options) => {
            print_report(&derive::run(options)?, arguments.json).map(|()| 0)
        }
        Command::Explain(options) => {
            print_report(&explain::run(options)?, arguments.json).map(|()| 0)
        }
        Command::Verify(options) => {
            let report = verify::run(options)?;
            print_report(&report, arguments.json).map(|()| report.exit_status())
        }
        Command::Top(options) => top::run(options, arguments.json),
        Command::Bans(options) => print_report(&bans::run(options)?, arguments.json).map(|()| 0),
        Command::Export(options) => export::run(options, arguments.json).map(|()| 0),
        Command::Import(options) => {
            print_report(&import::run(options)?, arguments.json).map(|()| 0)
        }
        Command::Key(command) => print_report(&key::run(command)?, arguments.json).map(|()| 0),
    }
}
