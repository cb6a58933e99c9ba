//! The invariants of the soak test, and the report of their violations.

use std::fmt;

use clap::ValueEnum;

/// An invariant. docs/testing.md defines each one, and the violation that `--plant` injects for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Rule {
    NoCrash,
    NoHang,
    ProperAnswers,
    CompliantPass,
    LocalLimits,
    BandwidthLimits,
    ConnectionLimits,
    MessageLimits,
    FleetLimits,
    OutageLimits,
    TrueCounts,
    Concurrency,
    SharedCap,
    FairTurns,
    Backoff,
    CountingResumes,
    SlotsReturn,
    OldWorkersExit,
    NoHandleLeak,
    NoMemoryLeak,
    KeysExpire,
    KeysStaySecret,
    AllExercised,
}

impl Rule {
    pub fn all() -> &'static [Self] {
        Self::value_variants()
    }
}

#[derive(Default)]
pub struct Report {
    pub(super) statistics: Vec<String>,
    pub(super) violations: Vec<(Rule, String)>,
}

impl Report {
    pub fn list_violated_rules(&self) -> Vec<Rule> {
        let is_violated =
            |rule: &Rule| self.violations.iter().any(|(violated, _)| violated == rule);
        Rule::all().iter().copied().filter(is_violated).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}\n", self.statistics.join("\n"))?;
        for rule in Rule::all() {
            let name = rule
                .to_possible_value()
                .expect("a Rule variant has no clap name");
            let details: Vec<_> = self
                .violations
                .iter()
                .filter(|(violated, _)| violated == rule)
                .collect();
            match details.len() {
                0 => writeln!(f, "holds   {}", name.get_name())?,
                count => writeln!(f, "BROKEN  {} ({count})", name.get_name())?,
            }
            for (_, text) in details.iter().take(5) {
                writeln!(f, "            {text}")?;
            }
        }
        Ok(())
    }
}
