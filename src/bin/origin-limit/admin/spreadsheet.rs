//! Converts between values and the text of a spreadsheet's cells.

/// A cell that starts with one of `=+-@` is evaluated. The apostrophe is listed so that
/// [`unescape_formulas`] is an exact inverse.
const ESCAPED_CHARACTERS: [char; 5] = ['=', '+', '-', '@', '\''];

fn needs_escape(cell: &str) -> bool {
    (cell.trim_start_matches([' ', '"'])).starts_with(ESCAPED_CHARACTERS)
}

/// Applies `convert` to each part of `text`. A spreadsheet in a locale with a decimal comma splits
/// cells at semicolons, even within quotes.
fn map_cells(text: &str, convert: impl Fn(&str) -> (&'static str, &str)) -> String {
    let parts = text.split_inclusive(';').map(convert);
    parts.flat_map(|(prefix, cell)| [prefix, cell]).collect()
}

/// Inserts an apostrophe wherever a spreadsheet would start a formula.
pub fn escape_formulas(text: &str) -> String {
    map_cells(text, |cell| {
        (if needs_escape(cell) { "'" } else { "" }, cell)
    })
}

pub fn unescape_formulas(text: &str) -> String {
    map_cells(text, |cell| {
        let unescaped = cell.strip_prefix('\'').filter(|rest| needs_escape(rest));
        ("", unescaped.unwrap_or(cell))
    })
}

/// Parses a non-negative integer that may have grouped digits and a fraction of zeros. Returns
/// `None` for any other text, and for `1.000` and `1,000`, whose value depends on the locale.
/// The latter is accepted if `is_comma_delimited`, which excludes a decimal comma.
pub fn parse_integer(text: &str, is_comma_delimited: bool) -> Option<u64> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    // Scientific notation is exact only if it has every digit of the integer.
    if let Some((mantissa, exponent)) = text.split_once("E+") {
        let (first_digit, fraction) = mantissa.split_once(['.', ','])?;
        let (digits, zeros) = fraction.split_at_checked(exponent.parse().ok()?)?;
        let integer = [first_digit, digits].concat();
        return (is_digits(&integer) && zeros.trim_matches('0').is_empty())
            .then(|| integer.parse().ok())?;
    }
    let integer_part = match text.rsplit_once(['.', ',']) {
        Some((integer_part, fraction))
            if fraction.len() != 3
                && is_digits(fraction)
                && fraction.trim_matches('0').is_empty() =>
        {
            integer_part
        }
        _ => text,
    };
    let Some(separator) = integer_part.chars().find(|digit| !digit.is_ascii_digit()) else {
        return integer_part.parse().ok();
    };
    let groups = Vec::from_iter(integer_part.split(separator));
    let is_group_separator = match separator {
        ' ' | '\u{a0}' | '\u{202f}' | '\'' | '’' => true,
        ',' if is_comma_delimited => true,
        '.' | ',' => groups.len() > 2 || integer_part.len() < text.len(),
        _ => false,
    };
    let is_grouped = groups.iter().all(|group| is_digits(group))
        && groups[0].len() <= 3
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    (is_group_separator && is_grouped).then(|| groups.concat().parse().ok())?
}

/// Whether `text` has the form `1.23457E+15`, to which a spreadsheet rounds a long number.
pub fn is_rounded_number(text: &str) -> bool {
    text.contains("E+") && text.replace(',', ".").parse::<f64>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_every_formula_reversibly() {
        for (label, expected_cell) in [
            ("acme", "acme"),
            ("a-b=c; d", "a-b=c; d"),
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("a;-2;\"+3", "a;'-2;'\"+3"),
            ("'=1", "''=1"),
            ("'t Hooft", "''t Hooft"),
        ] {
            assert_eq!(escape_formulas(label), expected_cell);
            assert_eq!(unescape_formulas(expected_cell), label);
        }
        assert_eq!(unescape_formulas("'t Hooft"), "'t Hooft");
    }

    #[test]
    fn parses_only_unambiguous_integers() {
        for (text, expected_in_comma_file, expected_in_other_file) in [
            ("0012", Some(12), Some(12)),
            ("1.2000E+03", Some(1200), Some(1200)),
            ("1200.0", Some(1200), Some(1200)),
            ("1200,00", Some(1200), Some(1200)),
            ("1\u{202f}200", Some(1200), Some(1200)),
            ("1.200,00", Some(1200), Some(1200)),
            ("1,200.00", Some(1200), Some(1200)),
            ("1.200.000", Some(1_200_000), Some(1_200_000)),
            ("1,200", Some(1200), None),
        ] {
            assert_eq!(parse_integer(text, true), expected_in_comma_file, "{text}");
            assert_eq!(parse_integer(text, false), expected_in_other_file, "{text}");
        }
        let too_large = "9".repeat(20);
        for text in "|-1|+1|1.5|1.000|0,500|12,34|1.2E+11|1e3|5%|$5|.0|1,2345"
            .split('|')
            .chain([&*too_large])
        {
            assert_eq!(parse_integer(text, true), None, "{text}");
        }
    }
}
