//! docs/reference/control.md lists all that is supported, and nothing else.

use std::collections::BTreeSet;

use super::super::commands::COMMANDS;
use super::*;

/// The first word of each name in the first column of the table under `heading`.
fn listed(heading: &str) -> BTreeSet<&'static str> {
    let manual = include_str!("../../../../../docs/reference/control.md");
    let section = manual
        .split("\n#")
        .find(|part| part.trim_start_matches(['#', ' ']).starts_with(&format!("{heading}\n")));
    let cells =
        section.unwrap().lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.filter_map(|name| name.split([' ', '=']).next()).collect()
}

#[tokio::test]
async fn the_tables_name_exactly_what_is_implemented() {
    assert_eq!(listed("Commands"), COMMANDS.iter().map(|(name, _)| *name).collect());
    assert_eq!(listed("Events"), EventType::NAMES.map(|(_, name)| name).into());
    assert_eq!(listed("Signals"), signals::SIGNALS.map(|(name, _)| name).into());
    let arguments = add_onion::ARGUMENTS.into_iter().chain(add_onion::FLAGS);
    assert_eq!(listed("ADD_ONION"), arguments.collect());
    let keys = TestServer::open().ask("GETINFO info/names").await;
    let keys: BTreeSet<_> =
        keys.lines().filter_map(|line| Some(line.split_once(" -- ")?.0)).collect();
    assert_eq!(keys, listed("GETINFO keys"));
}
