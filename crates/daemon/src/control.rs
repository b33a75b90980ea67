//! The control port (control-spec).
//!
//! `reader` and `syntax` take a controller's bytes apart, `authentication` decides whether it may
//! go on, `commands` finds what answers it and `events` tells it what happens. `connection` drives
//! them all. `client` is the other end, for our own command line.

mod add_onion;
mod authentication;
mod circuits;
pub(crate) mod client;
mod client_keys;
mod commands;
mod configuration;
mod connection;
mod cookie;
mod descriptors;
mod directory;
mod events;
mod files;
#[cfg(test)]
mod fuzz;
mod info;
mod news;
mod onion_pass;
mod reader;
mod reply;
mod signals;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use tearless_host::lock;

use crate::daemon::Daemon;
use crate::listen::Socket;
use authentication::Credentials;
use cookie::Cookie;
pub(crate) use events::Events;
use files::Published;
use onion_pass::Passes;
use tearless_torrc::Config;
use tearless_torrc::Control;
use tearless_torrc::HashedPassword;
use tearless_torrc::Listen;
pub(crate) use tearless_torrc::key_text::{bare, parse_address};

/// The cookie, which outlasts a reload, and the files by which controllers find their way in.
pub(crate) struct Gate {
    cookie: Arc<Cookie>,
    files: Mutex<[Published; 2]>,
}

impl Default for Gate {
    fn default() -> Self {
        Self { cookie: Cookie::generate().into(), files: Mutex::default() }
    }
}

impl Gate {
    pub(crate) fn follow(&self, config: &Control, listeners: &[Listen]) -> anyhow::Result<()> {
        let [cookie_file, port_file] = &mut *lock(&self.files);
        let [cookie, ports] = [&config.cookie_file, &config.port_file]
            .map(|file| file.as_ref().filter(|_| !listeners.is_empty()));
        cookie_file.set("CookieAuthFile", cookie, self.cookie.as_bytes())?;
        // Launchers wait for this file, so it comes last.
        port_file.set("ControlPortWriteToFile", ports, &files::list_ports(listeners))
    }

    pub(crate) fn withdraw_files(&self) {
        *lock(&self.files) = Default::default();
    }
}

/// What the connections to one port share.
struct Server {
    daemon: Arc<Daemon>,
    passes: Arc<dyn Passes>,
    /// A connection keeps those that it came under, so that a stranger who waits on an exposed port
    /// gains nothing when a reload removes that port and its password.
    credentials: Credentials,
}

/// Answers controllers for ever.
pub(crate) async fn accept(socket: Arc<Socket>, daemon: Arc<Daemon>, config: Arc<Config>) {
    let Control { cookie_file, passwords, .. } = config.control.clone();
    let cookie = cookie_file.map(|file| (daemon.gate.cookie.clone(), file.path));
    let credentials = Credentials { cookie, passwords };
    let server = Arc::new(Server { passes: daemon.clone(), daemon, credentials });
    let answer = |stream, _| {
        let server = server.clone();
        Some(async move { connection::serve(stream, &server).await })
    };
    socket.serve(server.daemon.network.budget(), answer).await;
}
