//! Extracts a password or a token from a file's contents.

/// Returns the first line of `contents`, without a byte order mark or trailing whitespace. Returns
/// `None` if that line is empty or `contents` is not UTF-8.
pub fn extract_secret(contents: &[u8]) -> Option<&str> {
    let text = str::from_utf8(contents)
        .ok()?
        .trim_start_matches('\u{feff}');
    let line = text.split(['\r', '\n']).next()?.trim_end();
    (!line.is_empty()).then_some(line)
}
