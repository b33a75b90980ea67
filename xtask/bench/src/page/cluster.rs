//! The part of the page that comes from the JSON of `tearless lab cluster`.

use serde::Deserialize;

use super::markdown::Markdown;
use crate::sections::CLUSTER_COMMAND;

/// The names of the phases, each with what happens in it.
const PHASES: [(&str, &str); 5] = [
    ("calm", "None"),
    ("kill", "SIGKILL to a machine that does not publish"),
    ("kill-publisher", "SIGKILL to the publisher"),
    ("freeze-publisher", "SIGSTOP to the publisher, like a power cut"),
    ("rolling-restart", "A restart of each machine in turn"),
];

#[derive(Deserialize)]
pub(super) struct Faults {
    phases: Vec<Phase>,
}

#[derive(Deserialize)]
struct Phase {
    name: String,
    tried: u32,
    served: u32,
    by_machine: Vec<u32>,
    median_s: Option<f64>,
    slowest_s: Option<f64>,
    mended_s: Option<f64>,
    downloads_cut: Option<u32>,
}

impl Phase {
    fn cells(&self) -> Vec<String> {
        let fault = PHASES.iter().find(|(name, _)| *name == self.name);
        let seconds = |time: Option<f64>| time.map_or("never".into(), |time| format!("{time:.1}"));
        let has_death = self.name != "calm" && self.downloads_cut.is_none();
        let machines = self.by_machine.len();
        vec![
            fault.map_or(self.name.as_str(), |(_, fault)| *fault).into(),
            format!("{} of {}", self.served, self.tried),
            Vec::from_iter(self.by_machine.iter().map(u32::to_string)).join(", "),
            seconds(self.median_s),
            seconds(self.slowest_s),
            if has_death { seconds(self.mended_s) } else { String::new() },
            self.downloads_cut.map(|cut| format!("{cut} of {machines}")).unwrap_or_default(),
        ]
    }
}

impl Faults {
    pub(super) fn show(&self, page: &mut Markdown) {
        page.line("## A cluster's faults");
        page.line(&format!("    tearless {CLUSTER_COMMAND}"));
        page.paragraph(
            "Three machines serve stock visitors through stock relays, under the public network's \
             rules. The faults follow each other, and each visit has 30 seconds. \
             [The lab](development/lab.md#clusters) has the method, and Onionbalance's figures.",
        );
        let headings = [
            "Fault",
            "Served",
            "By machine",
            "Median, s",
            "Slowest, s",
            "Mended, s",
            "Downloads cut",
        ];
        page.table(&headings, 1, &Vec::from_iter(self.phases.iter().map(Phase::cells)));
    }
}
