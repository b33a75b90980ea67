//! One controller, from its first byte to its last.

use std::io;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use zeroize::Zeroizing;

use super::Server;
use super::commands::{Session, Then};
use super::events::Queued;
use super::reader::{Reader, SHORT_COMMAND_BYTES};
use super::reply::{Code, Reply};
use super::syntax::Command;

/// After authentication. It is tor's limit.
pub(super) const MAX_COMMAND_BYTES: usize = 1 << 20;
const AUTHENTICATION_PATIENCE: Duration = Duration::from_secs(30);
/// Events go first, but no flood of them keeps a command waiting for longer than this.
const EVENTS_BETWEEN_COMMANDS: usize = 32;
const WRITE_PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn serve(mut stream: impl AsyncRead + AsyncWrite + Unpin, server: &Server) {
    let (subscription, events) = server.daemon.events.subscribe();
    let session = Session::new(server, &subscription);
    tokio::select! {
        biased;
        () = subscription.overflowed() => {
            tracing::warn!("Disconnecting a controller that does not read its events.");
        }
        ended = converse(&mut stream, session, events) => {
            if let Err(error) = ended {
                tracing::debug!("A control connection ended: {}.", error.kind());
            }
        }
    }
}

/// No command is read while a reply waits, so a controller that only writes costs no memory.
async fn converse(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    mut session: Session<'_>,
    mut events: mpsc::Receiver<Queued>,
) -> io::Result<()> {
    // One deadline for all of authentication: sending a byte at a time does not extend it.
    let deadline = Instant::now() + AUTHENTICATION_PATIENCE;
    let mut reader = Reader::new();
    let mut burst = 0;
    loop {
        let is_trusted = session.is_authenticated();
        let limit = if is_trusted { MAX_COMMAND_BYTES } else { SHORT_COMMAND_BYTES };
        let command = tokio::select! {
            biased;
            () = sleep_until(deadline), if !is_trusted => return Err(io::ErrorKind::TimedOut.into()),
            Some(event) = events.recv() => {
                send(stream, &event.text).await?;
                burst = (burst + 1) % EVENTS_BETWEEN_COMMANDS;
                match (burst == 0).then(|| reader.next(stream, limit).now_or_never()).flatten() {
                    Some(command) => command?,
                    None => continue,
                }
            }
            command = reader.next(stream, limit) => command?,
        };
        let (reply, then) = match command {
            Some(bytes) => session.answer(&Command::parse(&bytes)),
            None => (Reply::new(Code::Protocol, "Line too long."), Then::Close),
        };
        let sent = send(stream, &Zeroizing::new(reply.to_string())).await;
        match then {
            Then::Continue => sent?,
            Then::Close => return sent,
            // Only now, or the process could end before the reply is out.
            Then::ShutDown => session.server.daemon.tasks.finish("A controller sent a signal"),
        }
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), text: &str) -> io::Result<()> {
    timeout(WRITE_PATIENCE, stream.write_all(text.as_bytes())).await?
}
