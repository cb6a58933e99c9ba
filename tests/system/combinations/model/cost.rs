//! A request's key, reservation and final cost under one limit.

use crate::combinations::scenario::*;

pub enum Key {
    Value(String),
    Empty,
    Ambiguous,
}

pub fn get_key(zone: &Zone, request: &ClientRequest) -> Key {
    use KeySource::*;
    let credential = match zone.key {
        Query | Argument if request.is_ambiguous => return Key::Ambiguous,
        Constant => Some("all"),
        Address => None,
        Query | Argument => request.user,
        Field => request.user.filter(|_| request.has_body),
        Header | Bearer | Cookie => request.user.filter(|_| request.has_headers),
    };
    match credential {
        Some(text) if zone.ignores_case => Key::Value(text.to_lowercase()),
        Some(text) => Key::Value(text.to_owned()),
        None if zone.key == Argument => Key::Empty,
        None => Key::Value(format!("127.0.0.{}", request.host)),
    }
}

/// `tokens` is the uncached input, the cached input and the output.
fn count_permits(meter: Meter, model: &str, tokens: [u64; 3]) -> u64 {
    let [uncached, cached, output] = tokens;
    let get_price = |kind: usize| match PRICES.iter().find(|(name, _)| *name == model) {
        Some((_, prices)) => prices[kind],
        None => PRICES.iter().map(|(_, prices)| prices[kind]).max().unwrap(),
    };
    match meter {
        Meter::Tokens => uncached + cached + output,
        Meter::InputTokens => uncached + cached,
        Meter::OutputTokens => output,
        Meter::Price => (0..3)
            .map(|kind| tokens[kind] * get_price(kind))
            .sum::<u64>()
            .div_ceil(10),
    }
}

/// The cost of a `completion` with the estimated input and `output_tokens`.
pub fn estimate_permits(meter: Meter, completion: Completion, output_tokens: u64) -> u64 {
    // Responses wraps its input in one message.
    let markup_tokens = if completion.api == Api::Responses {
        4 + 3
    } else {
        0
    };
    count_permits(
        meter,
        completion.model,
        [ESTIMATED_INPUT_TOKENS + markup_tokens, 0, output_tokens],
    )
}

/// `capacity` caps a meter's reservation.
pub fn get_reservation(limit: Limit, request: &ClientRequest, capacity: Option<u64>) -> u64 {
    match limit.cost {
        Cost::Fixed(cost) => cost,
        Cost::Variable => request.cost.unwrap_or(1),
        Cost::Messages => 1,
        Cost::Metered { meter, .. } => {
            let completion = request.completion.unwrap();
            estimate_permits(meter, completion, completion.max_tokens)
                .min(capacity.unwrap_or(u64::MAX))
        }
    }
}

/// What a meter has seen of the response when the request ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    Nothing,
    Aborted,
    Complete,
}

/// Returns `None` if the reservation stays.
pub fn get_final_cost(
    limit: Limit,
    request: &ClientRequest,
    generation: Generation,
) -> Option<u64> {
    let Cost::Metered { meter, .. } = limit.cost else {
        return request.final_cost.filter(|_| limit.has_settle);
    };
    let completion = request.completion.unwrap();
    let Completion {
        input_tokens,
        output_tokens,
        ..
    } = completion;
    // The mock backend reports half of Anthropic's input as cached.
    let cached = if completion.api == Api::Anthropic {
        input_tokens / 2
    } else {
        0
    };
    Some(match generation {
        Generation::Nothing => 0,
        Generation::Aborted => estimate_permits(meter, completion, 0),
        Generation::Complete => count_permits(
            meter,
            completion.model,
            [input_tokens - cached, cached, output_tokens],
        ),
    })
}
