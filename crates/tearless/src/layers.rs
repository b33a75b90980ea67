//! Checks that the daemon, `serve` and `probe` stand on the library alone, and that the daemon's
//! modules do not import each other in a circle (`docs/architecture.md`).

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// The library, the configuration, and the machine's files and locks.
const FOUNDATION: [&str; 3] = ["onion", "torrc", "host"];

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The text of the module at `path`, which has no extension, and of all that is below it. Files
/// that hold only tests are left out.
fn module_text(path: &Path) -> String {
    let mut text = fs::read_to_string(path.with_extension("rs")).unwrap();
    for entry in fs::read_dir(path).into_iter().flatten() {
        let child = entry.unwrap().path();
        if child.is_file() && !child.ends_with("tests.rs") && !child.ends_with("fuzz.rs") {
            text += &module_text(&child.with_extension(""));
        }
    }
    text
}

/// The names that follow `prefix` in `text`, with each of a `{a, b}` group.
fn names_after(prefix: &str, text: &str) -> BTreeSet<String> {
    let name = |text: &str| {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let mut names = BTreeSet::new();
    for rest in text.split(prefix).skip(1) {
        match rest.strip_prefix('{').and_then(|group| group.split_once('}')) {
            Some((group, _)) => names.extend(group.split(',').map(name)),
            None => names.extend([name(rest)]),
        }
    }
    names
}

#[test]
fn the_daemon_depends_on_the_library_alone() {
    let manifest = fs::read_to_string(crates().join("daemon/Cargo.toml")).unwrap();
    let (for_the_program, _) = manifest.split_once("[dev-dependencies]").unwrap();
    let used = names_after("\ntearless-", for_the_program);
    assert_eq!(used, FOUNDATION.map(String::from).into());
}

/// `serve` embeds the daemon, which stands on the library itself. `probe` shows its times with the
/// lab's tables.
#[test]
fn serve_and_probe_import_the_library_alone() {
    let source = crates().join("tearless/src");
    let shared = module_text(&source.join("user_state"));
    for (command, besides) in [("serve", "daemon"), ("probe", "timing")] {
        let text = module_text(&source.join(command));
        assert_eq!(names_after("crate::", &text), ["user_state".to_owned()].into());
        let used = names_after("tearless_", &(text + &shared));
        assert!(used.contains("onion"));
        for name in used {
            assert!(FOUNDATION.contains(&&*name) || name == besides, "{command} uses {name}");
        }
    }
}

#[test]
fn the_daemons_modules_form_no_circle() {
    let source = crates().join("daemon/src");
    let mut imports = BTreeMap::new();
    for module in names_after("mod ", &fs::read_to_string(source.join("lib.rs")).unwrap()) {
        let mut imported = names_after("crate::", &module_text(&source.join(&module)));
        imported.remove(&module);
        imports.insert(module, imported);
    }
    assert!(imports["daemon"].contains("control"));
    // A module that imports none of those that are left can be part of no circle.
    while let Some(lowest) =
        imports.iter().find(|(_, used)| used.iter().all(|name| !imports.contains_key(name)))
    {
        let lowest = lowest.0.clone();
        imports.remove(&lowest);
    }
    assert!(imports.is_empty(), "these are in a circle, or import one: {imports:#?}");
}
