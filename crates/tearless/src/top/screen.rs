//! What `tearless top` knows and what its user has chosen, and how that is laid out.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Instant;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use tearless_daemon::status::{Report, ServiceReport, State};

use super::graphs::{self, below, put};
use super::history::History;
use super::tables;
use crate::status::text;

/// Where the values begin, beside their labels.
const INDENT: u16 = 10;
/// The most services that are listed at once, which leaves a tall screen to the graphs.
const MOST_SERVICES: usize = 10;

pub struct Screen {
    report: Report,
    /// When the histories last grew.
    updated: Instant,
    /// Why the report is out of date, if it is.
    absence: Option<String>,
    /// One for each service of the report, by its address.
    histories: HashMap<String, History>,
    /// The address of the service that the user has chosen. Without one, the worst off is shown.
    chosen: Option<String>,
    member_page: usize,
}

impl Screen {
    pub fn new(report: Report, now: Instant) -> Self {
        let addresses = report.services.iter().map(|service| service.address.clone());
        let histories = addresses.map(|address| (address, History::default())).collect();
        Self { report, updated: now, absence: None, histories, chosen: None, member_page: 0 }
    }

    pub fn take(&mut self, report: Report, now: Instant) {
        let elapsed = now - std::mem::replace(&mut self.updated, now);
        let is_continued = self.absence.take().is_none();
        let earlier = std::mem::replace(&mut self.report, report);
        let earlier: HashMap<_, _> = earlier.services.iter().map(|it| (&it.address, it)).collect();
        let mut known = std::mem::take(&mut self.histories);
        for service in &self.report.services {
            let mut history = known.remove(&service.address).unwrap_or_default();
            match earlier.get(&service.address).filter(|_| is_continued) {
                Some(earlier) => history.add(earlier, service, elapsed),
                None => history.skip(elapsed.as_secs()),
            }
            self.histories.insert(service.address.clone(), history);
        }
    }

    pub fn note_absence(&mut self, cause: String, now: Instant) {
        let elapsed = now - std::mem::replace(&mut self.updated, now);
        self.histories.values_mut().for_each(|history| history.skip(elapsed.as_secs().max(1)));
        self.absence = Some(cause);
    }

    pub fn move_choice(&mut self, steps: isize) {
        let (services, chosen) = self.services();
        let index = chosen.saturating_add_signed(steps).min(services.len().saturating_sub(1));
        self.chosen = services.get(index).map(|(service, _)| service.address.clone());
    }

    pub fn show_more_members(&mut self) {
        self.member_page += 1;
    }

    /// The services, the worst off first, and the place of the chosen one.
    fn services(&self) -> (Vec<(&ServiceReport, &History)>, usize) {
        let services = self.report.services.iter();
        let mut all: Vec<_> =
            services.filter_map(|it| Some((it, self.histories.get(&it.address)?))).collect();
        all.sort_by_key(|(service, _)| (Reverse(service.state), service.limit.is_none()));
        let chosen = all.iter().position(|(it, _)| Some(&it.address) == self.chosen.as_ref());
        (all, chosen.unwrap_or(0))
    }

    pub fn draw(&self, buffer: &mut Buffer) {
        let whole = buffer.area;
        let (services, chosen) = self.services();
        self.draw_footer(buffer, whole, services.len());
        let mut area = Rect { height: whole.height.saturating_sub(1), ..whole };
        let Some(&(service, history)) = services.get(chosen) else {
            return self.draw_without_services(buffer, area);
        };

        let details = self.details(service, area.width);
        let spare = area.height.saturating_sub(1 + details.len() as u16 + graphs::LEAST_HEIGHT);
        let members =
            service.cluster.as_ref().map_or(0, |cluster| cluster.members.len() as u16 + 2);
        // The tables tell of the present, of which an old report knows nothing.
        let is_current = self.absence.is_none();
        if services.len() > 1 && is_current {
            let wanted = services.len().min(MOST_SERVICES) as u16 + 1;
            let height = wanted.min(spare - members.min(spare / 2)).max(2).min(area.height);
            tables::draw_services(buffer, Rect { height, ..area }, &services, chosen);
            area = below(area, height);
        }
        let (word, state) = match self.absence {
            Some(_) => ("NO DAEMON".into(), State::Down),
            None => (service.state.to_string().to_uppercase(), service.state),
        };
        let badge = Style::new().fg(tables::color(state)).reversed().bold();
        put(buffer, area, (0, 0), &format!("{word:^9}"), badge);
        put(buffer, area, (INDENT, 0), &service.address, Style::new().bold());
        area = draw_lines(buffer, below(area, 1), &details);
        if let Some(cluster) = service.cluster.as_ref().filter(|_| is_current) {
            let spare = area.height.saturating_sub(graphs::LEAST_HEIGHT);
            let height = members.min(spare.max(3)).min(area.height);
            tables::draw_members(
                buffer,
                Rect { height, ..area },
                cluster,
                history,
                self.member_page,
            );
            area = below(area, height);
        }
        graphs::draw(buffer, area, history);
    }

    fn draw_footer(&self, buffer: &mut Buffer, area: Rect, services: usize) {
        let row = area.height.saturating_sub(1);
        put(buffer, area, (0, row), &text::daemon_line(&self.report), Style::new().dim());
        let choose = if services > 1 { "  ↑↓ service" } else { "" };
        let keys = format!("  last {} s{choose}  q quit", graphs::span(area.width));
        let start = area.width.saturating_sub(keys.chars().count() as u16);
        put(buffer, area, (start, row), &keys, Style::new().not_dim());
    }

    fn draw_without_services(&self, buffer: &mut Buffer, area: Rect) {
        let mut lines = self.daemon_lines(area.width);
        if self.absence.is_none() {
            let mut add = |label, text: &str| {
                lines.extend(paragraph(label, text, Style::new(), area.width, 1));
            };
            let [(_, connections), (_, passes)] = text::visit_rows(&self.report.visitor.counts);
            add("Services", "It hosts no onion service.");
            add("Visits", &connections);
            add("Passes", &passes);
        }
        draw_lines(buffer, area, &lines);
    }

    /// What is wrong with the daemon as a whole.
    fn daemon_lines(&self, width: u16) -> Vec<Line> {
        let alarm = Style::new().fg(Color::Red).bold();
        match (&self.absence, text::refused_reload(&self.report)) {
            (Some(cause), _) => paragraph("Waiting", cause, alarm, width, 4),
            (None, Some(text)) => paragraph("Reload", &text, alarm, width, 2),
            (None, None) => Vec::new(),
        }
    }

    /// The lines under a service's name. An old report has no advice for the present.
    fn details(&self, service: &ServiceReport, width: u16) -> Vec<Line> {
        let mut lines = self.daemon_lines(width);
        if self.absence.is_some() {
            return lines;
        }
        let mut add = |label, text: &str, style, most| {
            lines.extend(paragraph(label, text, style, width, most));
        };
        let problems: Vec<_> = service.problems.iter().map(|it| it.text.as_str()).collect();
        let why = match service.directories.first() {
            Some(held) if problems.is_empty() => format!(
                "{} introduction points are up; {held} directories list them",
                service.introduction_points
            ),
            _ => problems.join("; "),
        };
        add("Why", &why, Style::new(), 2);
        match &service.limit {
            Some(limit) => {
                let text = format!("{}: {}", limit.kind.to_uppercase(), limit.reason);
                add("Limit", &text, Style::new().fg(Color::Yellow).bold(), 2);
                add("To do", &limit.remedy, Style::new().bold(), 2);
            }
            None => add("Limit", "none measured", Style::new(), 1),
        }
        let passes = service.passes.map_or("off".into(), |passes| {
            let cap = format!("{} of {} this hour", passes.issued_this_hour, passes.hourly_cap);
            format!("{}; {cap}; key {}", text::pass_terms(&passes), text::key_age(&passes))
        });
        add("Passes", &passes, Style::new(), 2);
        lines
    }
}

struct Line {
    /// Only the first line of a paragraph has one.
    label: &'static str,
    text: String,
    style: Style,
}

/// Breaks `text` between words into at most `most` lines, for a screen of this `width`.
fn paragraph(label: &'static str, text: &str, style: Style, width: u16, most: usize) -> Vec<Line> {
    let room = usize::from(width.saturating_sub(INDENT));
    let mut lines: Vec<Line> = Vec::new();
    for word in text.split_whitespace() {
        let count = lines.len();
        match lines.last_mut() {
            Some(line) if line.text.chars().count() + 1 + word.chars().count() <= room => {
                line.text += &format!(" {word}");
            }
            Some(line) if count == most => {
                line.text = line.text.chars().take(room.saturating_sub(1)).chain(['…']).collect();
                break;
            }
            Some(_) => lines.push(Line { label: "", text: word.into(), style }),
            None => lines.push(Line { label, text: word.into(), style }),
        }
    }
    lines
}

/// Returns the area that is left.
fn draw_lines(buffer: &mut Buffer, area: Rect, lines: &[Line]) -> Rect {
    for (row, line) in (0..area.height).zip(lines) {
        put(buffer, area, (0, row), line.label, Style::new().dim());
        put(buffer, area, (INDENT, row), &line.text, line.style);
    }
    below(area, lines.len() as u16)
}
