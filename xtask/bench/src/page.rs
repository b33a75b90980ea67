//! Writes `docs/benchmarks.md`, its plots and the README's figures from the saved results.
//!
//! Whatever has no result is left out and named, so a partial run gives a true page.

mod cluster;
mod costs;
mod lab;
mod markdown;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::report::Report;
use crate::results::{Provenance, Results};
use crate::sections::{FLOODS, LATENCY_COMMAND, PLOTTED_FLOOD, SERVICES};
use crate::sections::{SHORTCUTS_COMMAND, Section};
use costs::{LAYOUTS, find, share};
use lab::Comparisons;
use markdown::Markdown;

const README_MARKER: &str =
    "<!-- `cargo xtask bench all` writes from here to the next heading. -->";
/// The roles in which CGO takes one cell a call, as Arti's does.
const CGO_ROLES: [&str; 7] = [
    "forward",
    "backward",
    "originate",
    "receive",
    "relay-originate",
    "relay-receive",
    "client-pass",
];
/// Most servers have one of these, so the README gives their figures too.
const SLOWER_CGO_PATHS: [(&str, &str); 2] = [("vaes-avx2/", "256-bit VAES"), ("aes-ni/", "AES-NI")];

/// Writes into the source tree at `root`. If a result cannot be shown, no file is changed.
pub fn write(results: &Results, root: &Path) -> Result<()> {
    let provenance = results.provenance().context("there are no saved results")?;
    let page = benchmarks_page(results, provenance)?;
    let readme_path = root.join("README.md");
    let readme = fs::read_to_string(&readme_path)?;
    let readme = with_headlines(&readme, &headlines(results, provenance)?)?;

    let plots = root.join("docs/benchmarks");
    if plots.exists() {
        fs::remove_dir_all(&plots)?;
    }
    fs::create_dir_all(&plots)?;
    let plotted = LAYOUTS.iter().filter(|layout| layout.plot.is_some()).map(|it| it.section);
    for section in plotted.chain([PLOTTED_FLOOD]).filter(|section| results.has(section)) {
        fs::copy(results.path(section, "svg"), plots.join(format!("{section}.svg")))?;
    }
    fs::write(root.join("docs/benchmarks.md"), format!("{}\n", page.0.trim_end()))?;
    Ok(fs::write(readme_path, readme)?)
}

fn benchmarks_page(results: &Results, provenance: &Provenance) -> Result<Markdown> {
    let mut page = Markdown::default();
    introduction(&mut page, results, provenance);
    let mut flood_sections =
        FLOODS.iter().flat_map(|flood| SERVICES.map(|(service, _)| flood.section_name(service)));
    if flood_sections.any(|section| results.has(&section)) {
        page.line("## Who gets in during a flood");
        lab::floods(&mut page, results)?;
    }
    if results.has(PLOTTED_FLOOD) {
        let description = "Each visit's delay, the flood and the suggested effort over time";
        page.line(&format!("![{description}](benchmarks/{PLOTTED_FLOOD}.svg)"));
    }
    if let Some(latency) = results.get::<Comparisons>("latency")? {
        page.line("## Latency beside tor");
        page.line(&format!("    tearless {LATENCY_COMMAND}"));
        let method = "Tearless at both ends and stock tor at both ends take turns, with their \
            default settings. The relays are idle and no packet is lost, so the public network's \
            queues are not in these times.";
        latency.show(&mut page, method, ["Tearless", "tor"]);
    }
    if let Some(gains) = results.get::<Comparisons>("shortcuts")? {
        page.line("## What each shortcut gains");
        page.line(&format!("    tearless {SHORTCUTS_COMMAND}"));
        let method = "Each row switches [one shortcut](development/lab.md#latency) off. Some of \
            them then wait for a timer, so the gain is that timer's length and no comparison with \
            tor. Means under stalls are noisy, since a few slow samples decide them.";
        gains.show(&mut page, method, ["With", "Without"]);
    }
    if let Some(faults) = results.get::<cluster::Faults>("cluster")? {
        faults.show(&mut page);
    }
    for layout in LAYOUTS {
        let section = layout.section;
        let Some(report) = results.get::<Report>(section)? else { continue };
        page.line(&format!("## {}", layout.heading));
        page.line(&format!("    cargo xtask bench {section}"));
        layout.show(&mut page, &report).with_context(|| format!("cannot show {section}"))?;
        if let Ok(answered) = find(&report, "answered")
            && answered.peer < Some(answered.ours)
        {
            page.paragraph(
                "Fewer of tor's services answered in time, so its figures are those of a daemon that \
                 had not got them all up, and the shares say little.",
            );
        }
        if let Some(description) = layout.plot {
            page.line(&format!("![{description}](benchmarks/{section}.svg)"));
        }
    }
    Ok(page)
}

fn introduction(page: &mut Markdown, results: &Results, provenance: &Provenance) {
    let Provenance { cpu, cores, kernel, compiler, tor, profile, commit, .. } = provenance;
    page.line("# Benchmarks");
    page.paragraph(
        "`cargo xtask bench all` writes this page from one build on one machine, so do not edit it. \
         Every network here is a private one on loopback, and each benchmark was run once. A share \
         is Tearless's cost divided by the other's, so lower is better. The benchmarks of the \
         directory and of the shortcuts run beside that of latency, at the lowest priority. The \
         others run alone.",
    );
    let setup = [
        vec!["Processor".into(), format!("{cores} cores of {cpu}")],
        vec!["Tearless".into(), format!("A {profile} build of commit {commit}")],
        vec!["Other software".into(), format!("{tor}, {compiler}, {kernel}")],
    ];
    page.table(&["Setup", ""], 2, &setup);
    let missing = Section::all().into_iter().filter(|section| !results.has(&section.name));
    let missing: Vec<_> = missing.map(|section| format!("`{}`", section.name)).collect();
    if !missing.is_empty() {
        page.paragraph(&format!("This run has no result for {}.", missing.join(", ")));
    }
}

fn headlines(results: &Results, provenance: &Provenance) -> Result<Markdown> {
    let Provenance { cpu, cores, tor, .. } = provenance;
    let mut readme = Markdown::default();
    readme.paragraph(&format!(
        "The [benchmarks](docs/benchmarks.md) ran on {cores} cores of {cpu}, beside {tor}, on \
         private networks with the public network's parameters."
    ));
    lab::flood_headlines(&mut readme, results)?;
    if let Some(latency) = results.get::<Comparisons>("latency")? {
        latency.show_headlines(&mut readme);
    }
    let mut sentences = Vec::new();
    if let Some(report) = results.get::<Report>("service")? {
        let share = share(find(&report, "connection")?)?;
        sentences.push(format!("A connection costs a service {share:.2} of tor's CPU time."));
    }
    if let Some(report) = results.get::<Report>("relay")? {
        let share = share(find(&report, "cell")?)?;
        sentences.push(format!("A cell costs a relay {share:.2} of tor's CPU time."));
    }
    if let Some(report) = results.get::<Report>("cgo")? {
        let speed = cgo_speed(&report, "")?;
        sentences.push(format!("The cell cipher, CGO, runs at {speed} times the speed of Arti's."));
        for (prefix, instructions) in SLOWER_CGO_PATHS {
            if report.rows.iter().any(|row| row.name.starts_with(prefix)) {
                let speed = cgo_speed(&report, prefix)?;
                sentences.push(format!("With only {instructions} that is {speed}."));
            }
        }
    }
    if let Some(report) = results.get::<Report>("equix")? {
        let speed = 1.0 / share(find(&report, "verify")?)?;
        sentences.push(format!("Proofs of work are checked at {speed:.1} times Arti's speed."));
    }
    if !sentences.is_empty() {
        readme.paragraph(&sentences.join(" "));
    }
    Ok(readme)
}

/// The least and the most times Arti's speed, over the roles on the path whose rows have `prefix`.
fn cgo_speed(report: &Report, prefix: &str) -> Result<String> {
    let mut speeds = Vec::new();
    for role in CGO_ROLES {
        speeds.push(1.0 / share(find(report, &format!("{prefix}{role}"))?)?);
    }
    let least = speeds.iter().copied().fold(f64::INFINITY, f64::min);
    let most = speeds.iter().copied().fold(0.0, f64::max);
    Ok(format!("{least:.1} to {most:.1}"))
}

fn with_headlines(readme: &str, headlines: &Markdown) -> Result<String> {
    let (before, rest) = readme.split_once(README_MARKER).context("the README has no marker")?;
    let (_, after) = rest.split_once("\n## ").context("no heading follows the README's marker")?;
    Ok(format!("{before}{README_MARKER}\n\n{}## {after}", headlines.0))
}
