//! Errors in `meter=`, `cutoff` and `origin_limit_price`.

use super::*;

#[test]
fn rejects_invalid_meters_and_prices() {
    for (directives, expected) in [
        (
            "origin_limit zone=q meter=words;",
            "use one of tokens, input_tokens",
        ),
        ("origin_limit zone=q cutoff;", "\"cutoff\" needs meter="),
        (
            "origin_limit zone=q meter=tokens cost=5;",
            "contradicts \"cost=5\"",
        ),
        (
            "origin_limit zone=q meter=tokens settle=$status;",
            "contradicts \"settle=$status\"",
        ),
        ("origin_limit zone=c meter=tokens;", "has concurrency="),
        ("origin_limit zone=q meter=price;", "add origin_limit_price"),
        (
            "origin_limit_price m input=1;",
            "input= or output= is missing",
        ),
        (
            "origin_limit_price m input=-1 output=1;",
            "invalid value \"input=-1\"",
        ),
        (
            "origin_limit_price *-mini input=1 output=1;",
            "a prefix followed by *",
        ),
        ("origin_limit_price input=1 output=1;", "a model's name"),
        (
            "origin_limit_price m input=1 output=1; origin_limit_price m input=2 output=2;",
            "duplicate",
        ),
    ] {
        let zones = "origin_limit_zone a zone=q:1m quota=9r/m; origin_limit_zone a zone=c:1m concurrency=9;";
        let check = Config::new([zones, directives].concat()).check();
        assert!(
            !check.ok && check.output.contains(expected),
            "{directives}: {}",
            check.output
        );
    }
}
