//! The control port (control-spec).
//!
//! `reader` and `syntax` take a controller's bytes apart, `authentication` decides whether it may
//! go on, `commands` answers it and `events` tells it what happens. `connection` drives them all.
//! `client` is the other end, for our own command line.

mod authentication;
pub(crate) mod client;
mod commands;
mod connection;
mod cookie;
mod events;
mod files;
mod info;
mod onion_pass;
mod password;
mod reader;
mod reply;
mod syntax;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

use crate::config::control::Control;
use crate::config::listen::Listen;
use crate::listen::{Accepted, Socket};
use authentication::Credentials;
use cookie::Cookie;
pub(crate) use events::Events;
use files::Published;
pub(crate) use onion_pass::Passes;
pub use onion_pass::parse_address;
pub(crate) use password::HashedPassword;

/// For each listener, so that strangers who fill a TCP port leave a private socket usable.
const MAX_CONNECTIONS: usize = 128;

/// What controllers can see and do.
pub(crate) struct Daemon {
    /// `None` if it came from standard input.
    pub torrc: Option<PathBuf>,
    pub socks_listeners: Vec<Listen>,
    /// The open circuits, each with its number.
    pub circuits: Box<dyn Fn() -> Vec<(u64, tearless_net::Circuit)> + Send + Sync>,
    pub passes: Arc<dyn Passes>,
    pub events: Events,
    /// Notified when a controller asks the daemon to exit.
    pub shutdown: Arc<Notify>,
}

/// What all connections share.
struct Server {
    daemon: Daemon,
    credentials: Credentials,
    listeners: Vec<Listen>,
}

/// Every control listener, open but not yet answering.
pub(crate) struct ControlPorts {
    sockets: Vec<Socket>,
    server: Arc<Server>,
    files: Published,
}

impl ControlPorts {
    pub(crate) async fn open(config: &Control, daemon: Daemon) -> anyhow::Result<Self> {
        // Listeners come first, so that a second daemon leaves the first one's cookie alone.
        let mut sockets = Vec::new();
        for (listen, access) in &config.ports {
            sockets.push(Socket::open("Control", listen, *access).await?);
        }
        let listeners: Vec<_> = sockets.iter().map(|socket| socket.bound().clone()).collect();

        let mut files = Published::default();
        let mut credentials = Credentials { cookie: None, passwords: config.passwords.clone() };
        if let Some(file) = config.cookie_file.as_ref().filter(|_| !sockets.is_empty()) {
            let cookie = Cookie::generate();
            files.write("CookieAuthFile", file, cookie.as_bytes())?;
            credentials.cookie = Some((cookie, file.path.clone()));
        }
        // Launchers wait for this file, so it comes last.
        if let Some(file) = config.port_file.as_ref().filter(|_| !sockets.is_empty()) {
            files.write("ControlPortWriteToFile", file, &files::list_ports(&listeners))?;
        }
        Ok(Self { sockets, server: Arc::new(Server { daemon, credentials, listeners }), files })
    }

    /// Answers controllers on `tasks`. The cookie and port files last until the result is dropped.
    pub(crate) fn serve(self, tasks: &mut JoinSet<()>) -> Published {
        for socket in self.sockets {
            tasks.spawn(accept(socket, self.server.clone()));
        }
        self.files
    }
}

async fn accept(socket: Socket, server: Arc<Server>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut warned = false;
    loop {
        let accepted = socket.accept().await;
        let Ok(place) = places.clone().try_acquire_owned() else {
            if !std::mem::replace(&mut warned, true) {
                let address = socket.bound();
                tracing::warn!("{address} has {MAX_CONNECTIONS} controllers; refusing any more.");
            }
            continue;
        };
        warned = false;
        let server = server.clone();
        tokio::spawn(async move {
            match accepted {
                Accepted::Tcp(stream, _) => connection::serve(stream, &server).await,
                Accepted::Unix(stream) => connection::serve(stream, &server).await,
            }
            drop(place);
        });
    }
}
