//! One controller, from its first byte to its last
//! (<https://spec.torproject.org/control-spec/protocol-outline.html>).

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use zeroize::Zeroizing;

use super::authentication::Credentials;
use super::commands;
use super::reader::{Reader, SHORT_COMMAND_BYTES};
use super::reply::{Code, Reply};
use super::session::{Context, Server, Session, Then};
use super::subscribers::Queued;
use super::syntax::Command;
use crate::socket::Socket;

/// The limit after authentication, which is tor's.
pub(super) const MAX_COMMAND_BYTES: usize = 1 << 20;
const SIGNALLED: &str = "A controller sent a signal";
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(30);
/// Events go first, but no flood of them keeps a command waiting for longer than this.
const EVENTS_BETWEEN_COMMANDS: usize = 32;
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// Answers the controllers that connect to `socket`, for ever.
pub(crate) async fn accept(socket: Arc<Socket>, context: Arc<Context>, credentials: Credentials) {
    let inspector = context.tor.inspect();
    let server = Arc::new(Server::new(context, credentials));
    let answer = |stream, _| {
        let server = server.clone();
        Some(async move { serve(stream, &server).await })
    };
    socket.serve(&inspector, answer).await;
}

/// Answers the controller that started the daemon and left it a socket, which shows who it is.
pub(crate) async fn serve_owner(
    socket: UnixStream,
    context: Arc<Context>,
    credentials: Credentials,
) {
    serve_as(socket, &Server::new(context, credentials), true).await;
}

pub(super) async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, server: &Server) {
    serve_as(stream, server, false).await;
}

async fn serve_as(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    server: &Server,
    is_owner: bool,
) {
    let (subscription, events) = server.context.subscribers.subscribe();
    let mut session = Session::new(server, &subscription);
    session.authentication.is_done = is_owner;
    session.owns_daemon = is_owner;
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
    // All of authentication has one deadline, so sending a byte at a time does not extend it.
    let deadline = Instant::now() + AUTHENTICATION_TIMEOUT;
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
                if burst > 0 {
                    continue;
                }
                match reader.next(stream, limit).now_or_never() {
                    Some(command) => command?,
                    None => continue,
                }
            }
            command = reader.next(stream, limit) => command?,
        };
        let (reply, then) = match command {
            Some(bytes) => commands::answer(&mut session, &Command::parse(&bytes)),
            None => (Reply::new(Code::Protocol, "Line too long."), Then::Close),
        };
        let sent = send(stream, &Zeroizing::new(reply.to_string())).await;
        match then {
            Then::Continue => sent?,
            Then::Close => return sent,
            // This follows the reply, or the process could end before that is out.
            Then::Halt => session.context.tasks.finish(SIGNALLED),
            Then::ShutDown => {
                let context = session.context;
                let limit = crate::drain::shutdown_wait(&context.config.get());
                crate::drain::then_exit(&context.services, &context.tasks, limit, SIGNALLED);
            }
        }
    }
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), text: &str) -> io::Result<()> {
    timeout(WRITE_TIMEOUT, stream.write_all(text.as_bytes())).await?
}
