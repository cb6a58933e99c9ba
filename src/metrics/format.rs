//! Content negotiation between the two text formats of metrics.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpositionFormat {
    PrometheusText,
    OpenMetrics,
}

impl ExpositionFormat {
    /// Selects OpenMetrics if `Accept` lists it with a weight at least that of `text/plain`.
    pub fn negotiate<'a>(accept_lines: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut open_metrics_weight, mut text_weight) = (0.0_f32, 0.0_f32);
        let lines = accept_lines.filter_map(|line| str::from_utf8(line).ok());
        for media_range in lines.flat_map(|line| line.split(',')) {
            let media_range = media_range.to_ascii_lowercase();
            let mut parts = media_range.split(';').map(str::trim);
            let best_weight = match parts.next() {
                Some("application/openmetrics-text") => &mut open_metrics_weight,
                Some("text/plain" | "text/*" | "*/*") => &mut text_weight,
                _ => continue,
            };
            let weight = parts.find_map(|parameter| parameter.strip_prefix("q=")?.parse().ok());
            *best_weight = best_weight.max(weight.unwrap_or(1.0));
        }
        match open_metrics_weight > 0.0 && open_metrics_weight >= text_weight {
            true => Self::OpenMetrics,
            false => Self::PrometheusText,
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::PrometheusText => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }
}
