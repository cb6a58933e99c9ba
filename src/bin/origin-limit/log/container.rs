//! The log files of container runtimes: Docker's JSON, and the CRI format of Kubernetes' nodes.

use std::borrow::Cow;

use serde::Deserialize;

use super::prefix;

/// Docker splits longer lines into records of this many bytes.
const DOCKER_CHUNK_BYTES: usize = 16 * 1024;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stream {
    Stdout,
    Stderr,
}

/// A complete or partial line of a container's output.
struct ContainerRecord<'a> {
    stream: Stream,
    text: Cow<'a, [u8]>,
    is_partial: bool,
}

impl<'a> ContainerRecord<'a> {
    /// Parses `{"log":"TEXT\n","stream":"stdout",...}`.
    fn parse_docker(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct DockerRecord {
            log: String,
            stream: Stream,
        }
        if !line.starts_with(b"{\"log\"") {
            return None;
        }
        let DockerRecord { log, stream } = serde_json::from_slice(line).ok()?;
        Some(Self {
            stream,
            is_partial: log.len() >= DOCKER_CHUNK_BYTES && !log.ends_with('\n'),
            text: log.into_bytes().into(),
        })
    }

    /// Parses `TIME stdout F TEXT`. The tag is `P` instead of `F` for a partial line.
    fn parse_cri(line: &'a [u8]) -> Option<Self> {
        if !prefix::is_timestamp(line) {
            return None;
        }
        let mut fields = line.splitn(4, |&byte| byte == b' ').skip(1);
        let stream = match fields.next()? {
            b"stdout" => Stream::Stdout,
            b"stderr" => Stream::Stderr,
            _ => return None,
        };
        let is_partial = match fields.next()? {
            b"P" => true,
            b"F" => false,
            _ => return None,
        };
        Some(Self {
            stream,
            text: fields.next().unwrap_or_default().into(),
            is_partial,
        })
    }
}

/// Reassembles a container runtime's records into the original lines.
#[derive(Default)]
pub struct ContainerLog {
    /// For each stream, the buffered prefix of a line that continues in a later record.
    partial_lines: [Vec<u8>; 2],
}

impl ContainerLog {
    /// If `line` is a runtime record, replaces it with the line that it completes, or clears it if
    /// the record is partial. A completed line is truncated to `max_bytes`.
    /// Leaves any other `line` unchanged.
    pub fn decode_record(&mut self, line: &mut Vec<u8>, max_bytes: usize) {
        let Some(record) =
            ContainerRecord::parse_docker(line).or_else(|| ContainerRecord::parse_cri(line))
        else {
            return;
        };
        let line_buffer = &mut self.partial_lines[record.stream as usize];
        line_buffer.extend_from_slice(&record.text);
        line_buffer.truncate(max_bytes);
        let is_partial = record.is_partial;
        line.clear();
        if !is_partial {
            std::mem::swap(line, line_buffer);
        }
    }
}
