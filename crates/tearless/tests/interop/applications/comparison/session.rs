//! One daemon as the script drives it. Nothing that it says or omits ends the script: all of it
//! goes into the transcript.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tearless_lab::{Daemon, Socks, quote};

use super::transcript::{Likeness, Transcript};
use crate::harness::{Controller, Implementation, PATIENCE, Scene};

pub struct Session<'a> {
    pub scene: &'a Scene,
    pub controller: Controller,
    pub transcript: Transcript,
    pub home: PathBuf,
    daemon: Daemon,
    /// What stands in place of each `<name>` in a step.
    values: Vec<(String, String)>,
    implementation: Implementation,
    /// How long an event may take. Once one has failed to come, the test has failed anyway.
    patience: Duration,
}

impl<'a> Session<'a> {
    /// The daemon starts offline, so that the controller sees all of its bootstrap.
    pub fn start(scene: &'a Scene, implementation: Implementation, name: &str) -> Self {
        let home = scene.path(name);
        let socket = home.join("control");
        let countries = scene.path(&format!("{name}.geoip"));
        let countries6 = scene.path(&format!("{name}.geoip6"));
        fs::write(&countries, "2130706432,2147483647,SE\n").unwrap();
        fs::write(&countries6, "::1,::1,SE\n").unwrap();
        let lines = [
            format!("ControlSocket {}", quote(&socket)),
            format!("GeoIPFile {}", quote(&countries)),
            format!("GeoIPv6File {}", quote(&countries6)),
            "MapAddress mapped.example here.example".into(),
            "DisableNetwork 1".into(),
        ];
        let daemon = Daemon::spawn(&implementation.program(), scene.network.torrc(), &home, &lines);
        let mut daemon = daemon.unwrap();
        daemon.wait_for_log("Bootstrapped 0%", PATIENCE).unwrap();
        Self {
            scene,
            controller: Controller::connect(&socket),
            transcript: Transcript::default(),
            home,
            daemon,
            values: Vec::new(),
            implementation,
            patience: PATIENCE,
        }
    }

    pub fn socks(&self) -> Socks {
        self.daemon.socks()
    }

    pub fn define(&mut self, name: &str, value: impl ToString) {
        self.values.insert(0, (format!("<{name}>"), value.to_string()));
    }

    pub fn expand(&self, step: &str) -> String {
        self.values.iter().fold(step.to_owned(), |text, (name, value)| text.replace(name, value))
    }

    /// Sends one command, and records and returns the reply.
    pub fn send(&mut self, likeness: Likeness, command: &str) -> String {
        let reply = self.controller.reply_to(&self.expand(command));
        self.transcript.record(command.lines().next().unwrap(), likeness, reply.clone());
        reply
    }

    /// Sends each of the commands, which `|` separates.
    pub fn send_all(&mut self, likeness: Likeness, commands: &str) {
        for command in commands.split('|') {
            self.send(likeness, command);
        }
    }

    /// Waits for an event that fits `pattern`, and records and returns all that do. The pattern's
    /// first word is the event's name, and the event has each of its words, or a word that starts
    /// with what comes before a `*`.
    pub fn expect(&mut self, likeness: Likeness, pattern: &str) -> String {
        let wanted = self.expand(pattern);
        let deadline = Instant::now() + self.patience;
        let mut found: String =
            self.controller.events.iter().filter(|it| fits(it, &wanted)).cloned().collect();
        // A BW event comes every second, so this does not block for long.
        while found.is_empty() && Instant::now() < deadline {
            let event = self.controller.receive();
            if fits(&event, &wanted) {
                found += &event;
            }
            self.controller.events.push(event);
        }
        if found.is_empty() {
            self.patience = self.patience.min(Duration::from_secs(3));
        }
        self.transcript.record(&format!("650 {pattern}"), likeness, found.clone());
        found
    }

    /// As [`Self::expect`], for an event that we are known to lack, and so do not wait for.
    pub fn expect_of_tor(&mut self, pattern: &str) {
        let patience = self.patience;
        if self.implementation == Implementation::Ours {
            self.patience = Duration::ZERO;
        }
        self.expect(Likeness::Shape, pattern);
        self.patience = patience;
    }

    /// Expects each of the patterns, which `|` separates.
    pub fn expect_all(&mut self, patterns: &str) {
        for pattern in patterns.split('|') {
            self.expect(Likeness::Shape, pattern);
        }
    }
}

fn fits(event: &str, pattern: &str) -> bool {
    let words: Vec<_> =
        event[4..].split_whitespace().map(|it| it.trim_start_matches("650-")).collect();
    let has = |wanted: &str| match wanted.strip_suffix('*') {
        Some(start) => words.iter().any(|word| word.starts_with(start)),
        None => words.contains(&wanted),
    };
    words.first().copied() == pattern.split(' ').next() && pattern.split(' ').all(has)
}
