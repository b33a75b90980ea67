//! The saved results of a run of all benchmarks, each with the build and the machine that gave it.
//!
//! A run takes about an hour, so each result is saved as soon as it exists. Figures from different
//! builds or processors cannot be compared, and are never loaded together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256};
use data_encoding::HEXLOWER;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tearless_lab::StockTor;

/// The build and the machine that a result comes from.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Provenance {
    pub(crate) cpu: String,
    pub(crate) cores: usize,
    pub(crate) kernel: String,
    pub(crate) compiler: String,
    pub(crate) tor: String,
    pub(crate) profile: String,
    pub(crate) commit: String,
    /// The SHA-256 of this program and of `tearless`. Unlike the commit, it changes with every edit
    /// to the code and with none to the manual.
    pub(crate) executables: String,
}

impl Provenance {
    /// That of this program and the `tearless` executable at this path.
    pub(crate) fn current(tearless: &Path) -> Result<Self> {
        let mut executables = digest::Context::new(&SHA256);
        executables.update(&fs::read(env::current_exe()?)?);
        executables.update(&fs::read(tearless)?);
        let tor = first_line(Command::new(StockTor::find()?.tor()).arg("--version"))?;
        Ok(Self {
            cpu: describe_cpu(&fs::read_to_string("/proc/cpuinfo")?),
            cores: thread::available_parallelism()?.get(),
            kernel: first_line(Command::new("uname").arg("-sr"))?,
            compiler: first_line(Command::new("rustc").arg("--version"))?,
            tor: tor.replace("Tor version", "tor").trim_end_matches('.').into(),
            profile: if cfg!(debug_assertions) { "debug" } else { "release" }.into(),
            commit: commit().unwrap_or_else(|_| "unknown".into()),
            executables: HEXLOWER.encode(executables.finish().as_ref()),
        })
    }

    fn ensure_same_as(&self, other: &Self) -> Result<()> {
        let advice = "Add --fresh to discard the saved results";
        ensure!(
            self.cpu == other.cpu && self.cores == other.cores,
            "results from {} cores of {} cannot be mixed with those from {} cores of {}. {advice}",
            self.cores,
            self.cpu,
            other.cores,
            other.cpu
        );
        ensure!(
            self.executables == other.executables && self.tor == other.tor,
            "results from different builds cannot be mixed (commits {} and {}). {advice}",
            self.commit,
            other.commit
        );
        Ok(())
    }
}

fn first_line(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().into())
}

fn commit() -> Result<String> {
    let git = |arguments: &[&str]| {
        first_line(Command::new("git").current_dir(workspace_root()).args(arguments))
    };
    let commit = git(&["rev-parse", "--short", "HEAD"])?;
    let change = git(&["status", "--porcelain", "crates", "xtask", "Cargo.toml", "Cargo.lock"])?;
    Ok(if change.is_empty() { commit } else { format!("{commit}, with uncommitted changes") })
}

/// A virtual machine's model name can be as vague as "AMD EPYC", so the family and model are added.
fn describe_cpu(cpuinfo: &str) -> String {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let name = field("model name").unwrap_or(env::consts::ARCH);
    let (Some(family), Some(model)) = (field("cpu family"), field("model")) else {
        return name.into();
    };
    let has_avx512 = field("flags").is_some_and(|flags| flags.contains("avx512f"));
    let with = if has_avx512 { "with" } else { "without" };
    format!("{name} (family {family}, model {model}, {with} AVX-512)")
}

pub(crate) fn workspace_root() -> &'static Path {
    let bench = Path::new(env!("CARGO_MANIFEST_DIR"));
    bench.ancestors().nth(2).unwrap_or(bench)
}

#[derive(Deserialize, Serialize)]
struct ResultFile {
    provenance: Provenance,
    /// What the section's command printed.
    output: Value,
}

/// A directory with a file `SECTION.json` for each section that has been run.
pub struct Results {
    directory: PathBuf,
    files: BTreeMap<String, ResultFile>,
}

impl Results {
    /// Reads the directory, or creates it.
    pub fn load(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)?;
        let mut results = Self { directory: directory.into(), files: BTreeMap::new() };
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let name = entry.file_name().display().to_string();
            let Some(section) = name.strip_suffix(".json") else { continue };
            let file: ResultFile = serde_json::from_slice(&fs::read(entry.path())?)
                .with_context(|| format!("cannot read {}", entry.path().display()))?;
            results.ensure_all_from(&file.provenance)?;
            results.files.insert(section.into(), file);
        }
        Ok(results)
    }

    pub(crate) fn ensure_all_from(&self, provenance: &Provenance) -> Result<()> {
        self.provenance().map_or(Ok(()), |saved| saved.ensure_same_as(provenance))
    }

    /// Saves a section's output, in place of any earlier one.
    pub(crate) fn save(
        &mut self,
        section: &str,
        provenance: &Provenance,
        output: Value,
    ) -> Result<()> {
        self.ensure_all_from(provenance)?;
        let file = ResultFile { provenance: provenance.clone(), output };
        let unfinished = self.path(section, "tmp");
        fs::write(&unfinished, serde_json::to_vec_pretty(&file)?)?;
        fs::rename(unfinished, self.path(section, "json"))?;
        self.files.insert(section.into(), file);
        Ok(())
    }

    /// Where all the results come from, unless there are none.
    pub(crate) fn provenance(&self) -> Option<&Provenance> {
        self.files.values().next().map(|file| &file.provenance)
    }

    pub(crate) fn has(&self, section: &str) -> bool {
        self.files.contains_key(section)
    }

    /// A section's output, if it has been run.
    pub(crate) fn get<T: DeserializeOwned>(&self, section: &str) -> Result<Option<T>> {
        let output = self.files.get(section).map(|file| T::deserialize(&file.output));
        output.transpose().with_context(|| format!("the result of {section} has another form"))
    }

    /// The file with this extension that belongs to a section.
    pub(crate) fn path(&self, section: &str, extension: &str) -> PathBuf {
        self.directory.join(format!("{section}.{extension}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tearless_lab::Scratch;

    use super::*;

    #[test]
    fn a_result_outlasts_the_run_and_a_later_one_replaces_it() {
        let scratch = Scratch::new().unwrap();
        let mut results = Results::load(scratch.path()).unwrap();
        results.save("cgo", &Provenance::default(), json!(1)).unwrap();
        let after_a_commit = Provenance { commit: "abc".into(), ..Provenance::default() };
        results.save("cgo", &after_a_commit, json!(2)).unwrap();

        let results = Results::load(scratch.path()).unwrap();
        assert_eq!(results.get::<u8>("cgo").unwrap(), Some(2));
        assert_eq!(results.get::<u8>("relay").unwrap(), None);
    }

    #[test]
    fn results_of_another_build_or_processor_are_neither_saved_nor_loaded() {
        for other in [
            Provenance { executables: "other".into(), ..Provenance::default() },
            Provenance { cpu: "other".into(), ..Provenance::default() },
        ] {
            let here = Scratch::new().unwrap();
            let mut ours = Results::load(here.path()).unwrap();
            ours.save("cgo", &Provenance::default(), json!(1)).unwrap();
            assert!(ours.save("relay", &other, json!(2)).is_err());
            assert!(Results::load(here.path()).is_ok());

            let elsewhere = Scratch::new().unwrap();
            let mut theirs = Results::load(elsewhere.path()).unwrap();
            theirs.save("relay", &other, json!(2)).unwrap();
            fs::copy(theirs.path("relay", "json"), ours.path("relay", "json")).unwrap();
            assert!(Results::load(here.path()).is_err());
        }
    }

    #[test]
    fn the_processor_is_named_with_its_family_and_vector_width() {
        let cpuinfo = "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\nflags\t: aes avx2\n";
        assert_eq!(describe_cpu(cpuinfo), "AMD EPYC (family 25, model 1, without AVX-512)");
    }
}
