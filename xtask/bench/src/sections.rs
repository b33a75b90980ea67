//! The sections of a run of all benchmarks: the command that measures each, and how long it takes.

use std::time::Duration;

/// One command whose JSON output is saved.
pub(crate) struct Section {
    pub(crate) name: String,
    pub(crate) program: Program,
    pub(crate) arguments: String,
    /// The flag with which the command is told where to draw its plot, if it has one.
    pub(crate) plot_flag: Option<&'static str>,
    /// On two slow cores.
    pub(crate) usual_time: Duration,
    pub(crate) sharing: Sharing,
}

#[derive(Clone, Copy)]
pub(crate) enum Program {
    Bench,
    Tearless,
}

/// What else may run while a section does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    /// It measures CPU time or needs every core, so nothing else may.
    Alone,
    /// It mostly waits for the network, which leaves room for the background sections.
    Foreground,
    /// It measures an idle daemon or runs in virtual time, so it can run at the lowest priority
    /// beside the foreground section.
    Background,
}

/// A flood that is run against our service, and then against tor's.
pub(crate) struct Flood {
    name: &'static str,
    pub(crate) description: &'static str,
    pub(crate) flags: &'static str,
    /// For our service and tor's. Visits that fail take their whole timeout.
    usual_seconds: [u64; 2],
}

/// The values of `lab flood --service`, with the names that the page gives them.
pub(crate) const SERVICES: [(&str, &str); 2] = [("tearless", "Tearless"), ("tor", "tor")];
pub(crate) const FLOOD_COMMAND: &str = "lab flood --public-rules --delay-ms 50";
pub(crate) const LATENCY_COMMAND: &str = "lab latency --against tor --public-rules";
pub(crate) const CLUSTER_COMMAND: &str = "lab cluster";
pub(crate) const SHORTCUTS_COMMAND: &str =
    "lab latency --virtual --public-rules --gains --samples 40";
/// The flood whose plot the page shows.
pub(crate) const PLOTTED_FLOOD: &str = "flood-plain-tearless";

/// Bad proofs raise no effort, so in those floods stock visitors do not wait for a raise.
pub(crate) const FLOODS: [Flood; 4] = [
    Flood {
        name: "plain",
        description: "5,000 requests a second with no proof",
        flags: "--rate 5000",
        usual_seconds: [85, 135],
    },
    Flood {
        name: "uplink",
        description: "300 a second with no proof, on a 2 Mbit/s uplink",
        flags: "--rate 300 --uplink-kbit 2000",
        usual_seconds: [85, 135],
    },
    Flood {
        name: "bad-proof",
        description: "5,000 a second with bad proofs",
        flags: "--kind bad-proof --rate 5000 --wait-for-raise 0",
        usual_seconds: [75, 80],
    },
    Flood {
        name: "downlink",
        description: "Bad proofs at twice a 4 Mbit/s downlink",
        flags: "--kind bad-proof --rate 1900 --downlink-kbit 4000 --seconds 60 --wait-for-raise 0",
        usual_seconds: [140, 170],
    },
];

impl Flood {
    pub(crate) fn section_name(&self, service: &str) -> String {
        format!("flood-{}-{service}", self.name)
    }
}

impl Section {
    fn new(name: &str, program: Program, arguments: &str, usual_seconds: u64) -> Self {
        Self {
            name: name.into(),
            program,
            arguments: arguments.into(),
            plot_flag: None,
            usual_time: Duration::from_secs(usual_seconds),
            sharing: Sharing::Alone,
        }
    }

    /// Every section, in the order in which they run.
    pub(crate) fn all() -> Vec<Self> {
        let bench = |name, seconds| Self::new(name, Program::Bench, name, seconds);
        let lab = |name, command, seconds| Self::new(name, Program::Tearless, command, seconds);
        let mut sections = vec![
            Self { sharing: Sharing::Foreground, ..lab("latency", LATENCY_COMMAND, 420) },
            Self { sharing: Sharing::Background, ..bench("directory", 270) },
            Self { sharing: Sharing::Background, ..lab("shortcuts", SHORTCUTS_COMMAND, 240) },
            bench("cgo", 10),
            bench("equix", 20),
            bench("arm", 20),
            Self { plot_flag: Some("--plot"), ..bench("pass", 40) },
            Self { plot_flag: Some("--plot"), ..bench("kem", 80) },
            bench("service", 420),
            bench("services", 360),
            bench("crowds", 290),
            bench("junk", 70),
            bench("relay", 210),
            lab("cluster", CLUSTER_COMMAND, 220),
            bench("store", 10),
        ];
        for flood in &FLOODS {
            for ((service, _), seconds) in SERVICES.into_iter().zip(flood.usual_seconds) {
                let name = flood.section_name(service);
                let command = format!("{FLOOD_COMMAND} {} --service {service}", flood.flags);
                let section = Self::new(&name, Program::Tearless, &command, seconds);
                sections.push(Self { plot_flag: Some("--svg"), ..section });
            }
        }
        sections
    }
}
