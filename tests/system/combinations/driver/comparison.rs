//! Compares a response and its log entry with the model's prediction.

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde_json::Value;
use testbed::Response;

use crate::combinations::model::{ExpectedResponse, Quota, Refusal};
use crate::combinations::scenario::*;

/// The default of `origin_limit_jitter`.
const MAX_JITTER: u64 = 3;

/// Describes how nginx differs from the model.
pub type Mismatch = String;

pub fn compare_values<T: PartialEq + Debug>(
    name: &str,
    actual: T,
    expected: T,
) -> Result<(), Mismatch> {
    match actual == expected {
        true => Ok(()),
        false => Err(format!("{name} is {actual:?}, expected {expected:?}")),
    }
}

/// `elapsed` is the real time since the scenario started, by which a wait may have shrunk, or by
/// twice that if a rate leaked under a higher plan.
fn compare_seconds(
    name: &str,
    actual: Option<u64>,
    (min, max): (u64, u64),
    elapsed: u64,
) -> Result<(), Mismatch> {
    let range = min.saturating_sub(2 * elapsed + 2).max(1)..=max + 1;
    match actual {
        Some(seconds) if range.contains(&seconds) => Ok(()),
        _ => Err(format!("{name} is {actual:?}, expected {range:?}")),
    }
}

pub fn compare_log_entry(
    entry: &Value,
    expected: &ExpectedResponse,
    content: Content,
) -> Result<(), Mismatch> {
    let get_field = |name: &str| entry[name].as_str().unwrap();
    if content != Content::Stream {
        compare_values("$status", get_field("status"), &expected.status.to_string())?;
        for (zone, cost) in &expected.final_costs {
            let name = format!("z{zone}");
            compare_values(
                &format!("$origin_limit_charged_{name}"),
                get_field(&name),
                &cost.to_string(),
            )?;
        }
    }
    let outcome = Some(get_field("outcome")).filter(|outcome| outcome.starts_with("REJECTED"));
    match &expected.refusal {
        Some(refusal) => {
            compare_values("$origin_limit_status", outcome, Some("REJECTED"))?;
            let reason = get_field("reason");
            let expected_reason = refusal.reasons.iter().find(|expected| **expected == reason);
            compare_values(
                "$origin_limit_reason",
                reason,
                expected_reason.unwrap_or(&refusal.reasons[0]),
            )
        }
        None if matches!(expected.status, 101 | 499) => Ok(()),
        None => compare_values(
            "$origin_limit_status",
            outcome,
            expected.has_dry_run_refusal.then_some("REJECTED_DRY_RUN"),
        ),
    }
}

fn parse_header(response: &Response, name: &str) -> Option<u64> {
    response
        .header(name)
        .map(|_| response.parse_integer_header(name))
}

fn compare_retry_headers(
    response: &Response,
    refusal: Option<&Refusal>,
    elapsed: u64,
) -> Result<(), Mismatch> {
    let retry_after = parse_header(response, "Retry-After");
    match refusal.and_then(|refusal| refusal.wait) {
        Some((min, max)) => {
            compare_seconds("Retry-After", retry_after, (min, max + MAX_JITTER), elapsed)?
        }
        None => compare_values("Retry-After", retry_after, None)?,
    }
    let forbids_retry = refusal.is_some() && retry_after.is_none_or(|seconds| seconds > 120);
    compare_values(
        "x-should-retry",
        response.header("x-should-retry"),
        forbids_retry.then_some("false"),
    )
}

fn get_remaining(quota: &Quota) -> u64 {
    quota.limit.saturating_sub(quota.used)
}

/// The zones that `X-RateLimit-Limit` may describe.
fn select_described_quotas(quotas: &[Quota]) -> Vec<&Quota> {
    let get_rank = |quota: &Quota| match quota.is_refusing {
        true => (0, 0),
        false => (1 + u8::from(quota.is_concurrency), get_remaining(quota)),
    };
    let lowest_rank = quotas.iter().map(get_rank).min();
    let has_estimate = quotas.iter().any(|quota| quota.is_estimate);
    quotas
        .iter()
        .filter(|quota| has_estimate || Some(get_rank(quota)) == lowest_rank)
        .collect()
}

fn compare_x_ratelimit_headers(
    response: &Response,
    quotas: &[Quota],
    elapsed: u64,
) -> Result<(), Mismatch> {
    let [limit, remaining, reset] = ["Limit", "Remaining", "Reset"]
        .map(|name| parse_header(response, &format!("X-RateLimit-{name}")));
    if quotas.is_empty() {
        return compare_values("X-RateLimit-*", [limit, remaining, reset], [None; 3]);
    }
    let compare_with = |quota: &Quota| {
        compare_values("X-RateLimit-Limit", limit, Some(quota.limit))?;
        if !quota.is_estimate {
            compare_values(
                "X-RateLimit-Remaining",
                remaining,
                Some(get_remaining(quota)),
            )?;
        }
        match (parse_header(response, "Retry-After"), quota.reset) {
            (Some(retry_after), _) if quota.is_refusing => {
                compare_values("X-RateLimit-Reset", reset, Some(retry_after))
            }
            (None, Some(seconds)) if !quota.is_estimate && !quota.is_refusing => {
                compare_seconds("X-RateLimit-Reset", reset, (seconds, seconds), elapsed)
            }
            _ => Ok(()),
        }
    };
    select_described_quotas(quotas)
        .into_iter()
        .map(compare_with)
        .reduce(Result::or)
        .unwrap()
}

/// Reads `parameter` of each item of a field such as `"z1";r=9;t=60, "z2";r=0;t=1`, by zone.
fn parse_draft_field(
    response: &Response,
    name: &str,
    parameter: &str,
) -> BTreeMap<usize, Option<u64>> {
    let items = response
        .header(name)
        .into_iter()
        .flat_map(|field| field.split(','));
    let parse_item = |item: &str| {
        let mut parts = item.trim().split(';');
        let zone = parts
            .next()
            .unwrap()
            .trim_matches(['"', 'z'])
            .parse()
            .unwrap();
        (
            zone,
            parts.find_map(|part| part.strip_prefix(parameter)?.parse().ok()),
        )
    };
    items.map(parse_item).collect()
}

fn compare_draft_headers(
    response: &Response,
    quotas: &[Quota],
    expected: &ExpectedResponse,
) -> Result<(), Mismatch> {
    let draft = expected.header_style.draft;
    let quotas = if draft.is_some() { quotas } else { &[] };

    let limits = quotas
        .iter()
        .map(|quota| (quota.zone, Some(quota.limit)))
        .collect();
    compare_values(
        "RateLimit-Policy",
        parse_draft_field(response, "RateLimit-Policy", "q="),
        limits,
    )?;
    let remaining = parse_draft_field(
        response,
        "RateLimit",
        if draft == Some(10) { "r=" } else { "a=" },
    );
    // A zone is not asked once another has refused the request.
    let is_asked = |quota: &Quota| {
        expected.refusal.is_none() || quota.is_refusing || remaining.contains_key(&quota.zone)
    };
    (quotas
        .iter()
        .filter(|quota| !quota.is_estimate && is_asked(quota)))
    .try_for_each(|quota| {
        compare_values(
            &format!("RateLimit of z{}", quota.zone),
            remaining.get(&quota.zone),
            Some(&Some(get_remaining(quota))),
        )
    })
}

pub fn compare_response(
    response: &Response,
    expected: &ExpectedResponse,
    elapsed: u64,
) -> Result<(), Mismatch> {
    compare_values("the status", response.status, expected.status)?;
    compare_retry_headers(response, expected.refusal.as_ref(), elapsed)?;
    let tier = match &expected.refusal {
        Some(refusal) => Some(refusal.tier),
        None => (!expected.quotas.as_ref().is_some_and(Vec::is_empty)).then_some(Tier::Origin),
    };
    let tier = tier
        .filter(|_| expected.header_style.has_tier)
        .map(|tier| format!("{tier:?}").to_lowercase());
    compare_values(
        "X-RateLimit-Tier",
        response.header("X-RateLimit-Tier"),
        tier.as_deref(),
    )?;
    let Some(quotas) = &expected.quotas else {
        return Ok(());
    };
    compare_x_ratelimit_headers(
        response,
        if expected.header_style.has_x_ratelimit {
            quotas
        } else {
            &[]
        },
        elapsed,
    )?;
    compare_draft_headers(response, quotas, expected)
}
