//! What a probe found, as one HTML file that has no script and loads nothing.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use tearless_timing::text;

use super::findings::{Findings, IN_VAIN, Status, Visit};
use super::target::Target;

/// A browser would then load nothing even if markup got in.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// Where the page goes. It is opened first, so that a bad path is not found out after a long probe.
pub(super) struct PageFile {
    file: File,
    path: PathBuf,
}

impl PageFile {
    /// Any page that is there stays until the new one is ready.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path);
        let complaint =
            || format!("cannot write {path:?}; give --html a file in a writable folder");
        Ok(Self { file: file.with_context(complaint)?, path: path.into() })
    }

    /// A probe that could not tell gets a page too, or an older verdict would stay in view.
    pub(super) fn write(mut self, target: Target, outcome: &Result<Findings>) -> Result<()> {
        let page = render(target, outcome, SystemTime::now());
        let mut write = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            self.file.write_all(page.as_bytes())
        };
        write().with_context(|| format!("cannot write {:?}; check the free space", self.path))
    }
}

fn render(target: Target, outcome: &Result<Findings>, now: SystemTime) -> String {
    let (status, verdict) = match outcome {
        Ok(findings) => (findings.status(), findings.verdict()),
        Err(error) => (Status::Unknown, format!("{error:#}")),
    };
    let word = status.word().to_uppercase();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (word) ": " (target.to_string()) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header class=(status.word()) {
                    h1 { b { (word) ":" } " " (verdict) }
                    p { code { (target.to_string()) } }
                    @if let Some(advice) = outcome.as_ref().ok().and_then(Findings::advice) {
                        p { (advice) }
                    }
                }
                @if let Ok(findings) = outcome {
                    (details(findings))
                }
                footer {
                    "Probed by Tearless " (env!("CARGO_PKG_VERSION")) " at "
                    (humantime::format_rfc3339_seconds(now).to_string()) "."
                    @if let Ok(findings) = outcome {
                        " Joining the network took " (seconds(findings.bootstrap)) " s before that."
                    }
                }
            }
        }
    };
    page.into_string()
}

fn details(findings: &Findings) -> Markup {
    let has_several = findings.visits.len() > 1;
    let offered = findings.offered();
    html! {
        @for (name, visit) in findings.telling_visits() {
            h2 { @if has_several { "The " (name) " visit " (visit.to_string()) } @else { "Steps" } }
            (waterfall(visit))
        }
        @if has_several {
            h2 { "All visits" }
            (statistics(findings))
        }
        @if !offered.is_empty() {
            h2 { "What the service offers" }
            dl { @for (name, value) in &offered { dt { (name) } dd { (value) } } }
        }
    }
}

/// A bar for each step, and under them a row for each reason for which tries failed, with their times.
fn waterfall(visit: &Visit) -> Markup {
    let spans = visit.spans();
    let end = spans.iter().map(|span| span.to).max().unwrap_or_default();
    let percent = |time: Duration| 100.0 * time.as_secs_f64() / end.as_secs_f64().max(1e-9);
    let mut setbacks = BTreeMap::<_, Vec<Duration>>::new();
    for (at, stage, reason) in &visit.setbacks {
        setbacks.entry((stage, reason)).or_default().push(*at);
    }
    html! {
        table {
            thead {
                tr {
                    th { "Seconds" }
                    th { "Start" }
                    th { "Took" }
                    th class="track" { div { span { "0" } span { (seconds(end)) } } }
                }
            }
            @for step in &spans {
                @let (left, width) = (percent(step.from), percent(step.length()));
                tr class=[(step.name == IN_VAIN).then_some("lost")] {
                    th { (step.name) }
                    td { (seconds(step.from)) }
                    td { (seconds(step.length())) }
                    td class="track" {
                        div { i style=(format!("left: {left:.2}%; width: {width:.2}%")) {} }
                    }
                }
            }
            @for ((stage, reason), times) in &setbacks {
                tr class="setback" {
                    th colspan="3" title={ "While " (stage.activity()) } {
                        (times.len()) " × " (reason)
                    }
                    td class="track" {
                        div { @for at in times { i style=(format!("left: {:.2}%", percent(*at))) {} } }
                    }
                }
            }
        }
    }
}

fn statistics(findings: &Findings) -> Markup {
    let series = findings.statistics();
    let cells = text::statistics(&series);
    html! {
        div class="wide" {
            table {
                thead { tr { @for heading in cells.iter().take(1).flatten() { th { (heading) } } } }
                @for row in cells.iter().skip(1) {
                    tr {
                        @for name in row.iter().take(1) { th { (name) } }
                        @for cell in row.iter().skip(1) { td { (cell) } }
                    }
                }
            }
        }
        ul { @for failure in text::failures(&series) { li { (failure) } } }
    }
}

fn seconds(time: Duration) -> String {
    text::seconds(time.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use tearless_onion::ConnectError;
    use tearless_onion::events::{NetworkError, Stage};

    use super::super::findings::tests::findings;
    use super::*;

    #[test]
    fn a_peers_words_stay_text() {
        let hostile = "\"><script src=//example.com></script>";
        let mut findings = findings(&[1, 0], 2);
        let failure = NetworkError::Link(hostile.into()).into();
        findings.visits[1].failure = Some(ConnectError { stage: Stage::Stream, failure });
        findings.visits[1].setbacks = vec![(Duration::ZERO, Stage::Answer, hostile.into())];
        let target = findings.target;
        for (outcome, times) in [(Ok(findings), 3), (Err(anyhow::anyhow!(hostile)), 1)] {
            let page = render(target, &outcome, SystemTime::UNIX_EPOCH);
            assert!(!page.contains("<script"), "{page}");
            assert_eq!(page.matches("&quot;&gt;&lt;script").count(), times, "{page}");
        }
    }

    #[test]
    fn an_older_page_stays_until_the_new_one_replaces_all_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("page.html");
        let old = "old ".repeat(10_000);
        std::fs::write(&path, &old).unwrap();
        let file = PageFile::open(&path).unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap(), old);
        let findings = findings(&[1], 2);
        file.write(findings.target, &Ok(findings)).unwrap();
        assert!(std::fs::read_to_string(&path).unwrap().ends_with("</html>"));
    }
}
