//! Checks the history of a run against the module's guarantees.

use std::collections::HashSet;

use super::deployment::{
    BUDGET, BUDGET_BURST, DOWNLOAD_RATE, LOCAL_QUOTA, LOCAL_RATE, NODE_COUNT, Route, SHARED_QUOTA,
    SLACK_QUOTA, SLOT_COUNT,
};
use super::faults::RECOVERY_TIMEOUT;
use super::history::Fault::{Failover, Freeze, Kill, Reload, Restart, Upgrade};
use super::history::{
    ClientKind, ClientRequest, History, HistoryEntries, RequestResult, TimeSpan,
    compute_peak_concurrency, spans_overlap,
};
use super::traffic::CLOCK_TOLERANCE;
use super::{Report, Rule};

pub fn check_history(history: &History) -> Report {
    let entries = &*history.lock_entries();
    let mut checker = Checker {
        entries,
        outages: entries.list_outages(),
        report: Report::default(),
    };
    checker.report.violations.clone_from(&entries.violations);
    checker.check_coverage();
    entries
        .requests
        .iter()
        .for_each(|client_request| checker.check_request(client_request));
    checker.check_limits();
    checker.check_concurrency();
    checker.report
}

struct Checker<'a> {
    entries: &'a HistoryEntries,
    /// Redis outages, each extended by `RECOVERY_TIMEOUT`.
    outages: Vec<TimeSpan>,
    report: Report,
}

impl Checker<'_> {
    fn check_rule(&mut self, is_satisfied: bool, rule: Rule, details: impl FnOnce() -> String) {
        if !is_satisfied {
            self.report.violations.push((rule, details()));
        }
    }

    fn is_healthy(&self, span: &TimeSpan) -> bool {
        !self
            .outages
            .iter()
            .any(|outage| spans_overlap(outage, span))
    }

    /// Formats the faults during and shortly before `request_span`, for a violation message.
    fn format_recent_faults(&self, request_span: &TimeSpan) -> String {
        let recent_span = request_span.start - 2.0 * RECOVERY_TIMEOUT..request_span.end;
        let recent_faults = self
            .entries
            .faults
            .iter()
            .filter(|(_, span)| spans_overlap(span, &recent_span));
        recent_faults
            .map(|(kind, span)| format!("; {kind:?} {span:.2?}"))
            .collect()
    }

    /// Checks that each fault type and each expected status occurred, so that a run cannot pass
    /// vacuously.
    fn check_coverage(&mut self) {
        let HistoryEntries {
            requests,
            fetches,
            faults,
            abort_count,
            ..
        } = self.entries;
        let counts = [
            Kill(1),
            Kill(2),
            Reload(1),
            Reload(2),
            Upgrade(2),
            Freeze,
            Restart,
            Failover,
        ]
        .map(|kind| {
            let count = faults
                .iter()
                .filter(|(injected, _)| *injected == kind)
                .count();
            self.check_rule(count > 0, Rule::AllExercised, || format!("no {kind:?}"));
            format!("{count} {kind:?}")
        });
        use Route::{Gate, Local, Paced, Shared, Slack, Slots};
        for route in [Local, Paced, Shared, Slack, Slots, Gate] {
            for status in [200, if route == Gate { 503 } else { 429 }] {
                let was_observed = requests
                    .iter()
                    .any(|request| (request.route, request.get_status()) == (route, Some(status)));
                self.check_rule(was_observed, Rule::AllExercised, || {
                    format!("no {status} on {route:?}")
                });
            }
        }
        let healthy_count = requests
            .iter()
            .filter(|request| self.is_healthy(&request.span))
            .count();
        self.report.statistics.extend([
            format!(
                "{} requests ({healthy_count} with Redis healthy), {abort_count} aborts, {} fetches",
                requests.len(),
                fetches.len()
            ),
            counts.join(", "),
            format!(
                "Maximum growth of a process: {} KB, {} handles",
                self.entries.max_memory_growth_kb, self.entries.max_handle_growth
            ),
        ]);
    }

    fn check_request(&mut self, client_request: &ClientRequest) {
        let ClientRequest {
            client,
            route,
            node,
            span,
            idle_since,
            result,
            ..
        } = client_request;
        let mut violated_rules = Vec::new();
        match *result {
            RequestResult::TimedOut => violated_rules.push(Rule::NoHang),
            RequestResult::ConnectionError => {
                // Any worker exit closes idle connections. Only a kill may interrupt a request in
                // flight.
                let connection_span = idle_since.unwrap_or(span.start)..span.end;
                let is_explained_by_fault = self.entries.faults.iter().any(|(kind, fault_span)| {
                    let closes_idle =
                        idle_since.is_some() && [Reload(*node), Upgrade(*node)].contains(kind);
                    (*kind == Kill(*node) || closes_idle)
                        && spans_overlap(fault_span, &connection_span)
                });
                violated_rules.extend((!is_explained_by_fault).then_some(Rule::ProperAnswers));
            }
            RequestResult::Response {
                status,
                is_fallback,
                has_retry_after,
            } => {
                let is_gated = matches!(route, Route::Gate | Route::Cached | Route::Failing);
                let is_valid_response = match status {
                    200 => *route != Route::Failing,
                    502 => *route == Route::Failing,
                    429 => has_retry_after && !is_gated && *route != Route::Download,
                    503 => has_retry_after && is_gated,
                    _ => false,
                };
                violated_rules.extend((!is_valid_response).then_some(Rule::ProperAnswers));

                let is_local = matches!(route, Route::Local | Route::Paced);
                let must_be_admitted = *client != ClientKind::OverLimit
                    && (is_local || self.is_healthy(&(span.start - 1.0..span.end)));
                violated_rules
                    .extend((status == 429 && must_be_admitted).then_some(Rule::CompliantPass));
                violated_rules.extend(
                    (is_fallback && self.is_healthy(span)).then_some(Rule::CountingResumes),
                );
            }
        }
        for rule in violated_rules {
            let details = format!(
                "{client:?} on {route:?}, node {node}, {span:.3?}: {result:?}{}",
                self.format_recent_faults(span)
            );
            self.report.violations.push((rule, details));
        }
    }

    fn check_limits(&mut self) {
        let entries = self.entries;
        let list_admissions = |route, node: Option<usize>| {
            let matching_requests = entries.requests.iter().filter(|request| {
                (request.client, request.route, request.get_status())
                    == (ClientKind::OverLimit, route, Some(200))
                    && node.is_none_or(|node| node == request.node)
            });
            matching_requests
                .map(|client_request| client_request.span.clone())
                .collect::<Vec<_>>()
        };
        for (rule, route, maximum) in [
            (Rule::LocalLimits, Route::Local, LOCAL_QUOTA),
            (Rule::LocalLimits, Route::Paced, 2 * LOCAL_RATE + 1),
            // A worker may use leased bytes for up to a second.
            (
                Rule::BandwidthLimits,
                Route::Download,
                2 * DOWNLOAD_RATE + 1,
            ),
        ] {
            let windows = (0..NODE_COUNT)
                .flat_map(|node| count_per_window(list_admissions(route, Some(node))));
            self.check_window_limit(rule, route, windows, maximum);
        }

        let fetch_spans = entries
            .fetches
            .iter()
            .filter(|fetch| fetch.is_over_limit_key && fetch.route != Route::Slots);
        let fetch_spans = fetch_spans
            .map(|fetch| fetch.sent_at..fetch.span.start)
            .collect();
        for (route, spans, limit, percent) in [
            (
                Route::Shared,
                list_admissions(Route::Shared, None),
                SHARED_QUOTA,
                105,
            ),
            (
                Route::Slack,
                list_admissions(Route::Slack, None),
                SLACK_QUOTA,
                115,
            ),
            (Route::Gate, fetch_spans, BUDGET + BUDGET_BURST + 1, 105),
        ] {
            let (healthy, degraded): (Vec<_>, Vec<_>) = count_per_window(spans)
                .into_iter()
                .partition(|(window, _)| self.is_healthy(window));
            self.check_window_limit(Rule::FleetLimits, route, healthy, limit * percent / 100);
            self.check_window_limit(Rule::OutageLimits, route, degraded, limit * 5 / 2);
        }
    }

    fn check_window_limit(
        &mut self,
        rule: Rule,
        route: Route,
        windows: impl IntoIterator<Item = (TimeSpan, usize)>,
        maximum: usize,
    ) {
        let Some((window, count)) = windows.into_iter().max_by_key(|&(_, count)| count) else {
            return;
        };
        let statistic = format!(
            "{rule:?}, {route:?}: {count} in the busiest 1 s window, with a limit of {maximum}"
        );
        let details = format!(
            "{statistic}, in {window:.3?}{}",
            self.format_recent_faults(&window)
        );
        self.check_rule(count <= maximum, rule, || details);
        self.report.statistics.push(statistic);
    }

    /// Checks peak concurrency per node. Only fetches with a 200 response count, because the
    /// backend keeps processing aborted requests.
    fn check_concurrency(&mut self) {
        let completed = self
            .entries
            .requests
            .iter()
            .filter(|request| request.get_status() == Some(200));
        let completed: HashSet<_> = completed
            .map(|client_request| client_request.span.start.to_bits())
            .collect();
        for (node, is_gated) in (0..NODE_COUNT).flat_map(|node| [(node, false), (node, true)]) {
            let fetches = self.entries.fetches.iter().filter(|fetch| {
                (fetch.node, fetch.route != Route::Slots) == (node, is_gated)
                    && completed.contains(&fetch.sent_at.to_bits())
            });
            let maximum = compute_peak_concurrency(fetches.map(|fetch| &fetch.span));
            let scope = if is_gated { "gate" } else { "location" };
            self.check_rule(maximum <= SLOT_COUNT as i32, Rule::Concurrency, || {
                format!("{maximum} in flight through the {scope} of node {node}, with a limit of {SLOT_COUNT}")
            });
        }
    }
}

/// For the 1 s window that starts at each admission, counts the admissions whose spans lie entirely
/// in it. The exact admission time within a span is unknown.
fn count_per_window(mut admissions: Vec<TimeSpan>) -> Vec<(TimeSpan, usize)> {
    admissions.sort_by(|a, b| a.start.total_cmp(&b.start));
    let count_window = |start_index: usize| {
        let window =
            admissions[start_index].start..admissions[start_index].start + 1.0 - CLOCK_TOLERANCE;
        let started_in_window = admissions[start_index..]
            .iter()
            .take_while(|span| span.start < window.end);
        let count = started_in_window
            .filter(|span| span.end < window.end)
            .count();
        (window, count)
    };
    (0..admissions.len()).map(count_window).collect()
}
