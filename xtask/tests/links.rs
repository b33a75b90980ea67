//! What the manual links to or names exists, and so does every page that the code names.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

use std::fs;
use std::path::{Path, PathBuf};

/// The extensions of the files that are searched for names of pages. `packaging/` has files with none.
const TEXT_EXTENSIONS: [&str; 6] = ["", "md", "py", "rs", "service", "toml"];
/// How a path to a page begins, in the source and in the Debian package.
const MANUAL_PREFIXES: [&str; 2] = ["docs/", "/usr/share/doc/tearless/"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The project's text files with their contents. Other things may lie beside them in a checkout.
fn text_files() -> Vec<(PathBuf, String)> {
    let top_level =
        "README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md Cargo.toml crates docs packaging xtask";
    let mut pending: Vec<_> = top_level.split(' ').map(|name| root().join(name)).collect();
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        let extension = path.extension().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if TEXT_EXTENSIONS.contains(&&*extension) {
            let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
            files.push((path, text));
        }
    }
    files
}

/// The lines of a page that are outside fenced code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("\n```").step_by(2).flat_map(str::lines)
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    prose(page).filter(|line| line.starts_with('#')).map(anchor).collect()
}

fn relative_links(page: &str) -> Vec<&str> {
    let after_brackets = prose(page).flat_map(|line| line.split("](").skip(1));
    let targets = after_brackets.filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).collect()
}

/// The pages that a text names by their path, relative to the manual's directory.
fn named_pages(text: &str) -> Vec<&str> {
    let is_in_path = |c: char| c.is_ascii_alphanumeric() || "/-_.#".contains(c);
    let after_prefixes = MANUAL_PREFIXES.iter().flat_map(|prefix| text.split(prefix).skip(1));
    let paths = after_prefixes.filter_map(|rest| rest.split(|c| !is_in_path(c)).next());
    paths.map(|path| path.trim_end_matches('.')).filter(|path| path.contains(".md")).collect()
}

/// Whether the file that `target` names exists, and has the heading if it names one.
fn resolves(from_page: &Path, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { from_page.into() } else { from_page.with_file_name(file) };
    if anchor.is_empty() {
        return path.exists();
    }
    fs::read_to_string(path).is_ok_and(|page| anchors(&page).iter().any(|it| it == anchor))
}

#[test]
fn every_link_and_every_named_page_exists() {
    let in_the_manual = root().join("docs/architecture.md");
    let mut targets = Vec::new();
    let files = text_files();
    for (path, text) in &files {
        if path.extension().is_some_and(|extension| extension == "md") {
            targets.extend(relative_links(text).into_iter().map(|link| (path, path, link)));
        }
        targets.extend(named_pages(text).into_iter().map(|page| (path, &in_the_manual, page)));
    }
    assert!(targets.len() > 100, "the search finds too little");
    let broken: Vec<_> = targets
        .iter()
        .filter(|(_, base, target)| !resolves(base, target))
        .map(|(file, _, target)| format!("{}: {target}", file.display()))
        .collect();
    assert!(broken.is_empty(), "these lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn a_missing_page_or_heading_is_noticed() {
    let readme = root().join("README.md");
    let page = "[a](#limits) [b](#no-such-heading)\n[c](gone.md) [d](https://example.org/)";
    let verdicts = relative_links(page).into_iter().map(|link| resolves(&readme, link));
    assert_eq!(Vec::from_iter(verdicts), [true, false, false]);
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    let linked: Vec<_> = relative_links(&readme).iter().map(|link| root().join(link)).collect();
    let mut pages: Vec<_> = text_files().into_iter().map(|(path, _)| path).collect();
    pages.retain(|path| path.starts_with(root().join("docs")) && !linked.contains(path));
    assert_eq!(pages, Vec::<PathBuf>::new());
}

#[test]
fn every_source_file_and_test_that_the_manual_names_exists() {
    let files = text_files();
    let is_a_source_file = |name: &str| name.ends_with(".rs") && name.contains('/');
    let mut names = Vec::new();
    for (path, page) in files.iter().filter(|(path, _)| path.starts_with(root().join("docs"))) {
        // Only this page names tests, and a test's name is a sentence.
        let is_a_test = |name: &str| path.ends_with("tor-fixes.md") && name.split('_').count() > 3;
        let code = prose(page).flat_map(|line| line.split('`').skip(1).step_by(2));
        names.extend(code.filter(|name| is_a_source_file(name) || is_a_test(name)));
    }
    assert!(names.len() > 50, "the search finds too little");
    names.retain(|name| {
        let definition = format!("fn {name}(");
        !files.iter().any(|(path, text)| path.ends_with(name) || text.contains(&definition))
    });
    assert_eq!(names, Vec::<&str>::new());
}
