//! `cargo xtask bench all`: runs every benchmark, and writes the page after each.
//!
//! Each section is a process of its own, so one that fails or hangs costs only its own figures.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::page;
use crate::results::{Provenance, Results, workspace_root};
use crate::sections::{Program, Section, Sharing};

/// A section is given up once it has taken twice its usual time and this.
const GRACE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What to run.
#[derive(clap::Args)]
pub struct Options {
    /// Run these sections, even if they have a result [default: all that have none]
    #[arg(value_name = "SECTION")]
    sections: Vec<String>,
    /// Discard the saved results first
    #[arg(long)]
    fresh: bool,
    /// Start no section that would usually end later than this
    #[arg(long, value_name = "MINUTES")]
    within: Option<u16>,
    /// Run nothing, and only write the page from the saved results
    #[arg(long, conflicts_with_all = ["sections", "fresh", "within"])]
    render: bool,
}

/// Runs the sections with the executable that `tearless` finds.
pub fn run(options: &Options, tearless: impl FnOnce() -> Result<PathBuf>) -> Result<()> {
    let bench = env::current_exe()?;
    let target = bench.ancestors().nth(2).context("cannot find the target directory")?;
    let directory = target.join("benchmarks");
    if options.render {
        return page::write(&Results::load(&directory)?, workspace_root());
    }
    let mut sections = select(&options.sections)?;
    let tearless = tearless()?;
    let provenance = Provenance::current(&tearless)?;
    if options.fresh && directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    let results = Results::load(&directory)?;
    results.ensure_all_from(&provenance)?;
    if options.sections.is_empty() {
        sections.retain(|section| !results.has(&section.name));
    }
    let allowed_time = options.within.map(|minutes| Duration::from_secs(60) * minutes.into());
    let run = Run {
        bench,
        tearless,
        provenance,
        results: Mutex::new(results),
        root: workspace_root().into(),
        deadline: allowed_time.map(|time| Instant::now() + time),
    };
    let unfinished = run.measure_all(&sections);
    page::write(&run.results(), &run.root)?;
    let names = unfinished.join(" ");
    ensure!(unfinished.is_empty(), "some sections are left; run `cargo xtask bench all {names}`");
    Ok(())
}

/// The sections with these names, or all if there are no names.
fn select(names: &[String]) -> Result<Vec<Section>> {
    let mut sections = Section::all();
    let known: Vec<_> = sections.iter().map(|section| section.name.clone()).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(name)) {
        bail!("there is no section {unknown}. The sections are: {}", known.join(" "));
    }
    sections.retain(|section| names.is_empty() || names.contains(&section.name));
    Ok(sections)
}

struct Run {
    bench: PathBuf,
    tearless: PathBuf,
    provenance: Provenance,
    results: Mutex<Results>,
    /// The directory of the README.
    root: PathBuf,
    deadline: Option<Instant>,
}

impl Run {
    fn results(&self) -> MutexGuard<'_, Results> {
        self.results.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the names of the sections that failed, or for which there was no time.
    fn measure_all(&self, sections: &[Section]) -> Vec<String> {
        let name_if_unfinished = |section: &Section| {
            let error = self.measure(section).err()?;
            eprintln!("{}: {error:#}", section.name);
            Some(section.name.clone())
        };
        let (alone, together): (Vec<_>, Vec<_>) =
            sections.iter().partition(|section| section.sharing == Sharing::Alone);
        let mut unfinished: Vec<_> = thread::scope(|scope| {
            let start = |section| scope.spawn(move || name_if_unfinished(section));
            let threads: Vec<_> = together.into_iter().map(start).collect();
            threads.into_iter().filter_map(|it| it.join().expect("it does not panic")).collect()
        });
        unfinished.extend(alone.into_iter().filter_map(name_if_unfinished));
        unfinished
    }

    fn measure(&self, section: &Section) -> Result<()> {
        let name = &section.name;
        let began = Instant::now();
        let has_time = self.deadline.is_none_or(|deadline| began + section.usual_time <= deadline);
        ensure!(has_time, "there is no time left for it");
        eprintln!("{name}: started, and usually takes {:?}", section.usual_time);

        // The plot of an earlier result stays until this one has succeeded.
        let new_plot = self.results().path(name, "new.svg");
        let output_file = self.results().path(name, "out");
        let log = self.results().path(name, "log");
        let mut command = self.command(section, &new_plot);
        command.stdout(File::create(&output_file)?).stderr(File::create(&log)?);
        let ended = run_within(&mut command, 2 * section.usual_time + GRACE);
        ended.with_context(|| format!("failed; see {}", log.display()))?;
        let output: Value = serde_json::from_slice(&fs::read(&output_file)?)?;

        let mut results = self.results();
        results.save(name, &self.provenance, output)?;
        if section.plot_flag.is_some() {
            fs::rename(new_plot, results.path(name, "svg"))?;
        }
        eprintln!("{name}: saved after {}s", began.elapsed().as_secs());
        // A run that is interrupted then leaves a page with all that it has measured.
        if let Err(error) = page::write(&results, &self.root) {
            eprintln!("cannot write the page: {error:#}");
        }
        Ok(())
    }

    fn command(&self, section: &Section, plot: &Path) -> Command {
        let niceness = if section.sharing == Sharing::Background { "19" } else { "0" };
        let program = match section.program {
            Program::Bench => &self.bench,
            Program::Tearless => &self.tearless,
        };
        let mut command = Command::new("nice");
        command.args(["-n", niceness]).arg(program);
        command.args(section.arguments.split(' ')).arg("--json").stdin(Stdio::null());
        if let Some(flag) = section.plot_flag {
            command.arg(flag).arg(plot);
        }
        command
    }
}

/// Kills the command if it takes too long. The lab's watchdogs then end all that it has started.
fn run_within(command: &mut Command, timeout: Duration) -> Result<()> {
    let began = Instant::now();
    let mut child = command.spawn()?;
    while began.elapsed() < timeout {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "it ended with {status}");
            return Ok(());
        }
        thread::sleep(POLL_INTERVAL);
    }
    child.kill()?;
    child.wait()?;
    bail!("it had not ended after {timeout:?}")
}

#[cfg(test)]
mod tests {
    use tearless_lab::Scratch;

    use super::*;

    /// A run in which a shell script stands in for each section's command.
    fn run_in(scratch: &Scratch) -> Run {
        Run {
            bench: "sh".into(),
            tearless: "sh".into(),
            provenance: Provenance::default(),
            results: Mutex::new(Results::load(&scratch.path().join("results")).unwrap()),
            root: scratch.path().into(),
            deadline: None,
        }
    }

    fn section(scratch: &Scratch, name: &str, script: &str) -> Section {
        let path = scratch.path().join(name);
        fs::write(&path, script).unwrap();
        let arguments = path.display().to_string();
        Section { name: name.into(), arguments, ..select(&["cgo".into()]).unwrap().remove(0) }
    }

    #[test]
    fn a_failed_section_keeps_its_earlier_result_and_the_run_goes_on() {
        let scratch = Scratch::new().unwrap();
        let run = run_in(&scratch);
        assert!(run.measure_all(&[section(&scratch, "first", "echo 1")]).is_empty());
        let sections = [
            section(&scratch, "first", "echo 2; exit 1"),
            section(&scratch, "second", "echo no JSON"),
            section(&scratch, "third", "echo 3"),
        ];
        assert_eq!(run.measure_all(&sections), ["first", "second"]);

        let saved = Results::load(&scratch.path().join("results")).unwrap();
        let outputs = ["first", "second", "third"].map(|name| saved.get::<u8>(name).unwrap());
        assert_eq!(outputs, [Some(1), None, Some(3)]);
    }

    #[test]
    fn a_section_that_would_pass_the_deadline_is_not_started() {
        let scratch = Scratch::new().unwrap();
        let run = Run { deadline: Some(Instant::now()), ..run_in(&scratch) };
        assert_eq!(run.measure_all(&[section(&scratch, "late", "echo 1")]), ["late"]);
    }

    #[test]
    fn a_command_that_hangs_is_ended() {
        let error = run_within(Command::new("sleep").arg("600"), POLL_INTERVAL).unwrap_err();
        assert!(error.to_string().contains("had not ended"));
    }

    #[test]
    fn an_unknown_section_is_refused_with_the_known_ones() {
        let error = select(&["flood".into()]).err().unwrap();
        assert!(error.to_string().contains("flood-plain-tor"));
    }
}
