//! The page and the README, written from made-up results.

use std::fs;

use serde_json::{Value, json};
use tearless_lab::Scratch;

use super::write;
use crate::results::{Provenance, Results, workspace_root};

/// A copy of the real README, and results beside it.
struct Tree {
    root: Scratch,
    results: Results,
}

impl Tree {
    fn new() -> Self {
        let root = Scratch::new().unwrap();
        fs::copy(workspace_root().join("README.md"), root.path().join("README.md")).unwrap();
        let results = Results::load(&root.path().join("results")).unwrap();
        Self { root, results }
    }

    fn add(&mut self, section: &str, output: Value) {
        let provenance = Provenance { cpu: "Abacus".into(), cores: 3, ..Provenance::default() };
        self.results.save(section, &provenance, output).unwrap();
        fs::write(self.results.path(section, "svg"), section).unwrap();
    }

    fn written(&self, file: &str) -> String {
        write(&self.results, self.root.path()).unwrap();
        fs::read_to_string(self.root.path().join(file)).unwrap()
    }
}

fn costs(rows: &[(&str, f64, f64)]) -> Value {
    let row = |&(name, ours, peer): &(&str, f64, f64)| json!({ "name": name, "ours": ours, "peer": peer, "unit": "µs" });
    json!({ "method": "By counting.", "rows": Value::from_iter(rows.iter().map(row)) })
}

fn flood(served: u32, median_ms: Option<f64>) -> Value {
    json!({
        "offered_per_s": 4990.0,
        "calm_median_ms": 3100.0,
        "visitors": { "returning": { "tried": 1000, "served": served, "median_ms": median_ms } },
        "lab": { "busiest_percent": 60.0 },
    })
}

#[test]
fn the_page_and_the_readme_give_the_same_figures_and_name_the_processor() {
    let mut tree = Tree::new();
    let rows = [
        ("verify", 20.0, 100.0),
        ("reject", 10.0, 80.0),
        ("solve", 2400.0, 4800.0),
        ("sse2/verify", 25.5, 100.0),
        ("sse2/reject", 12.0, 80.0),
    ];
    tree.add("equix", costs(&rows));
    let page = tree.written("docs/benchmarks.md");
    assert!(page.contains("| Checking a valid solution | µs | 20 | 100 | 0.20 |\n"), "{page}");
    assert!(page.contains("`reject`, µs |\n|---|--:|--:|\n| sse2 | 25.5 (100) | 12 (80) |\n"));
    assert!(page.contains("3 cores of Abacus") && page.contains("By counting."));
    assert!(page.contains("no result for `latency`") && !page.contains("## A relay"));

    let readme = tree.written("README.md");
    assert!(readme.contains("at 5.0 times Arti's speed") && readme.contains("3 cores of Abacus"));
    assert!(readme.contains("## Try it") && readme.contains("\n\n## Documentation"));
    assert_eq!(tree.written("README.md"), readme);
}

#[test]
fn a_flood_reaches_the_readme_only_beside_tors_and_one_lost_visit_shows() {
    let mut tree = Tree::new();
    tree.add("flood-plain-tearless", flood(999, Some(8940.0)));
    let page = tree.written("docs/benchmarks.md");
    assert!(page.contains("| Tearless |  |  |  | 99% (8.9) | 3.1 | 4,990 | 60% |"), "{page}");
    assert_eq!(tree.written("docs/benchmarks/flood-plain-tearless.svg"), "flood-plain-tearless");
    assert!(!tree.written("README.md").contains("99%"));

    tree.add("flood-plain-tor", flood(0, None));
    assert!(tree.written("README.md").contains("with no proof | 99% | 0% |"));
}

#[test]
fn a_latency_row_shows_its_statistic_and_its_failures() {
    let mut tree = Tree::new();
    let series = json!([{ "count": 8, "failed": 1 }, { "count": 8, "failed": 0 }]);
    let output = json!({
        "conditions": "Ten relays.",
        "sections": [{ "title": "Bootstrap", "note": "Until 100%.", "series": series }],
        "rows": [{ "name": "Bootstrap", "statistic": "median", "ours": 0.831, "peer": 2.34 }],
    });
    tree.add("latency", output);
    let line = "| Bootstrap | Until 100%. | median | 0.83 | 2.34 | 1/8, 0/8 |";
    assert!(tree.written("docs/benchmarks.md").contains(line));
    assert!(tree.written("README.md").contains("| Bootstrap | 0.83 | 2.34 |"));
}

#[test]
fn a_report_that_lacks_a_row_is_an_error_and_no_page_is_written() {
    let mut tree = Tree::new();
    tree.add("equix", costs(&[("verify", 20.0, 100.0)]));
    let error = write(&tree.results, tree.root.path()).unwrap_err();
    assert!(format!("{error:#}").contains("no row reject"));
    assert!(!tree.root.path().join("docs").exists());
}

#[test]
fn a_clusters_row_shows_its_lost_visits_and_a_descriptor_that_was_never_mended() {
    let mut tree = Tree::new();
    let kill = json!({ "name": "kill", "tried": 120, "served": 119, "by_machine": [60, 0, 59],
        "median_s": 0.25, "slowest_s": 11.0 });
    tree.add("cluster", json!({ "phases": [kill] }));
    let line = "does not publish | 119 of 120 | 60, 0, 59 | 0.2 | 11.0 | never |  |";
    assert!(tree.written("docs/benchmarks.md").contains(line));
}
