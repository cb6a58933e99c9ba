//! Parses `overage=` and `notify=`, the parameters that only a billing zone has.

use super::numbers::ParsedValue;
use super::{ConfigError, Param, Params, ZoneLimit, values};
use crate::limiter::Rule;

pub const MAX_PERCENT: u32 = 10_000;
/// A row has one bit for each threshold.
const MAX_THRESHOLD_COUNT: usize = u8::BITS as usize;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BillingSpec {
    /// The variable that holds each key's overage.
    pub overage_variable: Option<String>,
    /// The percentages of `notify=`, in ascending order.
    pub thresholds: Vec<u32>,
}

impl BillingSpec {
    /// Consumes the parameters, and applies a fixed `overage=` to `limit`.
    pub(super) fn parse(
        params: &mut Params,
        limit: Option<&mut ZoneLimit>,
    ) -> Result<Self, ConfigError> {
        let [overage, notify] = ["overage=", "notify="].map(|name| params.take_param(name));
        let (overage, notify) = (overage?, notify?);
        let Some(ZoneLimit::Calendar(calendar)) = limit else {
            let create_error = |param: Param| Err(param.create_missing_dependency_error("period="));
            return overage.or(notify).map_or(Ok(Self::default()), create_error);
        };
        if let Some(overage) = overage.filter(|overage| !overage.has_variable()) {
            let expected =
                format_args!("a percentage from 0% to {MAX_PERCENT}%, such as 20%, or a $variable");
            let percent =
                parse_percent(overage.value).ok_or(overage.create_invalid_value_error(expected))?;
            *calendar = calendar.with_overage(percent);
        }
        Ok(Self {
            overage_variable: (overage.filter(|overage| overage.has_variable()))
                .map(|overage| overage.value.to_owned()),
            thresholds: notify.map_or(Ok(Vec::new()), parse_thresholds)?,
        })
    }
}

fn parse_percent(text: &str) -> Option<u32> {
    let percent = values::parse_unsigned(text.strip_suffix('%')?.as_bytes())?;
    (percent <= MAX_PERCENT.into()).then_some(percent as u32)
}

fn parse_thresholds(notify: Param) -> Result<Vec<u32>, ConfigError> {
    let thresholds: Option<Vec<u32>> = notify.value.split(',').map(parse_percent).collect();
    let is_valid = |thresholds: &Vec<u32>| {
        thresholds.len() <= MAX_THRESHOLD_COUNT
            && thresholds[0] > 0
            && thresholds.is_sorted_by(|left, right| left < right)
    };
    thresholds.filter(is_valid).ok_or_else(|| {
        notify.create_invalid_value_error(format_args!(
            "up to {MAX_THRESHOLD_COUNT} ascending percentages from 1% to {MAX_PERCENT}%, such as 80%,100%"
        ))
    })
}

/// Returns `rule` with the overage in `text`, such as `20%` or `20`. Invalid text yields no
/// overage: a value above the maximum is more likely a number of permits than a percentage.
pub fn parse_overage(rule: &Rule, text: &[u8]) -> ParsedValue<Rule> {
    let text = text.trim_ascii();
    let number = super::numbers::parse_number(text.strip_suffix(b"%").unwrap_or(text), f64::floor);
    let percent = number.filter(|&percent| percent <= MAX_PERCENT.into());
    ParsedValue {
        value: match rule {
            Rule::Calendar(calendar) => {
                Rule::Calendar(calendar.with_overage(percent.unwrap_or(0) as u32))
            }
            _ => *rule,
        },
        is_valid: percent.is_some() || text.is_empty(),
    }
}
