//! Strips the prefixes that log collectors add to a line.

/// Returns `line` without its outermost prefix, or `None` if it has no recognized prefix.
pub fn strip_log_prefix(line: &[u8]) -> Option<&[u8]> {
    let (first, rest) = split_first_word(line)?;
    match first {
        [b'{', ..] => None,
        [b'<', ..] => strip_syslog_priority(line),
        // docker logs --timestamps, or rsyslog's default file format.
        _ if is_timestamp(first) => Some(strip_syslog_tag(rest).unwrap_or(rest)),
        // kubectl logs --prefix.
        _ if first.starts_with(b"[pod/") => Some(rest),
        _ if is_host_and_port(first) => Some(rest),
        _ => strip_compose_separator(rest)
            .or_else(|| strip_bsd_syslog_header(line))
            .or_else(|| is_domain_name(first).then_some(rest)),
    }
}

/// Returns `line` without its first word, if that can be any `$host` or `$server_name`, such as
/// `localhost`, `_` or an IP address. A client's address or key looks the same, so this is only for
/// a line that does not parse with the word.
pub fn strip_ambiguous_host(line: &[u8]) -> Option<&[u8]> {
    let (first, rest) = split_first_word(line)?;
    let is_host_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_*:/[]\"".contains(byte);
    first.iter().all(is_host_byte).then_some(rest)
}

/// Matches `example.com` or `*.example.com.`, but no IP address.
fn is_domain_name(word: &[u8]) -> bool {
    let name = word.strip_suffix(b".").unwrap_or(word);
    let is_name_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_*".contains(byte);
    memchr::memrchr(b'.', name)
        .is_some_and(|dot| name.get(dot + 1).is_some_and(u8::is_ascii_alphabetic))
        && name.iter().all(is_name_byte)
}

/// Splits `text` into its first word and the remainder, without leading whitespace.
fn split_first_word(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (word, rest) = text.split_at(memchr::memchr(b' ', text)?);
    Some((word, rest.trim_ascii_start()))
}

pub fn is_timestamp(word: &[u8]) -> bool {
    matches!(word, [_, _, _, _, b'-', _, _, b'-', _, _, b'T', ..])
}

/// Matches `example.com:443` or `[::1]:443`, but not an IPv6 address without a port.
fn is_host_and_port(word: &[u8]) -> bool {
    let digits = word.iter().rev().take_while(|byte| byte.is_ascii_digit());
    match word.split_at(word.len() - digits.count()) {
        ([.., b']', b':'], [_, ..]) => true,
        ([host @ .., b':'], [_, ..]) => !host.contains(&b':'),
        _ => false,
    }
}

/// Strips the `|` and the optional ANSI color reset after a `docker compose logs` service name.
fn strip_compose_separator(text: &[u8]) -> Option<&[u8]> {
    let rest = text.strip_prefix(b"|")?;
    let rest = rest.strip_prefix(b"\x1b[0m").unwrap_or(rest);
    Some(rest.trim_ascii_start())
}

/// Strips a priority such as `<190>`, and the RFC 5424 header if one follows.
fn strip_syslog_priority(line: &[u8]) -> Option<&[u8]> {
    let header = &line[memchr::memchr(b'>', line)? + 1..];
    let Some(mut rest) = header.strip_prefix(b"1 ") else {
        return Some(header);
    };
    // Skip TIMESTAMP, HOSTNAME, APP-NAME, PROCID and MSGID.
    for _ in 0..5 {
        rest = split_first_word(rest)?.1;
    }
    rest.strip_prefix(b"- ")
        .or_else(|| Some(&rest[memchr::memmem::find(rest, b"] ")? + 2..]))
}

/// Strips `Jan  2 12:00:00 host nginx: `.
fn strip_bsd_syslog_header(line: &[u8]) -> Option<&[u8]> {
    match line.split_at_checked(16)? {
        (
            [
                _,
                _,
                _,
                b' ',
                _,
                _,
                b' ',
                _,
                _,
                b':',
                _,
                _,
                b':',
                _,
                _,
                b' ',
            ],
            rest,
        ) => strip_syslog_tag(rest),
        _ => None,
    }
}

/// Strips `host nginx[12]: `. The host and the PID are optional.
fn strip_syslog_tag(text: &[u8]) -> Option<&[u8]> {
    // Restrict the tag's characters, because an IPv6 address or client input can also end in `:`.
    let is_tag_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-/[]".contains(byte);
    let is_tag = |word: &[u8]| matches!(word, [name @ .., b':'] if name.iter().all(is_tag_byte));
    let (first, rest) = split_first_word(text).filter(|_| !text.starts_with(b"{"))?;
    if is_tag(first) {
        return Some(rest);
    }
    let (second, rest) = split_first_word(rest)?;
    is_tag(second).then_some(rest)
}
