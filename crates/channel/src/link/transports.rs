//! Runs the programs of managed pluggable transports (<https://spec.torproject.org/pt-spec/>).
//!
//! A program is started by the first dial that needs it, and again whenever it dies. It is killed
//! outright when it is no longer needed, because a client's transport has nothing to save, and must
//! not go on dialling under settings that no longer hold.

mod protocol;
#[cfg(test)]
pub(super) mod tests;

use std::convert::Infallible;
use std::ffi::OsStr;
use std::future::pending;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::{
    Backoff, Bandwidth, Child, ChildOutput, OncePerMinute, OutboundAddresses, Task, Throttle, lock,
};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::reach::Secret;
use crate::events::{EventBus, EventKind, TransportEvent, TransportMessage};
pub(super) use protocol::Method;
use protocol::{Fields, Message, Setup};

/// How long a program may take to say which transports it offers.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause before a program is started again. One that has run for longer starts afresh.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long the output of a program that has ended is still read, if another keeps the pipe open.
const LAST_WORDS: Duration = Duration::from_secs(1);
const MAX_LINE_BYTES: u64 = 16 * 1024;
/// How many of a program's messages a second reach the log and the controllers.
const MESSAGE_RATE: Bandwidth = Bandwidth { rate: 20, burst: 200 };

/// All that a program is started with. If any of it changes, another process is needed.
#[derive(Clone, PartialEq)]
pub(super) struct Launch {
    pub(super) program: PathBuf,
    pub(super) arguments: Vec<String>,
    pub(super) names: Vec<String>,
    pub(super) state_directory: PathBuf,
    /// The URI of the proxy that it must use.
    pub(super) proxy: Option<Secret>,
    pub(super) outbound: OutboundAddresses,
}

/// The programs that are running, or are about to run again.
#[derive(Default)]
pub(super) struct Programs(Mutex<Vec<Program>>);

struct Program {
    launch: Launch,
    state: watch::Receiver<State>,
    _supervisor: Task,
}

#[derive(Clone)]
enum State {
    Starting,
    Ready(Arc<[Method]>),
    /// The latest start has failed.
    Broken,
}

impl Programs {
    /// Where the program of `launch` offers the transport `name`, once it is ready. Nothing is started
    /// while `offline` is true. An error can follow the transport's name.
    pub(super) async fn find(
        &self,
        launch: &Launch,
        name: &str,
        events: &EventBus,
        offline: &watch::Sender<bool>,
    ) -> Result<Method, &'static str> {
        const NOT_RUNNING: &str = "is not running";
        let mut state = self.start(launch, events, offline).ok_or(NOT_RUNNING)?;
        let settled = async {
            let settled = state.wait_for(|state| !matches!(state, State::Starting)).await;
            settled.map(|state| State::clone(&state))
        };
        let Ok(Ok(State::Ready(methods))) = timeout(SETUP_TIMEOUT, settled).await else {
            return Err(NOT_RUNNING);
        };
        let method = methods.iter().find(|method| method.name == name);
        method.cloned().ok_or("is not offered by its program")
    }

    fn start(
        &self,
        launch: &Launch,
        events: &EventBus,
        offline: &watch::Sender<bool>,
    ) -> Option<watch::Receiver<State>> {
        let mut programs = lock(&self.0);
        // Whoever goes offline takes this lock afterwards, and so misses no program.
        if *offline.borrow() {
            return None;
        }
        if let Some(program) = programs.iter().find(|program| program.launch == *launch) {
            return Some(program.state.clone());
        }
        let (sender, state) = watch::channel(State::Starting);
        let supervisor = Supervisor {
            name: launch.program.to_string_lossy().into(),
            launch: launch.clone(),
            state: sender,
            events: events.clone(),
            messages: Throttle::new(MESSAGE_RATE),
        };
        let _supervisor = Task::spawn(supervisor.run());
        programs.push(Program { launch: launch.clone(), state: state.clone(), _supervisor });
        Some(state)
    }

    /// Kills the programs that are not to be kept. They are dead when this returns.
    pub(super) fn retain(&self, keep: impl Fn(&Launch) -> bool) {
        lock(&self.0).retain(|program| keep(&program.launch));
    }
}

impl Launch {
    fn command(&self) -> Command {
        // As in tor, a bare name is a file in the working directory, and not something on the PATH.
        let is_bare = self.program.parent() == Some(Path::new(""));
        let directory = Path::new(if is_bare { "." } else { "" });
        let mut command = Command::new(directory.join(&self.program));
        command.args(&self.arguments);
        for (name, _) in std::env::vars_os() {
            if name.as_bytes().starts_with(b"TOR_PT_") {
                command.env_remove(name);
            }
        }
        command
            .env("TOR_PT_MANAGED_TRANSPORT_VER", "1")
            .env("TOR_PT_STATE_LOCATION", self.state_directory.join(""))
            .env("TOR_PT_CLIENT_TRANSPORTS", self.names.join(","))
            .env("TOR_PT_EXIT_ON_STDIN_CLOSE", "1");
        if let Some(proxy) = &self.proxy {
            command.env("TOR_PT_PROXY", OsStr::from_bytes(proxy.expose()));
        }
        if let Some(address) = self.outbound.ipv4 {
            command.env("TOR_PT_OUTBOUND_BIND_ADDRESS_V4", address.to_string());
        }
        if let Some(address) = self.outbound.ipv6 {
            command.env("TOR_PT_OUTBOUND_BIND_ADDRESS_V6", format!("[{address}]"));
        }
        command
    }
}

/// Keeps one program running.
struct Supervisor {
    launch: Launch,
    name: Arc<str>,
    state: watch::Sender<State>,
    events: EventBus,
    messages: Throttle,
}

impl Supervisor {
    async fn run(self) {
        let warning = OncePerMinute::default();
        let mut pauses = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let began = Instant::now();
            let ending = self.run_once().await;
            // Dials wait for a program that has worked, so that its death is not held against a bridge.
            let has_worked = self.is_ready();
            self.state.send_replace(if has_worked { State::Starting } else { State::Broken });
            if has_worked && began.elapsed() > LONGEST_PAUSE {
                pauses = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
            }
            if warning.is_due() {
                tracing::warn!(
                    "Managed proxy {:?} {ending}. Its bridges cannot be used until it runs. Starting \
                     it again; if this goes on, check its ClientTransportPlugin line.",
                    self.name
                );
            }
            pauses.wait().await;
        }
    }

    fn is_ready(&self) -> bool {
        matches!(*self.state.borrow(), State::Ready(_))
    }

    /// Runs the program until it is of no more use, and says why in words that can follow its name.
    async fn run_once(&self) -> String {
        let spawned = Child::spawn(&mut self.launch.command());
        let (child, ChildOutput { stdout, stderr }) = match spawned {
            Ok(spawned) => spawned,
            Err(error) => return format!("cannot be started: {error}"),
        };
        let follow = async {
            match self.follow(BufReader::new(stdout)).await {
                Ok(()) => child.ended().await,
                Err(fault) => fault,
            }
        };
        let end = async {
            let ending = child.ended().await;
            sleep(LAST_WORDS).await;
            ending
        };
        let overdue = async {
            sleep(SETUP_TIMEOUT).await;
            if self.is_ready() { pending().await } else { "has offered no transport in time" }
        };
        let drain = async {
            self.drain(BufReader::new(stderr)).await;
            pending::<Infallible>().await
        };
        // What it has written comes first, since that may say why it has ended.
        tokio::select! {
            biased;
            ending = follow => ending,
            never = drain => match never {},
            ending = end => ending,
            ending = overdue => ending.to_owned(),
        }
    }

    /// Reads the standard output until that ends, or shows a fault.
    async fn follow(&self, mut stdout: impl AsyncBufRead + Unpin) -> Result<(), String> {
        let mut setup = Setup::new(&self.launch.names, self.launch.proxy.is_some());
        while let Some(line) = next_line(&mut stdout).await {
            match setup.take(&line)? {
                Some(Message::Ready(methods)) => {
                    for Method { name, address, .. } in &methods {
                        let launched =
                            TransportEvent::Launched { name: name[..].into(), address: *address };
                        self.events.emit(|| EventKind::Transport(launched));
                    }
                    self.state.send_replace(State::Ready(methods.into()));
                }
                Some(message) if self.messages.try_take_one() => self.pass_on(message),
                _ => {}
            }
        }
        Ok(())
    }

    fn pass_on(&self, message: Message) {
        let program = &self.name;
        let with =
            |fields: Fields| TransportMessage { program: program.clone(), fields: fields.into() };
        match message {
            Message::Ready(_) => {}
            Message::Declined(text) => {
                tracing::info!("Managed proxy {program:?} does not offer a transport: {text:?}");
            }
            Message::Log { severity, text, fields } => {
                match &severity[..] {
                    "error" | "warning" => tracing::warn!("Managed proxy {program:?}: {text:?}"),
                    "notice" => tracing::info!("Managed proxy {program:?}: {text:?}"),
                    _ => tracing::debug!("Managed proxy {program:?}: {text:?}"),
                }
                self.events.emit(|| EventKind::Transport(TransportEvent::Log(with(fields))));
            }
            Message::Status(fields) => {
                self.events.emit(|| EventKind::Transport(TransportEvent::Status(with(fields))));
            }
        }
    }

    async fn drain(&self, mut stderr: impl AsyncBufRead + Unpin) {
        while let Some(line) = next_line(&mut stderr).await {
            if self.messages.try_take_one() {
                tracing::debug!("Managed proxy {:?} wrote to standard error: {line:?}", self.name);
            }
        }
    }
}

/// The next whole line, without its end. One that is too long is skipped.
async fn next_line(pipe: &mut (impl AsyncBufRead + Unpin)) -> Option<String> {
    let mut is_too_long = false;
    loop {
        let mut line = Vec::new();
        let mut limited = (&mut *pipe).take(MAX_LINE_BYTES);
        if limited.read_until(b'\n', &mut line).await.ok()? == 0 {
            return None;
        }
        let is_whole = line.ends_with(b"\n");
        if is_whole && !is_too_long {
            return Some(String::from_utf8_lossy(line.trim_ascii_end()).into_owned());
        }
        is_too_long = !is_whole;
    }
}
