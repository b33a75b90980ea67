//! Draws a service's graphs. Each measure has its own line, name and scale, so none needs colour to
//! be told from another.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};

use super::history::{History, Measure};

/// The rows that the graphs need, at one for each measure and each title.
pub const LEAST_HEIGHT: u16 = 10;
/// With this many rows, there is a blank one above each title and below the last graph.
const ROOMY_HEIGHT: u16 = 24;
const NAME_WIDTH: u16 = 9;
const FIGURE_WIDTH: u16 = 5;
const GUTTER: u16 = 2;
/// A narrow graph puts several seconds in a column, so as to show at least this many.
const LEAST_SECONDS: usize = 60;
const BARS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];

/// A title, and the graphs under it.
type Group = (&'static str, &'static [(&'static str, Measure, Color)]);

const COLUMNS: [&[Group]; 2] = [
    &[
        (
            "Requests a second",
            &[
                ("arrived", Measure::Arrived, Color::Blue),
                ("launched", Measure::Launched, Color::Cyan),
                ("unmet", Measure::Unmet, Color::Yellow),
                ("dropped", Measure::Dropped, Color::Red),
                ("shed", Measure::Shed, Color::Red),
                ("refused", Measure::Refused, Color::Magenta),
            ],
        ),
        (
            "Traffic, bytes a second",
            &[("sent", Measure::Sent, Color::Cyan), ("received", Measure::Received, Color::Cyan)],
        ),
    ],
    &[
        (
            "Visitors and the queue",
            &[
                ("served/s", Measure::Served, Color::Green),
                ("waiting", Measure::Waiting, Color::Yellow),
                ("effort", Measure::Effort, Color::Magenta),
            ],
        ),
        (
            "Passes a second",
            &[
                ("redeemed", Measure::Redeemed, Color::Green),
                ("issued", Measure::Issued, Color::Cyan),
            ],
        ),
        (
            "Delay, ms",
            &[
                ("visit", Measure::VisitDelay, Color::Yellow),
                ("backend", Measure::BackendDelay, Color::Yellow),
            ],
        ),
    ],
];

/// Writes `text` on one row of `area`, from `column` on. All text reaches the screen through this.
/// The buffer leaves out control characters, so no text can hold an escape sequence.
pub fn put(buffer: &mut Buffer, area: Rect, (column, row): (u16, u16), text: &str, style: Style) {
    if column < area.width && row < area.height {
        let room = usize::from(area.width - column);
        buffer.set_stringn(area.x + column, area.y + row, text, room, style);
    }
}

/// Draws a line across the top of `area`, with a title at its left and a note at its right.
pub fn rule(buffer: &mut Buffer, area: Rect, title: &str, note: &str) {
    put(buffer, area, (0, 0), &"─".repeat(area.width.into()), Style::new().dim());
    let start = area.width.saturating_sub(note.chars().count() as u16);
    put(buffer, area, (start, 0), note, Style::new().dim());
    put(buffer, area, (0, 0), &format!("{title} "), Style::new().not_dim().bold());
}

/// What is left of `area` below its first `rows`.
pub fn below(area: Rect, rows: u16) -> Rect {
    let rows = rows.min(area.height);
    Rect { y: area.y + rows, height: area.height - rows, ..area }
}

/// A figure in at most five characters.
pub fn short(figure: Option<f32>) -> String {
    let Some(mut figure) = figure else { return "-".into() };
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while figure >= 999.5
        && let Some(next) = prefixes.next()
    {
        figure /= 1000.0;
        prefix = next;
    }
    let has_decimal = (0.05..9.95).contains(&figure) && (figure < 0.95 || !prefix.is_empty());
    format!("{figure:.*}{prefix}", usize::from(has_decimal))
}

/// How many columns a graph has on a screen of this width, and the seconds in each.
fn scale(width: u16) -> (usize, usize) {
    let half = width.saturating_sub(GUTTER) / 2;
    let columns = usize::from(half.saturating_sub(NAME_WIDTH + 2 * FIGURE_WIDTH + 1)).max(1);
    (columns, LEAST_SECONDS.div_ceil(columns))
}

/// The seconds that the graphs show on a screen of this width.
pub fn span(width: u16) -> usize {
    let (columns, step) = scale(width);
    columns * step
}

pub fn draw(buffer: &mut Buffer, area: Rect, history: &History) {
    let (count, step) = scale(area.width);
    let width = area.width.saturating_sub(GUTTER) / 2;
    let gap = u16::from(area.height >= ROOMY_HEIGHT);
    for (groups, x) in COLUMNS.into_iter().zip([area.x, area.right() - width]) {
        let mut rest = Rect { x, width, height: area.height - gap, ..area };
        let mut titles = groups.len() as u16;
        let mut graphs: u16 = groups.iter().map(|(_, graphs)| graphs.len() as u16).sum();
        for (title, group) in groups {
            rule(buffer, below(rest, gap), title, " peak");
            rest = below(rest, gap + 1);
            titles -= 1;
            for &(name, measure, color) in *group {
                // The first graphs of a column matter most, and get the rows that are left over.
                let height = rest.height.saturating_sub(titles * (gap + 1)).div_ceil(graphs).max(1);
                let place = Rect { height: height.min(rest.height), ..rest };
                let series = history.of(measure);
                let columns = series.map(|series| series.columns(count, step));
                let peak = series.and_then(|series| series.peak(count * step));
                let graph = Graph { name, color, latest: history.latest(measure), peak };
                graph.draw(buffer, place, &columns.unwrap_or_default());
                rest = below(rest, height);
                graphs -= 1;
            }
        }
    }
}

struct Graph {
    name: &'static str,
    color: Color,
    latest: Option<f32>,
    peak: Option<f32>,
}

impl Graph {
    /// `columns` has the latest first.
    fn draw(&self, buffer: &mut Buffer, area: Rect, columns: &[Option<f32>]) {
        let Some(bottom) = area.height.checked_sub(1) else { return };
        let peak = self.peak;
        let peak_column = area.width.saturating_sub(FIGURE_WIDTH);
        put(buffer, area, (0, bottom), self.name, Style::new());
        let latest = format!("{:>4}", short(self.latest));
        put(buffer, area, (NAME_WIDTH, bottom), &latest, Style::new().bold());
        put(
            buffer,
            area,
            (peak_column, bottom),
            &format!("{:>5}", short(peak)),
            Style::new().dim(),
        );

        // The tallest bar stops short of the graph above.
        let tallest = f32::from(area.height) * 8.0 - f32::from(area.height.min(2) * 2);
        let places = (NAME_WIDTH + FIGURE_WIDTH..peak_column).rev();
        for (column, figure) in places.zip(columns) {
            let Some((figure, peak)) = figure.zip(peak) else { continue };
            if figure <= 0.0 {
                put(buffer, area, (column, bottom), "_", Style::new().dim());
                continue;
            }
            let eighths = (figure / peak * tallest).ceil() as usize;
            for level in 0..area.height {
                let bar = BARS[eighths.saturating_sub(8 * usize::from(level)).min(8)];
                put(buffer, area, (column, bottom - level), bar, Style::new().fg(self.color));
            }
        }
    }
}
