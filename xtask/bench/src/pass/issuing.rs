//! What issuing passes costs both ends, and the paper's Figure 5: that cost by the size of the batch.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use plotters::prelude::*;
use tearless_pass::{Batch, DEFAULT_BATCH, KeyRing, Pass, Policy, Reassembly, Reply, ServiceId};

use crate::report::Samples;

const SERVICE: ServiceId = ServiceId([1; 32]);
const FONT: &str = "sans-serif";

/// The paper's means, in microseconds on an AMD Ryzen 3 1200, for batches of 30.
pub(super) mod paper {
    pub const RENDEZVOUS: f64 = 6416.0;
    pub const VALIDATE: f64 = 134.0;
    pub const BLIND: f64 = 3123.0;
    pub const UNBLIND: f64 = 4156.0;
    pub const PRESENT: f64 = 8.0;
    pub const SIGN: f64 = 3482.0;
    pub const VERIFY: f64 = 114.0;
}

/// A service's pass keys, at a fixed time.
pub(super) struct Service {
    pub(super) ring: KeyRing,
    pub(super) now: SystemTime,
}

impl Service {
    pub(super) fn new() -> Self {
        let mut ring = KeyRing::new(SERVICE, Policy::default());
        let now = SystemTime::now();
        ring.maintain(now, &mut rand::rng());
        Self { ring, now }
    }
}

/// The cost per token of each step of issuance, with its encoding and parsing.
#[derive(Default)]
pub(super) struct Issuing {
    pub(super) size: usize,
    pub(super) blind: Samples,
    pub(super) sign: Samples,
    pub(super) unblind: Samples,
}

impl Issuing {
    pub(super) fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    pub(super) fn sample(&mut self, Service { ring, now }: &Service) -> Result<Vec<Pass>> {
        let keys = ring.published(*now);
        let rng = &mut rand::rng();
        let (batch, bodies) = self.blind.time(self.size, || {
            let batch = Batch::new(SERVICE, &keys, self.size, *now, rng)?;
            let bodies = batch.request().encode();
            anyhow::Ok((batch, bodies))
        })?;
        let mut reassembly = Reassembly::default();
        let bodies = self.sign.time(self.size, || {
            let request = bodies.iter().find_map(|body| reassembly.request(body).ok()?);
            let evaluations = ring.issue(&request.context("no request")?, *now, rng)?;
            anyhow::Ok(Reply::Issued(evaluations).encode())
        })?;
        self.unblind.time(self.size, || {
            match bodies.iter().find_map(|body| reassembly.reply(body).ok()?) {
                Some(Reply::Issued(evaluations)) => Ok(batch.finish(&evaluations)?.passes),
                other => anyhow::bail!("the reply was {other:?}"),
            }
        })
    }
}

struct Curve {
    name: &'static str,
    /// The size of a batch, and the microseconds for each token.
    points: Vec<(f64, f64)>,
    /// The paper's microseconds for a batch of the default size.
    in_paper: f64,
    colour: RGBColor,
}

pub(super) fn draw(path: &Path, batches: &[Issuing]) -> Result<()> {
    let curve = |step: fn(&Issuing) -> &Samples| -> Vec<_> {
        batches.iter().map(|batch| (batch.size as f64, step(batch).micros())).collect()
    };
    let curves = [
        Curve {
            name: "Client: check the proof, unblind",
            points: curve(|batch| &batch.unblind),
            in_paper: paper::UNBLIND,
            colour: RGBColor(213, 94, 0),
        },
        Curve {
            name: "Service: sign, prove",
            points: curve(|batch| &batch.sign),
            in_paper: paper::SIGN,
            colour: RGBColor(0, 114, 178),
        },
    ];
    let size = DEFAULT_BATCH as f64;
    let costs = curves.iter().flat_map(|curve| &curve.points).map(|&(_, cost)| cost);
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
    for Curve { name, points, in_paper, colour } in curves {
        let line = colour.stroke_width(2);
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
