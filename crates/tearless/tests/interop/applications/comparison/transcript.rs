//! What a daemon said at each step of the script, and how two daemons' words are compared.
//!
//! Two daemons never have the same circuits, times or counts. Most steps therefore compare shapes.

use std::collections::BTreeSet;

/// How closely a step is compared. A refusal is always compared by its code alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Likeness {
    /// The same code.
    Code,
    /// Some line of ours has the words of one of tor's, but for numbers and names. We also have
    /// every `KEY=` that all of tor's lines have.
    Shape,
    /// The same text.
    Text,
}

struct Step {
    name: String,
    likeness: Likeness,
    /// A reply, or all the events of one kind.
    said: String,
}

#[derive(Default)]
pub struct Transcript(Vec<Step>);

impl Transcript {
    pub fn record(&mut self, name: &str, likeness: Likeness, said: String) {
        self.0.push(Step { name: name.to_owned(), likeness, said });
    }

    /// Whether the name of some step starts with these words.
    pub fn has_step(&self, words: &str) -> bool {
        self.0.iter().any(|step| format!("{} ", step.name).starts_with(&format!("{words} ")))
    }

    /// The name of each step at which `ours` is unlike this transcript, and what both said.
    pub fn differences_of(&self, ours: &Self) -> Vec<(String, String)> {
        let names = |it: &Self| it.0.iter().map(|step| step.name.clone()).collect::<Vec<_>>();
        assert_eq!(names(self), names(ours));
        let pairs = self.0.iter().zip(&ours.0);
        let unlike = pairs.filter(|(tors, ours)| !is_like(tors.likeness, &tors.said, &ours.said));
        let describe = |(tors, ours): (&Step, &Step)| {
            let [stock, ours] = [tors, ours].map(|step| step.said.trim_end().replace('\n', " | "));
            (tors.name.clone(), format!("  stock: {stock:.450}\n   ours: {ours:.450}"))
        };
        unlike.map(describe).collect()
    }
}

fn is_like(likeness: Likeness, tors: &str, ours: &str) -> bool {
    // An event that tor does not send is a mistake in the script, whatever we do.
    if tors.is_empty() || tors.get(..3) != ours.get(..3) {
        return false;
    }
    match likeness {
        _ if tors.starts_with('5') => true,
        Likeness::Code => true,
        Likeness::Text => tors == ours,
        Likeness::Shape => {
            let [tors, ours] = [tors, ours].map(shapes);
            let (Some(first), false) = (tors.first(), ours.is_empty()) else {
                return tors.is_empty() && ours.is_empty();
            };
            let mut always =
                first.keys.iter().filter(|it| tors.iter().all(|s| s.keys.contains(*it)));
            always.all(|key| ours.iter().any(|shape| shape.keys.contains(key)))
                && ours.iter().any(|shape| tors.iter().any(|its| its.words == shape.words))
        }
    }
}

/// One line, without its particulars.
struct Shape {
    words: Vec<String>,
    keys: BTreeSet<String>,
}

/// The shapes of the lines that say something. One value may come on the key's line, or as data.
fn shapes(said: &str) -> Vec<Shape> {
    said.lines().map(content).filter(|line| !["", ".", "OK"].contains(line)).map(shape).collect()
}

/// A line without its code, and without the key whose value it gives.
fn content(line: &str) -> &str {
    match line.split_at_checked(4) {
        Some(("250-" | "250+", rest)) => rest.split_once('=').map_or(rest, |(_, value)| value),
        Some(("250 " | "650 " | "650-" | "650+", rest)) => rest,
        _ => line,
    }
}

fn shape(line: &str) -> Shape {
    let is_constant = |word: &str| word.bytes().all(|it| it.is_ascii_uppercase() || it == b'_');
    let mut shape = Shape { words: Vec::new(), keys: BTreeSet::new() };
    // Every other piece between quotation marks is a quoted string.
    let unquoted = line.split('"').step_by(2).collect::<Vec<_>>().join("quoted");
    for word in unquoted.split_whitespace() {
        let kind = match word.split_once('=') {
            Some((key, _)) if is_constant(key) => {
                shape.keys.insert(key.to_owned());
                continue;
            }
            _ if is_constant(word) => word,
            // Whether a nickname follows depends on how much of the directory has come.
            _ if word.starts_with('$') => "relay",
            _ if word.parse::<i64>().is_ok() => "number",
            _ => "text",
        };
        shape.words.push(kind.to_owned());
    }
    shape.words.dedup_by(|next, previous| next == "text" && previous == "text");
    shape
}

#[test]
fn a_missing_field_event_or_value_is_a_difference_and_a_particular_is_not() {
    let alike = |tors, ours| is_like(Likeness::Shape, tors, ours);
    let built = "650 CIRC 7 BUILT $AA~a PURPOSE=GENERAL NOTE=\"a B=c\"\n";
    assert!(alike(built, "650 CIRC 91 BUILT $BB~b NOTE=\"\" PURPOSE=GENERAL OURS=1\n"));
    assert!(!alike(built, "650 CIRC 7 BUILT $AA~a NOTE=\"\"\n"));
    assert!(!alike(built, "650 CIRC 7 BUILT PURPOSE=GENERAL NOTE=\"\"\n"));
    assert!(!alike(built, "") && !alike("", ""));
    assert!(alike("250-key=1 UP\n250 OK\n", "250+key=\n2 UP\n3 UP\n.\n250 OK\n"));
    assert!(!alike("250-key=1 UP\n250 OK\n", "250-key=\n250 OK\n"));
    assert!(alike("552 No\n", "552 Never\n") && !alike("552 No\n", "551 No\n"));
}
