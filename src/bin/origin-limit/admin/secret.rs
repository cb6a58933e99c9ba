//! Reads a key or a token from a file or standard input, so that it appears neither in `ps` output
//! nor in the shell history.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::CommandError;

/// The maximum secret length. Its hex encoding, twice as long, still fits in an API request body.
const MAX_SECRET_BYTES: usize = 15 << 10;

pub fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}

/// Reads one line from `path`, without the line terminator. Error messages use `secret_name` and
/// never include the content.
pub fn read_secret(path: &Path, secret_name: &str) -> Result<Vec<u8>, CommandError> {
    let source = match is_standard_input(path) {
        true => "standard input".to_owned(),
        false => format!("the {secret_name} file"),
    };
    let mut bytes =
        read_bytes(path, secret_name).map_err(|error| format!("cannot read {source}: {error}"))?;
    if bytes.len() > MAX_SECRET_BYTES {
        return Err(format!(
            "the {secret_name} in {source} is over {} KiB",
            MAX_SECRET_BYTES >> 10
        )
        .into());
    }
    while bytes.pop_if(|byte| b"\r\n".contains(byte)).is_some() {}
    if bytes.is_empty() {
        return Err(format!("there is no {secret_name} in {source}").into());
    }
    if bytes.iter().any(|byte| b"\r\n".contains(byte)) {
        return Err(format!("{source} has several lines: give one {secret_name}").into());
    }
    Ok(bytes)
}

fn read_bytes(path: &Path, secret_name: &str) -> io::Result<Vec<u8>> {
    if !is_standard_input(path) || !io::stdin().is_terminal() {
        return read_decoded_bytes(path, MAX_SECRET_BYTES as u64 + 1);
    }
    eprint!("Enter the {secret_name}: ");
    let line = io::stdin().lines().next().transpose()?;
    Ok(line.unwrap_or_default().into())
}

/// Reads up to `max_bytes` from `path`. UTF-16 with a byte order mark is converted to UTF-8.
pub fn read_decoded_bytes(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let stream: Box<dyn Read> = match is_standard_input(path) {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path)?),
    };
    let decoder = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(stream);
    let mut bytes = Vec::new();
    decoder.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}
