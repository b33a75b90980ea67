//! The paper's Tables 3 and 4 and its Figure 2: the sizes of each scheme, and the times of its three
//! operations.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::prelude::*;

use super::paper;
use super::schemes::{CLASSICAL, POST_QUANTUM, Scheme};
use crate::report::{Row, Samples};

const FONT: &str = "sans-serif";
const STEPS: [(&str, RGBColor); 3] = [
    ("Generate a key", RGBColor(230, 159, 0)),
    ("Encapsulate", RGBColor(86, 180, 233)),
    ("Decapsulate", RGBColor(0, 158, 115)),
];
/// The thickness of a bar, where schemes are one apart.
const BAR: f64 = 0.26;

pub(super) struct Costs {
    scheme: Scheme,
    /// The bytes of a public key, a private key and a ciphertext.
    sizes: [usize; 3],
    /// Generating a key, encapsulating and decapsulating.
    times: [Samples; 3],
}

impl Costs {
    fn micros(&self) -> [f64; 3] {
        self.times.each_ref().map(Samples::micros)
    }

    fn sample(&mut self) -> Result<()> {
        let [generate, encapsulate, decapsulate] = &mut self.times;
        // An untimed run warms the caches, or the first of the schemes that share code would pay.
        (self.scheme.generate)()?;
        let key = generate.time(1, self.scheme.generate)?;
        // RSA precomputes on a key's first use, which a relay would pay only once.
        key.decapsulate(&key.encapsulate()?.ciphertext)?;
        let sent = encapsulate.time(1, || key.encapsulate())?;
        let received = decapsulate.time(1, || key.decapsulate(&sent.ciphertext))?;
        ensure!(
            received == sent.secret,
            "{} gave its two sides different secrets",
            self.scheme.name
        );
        let [public, private] = key.lengths()?;
        self.sizes = [public, private, sent.ciphertext.len()];
        Ok(())
    }
}

pub(super) fn measure(rounds: usize) -> Result<Vec<Costs>> {
    let mut costs: Vec<_> = (CLASSICAL.into_iter().chain(POST_QUANTUM))
        .map(|scheme| Costs { scheme, sizes: [0; 3], times: Default::default() })
        .collect();
    for _ in 0..rounds {
        costs.iter_mut().try_for_each(Costs::sample)?;
    }
    Ok(costs)
}

pub(super) fn size_rows(costs: &[Costs]) -> Vec<Row> {
    let mut rows = Vec::new();
    for Costs { scheme: Scheme { name, .. }, sizes, .. } in costs {
        for (column, part) in ["public-key", "private-key", "ciphertext"].iter().enumerate() {
            let peer = paper::sizes(name).map(|sizes| sizes[column]);
            rows.push(Row::new(
                format!("table-3/{name}/{part}"),
                sizes[column] as f64,
                peer,
                "bytes",
            ));
        }
    }
    rows
}

pub(super) fn time_rows(costs: &[Costs]) -> Vec<Row> {
    let mut rows = Vec::new();
    for Costs { scheme: Scheme { name, .. }, times, .. } in costs {
        for (column, step) in ["generate", "encapsulate", "decapsulate"].iter().enumerate() {
            let peer = paper::times(name).map(|times| times[column]);
            rows.push(Row::new(
                format!("table-4/{name}/{step}"),
                times[column].micros(),
                peer,
                "µs",
            ));
        }
    }
    rows
}

pub(super) fn draw(path: &Path, costs: &[Costs]) -> Result<()> {
    let canvas = SVGBackend::new(path, (820, 540)).into_drawing_area();
    canvas.fill(&WHITE)?;
    // Scheme `n` is at height `-n`, so that they read downwards as in the tables.
    let mut chart = (ChartBuilder::on(&canvas).margin(16).margin_right(40))
        .caption("CPU time of key encapsulation", (FONT, 22))
        .x_label_area_size(44)
        .y_label_area_size(160)
        .build_cartesian_2d((1.0..1e6).log_scale(), 0.5 - costs.len() as f64..0.5)?;
    let name = |height: &f64| {
        costs.get(-height.round() as usize).map_or("", |costs| costs.scheme.name).to_owned()
    };
    (chart.configure_mesh().disable_y_mesh().max_light_lines(0).label_style((FONT, 15)))
        .x_desc("µs, on a logarithmic scale")
        .x_label_formatter(&|micros| format!("{micros:.0}"))
        .y_labels(costs.len())
        .y_label_formatter(&name)
        .draw()?;

    let mut marks = Vec::new();
    for (step, (label, colour)) in STEPS.into_iter().enumerate() {
        let mut bars = Vec::new();
        for (index, costs) in costs.iter().enumerate() {
            let middle = BAR * (1.0 - step as f64) - index as f64;
            let corners = [(1.0, middle + BAR / 2.0), (costs.micros()[step], middle - BAR / 2.0)];
            bars.push(Rectangle::new(corners, colour.filled()));
            let in_paper = paper::times(costs.scheme.name);
            marks.extend(in_paper.map(|times| Cross::new((times[step], middle), 4, BLACK)));
        }
        (chart.draw_series(bars)?.label(label))
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 20, y + 5)], colour.filled()));
    }
    (chart.draw_series(marks)?.label("The paper's Table 4"))
        .legend(|(x, y)| Cross::new((x + 10, y), 4, BLACK));
    (chart.configure_series_labels().position(SeriesLabelPosition::MiddleRight))
        .label_font((FONT, 15))
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}
