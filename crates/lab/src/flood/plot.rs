//! Draws service over time: each visit above, and the flood and the suggested effort below.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::outcome::Sample;
use super::{Class, Outcome};

const SIZE: (u32, u32) = (860, 620);
const FONT_FAMILY: &str = "sans-serif";
const FONT: (&str, u32) = (FONT_FAMILY, 14);
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 158, 115), RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(230, 159, 0)];
const GREY: RGBColor = RGBColor(150, 150, 150);
const PURPLE: RGBColor = RGBColor(204, 121, 167);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

impl Outcome {
    /// Draws the outcome as an SVG document.
    pub fn plot(&self, title: &str) -> Result<String> {
        let mut svg = String::new();
        {
            let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            root.fill(&WHITE)?;
            let (above, below) = root.titled(title, (FONT_FAMILY, 20))?.split_vertically(370);
            self.draw_visits(&above)?;
            self.draw_flood(&below)?;
            root.present()?;
        }
        Ok(svg)
    }

    fn draw_visits(&self, area: &Area<'_>) -> Result<()> {
        let limit = self.timeout.as_secs_f64() * 1e3;
        let mut chart = frame(area)
            .margin_right(70)
            .build_cartesian_2d(0.0..self.lasted.as_secs_f64(), (1.0..40.0 * limit).log_scale())?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).label_style(FONT).y_label_formatter(&|ms| format!("{ms:.0}"));
        mesh.y_desc("Milliseconds to the page (× not served)").draw()?;
        if let Some(stall) = &self.stall {
            let corners = [(stall.at, 1.0), (stall.at + stall.length, 40.0 * limit)];
            let shade = GREY.mix(0.2).filled();
            let area = Rectangle::new(corners.map(|(at, y)| (at.as_secs_f64(), y)), shade);
            let series = chart.draw_series([area])?.label("link stalled");
            series.legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 20, y + 5)], shade));
        }
        let after_stall = self.stall.iter().flat_map(|stall| &stall.visits);
        let all_visits = self.visits.iter().chain(after_stall);
        for (class, colour) in Class::ALL.into_iter().zip(COLOURS) {
            let visits = all_visits.clone().filter(|visit| visit.class == class);
            if visits.clone().next().is_none() {
                continue;
            }
            let lost = visits.clone().filter(|visit| visit.took.is_none());
            chart.draw_series(
                lost.map(|visit| Cross::new((visit.at.as_secs_f64(), limit), 4, colour)),
            )?;
            let served = visits.filter_map(|visit| {
                let place = (visit.at.as_secs_f64(), visit.took?.as_secs_f64() * 1e3);
                Some(Circle::new(place, 3, colour.filled()))
            });
            let series = chart.draw_series(served)?.label(class.name());
            series.legend(move |(x, y)| Circle::new((x + 10, y), 3, colour.filled()));
        }
        let calm =
            [0.0, self.lasted.as_secs_f64()].map(|x| (x, self.calm_median().as_secs_f64() * 1e3));
        let series = chart.draw_series(LineSeries::new(calm, GREY))?;
        series.label("calm median").legend(stroke(GREY));
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE.mix(0.8));
        Ok(legend.label_font(FONT).draw()?)
    }

    fn draw_flood(&self, area: &Area<'_>) -> Result<()> {
        let rates = |count: fn(&Sample) -> u64| {
            self.samples.windows(2).map(move |pair| {
                let rate = (count(&pair[1]) - count(&pair[0])) as f64;
                (pair[1].at.as_secs_f64(), rate / (pair[1].at - pair[0].at).as_secs_f64())
            })
        };
        let top = rates(|sample| sample.offered).fold(1.0, |top, (_, rate)| rate.max(top));
        let efforts = self.samples.iter().map(|it| (it.at.as_secs_f64(), f64::from(it.effort)));
        let top_effort = efforts.clone().fold(10.0, |top, (_, effort)| effort.max(top));
        let time = 0.0..self.lasted.as_secs_f64();
        let mut chart = frame(area)
            .right_y_label_area_size(60)
            .build_cartesian_2d(time.clone(), 0.0..1.2 * top)?
            .set_secondary_coord(time, 0.0..1.5 * top_effort);
        let whole = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).label_style(FONT).y_labels(5).y_label_formatter(&whole);
        mesh.x_desc("Seconds of flood").y_desc("Requests a second").draw()?;
        let mut right = chart.configure_secondary_axes();
        right.label_style(FONT).y_labels(5).y_label_formatter(&whole).y_desc("Effort").draw()?;

        let offered = LineSeries::new(rates(|sample| sample.offered), GREY);
        chart.draw_series(offered)?.label("offered").legend(stroke(GREY));
        let delivered = LineSeries::new(rates(|sample| sample.delivered), BLACK);
        chart.draw_series(delivered)?.label("passed on").legend(stroke(BLACK));
        let effort = LineSeries::new(efforts, PURPLE.stroke_width(2));
        chart.draw_secondary_series(effort)?.label("suggested effort").legend(stroke(PURPLE));
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::LowerRight).background_style(WHITE.mix(0.8));
        Ok(legend.label_font(FONT).draw()?)
    }
}

fn frame<'a, 'b>(area: &'a Area<'b>) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(10).x_label_area_size(40).y_label_area_size(80);
    builder
}

fn stroke(colour: RGBColor) -> impl Fn((i32, i32)) -> PathElement<(i32, i32)> {
    move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2))
}
