//! Parsing of HTTP/1.1 headers and bodies, shared by the client and the backend.

use std::io::{self, BufRead, ErrorKind, Read};

/// Header fields in the order received, including duplicates.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    /// The value of the header `name`. Panics if it is repeated.
    #[track_caller]
    pub fn get(&self, name: &str) -> Option<&str> {
        let values = self.get_all(name);
        assert!(values.len() <= 1, "{name} was sent twice: {values:?}");
        values.first().copied()
    }

    pub fn get_all(&self, name: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter(|(field, _)| field.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
            .collect()
    }
}

/// Reads the header section. Returns the space-separated tokens of the start line, and the headers.
pub(crate) fn read_head(input: &mut impl BufRead) -> io::Result<(Vec<String>, Headers)> {
    let start_line = read_line(input)?.split(' ').map(str::to_owned).collect();
    let mut headers = Headers::default();
    loop {
        let line = read_line(input)?;
        if line.is_empty() {
            return Ok((start_line, headers));
        }
        let (name, value) = line
            .split_once(':')
            .ok_or_else(|| build_parse_error(&line))?;
        headers.0.push((name.to_owned(), value.trim().to_owned()));
    }
}

/// Reads a body framed by `Transfer-Encoding` or `Content-Length`. Returns `None` if `headers` has
/// neither.
pub(crate) fn read_body(
    input: &mut impl BufRead,
    headers: &Headers,
) -> io::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    if headers.get("Transfer-Encoding") == Some("chunked") {
        loop {
            let line = read_line(input)?;
            let size = u64::from_str_radix(&line, 16).map_err(|_| build_parse_error(&line))?;
            if size == 0 {
                while !read_line(input)?.is_empty() {}
                return Ok(Some(body));
            }
            append_exact(input, size, &mut body)?;
            read_line(input)?;
        }
    }
    let Some(length) = headers.get("Content-Length") else {
        return Ok(None);
    };
    append_exact(
        input,
        length.parse().map_err(|_| build_parse_error(length))?,
        &mut body,
    )?;
    Ok(Some(body))
}

pub(crate) fn build_parse_error(text: &str) -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        format!("invalid HTTP message: {text:?}"),
    )
}

fn append_exact(input: &mut impl Read, size: u64, body: &mut Vec<u8>) -> io::Result<()> {
    if (input.take(size).read_to_end(body)? as u64) < size {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

fn read_line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line)?;
    let line = line.strip_suffix(b"\r\n").ok_or(ErrorKind::UnexpectedEof)?;
    Ok(String::from_utf8_lossy(line).into_owned())
}
