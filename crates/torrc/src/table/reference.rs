//! Writes `docs/reference/options.md` from the table, and checks that the page is current.

use std::fs;
use std::path::Path;

use super::obeyed::sections;
use super::unimplemented;
use crate::row::{Row, Scope, Support};

const UPDATE: &str = "TEARLESS_UPDATE_DOCS";
const COMMAND: &str = "cargo test --workspace --lib the_reference_page";

const INTRODUCTION: &str = "\
# Options

This page lists the options of [the torrc](torrc.md). They keep tor's names and meanings. The column
\"Reloads\" says whether SIGHUP or a controller can [change an option](torrc.md#reloading) while the
daemon runs.
";

const NOT_IMPLEMENTED: &str = "
## Not implemented

Tearless knows every other option of tor 0.4.9. It refuses a malformed flag, number, time or size for
any of them. GETCONF answers for all; one that stands for something that Tearless lacks reads as 0.
A value that asks for nothing is always accepted, and is shown in brackets.
";

const REFUSED: &str = "
### Refused

The daemon does not start with these, because they bear on anonymity or safety, or could leak traffic.

| Options | If it ran without them |
|---|---|
";

const REFUSED_IN_RELAY: &str = "
### Refused in a relay

These are refused if there is an `ORPort`, and otherwise have no effect.

| Options | If it ran without them |
|---|---|
";

const WARNED: &str = "
### Accepted with a warning

| Options | What you would miss |
|---|---|
";

const IGNORED: &str = "
### Without effect

Each of these gets a line in the log at the start.

| Options | Why |
|---|---|
";

#[test]
fn the_reference_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference/options.md");
    if std::env::var_os(UPDATE).is_some() {
        fs::write(&path, page()).unwrap();
    }
    let is_current = fs::read_to_string(&path).unwrap() == page();
    assert!(is_current, "docs/reference/options.md is stale. Run: {UPDATE}=1 {COMMAND}");
}

fn page() -> String {
    let mut page = format!(
        "<!-- Generated from crates/torrc/src/table/. Edit that, then run: {UPDATE}=1 {COMMAND} -->\n\n"
    );
    page += INTRODUCTION;
    for section in sections() {
        page += &format!("\n## {}\n\n", section.title);
        if !section.introduction.is_empty() {
            section.introduction.lines().for_each(|line| page += &format!("{}\n", line.trim()));
            page += "\n";
        }
        page += "| Option | Default | Reloads | Description |\n|---|---|---|---|\n";
        section.rows.iter().for_each(|row| page += &obeyed_line(row));
    }
    page + NOT_IMPLEMENTED + &unimplemented_tables()
}

fn obeyed_line(row: &Row) -> String {
    let usage = match row.syntax {
        Some(syntax) => format!("{} {}", row.name, syntax.replace('|', r"\|")),
        None => row.name.to_owned(),
    };
    let mut default = match (row.default, row.default_meaning) {
        // Spaces let a long list wrap.
        (Some(value), None) if value.contains(',') => value.replace(',', ", "),
        (Some(value), None) => format!("`{value}`"),
        (Some(value), Some(meaning)) => format!("`{value}` ({meaning})"),
        (None, meaning) => meaning.unwrap_or("none").to_owned(),
    };
    if let Some(value) = row.testing_default {
        default += &format!("; `{value}` with `TestingTorNetwork`");
    }
    let reloads = match (row.needs_restart, row.scope) {
        (false, _) => "yes",
        (true, Scope::Relay) => "not in a relay",
        (true, _) => "no",
    };
    format!("| `{usage}` | {default} | {reloads} | {} |\n", row.description.trim())
}

fn unimplemented_tables() -> String {
    let mut tables = String::new();
    let mut last_heading = "";
    for group in unimplemented::rows().chunk_by(|one, next| one.support == next.support) {
        let (heading, reason) = match group[0].support {
            Support::Refused(reason) => (REFUSED, reason),
            Support::RefusedInRelay(reason) => (REFUSED_IN_RELAY, reason),
            Support::Warned(reason) => (WARNED, reason),
            Support::Ignored(reason) => (IGNORED, reason),
            Support::Obeyed => panic!("{} belongs under obeyed/", group[0].name),
        };
        if heading != last_heading {
            tables += heading;
            last_heading = heading;
        }
        let name = |row: &Row| match &row.harmless_values()[..] {
            values if values.is_empty() || heading == IGNORED => format!("`{}`", row.name),
            values => format!("`{}` ({})", row.name, values.join(", ")),
        };
        let names = Vec::from_iter(group.iter().map(name)).join(", ");
        let (first, rest) = reason.split_at(1);
        tables += &format!("| {names} | {}{rest}. |\n", first.to_uppercase());
    }
    tables
}
