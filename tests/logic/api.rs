//! Tests the parsing of status API request bodies.

use origin_limit::api::{Action, HttpError, MAX_BODY_BYTES, Query};
use origin_limit::config::KeyFormat;
use proptest::prelude::*;
use serde_json::json;

use super::seeded_config;

fn parse_key(expression: &str, input: &str) -> Result<Vec<u8>, u16> {
    let body = json!({"action": "lookup", "zone": "z", "key": input}).to_string();
    let query = Query::parse(body.as_bytes()).unwrap();
    encode_key(&query, expression).map_err(|error| error.status)
}

fn encode_key(query: &Query, expression: &str) -> Result<Vec<u8>, HttpError> {
    let key = query
        .select_key()?
        .encode_key(KeyFormat::from_key_expression(expression))?;
    Ok(key.expect("the query has no id"))
}

#[test]
fn normalizes_address_to_zone_key_format() {
    for (expression, input, key) in [
        (
            "$origin_limit_addr",
            " ::ffff:192.0.2.1 ",
            &b"192.0.2.1"[..],
        ),
        ("${origin_limit_addr}", "[2001:DB8::1:2]", b"2001:db8::/64"),
        ("$origin_limit_addr", "2001:db8::/64", b"2001:db8::/64"),
        ("$remote_addr", "2001:DB8:0::1", b"2001:db8::1"),
        ("$binary_remote_addr", "192.0.2.1", &[192, 0, 2, 1]),
        ("$remote_addr", "192.0.2.1/32", b"192.0.2.1"),
        ("$http_x_key", "a 192.0.2.1/8", b"a 192.0.2.1/8"),
    ] {
        assert_eq!(parse_key(expression, input).unwrap(), key, "{expression}");
    }
}

#[test]
fn rejects_text_that_would_select_another_key() {
    for (expression, input) in [
        ("$origin_limit_addr", "alice"),
        ("$origin_limit_addr", "198.51.100.0/24"),
        ("$origin_limit_addr", "2001:db8::/48"),
        ("$origin_limit_addr", "2001:db8::1/128"),
        ("$binary_remote_addr", "2001:db8::/64"),
        ("$cookie_sid", "198.51.100.0/24"),
        ("$http_x_key", ""),
        ("$http_x_key", "alice "),
        ("$arg_key", "\u{a0}alice"),
    ] {
        assert_eq!(parse_key(expression, input), Err(400), "{input:?}");
    }
}

#[test]
fn rejects_deeply_nested_json() {
    let body = format!(r#"{{"key":{}"#, "[".repeat(MAX_BODY_BYTES));
    assert!(Query::parse(body.as_bytes()).is_err());
}

proptest! {
    #![proptest_config(seeded_config(1000))]

    #[test]
    fn preserves_arbitrary_key_bytes(text in r"\S(.{0,38}\S)?", bytes in prop::collection::vec(any::<u8>(), 1..40)) {
        prop_assert_eq!(parse_key("$http_x_api_key", &text).unwrap(), text.as_bytes());
        let hex: String = bytes.iter().map(|byte| format!("{byte:02X}")).collect();
        let body = json!({"action": "reset", "zone": "z", "key_hex": hex}).to_string();
        prop_assert_eq!(encode_key(&Query::parse(body.as_bytes()).unwrap(), "$remote_addr").unwrap(), bytes);
    }

    #[test]
    fn never_panics_or_resets_on_corrupt_lookup(
        field in prop::sample::select(vec!["key", "key_hex"]),
        key in "[0-9a-f:./é\\[\\]]{0,12}",
        corruptions in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
        expression in prop::sample::select(vec!["$origin_limit_addr", "$binary_remote_addr", "$uri"]),
    ) {
        let mut body = json!({"action": "lookup", "zone": "z", field: key, "quota": 7}).to_string().into_bytes();
        corruptions.iter().for_each(|(index, byte)| *index.get_mut(&mut body) = *byte);
        let parsed = Query::parse(&body).and_then(|query| Ok((query.action, encode_key(&query, expression)?)));
        match parsed {
            Ok((action, key)) => prop_assert!(action == Action::Lookup && !key.is_empty()),
            Err(error) => prop_assert_eq!(error.status, 400),
        }
    }
}
