//! An external merge sort of requests by time, using a temporary file.
//!
//! The file is needed because the edge limit is known only after the last line, standard input
//! cannot be read twice, and logs may be unordered and overlap. It stores times and IDs, never
//! keys.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// The number of requests in one run, which is sorted in memory (4 MB).
const RUN_LENGTH: usize = 1 << 18;
/// The number of bytes read from a run at a time.
const BLOCK_BYTES: u64 = 1 << 13;
const RECORD_BYTES: usize = 16;

/// A request, with the address ID and key ID that `Clients` assigned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub unix_millis: u64,
    pub address: u32,
    pub key: Option<u32>,
}

impl Request {
    fn to_bytes(self) -> [u8; RECORD_BYTES] {
        let key = self.key.map_or(0, |key| key + 1);
        (u128::from(self.unix_millis) << 64 | u128::from(self.address) << 32 | u128::from(key))
            .to_ne_bytes()
    }

    fn from_bytes(bytes: [u8; RECORD_BYTES]) -> Self {
        let bits = u128::from_ne_bytes(bytes);
        Self {
            unix_millis: (bits >> 64) as u64,
            address: (bits >> 32) as u32,
            key: (bits as u32).checked_sub(1),
        }
    }
}

pub struct Timeline {
    file: File,
    /// The byte range of each sorted run in `file`.
    runs: Vec<Range<u64>>,
    unsorted: Vec<Request>,
}

impl Timeline {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            file: tempfile::tempfile()?,
            runs: Vec::new(),
            unsorted: Vec::new(),
        })
    }

    pub fn push(&mut self, request: Request) -> io::Result<()> {
        self.unsorted.push(request);
        if self.unsorted.len() == RUN_LENGTH {
            self.write_run()
        } else {
            Ok(())
        }
    }

    fn write_run(&mut self) -> io::Result<()> {
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs
            .push(start..start + (self.unsorted.len() * RECORD_BYTES) as u64);
        self.unsorted.sort_by_key(|request| request.unix_millis);
        let mut writer = BufWriter::with_capacity(1 << 16, &self.file);
        for request in self.unsorted.drain(..) {
            writer.write_all(&request.to_bytes())?;
        }
        writer.flush()
    }

    /// Calls `visit` for every request in time order. Requests with equal times keep insertion
    /// order.
    pub fn replay(&mut self, mut visit: impl FnMut(Request)) -> io::Result<()> {
        self.write_run()?;
        let mut cursors = Vec::new();
        let mut min_heap = BinaryHeap::new();
        for run in &self.runs {
            let mut cursor = RunCursor {
                unread: run.clone(),
                block: Vec::new(),
            };
            if let Some(request) = cursor.peek(&self.file)? {
                min_heap.push(Reverse((request.unix_millis, cursors.len())));
                cursors.push(cursor);
            }
        }
        while let Some(mut heap_top) = min_heap.peek_mut() {
            let Reverse((unix_millis, index)) = &mut *heap_top;
            let cursor = &mut cursors[*index];
            cursor.block.pop().map(&mut visit);
            match cursor.peek(&self.file)? {
                Some(next) => *unix_millis = next.unix_millis,
                None => _ = PeekMut::pop(heap_top),
            }
        }
        Ok(())
    }
}

struct RunCursor {
    unread: Range<u64>,
    /// The run's next requests, in reverse order.
    block: Vec<Request>,
}

impl RunCursor {
    fn peek(&mut self, file: &File) -> io::Result<Option<Request>> {
        if self.block.is_empty() && !self.unread.is_empty() {
            let mut bytes = vec![0; BLOCK_BYTES.min(self.unread.end - self.unread.start) as usize];
            file.read_exact_at(&mut bytes, self.unread.start)?;
            self.unread.start += bytes.len() as u64;
            let (records, _) = bytes.as_chunks();
            self.block
                .extend(records.iter().rev().copied().map(Request::from_bytes));
        }
        Ok(self.block.last().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replays_overlapping_runs_repeatedly_in_stable_time_order() {
        let mut requests: Vec<_> = (0..5_000u32)
            .map(|index| Request {
                unix_millis: u64::from(index.wrapping_mul(2_654_435_761) % 700),
                address: index,
                key: index.checked_sub(10),
            })
            .collect();
        let mut timeline = Timeline::new().unwrap();
        for run in requests.chunks(1_300) {
            timeline.write_run().unwrap();
            run.iter()
                .for_each(|&request| timeline.push(request).unwrap());
        }
        requests.sort_by_key(|request| request.unix_millis);
        for _ in 0..2 {
            let mut replayed = Vec::new();
            timeline.replay(|request| replayed.push(request)).unwrap();
            assert_eq!(replayed, requests);
        }
    }

    #[test]
    fn buffers_at_most_one_run_in_memory() {
        let mut timeline = Timeline::new().unwrap();
        for unix_millis in 0..RUN_LENGTH as u64 + 7 {
            timeline
                .push(Request {
                    unix_millis,
                    address: 0,
                    key: None,
                })
                .unwrap();
        }
        assert_eq!(timeline.unsorted.len(), 7);
    }
}
