//! `docs/reference/options.md` says what the code does, and the packaged torrc works.

use super::{AUTHORITY, accepted, load};
use crate::config::transition;
use crate::snapshot as view;
use crate::{Kind, names};

/// The part of the page under this second-level heading.
fn section(heading: &str) -> &'static str {
    let page = include_str!("../../../../../docs/reference/options.md");
    page.split("\n## ").find(|section| section.starts_with(heading)).unwrap()
}

fn options_in(text: &str) -> Vec<(&'static str, Kind)> {
    let code = text.split('`').skip(1).step_by(2);
    code.filter_map(|code| names::find(code.split(' ').next()?)).collect()
}

fn is_implemented(name: &str) -> bool {
    let roles = "ORPort 127.0.0.1:9001\nHiddenServiceDir /s\nHiddenServicePort 80";
    let (_, report) = load(format!("{AUTHORITY}\n{roles}\n{name} 0"));
    let said = format!("{:?} {:?}", report.notes(), report.errors());
    let excuses = ["has no effect", "not implemented", "obsolete"];
    !excuses.iter().any(|excuse| said.contains(&format!(" {name}: {excuse}")))
}

#[test]
fn every_implemented_option_is_described() {
    let described = options_in(section("Options"));
    let mut missing: Vec<_> = names::all().filter(|option| !described.contains(option)).collect();
    missing.retain(|(name, _)| is_implemented(name));
    assert_eq!(missing, []);
}

#[test]
fn every_option_in_a_table_is_implemented_with_that_default() {
    let rows = section("Options").lines().filter(|line| line.starts_with("| `"));
    let mut defaults = 0;
    for cells in rows.map(|row| row.split(" | ").collect::<Vec<_>>()) {
        for (name, kind) in options_in(cells[0]) {
            assert!(is_implemented(name), "{name}");
            let stated = cells[1].trim_matches(['`', ' ', '†']);
            let is_plain = ["0", "1", "auto"].contains(&stated);
            if let Some(default) = view::default(name, kind).filter(|_| is_plain) {
                assert_eq!(default, stated, "{name}");
                defaults += 1;
            }
        }
    }
    assert!(defaults > 20);
}

#[test]
fn every_option_that_needs_a_restart_is_listed() {
    let listed = options_in(section("Reloading")).into_iter().map(|(name, _)| name);
    let mut listed: Vec<_> = listed.filter(|name| *name != "ORPort").collect();
    let mut fixed: Vec<_> = transition::FIXED.split(' ').collect();
    listed.sort();
    fixed.sort();
    assert_eq!(listed, fixed);
}

#[test]
fn the_packaged_torrc_is_valid_with_and_without_its_example() {
    let torrc = include_str!("../../../../../packaging/torrc");
    assert!(accepted(torrc).services.is_empty());
    assert_eq!(accepted(torrc.replace("#Hidden", "Hidden")).services.len(), 1);
}
