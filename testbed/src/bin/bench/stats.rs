//! Summary statistics.

pub fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median over paired rounds of `measured / baseline`.
pub fn compute_median_ratio(measured: &[f64], baseline: &[f64]) -> f64 {
    compute_median(
        measured
            .iter()
            .zip(baseline)
            .map(|(measured, baseline)| measured / baseline),
    )
}

/// `None` if `values` is empty.
pub fn compute_geometric_mean(values: &[f64]) -> Option<f64> {
    let logarithm_sum: f64 = values.iter().map(|value| value.ln()).sum();
    (!values.is_empty()).then(|| (logarithm_sum / values.len() as f64).exp())
}
