//! The human-readable format of the `derive` report.

use std::fmt::{self, Formatter};

use indicatif::HumanCount;

use super::distribution::Distribution;
use super::report::{AddressRow, Edge, MAX_LISTED_ADDRESSES, Report};

const BAR_WIDTH: usize = 40;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "Log from {} to {}", self.from, self.to)?;
        let (requests, keyless_requests) = (
            HumanCount(self.lines.requests),
            HumanCount(self.requests_without_key),
        );
        writeln!(
            f,
            "  requests   {requests} ({keyless_requests} without a valid key)"
        )?;
        let (keys, keys_over_limit) = (
            HumanCount(self.keys as u64),
            HumanCount(self.keys_over_limit as u64),
        );
        writeln!(
            f,
            "  keys       {keys} ({keys_over_limit} went over {})",
            self.published_limit
        )?;
        writeln!(f, "  addresses  {}", HumanCount(self.addresses as u64))?;
        if let Some(first) = &self.lines.first_unreadable {
            writeln!(
                f,
                "  unreadable {}; the first is {first}",
                HumanCount(self.lines.unreadable_lines)
            )?;
        }

        write_histogram(f, &self.keys_per_address)?;
        write_table(f, "Most keys", &self.most_keys)?;
        write_table(f, "Most requests", &self.most_requests)?;
        write_table(f, "Most refused in the log", &self.most_refused)?;

        writeln!(
            f,
            "\nEdge limit: {} x {} keys x {} = {}\n\n  {}",
            self.published_limit,
            self.keys_per_ip,
            self.burst_factor,
            self.edges[0].limit,
            self.directive
        )?;
        for edge in &self.edges {
            write_edge_result(f, edge, self.compliant_requests)?;
        }
        self.warnings
            .iter()
            .try_for_each(|warning| writeln!(f, "\nWarning: {warning}"))
    }
}

fn write_histogram(f: &mut Formatter, keys: &Distribution) -> fmt::Result {
    writeln!(
        f,
        "\nKeys per address: p50 {}, p99 {}, max {}",
        keys.p50, keys.p99, keys.max
    )?;
    let max_bin_size = keys
        .histogram
        .iter()
        .map(|bin| bin.addresses)
        .fold(1, usize::max);
    for bin in &keys.histogram {
        let range = if bin.from == bin.to {
            bin.to.to_string()
        } else {
            format!("{}-{}", bin.from, bin.to)
        };
        let bar = "#".repeat((bin.addresses * BAR_WIDTH).div_ceil(max_bin_size));
        let row = format!(
            "  {range:>11} {:>10} {bar}",
            HumanCount(bin.addresses as u64).to_string()
        );
        writeln!(f, "{}", row.trim_end())?;
    }
    Ok(())
}

fn write_edge_result(f: &mut Formatter, edge: &Edge, compliant_requests: u64) -> fmt::Result {
    writeln!(
        f,
        "\nAn edge of {} would have refused {} of {} requests of compliant clients, and {} others.",
        edge.limit,
        HumanCount(edge.compliant_refused),
        HumanCount(compliant_requests),
        HumanCount(edge.refused - edge.compliant_refused)
    )?;
    for affected in edge.addresses.iter().take(MAX_LISTED_ADDRESSES) {
        let refused = HumanCount(affected.compliant_refused).to_string();
        writeln!(
            f,
            "  {:28} {:>8} keys {refused:>11} refused",
            affected.address, affected.keys
        )?;
    }
    if edge.addresses.len() > MAX_LISTED_ADDRESSES {
        writeln!(
            f,
            "  and {} more, which --json lists",
            edge.addresses.len() - MAX_LISTED_ADDRESSES
        )?;
    }
    write_table(f, "Most refused by this edge", &edge.most_refused)
}

fn write_table(f: &mut Formatter, title: &str, rows: &[AddressRow]) -> fmt::Result {
    let Some(first) = rows.first() else {
        return Ok(());
    };
    let format_row = |name: &str, keys: &str, requests: &str, refused: &str| {
        let text = format!("{name:30} {keys:>8} {requests:>13} {refused:>11}");
        format!("{}\n", text.trim_end())
    };
    let refused = first.refused.map_or("", |_| "refused");
    write!(f, "\n{}", format_row(title, "keys", "requests", refused))?;
    let format_count = |count| HumanCount(count).to_string();
    rows.iter().try_for_each(|row| {
        f.write_str(&format_row(
            &format!("  {}", row.address),
            &format_count(row.keys.into()),
            &format_count(row.requests),
            &row.refused.map(format_count).unwrap_or_default(),
        ))
    })
}
