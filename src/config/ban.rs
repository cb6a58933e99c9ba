//! Parses the `ban=` and `ban_max=` parameters of `origin_limit_zone`.

use super::{ConfigError, Params};
use crate::limiter::bans::{BanPolicy, MAX_TTL};

pub(super) fn parse_ban_policy(params: &mut Params) -> Result<Option<BanPolicy>, ConfigError> {
    let [first, max] = ["ban=", "ban_max="].map(|name| params.take_param(name));
    match (first?, max?) {
        (None, None) => Ok(None),
        (None, Some(max)) => Err(ConfigError::conflict(
            format_args!("\"{}\" needs ban=", max.argument),
            "add that, or remove this",
        )),
        (Some(first), max) => {
            let first = first.parse_duration(1..=MAX_TTL)?;
            let max = max.map_or(Ok(first), |max| max.parse_duration(first..=MAX_TTL))?;
            Ok(Some(BanPolicy {
                initial_duration: first,
                max_duration: max,
            }))
        }
    }
}
