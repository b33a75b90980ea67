//! One script of every command, key and event of the
//! [control protocol](https://spec.torproject.org/control-spec/index.html), run against stock tor and
//! against us. Whatever differs must be in `allowed`, and whatever is there must differ.
//!
//! The lists of keys, events, signals and options come from stock tor as it runs.

mod allowed;
mod script;
mod session;
mod transcript;

use std::thread;

use self::allowed::ALLOWED;
use self::script::Names;
use self::session::Session;
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::Scene;

#[test]
fn every_command_key_and_event_is_as_stock_tors() {
    let scene = Scene::shared();
    let mut stock = Session::start(&scene, Stock, "stock");
    let ours = Session::start(&scene, Ours, "ours");
    let names = Names::of(&mut stock);
    let (stock, ours) = thread::scope(|scope| {
        let stock = scope.spawn(|| script::run(stock, &names));
        let ours = script::run(ours, &names);
        (stock.join().unwrap(), ours)
    });

    let differences = stock.differences_of(&ours);
    let covers = |pattern: &str, step: &str| match pattern.strip_suffix('*') {
        Some(start) => step.starts_with(start),
        None => step == pattern,
    };
    let patterns = || ALLOWED.iter().flat_map(|(_, steps)| steps.iter().copied());
    let unexplained = differences.iter().filter(|(step, _)| !patterns().any(|it| covers(it, step)));
    let mut faults: Vec<_> = unexplained.map(|(step, how)| format!("{step}\n{how}")).collect();
    let needless = patterns().filter(|it| !differences.iter().any(|(step, _)| covers(it, step)));
    faults
        .extend(needless.map(|pattern| format!("{pattern}\n  is allowed to differ, and does not")));
    assert!(faults.is_empty(), "{} differences:\n{}", faults.len(), faults.join("\n"));
}
