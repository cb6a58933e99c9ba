//! Parses `meter=`, `cutoff` and the `origin_limit_price` directive.

use super::{ConfigError, Param, Params};
use crate::meter::{Meter, Price};

const MAX_PRICE: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MeterSpec {
    pub meter: Meter,
    pub has_cutoff: bool,
}

impl MeterSpec {
    /// Returns `None` without `meter=`, and for `meter=messages`, which reads no body.
    pub(super) fn parse(
        meter: Option<Param>,
        cutoff: Option<Param>,
        cost: Option<Param>,
        settle: Option<Param>,
    ) -> Result<Option<Self>, ConfigError> {
        let Some(param) = meter else {
            return cutoff.map_or(Ok(None), |cutoff| {
                Err(cutoff.create_missing_dependency_error("meter="))
            });
        };
        let body_meters = Meter::NAMES
            .iter()
            .map(|&(name, meter)| (name, Some(meter)));
        let meter = param.parse_choice(&Vec::from_iter(body_meters.chain([("messages", None)])))?;
        if let Some(other) = settle.or(if meter.is_some() { cost } else { cutoff }) {
            let problem = format_args!("\"{}\" contradicts \"{}\"", param.argument, other.argument);
            return Err(ConfigError::conflict(problem, "keep one"));
        }
        let has_cutoff = cutoff.is_some();
        Ok(meter.map(|meter| Self { meter, has_cutoff }))
    }
}

/// Returns the model pattern and its price. Cached input and cache writes default to `input=`.
pub fn parse_price<'a>(arguments: &[&'a str]) -> Result<(&'a str, Price), ConfigError> {
    let (&pattern, parameters) = arguments.split_first().unwrap_or((&"", &[]));
    let prefix = pattern.strip_suffix('*').unwrap_or(pattern);
    if pattern.is_empty() || prefix.contains(['*', '=']) {
        let expected = "a model's name, or a prefix followed by *";
        return Err(ConfigError::invalid_value(pattern, expected));
    }
    let mut params = Params::new(parameters);
    let mut take_price = |name| {
        let price = params
            .take_param(name)?
            .map(|param| param.parse_decimal(0.0..=MAX_PRICE));
        Ok::<_, ConfigError>(
            price
                .transpose()?
                .map(|price| (price * Price::SCALE as f64).round() as u64),
        )
    };
    let (input, output) = (take_price("input=")?, take_price("output=")?);
    let (cached_input, cache_write) = (take_price("cached_input=")?, take_price("cache_write=")?);
    params.check_consumed()?;
    let Some((input, output)) = input.zip(output) else {
        let fix = "give both, as prices per million tokens";
        return Err(ConfigError::conflict("input= or output= is missing", fix));
    };
    let price = Price {
        input,
        cached_input: cached_input.unwrap_or(input),
        cache_write: cache_write.unwrap_or(input),
        output,
    };
    Ok((pattern, price))
}
