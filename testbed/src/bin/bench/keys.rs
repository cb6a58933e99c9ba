//! Generates keys of any length, and sequences of key indices.

const BASE64_DIGITS: &[u8; 64] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-_";

/// A key of `length` bytes, whose last four encode `index`. `index` must be below 2^24.
pub fn format_key(index: usize, length: usize) -> Vec<u8> {
    let mut key = vec![b'k'; length];
    key[length - 4..]
        .copy_from_slice(&[18, 12, 6, 0].map(|shift| BASE64_DIGITS[index >> shift & 63]));
    key
}

#[derive(Clone, Copy)]
pub enum KeyDistribution {
    /// This many keys, with equal probability.
    Uniform(usize),
    /// This many keys, where the key of rank n has a probability proportional to 1/n.
    Zipf(usize),
    /// Consecutive indices from this one on, so no key repeats.
    Sequential(usize),
}

impl KeyDistribution {
    /// How many keys are inserted into the zones before the measurement.
    pub fn get_initial_key_count(self) -> usize {
        let (Self::Uniform(count) | Self::Zipf(count) | Self::Sequential(count)) = self;
        count
    }

    pub fn sample_indices(self, sample_count: usize) -> Vec<usize> {
        let mut rng = fastrand::Rng::with_seed(1);
        match self {
            Self::Uniform(key_count) => (0..sample_count).map(|_| rng.usize(..key_count)).collect(),
            Self::Sequential(start) => (start..start + sample_count).collect(),
            Self::Zipf(key_count) => {
                let add_weight = |sum: &mut f64, rank| {
                    *sum += 1.0 / rank as f64;
                    Some(*sum)
                };
                let cumulative_weights: Vec<f64> = (1..=key_count).scan(0.0, add_weight).collect();
                // The shuffle makes a key's rank independent of its insertion order.
                let mut indices_by_rank: Vec<usize> = (0..key_count).collect();
                rng.shuffle(&mut indices_by_rank);
                let sample_index = |_| {
                    let weight = rng.f64() * cumulative_weights[key_count - 1];
                    indices_by_rank[cumulative_weights.partition_point(|&sum| sum < weight)]
                };
                (0..sample_count).map(sample_index).collect()
            }
        }
    }
}
