//! Plots the metrics of load tests as time series in SVG.

use std::error::Error;
use std::ops::Range;
use std::path::Path;

use plotters::prelude::*;
use testbed::storm::LoadRecording;

const STEP_SECONDS: f64 = 0.5;

/// A color-blind-safe palette, indexed like the `recordings` of [`write_plot`].
const COLORS: [RGBColor; 4] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(130, 130, 130),
    RGBColor(0, 158, 115),
];

type MetricFn = fn(&LoadRecording, Range<f64>) -> f64;

/// A chart of one metric, with one series per load test.
pub struct PlotPanel {
    title: &'static str,
    metric: MetricFn,
    is_logarithmic: bool,
}

impl PlotPanel {
    pub fn with_linear_scale(title: &'static str, metric: MetricFn) -> Self {
        Self {
            title,
            metric,
            is_logarithmic: false,
        }
    }

    pub fn with_log_scale(title: &'static str, metric: MetricFn) -> Self {
        Self {
            title,
            metric,
            is_logarithmic: true,
        }
    }

    fn compute_points(&self, recording: &LoadRecording) -> Vec<(f64, f64)> {
        let compute_point = |step_index: u32| {
            let start_seconds = f64::from(step_index) * STEP_SECONDS;
            let value = (self.metric)(recording, start_seconds..start_seconds + STEP_SECONDS);
            let y_value = if self.is_logarithmic {
                value.max(1.0).log10()
            } else {
                value
            };
            (start_seconds + STEP_SECONDS / 2.0, y_value)
        };
        (0..(recording.duration_seconds / STEP_SECONDS) as u32)
            .map(compute_point)
            .filter(|(_, y_value)| y_value.is_finite())
            .collect()
    }

    fn format_label(&self, y_value: f64) -> String {
        format!(
            "{:.0}",
            if self.is_logarithmic {
                10f64.powf(y_value)
            } else {
                y_value
            }
        )
    }
}

pub fn write_plot(
    path: &Path,
    recordings: &[LoadRecording],
    panels: &[PlotPanel],
) -> Result<(), Box<dyn Error>> {
    let root_area = SVGBackend::new(path, (1020, 340)).into_drawing_area();
    root_area.fill(&WHITE)?;
    for (area, panel) in root_area.split_evenly((1, panels.len())).iter().zip(panels) {
        let all_series: Vec<_> = recordings
            .iter()
            .map(|recording| panel.compute_points(recording))
            .collect();
        let y_max = all_series
            .iter()
            .flatten()
            .map(|point| point.1)
            .fold(1.0, f64::max);
        let mut chart = ChartBuilder::on(area)
            .caption(panel.title, ("sans-serif", 19))
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(44)
            .build_cartesian_2d(
                recordings[0].load_interval(),
                0.0..y_max * (1.2 + 0.15 * recordings.len() as f64),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(("sans-serif", 15))
            .x_desc("seconds")
            .x_label_formatter(&|seconds| format!("{seconds:.0}"))
            .y_labels(7)
            .y_label_formatter(&|y_value| panel.format_label(*y_value))
            .draw()?;
        for ((recording, series), color) in recordings.iter().zip(all_series).zip(COLORS) {
            let stroke_style = color.stroke_width(2);
            chart
                .draw_series(LineSeries::new(series, stroke_style))?
                .label(recording.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke_style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .margin(4)
            .label_font(("sans-serif", 15))
            .draw()?;
    }
    root_area.present()?;
    println!("Plot: {}\n", path.display());
    Ok(())
}
