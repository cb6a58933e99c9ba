//! Sliding-window counts over the timestamps of admitted requests.

/// The maximum number of sorted `timestamps` in any half-open interval of `window_length`.
pub fn count_max_in_window(timestamps: &[u64], window_length: u64) -> usize {
    let count_from = |start_index: usize| {
        timestamps[start_index..]
            .partition_point(|&time| time < timestamps[start_index] + window_length)
    };
    (0..timestamps.len()).map(count_from).max().unwrap_or(0)
}
