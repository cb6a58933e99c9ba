//! Tests of endpoints, prices and headers.

use super::*;

#[test]
fn classifies_endpoints_by_method_and_path_suffix() {
    use {Api::*, Endpoint::*};
    for (is_post, path, expected) in [
        (
            true,
            "/azure/deployments/x/chat/completions/",
            Generation(Completions),
        ),
        (true, "/v1/embeddings", Embedding(Completions)),
        (true, "/api/embeddings", Embedding(Ollama)),
        (true, "/v1/messages/count_tokens", Free(Anthropic)),
        (true, "/v1/models/m:countTokens", Free(Gemini)),
        (true, "/v1/messages/batches", Unknown),
        (true, "/v1/messages?/count_tokens", Unknown),
        (true, "/v1/chat/COMPLETIONS", Generation(Completions)),
        (true, "/v1/chat/completions;a=b", Generation(Completions)),
        (true, "/v1/messages/?a", Generation(Anthropic)),
        (true, "/tokenize;/invocations", Unknown),
        (true, "/", Unknown),
        (false, "/v1/chat/completions", Free(Completions)),
        (false, "/v1/models", Free(Anthropic)),
    ] {
        assert_eq!(
            Endpoint::classify(is_post, path.as_bytes(), || Anthropic),
            expected,
            "{path}"
        );
    }
}

#[test]
fn selects_the_price_of_the_longest_match() {
    let build_price = |input, output| Price {
        input,
        output,
        ..Price::default()
    };
    let mut table = PriceTable::default();
    for (pattern, input) in [("large-2*", 2), ("large-*", 1), ("large-2", 3), ("*", 4)] {
        assert!(table.insert(pattern, build_price(input, 10 - input)));
    }
    assert!(!table.insert("large-*", Price::default()));
    let inputs = ["large-1", "large-21", "large-2", "small", ""]
        .map(|model| table.find(model).map(|price| price.input));
    assert_eq!(inputs, [Some(1), Some(2), Some(3), Some(4), None]);
    assert_eq!(table.highest(), build_price(4, 9));
}

#[test]
fn prices_each_kind_of_token_and_rounds_up_once() {
    let price = Price {
        input: 3_000_000,
        cached_input: 300_000,
        cache_write: 3_750_000,
        output: 15_000_000,
    };
    let usage = Usage {
        input: 1002,
        cached_input: 901,
        cache_write: 1,
        output: 10,
    };
    // 100 * 3 + 901 * 0.3 + 1 * 3.75 + 10 * 15 = 724.05
    assert_eq!(
        Meter::NAMES.map(|(_, meter)| meter.get_cost(&usage, &price)),
        [1012, 1002, 10, 725]
    );
}

#[test]
fn formats_reset_times_per_api() {
    let format_reset = |api, reset_ms| {
        format_rate_limit_headers(api, Meter::Tokens, reset_ms, 1_800_000_000_000)
            .map(|(_, reset)| reset)
    };
    assert_eq!(format_reset(Api::Completions, 359_001).unwrap(), "6m0s");
    assert_eq!(format_reset(Api::Responses, 7_205_000).unwrap(), "2h0m5s");
    assert_eq!(
        format_reset(Api::Anthropic, 1).unwrap(),
        "2027-01-15T08:00:01Z"
    );
    assert_eq!(format_reset(Api::Gemini, 1), None);
}
