mod generator;
mod request;
mod response;
mod values;

use super::*;

const CHAT_PATH: &str = "/v1/chat/completions";

fn summarize_chunks<'a>(path: &str, chunks: impl IntoIterator<Item = &'a [u8]>) -> RequestSummary {
    let endpoint = Endpoint::classify(true, path.as_bytes(), || Api::Completions);
    let mut scanner = RequestScanner::new(endpoint, path.as_bytes());
    chunks.into_iter().for_each(|chunk| scanner.scan(chunk));
    scanner.finish()
}

/// Returns every split of `bytes` into two chunks, and the split into single bytes.
fn iter_splits(bytes: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let pairs = (0..=bytes.len()).map(|index| vec![&bytes[..index], &bytes[index..]]);
    pairs.chain([bytes.chunks(1).collect()])
}
