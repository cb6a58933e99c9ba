//! The `RateLimit` and `RateLimit-Policy` fields of the IETF draft.

use core::fmt::NumBuffer;

use smallvec::SmallVec;

use super::added::AddedHeaders;
use crate::admission::{Check, Refusal, RequestState};
use crate::config::HeaderDraft;
use crate::limiter::{DAY, Rule, SECOND};
use crate::nginx::sys::process;

pub const DRAFT_STATUS: &str = "RateLimit";
pub const DRAFT_POLICY: &str = "RateLimit-Policy";

/// Returns the seconds until more of a quota is available: `Retry-After` if the quota refuses.
#[inline]
pub fn get_reset_seconds(check: &Check, refusal: Option<Refusal>) -> Option<u64> {
    match refusal.filter(|_| check.is_refused()) {
        Some(refusal) => refusal.retry_after,
        None => Some(check.get_reset_ms(process::now()).div_ceil(SECOND)),
    }
}

/// The tightest zone comes first, for clients that read only one. A zone in Redis that got no
/// call, because another had refused, has a policy but no status.
pub fn add_draft_fields(
    headers: &mut AddedHeaders,
    state: &RequestState,
    draft: HeaderDraft,
) -> Option<()> {
    let (remaining_parameter, reset_parameter) = match draft {
        HeaderDraft::Version10 => (";r=", ";t="),
        HeaderDraft::Version12 => (";a=", ";w="),
    };
    let mut identifiers = SmallVec::<&str, 4>::new();
    let (mut policies, mut statuses) = (FieldBuffer::new(), FieldBuffer::new());
    let tightest = state.find_tightest_quota()?;
    let other_quotas = state
        .iter_quotas()
        .filter(|&check| !std::ptr::eq(check, tightest));
    for check in [tightest].into_iter().chain(other_quotas) {
        // Draft 12 forbids two items whose identifiers differ only in letter case.
        let name = check.zone.name();
        let fold_case = |name| encode_identifier(name).map(|byte| byte.to_ascii_lowercase());
        if draft == HeaderDraft::Version12 {
            if identifiers
                .iter()
                .any(|other| fold_case(other).eq(fold_case(name)))
            {
                continue;
            }
            identifiers.push(name);
        }
        let limit = check
            .decided_at
            .map_or(check.rule.capacity(), |_| check.decision.limit);
        start_item(&mut policies, check);
        add_parameter(&mut policies, ";q=", limit);
        match check.rule {
            Rule::Window(window) => {
                add_parameter(&mut policies, ";w=", window.length().div_ceil(SECOND))
            }
            Rule::Bucket(bucket) => add_parameter(
                &mut policies,
                ";w=",
                (limit * DAY / SECOND).div_ceil(bucket.daily_rate()),
            ),
            Rule::Calendar(calendar) => {
                let period = calendar.get_period(process::clocks().wall);
                add_parameter(&mut policies, ";w=", (period.end - period.start) / SECOND)
            }
            Rule::Slots(_) => policies.extend_from_slice_copy(br#";qu="concurrent-requests""#),
        }
        if check.decided_at.is_some() {
            start_item(&mut statuses, check);
            add_parameter(&mut statuses, remaining_parameter, check.get_remaining());
            if let Some(seconds) = get_reset_seconds(check, state.refusal) {
                add_parameter(&mut statuses, reset_parameter, seconds);
            }
        }
    }
    headers.add(DRAFT_POLICY, &[&policies])?;
    headers.add(DRAFT_STATUS, &[&statuses])
}

type FieldBuffer = SmallVec<u8, 256>;

/// Adds the zone's name to a list, as a string of a structured field.
fn start_item(list: &mut FieldBuffer, check: &Check) {
    list.extend_from_slice_copy(if list.is_empty() { b"\"" } else { b", \"" });
    list.extend(encode_identifier(check.zone.name()));
    list.push(b'"');
}

/// Returns `name` with `_` for each character that a structured field's string cannot hold unescaped.
fn encode_identifier(name: &str) -> impl Iterator<Item = u8> {
    let is_safe = |character: char| character.is_ascii_graphic() && !"\"\\".contains(character);
    (name.chars()).map(move |character| {
        if is_safe(character) {
            character as u8
        } else {
            b'_'
        }
    })
}

fn add_parameter(list: &mut FieldBuffer, name: &str, value: u64) {
    list.extend_from_slice_copy(name.as_bytes());
    list.extend_from_slice_copy(value.format_into(&mut NumBuffer::new()).as_bytes());
}
