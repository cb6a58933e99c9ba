//! Maps all the variants of a decoded credential to one key.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed;

use crate::config::Normalization;

impl Normalization {
    /// Idempotent. The result never starts with a space, so it differs from every address key.
    #[inline]
    pub fn apply(self, credential: &[u8]) -> Cow<'_, [u8]> {
        let mut key = Cow::Borrowed(credential);
        if self.ignores_case {
            if self.is_url_encoded {
                key = replace_byte(key, b'+', b' ');
            }
            if !is_folded(&key) {
                key = fold_case(&key).into();
            }
        }
        match (self.is_url_encoded, key) {
            // Backends disagree on whether `+` is a space, so `+`, `%20` and `%2B` are one.
            (true, key) => replace_byte(key, b' ', b'+'),
            (false, Cow::Borrowed(key)) => key.trim_ascii().into(),
            (false, key) => key,
        }
    }
}

fn replace_byte(mut text: Cow<'_, [u8]>, from: u8, to: u8) -> Cow<'_, [u8]> {
    if text.contains(&from) {
        (text.to_mut().iter_mut().filter(|byte| **byte == from)).for_each(|byte| *byte = to);
    }
    text
}

fn is_folded(text: &[u8]) -> bool {
    (text.iter()).all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase())
}

/// Applies NFKC and case folding, and trims. Text that is not UTF-8 is read as Latin-1.
fn fold_case(text: &[u8]) -> Vec<u8> {
    let text: Cow<str> = match str::from_utf8(text) {
        Ok(text) => text.into(),
        Err(_) => text.iter().copied().map(char::from).collect(),
    };
    let nfkc = ComposingNormalizerBorrowed::new_nfkc();
    let visible = text.chars().filter(|&character| !is_ignorable(character));
    // Upper-casing first also merges pairs that lower-casing keeps distinct, such as ß and ss, or ς
    // and σ.
    let folded = (nfkc.normalize_iter(visible))
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase);
    let folded: String = nfkc.normalize_iter(folded).collect();
    let is_padding = |character: char| character.is_whitespace() || character.is_control();
    folded.trim_matches(is_padding).into()
}

/// Zero-width characters, which database collations skip when they compare two names.
fn is_ignorable(character: char) -> bool {
    matches!(
        character,
        '\u{AD}' | '\u{34F}' | '\u{200B}'..='\u{200F}' | '\u{202A}'..='\u{202E}'
            | '\u{2060}'..='\u{206F}' | '\u{FE00}'..='\u{FE0F}' | '\u{FEFF}'
            | '\u{E0000}'..='\u{E0FFF}'
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const IGNORE_CASE: Normalization = Normalization {
        is_url_encoded: false,
        ignores_case: true,
    };

    #[test]
    fn ignore_case_normalizes_unicode_variants() {
        for (variant, expected) in [
            (" DANA\t", "dana"),
            ("\u{A0}Ｄａｎａ\u{3000}", "dana"),
            ("da\u{200B}na\0", "dana"),
            ("STRAẞE", "strasse"),
            ("JOSE\u{301}", "josé"),
            ("ΟΔΟΣ", "οδοσ"),
            ("οδος", "οδοσ"),
        ] {
            assert_eq!(IGNORE_CASE.apply(variant.as_bytes()), expected.as_bytes());
        }
        assert_eq!(IGNORE_CASE.apply(b"JOS\xC9"), "josé".as_bytes());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn is_idempotent_and_never_starts_with_a_space(
            text in "[ +a-cA-C¨ßİ\u{300}-\u{308}Ａ-Ｃ\u{A0}]{0,8}",
            is_url_encoded: bool,
            ignores_case: bool,
        ) {
            let normalization = Normalization { is_url_encoded, ignores_case };
            let key = normalization.apply(text.as_bytes());
            prop_assert!(!key.starts_with(b" "));
            prop_assert_eq!(&normalization.apply(&key), &key);
        }
    }
}
