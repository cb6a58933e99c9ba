//! `#[requires(..)]`. libtest can skip a test only at compile time, so this is a macro.

use proc_macro::{TokenStream, TokenTree};

const VARIABLE: &str = "ORIGIN_LIMIT_TEST_CAPABILITIES";

/// Marks a test as ignored, with the reason, unless `ORIGIN_LIMIT_TEST_CAPABILITIES` contains every
/// listed capability. It must precede `#[test]`.
///
/// The test crate must read the variable with `env!`, so that Cargo recompiles it on a change.
#[proc_macro_attribute]
pub fn requires(capabilities: TokenStream, test: TokenStream) -> TokenStream {
    let is_test_attribute =
        |token| matches!(token, TokenTree::Group(group) if group.stream().to_string() == "test");
    assert!(
        test.clone().into_iter().any(is_test_attribute),
        "#[requires] must precede #[test]"
    );
    let declared = std::env::var(VARIABLE).unwrap_or_default();
    let capabilities = capabilities.to_string();
    let undeclared = Vec::from_iter(
        (capabilities.split(',').map(str::trim))
            .filter(|name| !declared.split_whitespace().any(|other| other == *name)),
    );
    if undeclared.is_empty() {
        return test;
    }
    let attribute = format!(r#"#[ignore = "requires {}"]"#, undeclared.join(", "));
    let mut output: TokenStream = attribute.parse().expect("capabilities are identifiers");
    output.extend(test);
    output
}
