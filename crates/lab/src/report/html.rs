//! One page with no script, which fetches nothing: tables, waterfalls and histograms.

use tearless_timing::text::{self, Cells, seconds};

use super::{Report, Section, Series, Span, Statistic};

const STYLE: &str = include_str!("page.css");
const BINS: usize = 30;
/// The narrowest range of a histogram, in seconds: a millisecond for each bin.
const LEAST_RANGE: f64 = BINS as f64 / 1e3;

impl Report {
    /// The report as an HTML document.
    pub fn html(&self) -> String {
        let comparisons = self.comparison_cells();
        let comparisons = match comparisons.is_empty() {
            true => String::new(),
            false => {
                format!(
                    "<h2>Side by side</h2>\n<p>{}</p>\n{}",
                    self.note_on_failures(),
                    table(&comparisons)
                )
            }
        };
        format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>Onion service latency</title>\n<style>\n{STYLE}</style>\n\
             <h1>Onion service latency</h1>\n<p>{}</p>\n{comparisons}{}\
             <footer>Measured by <code>tearless lab latency</code>, after <cite>Tor Hidden Service \
             Performance Analysis</cite> by Dingledine, Loesing, Murdoch and Wilms. The statistics \
             keep outliers and leave out failures. In a histogram, the dashed line is the median.\
             </footer>\n</html>\n",
            escape(&self.conditions),
            self.sections.iter().map(section).collect::<String>(),
        )
    }
}

fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(text.to_owned(), |text, (plain, entity)| text.replace(*plain, entity))
}

fn section(section: &Section) -> String {
    let title = escape(&section.title);
    let note = escape(&section.note);
    let mut html = format!("<h2>{title}</h2>\n<p>{note}</p>\n");
    html += &table(&text::statistics(&section.series));
    html.extend(
        text::failures(&section.series)
            .map(|line| format!("<p class=\"failed\">{}</p>\n", escape(&line))),
    );
    if !section.waterfall.is_empty() {
        html += &waterfall(&section.waterfall);
    }
    html += "<div class=\"histograms\">\n";
    for series in &section.series {
        // Series that are compared share an axis.
        let peers = section.compare_by.map_or(std::slice::from_ref(series), |_| &section.series);
        html.extend(histogram(series, peers));
    }
    html + "</div>\n"
}

fn table(cells: &Cells) -> String {
    let row = |(index, row): (usize, &Vec<String>)| {
        let cell = |(column, text): (usize, &String)| {
            let tag = if index == 0 || column == 0 { "th" } else { "td" };
            format!("<{tag}>{}</{tag}>", escape(text))
        };
        format!("<tr>{}</tr>\n", row.iter().enumerate().map(cell).collect::<String>())
    };
    let rows: String = cells.iter().enumerate().map(row).collect();
    format!("<div class=\"wide\"><table>\n{rows}</table></div>\n")
}

fn waterfall(spans: &[Span]) -> String {
    let end = spans.iter().map(|span| span.to).max().unwrap_or_default().as_secs_f64();
    let row = |span: &Span| {
        let from = span.from.as_secs_f64();
        let length = span.length().as_secs_f64();
        let left = 100.0 * from / end.max(1e-9);
        let width = 100.0 * length / end.max(1e-9);
        format!(
            "<span>{}</span><span>{}</span>\
             <div><i style=\"left:{left:.2}%;width:{width:.2}%\" title=\"from {} s\"></i></div>\n",
            escape(span.name),
            seconds(length),
            seconds(from),
        )
    };
    format!(
        "<h3>The median sample</h3>\n<div class=\"waterfall\">\n{}\
         <span></span><span></span>{}</div>\n",
        spans.iter().map(row).collect::<String>(),
        axis(0.0, end),
    )
}

fn axis(low: f64, high: f64) -> String {
    let marks = [low, (low + high) / 2.0, high].map(|at| format!("<span>{} s</span>", seconds(at)));
    format!("<p class=\"axis\">{}</p>\n", marks.concat())
}

/// Draws `series` on an axis that spans all the samples of `peers`.
fn histogram(series: &Series, peers: &[Series]) -> Option<String> {
    let median = series.summary()?.get(Statistic::Median);
    let all: Vec<f64> = peers.iter().flat_map(Series::seconds).collect();
    let low = all.iter().copied().reduce(f64::min)?;
    let range = (all.iter().copied().reduce(f64::max)? - low).max(LEAST_RANGE);
    let mut counts = [0_u32; BINS];
    for value in series.seconds() {
        counts[(((value - low) / range * BINS as f64) as usize).min(BINS - 1)] += 1;
    }
    let tallest = counts.into_iter().max()?;
    let bar = |(bin, count): (usize, u32)| {
        let [from, to] =
            [bin, bin + 1].map(|edge| seconds(low + range * edge as f64 / BINS as f64));
        // A lone outlier among a thousand must still show.
        let height = (100.0 * f64::from(count) / f64::from(tallest)).max(3.0);
        match count {
            0 => "<i></i>".to_owned(),
            _ => format!(
                "<i style=\"height:{height:.1}%\" title=\"{count} from {from} to {to} s\"></i>"
            ),
        }
    };
    Some(format!(
        "<figure><figcaption>{} <small>tallest bar: {tallest}</small></figcaption>\n\
         <div class=\"bars\">{}<b style=\"left:{:.2}%\"></b></div>\n{}</figure>\n",
        escape(&series.name),
        counts.into_iter().enumerate().map(bar).collect::<String>(),
        100.0 * (median - low) / range,
        axis(low, low + range),
    ))
}
