//! Requests whose key has not been validated yet. A later log line may validate it.
//!
//! They are buffered in a temporary file, so that many guessed keys do not increase memory use.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use super::clients::KeyHash;

pub struct PendingRequest {
    pub unix_millis: u64,
    pub address_id: u32,
    pub key: KeyHash,
}

pub struct PendingRequests {
    file: BufWriter<File>,
    request_count: u64,
}

impl PendingRequests {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            file: BufWriter::new(tempfile::tempfile()?),
            request_count: 0,
        })
    }

    pub fn push(&mut self, request: PendingRequest) -> io::Result<()> {
        self.request_count += 1;
        self.file.write_all(&request.unix_millis.to_ne_bytes())?;
        self.file.write_all(&request.address_id.to_ne_bytes())?;
        self.file.write_all(&request.key.to_ne_bytes())
    }

    pub fn into_requests(self) -> io::Result<impl Iterator<Item = io::Result<PendingRequest>>> {
        let mut file = BufReader::new(self.file.into_inner()?);
        file.rewind()?;
        Ok((0..self.request_count).map(move |_| {
            Ok(PendingRequest {
                unix_millis: u64::from_ne_bytes(read_array(&mut file)?),
                address_id: u32::from_ne_bytes(read_array(&mut file)?),
                key: KeyHash::from_ne_bytes(read_array(&mut file)?),
            })
        }))
    }
}

fn read_array<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}
