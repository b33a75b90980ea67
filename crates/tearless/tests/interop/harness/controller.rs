//! A plain client of the [control protocol](https://spec.torproject.org/control-spec/index.html).

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tearless_lab::{Daemon, Endpoint, Socket, quote};

use super::{Implementation, PATIENCE, Scene};

/// A daemon of ours, and its control socket.
pub fn controlled(scene: &Scene, name: &str, lines: &[String]) -> (Daemon, PathBuf) {
    let socket = scene.path(name).join("control");
    let access = [format!("ControlSocket {}", quote(&socket))];
    (scene.daemon(Implementation::Ours, name, &[&access, lines].concat()), socket)
}

/// A controller that keeps the events that it has been sent.
pub struct Controller {
    stream: BufReader<Socket>,
    /// Those that have arrived and have not been taken, oldest first.
    pub events: Vec<String>,
}

impl Controller {
    /// Connects to a socket that asks for no secret.
    pub fn connect(socket: &Path) -> Self {
        let mut controller = Self::unauthenticated(&Endpoint::Unix(socket.to_owned()));
        controller.ask("AUTHENTICATE");
        controller
    }

    pub fn unauthenticated(endpoint: &Endpoint) -> Self {
        let stream = endpoint.connect().unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { stream: BufReader::new(stream), events: Vec::new() }
    }

    /// One whole reply or event, with plain line ends.
    pub fn receive(&mut self) -> String {
        let mut message = String::new();
        let mut in_data = false;
        for line in self.stream.by_ref().lines() {
            let line = line.unwrap_or_else(|error| panic!("{error}, after {:#?}", self.events));
            message += &format!("{line}\n");
            match line.get(3..4) {
                _ if in_data => in_data = line != ".",
                Some(" ") => return message,
                separator => in_data = separator == Some("+"),
            }
        }
        panic!("the connection has closed");
    }

    /// The reply, whatever its code.
    pub fn reply_to(&mut self, command: &str) -> String {
        self.stream.get_mut().write_all(format!("{command}\r\n").as_bytes()).unwrap();
        loop {
            let message = self.receive();
            if !message.starts_with("650") {
                return message;
            }
            self.events.push(message);
        }
    }

    /// The reply, which must report success.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        let reply = self.reply_to(command);
        assert!(reply.starts_with("250"), "{command:.80}: {reply}");
        reply
    }

    /// The value of one key of the reply.
    #[track_caller]
    pub fn field(&mut self, command: &str, key: &str) -> String {
        let reply = self.ask(command);
        reply.split_once(&format!("{key}=")).unwrap().1.lines().next().unwrap().to_owned()
    }

    /// Takes the first event that holds all of `parts`.
    #[track_caller]
    pub fn event(&mut self, parts: &[&str]) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let is_wanted = |event: &String| parts.iter().all(|part| event.contains(part));
            if let Some(index) = self.events.iter().position(is_wanted) {
                return self.events.remove(index);
            }
            assert!(Instant::now() < deadline, "no {parts:?} in {:#?}", self.events);
            let event = self.receive();
            self.events.push(event);
        }
    }
}
