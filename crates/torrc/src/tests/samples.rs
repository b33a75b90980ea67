//! A corpus of torrc files as people write them, each with the verdict that it should get.

use std::fs;
use std::path::Path;

use super::load_from;
use crate::{Report, Sources};

fn install(from: &Path, to: &Path, root: &Path) {
    if from.is_dir() {
        fs::create_dir(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            install(&entry.path(), &to.join(entry.file_name()), root);
        }
    } else if from.exists() {
        let text = fs::read_to_string(from).unwrap();
        fs::write(to, text.replace("@DIR@", root.to_str().unwrap())).unwrap();
    }
}

fn errors(corpus: &Path, file: &str) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    for name in [file, &format!("{}.d", file.split('.').next().unwrap())] {
        install(&corpus.join(name), &dir.path().join(name), dir.path());
    }
    let defaults = Some("/dev/null".into());
    let torrc = Some(dir.path().join(file));
    let mut report = Report::default();
    let config = load_from(&Sources { defaults, torrc, ..Sources::default() }, &mut report);
    assert_eq!(config.is_some(), report.errors().is_empty());
    report.errors()
}

#[test]
#[ignore = "needs the reference data"]
fn every_sample_gets_its_verdict() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/torrc");
    let table = fs::read_to_string(corpus.join("expected.tsv")).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    let is_sample = |entry: &fs::DirEntry| entry.path().extension() == Some("torrc".as_ref());
    assert_eq!(rows.len(), fs::read_dir(&corpus).unwrap().flatten().filter(is_sample).count());

    for row in rows {
        let file = row[0];
        let line = row[2];
        let is_bad = file.ends_with(".bad.torrc");
        let expected = Vec::from_iter(is_bad.then(|| format!("{file} line {line}: ")));
        let errors = errors(&corpus, file);
        let matches = errors.iter().zip(&expected).all(|(error, part)| error.contains(part));
        assert!(matches && errors.len() == expected.len(), "{file}: {errors:#?}");
    }
}
