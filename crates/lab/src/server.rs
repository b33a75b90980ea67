//! A listener with a thread for each connection.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use socket2::Socket;

use crate::Endpoint;
use crate::process::POLL_INTERVAL;

const BACKLOG: i32 = 1024;

/// Accepts connections until it is dropped. Those already accepted carry on.
#[derive(Debug)]
pub struct Server {
    listener: Arc<Socket>,
    endpoint: Endpoint,
}

impl Server {
    /// Listens at `endpoint`, where TCP port 0 means any, and calls `serve` for each connection.
    pub fn start(
        endpoint: Endpoint,
        serve: impl Fn(Socket) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (listener, address) = endpoint.socket()?;
        listener.set_reuse_address(true)?;
        listener
            .bind(&address)
            .and_then(|()| listener.listen(BACKLOG))
            .with_context(|| format!("cannot listen on {endpoint}"))?;
        let bound = listener.local_addr()?.as_socket();
        let endpoint = bound.map_or(endpoint, |address| Endpoint::Tcp(address.port()));

        let listener = Arc::new(listener);
        let accepting = Arc::clone(&listener);
        let serve = Arc::new(serve);
        thread::spawn(move || {
            loop {
                match accepting.accept() {
                    Ok((connection, _)) => {
                        let serve = Arc::clone(&serve);
                        thread::spawn(move || serve(connection));
                    }
                    // How `accept` reports the shutdown in `drop`.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    Err(_) => thread::sleep(POLL_INTERVAL),
                }
            }
        });
        Ok(Self { listener, endpoint })
    }

    /// Where it listens.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}
