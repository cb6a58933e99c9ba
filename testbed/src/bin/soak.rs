//! The soak test command, run by `make soak`.

use std::process::ExitCode;

use clap::Parser;
use testbed::soak::{Rule, Soak, run_billing_soak};

#[derive(Parser)]
#[command(
    about = "Checks the module's guarantees on three loopback nodes under traffic and faults"
)]
struct Arguments {
    /// Minimum duration of the run, in seconds
    #[arg(long, default_value_t = 600)]
    seconds: u32,
    /// Seed for the faults and the traffic; timing is not reproducible [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Inject a violation of RULE, to test the checker
    #[arg(long, value_name = "RULE")]
    plant: Vec<Rule>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let soak = Soak {
        seconds: arguments.seconds.into(),
        seed: arguments.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        injected_violations: arguments.plant,
    };
    println!("--seed {}", soak.seed);
    let report = soak.run(|round| eprintln!("{round}"));
    print!("\n{report}");
    let mut has_failed = !report.list_violated_rules().is_empty();
    for (topology, is_cluster) in [("one server", false), ("a cluster", true)] {
        match run_billing_soak(is_cluster, soak.seconds / 4.0, soak.seed) {
            Ok(request_count) => {
                println!("holds   billing on {topology}: {request_count} requests")
            }
            Err(difference) => {
                println!("BROKEN  billing on {topology}\n            {difference}");
                has_failed = true;
            }
        }
    }
    ExitCode::from(u8::from(has_failed))
}
