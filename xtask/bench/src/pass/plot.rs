//! The paper's Figure 5: the cost of a token against the size of its batch.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use tearless_pass::DEFAULT_BATCH;

use super::{Issuing, paper};
use crate::samples::Samples;

const FONT: &str = "sans-serif";

pub(super) fn draw(path: &Path, batches: &[Issuing]) -> Result<()> {
    let curve = |step: fn(&Issuing) -> &Samples| -> Vec<_> {
        batches.iter().map(|batch| (batch.size as f64, step(batch).micros())).collect()
    };
    let curves = [
        ("Client: check the proof, unblind", curve(|b| &b.unblind), paper::UNBLIND, (213, 94, 0)),
        ("Service: sign, prove", curve(|b| &b.sign), paper::SIGN, (0, 114, 178)),
    ];
    let size = DEFAULT_BATCH as f64;
    let costs = curves.iter().flat_map(|curve| &curve.1).map(|&(_, cost)| cost);
    let top = 1.1 * costs.fold(paper::UNBLIND / size, f64::max);

    let canvas = SVGBackend::new(path, (720, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = (ChartBuilder::on(&canvas).margin(16))
        .caption("CPU time to issue a pass", (FONT, 22))
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..102.0, 0.0..top)?;
    let whole = |value: &f64| format!("{value:.0}");
    (chart.configure_mesh().max_light_lines(0).label_style((FONT, 15)))
        .x_desc("Tokens in the batch")
        .y_desc("µs per token")
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .draw()?;
    for (name, points, in_paper, (red, green, blue)) in curves {
        let line = RGBColor(red, green, blue).stroke_width(2);
        (chart.draw_series(LineSeries::new(points, line.filled()).point_size(3))?.label(name))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], line));
        (chart.draw_series([Cross::new((size, in_paper / size), 5, line)])?)
            .label("The same in the paper's Table II")
            .legend(move |(x, y)| Cross::new((x + 10, y), 5, line));
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperRight))
        .label_font((FONT, 15))
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}
