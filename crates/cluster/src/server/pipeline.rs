//! Commands and their replies on one connection (<https://valkey.io/topics/protocol/>).
//!
//! The `redis` crate writes and parses them. Its own connection is not used, because that reads a
//! reply of any size, and the store is not trusted. For the same reason none of the store's words
//! is repeated in an error: they could be anything, our password included.

use std::pin::pin;
use std::time::Duration;

use redis::{Value, parse_redis_value_async};
use tearless_host::Connection;
use tearless_service::{MAX_MEMBERS, MAX_RECORD_LEN};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use zeroize::Zeroizing;

/// The longest reply that is read has room for a full table.
const MAX_REPLY_BYTES: u64 = ((MAX_MEMBERS + 1) * MAX_RECORD_LEN) as u64;
/// The most commands that wait to be sent, and the most that wait for their replies.
const MAX_WAITING: usize = 4096;
const CLOSED: &str = "the connection was closed";
pub(super) const UNKNOWN_SCRIPT: &str = "it does not know our script";

/// Sends commands on one connection, and on no later one.
#[derive(Clone)]
pub(super) struct Pipeline(mpsc::Sender<Request>);

struct Request {
    command: Zeroizing<Vec<u8>>,
    asker: oneshot::Sender<Value>,
}

impl Pipeline {
    /// Also returns the work of the connection, which ends with the reason why it is no longer of use.
    /// One such reason is a reply that takes longer than `patience`.
    pub(super) fn new(
        stream: Connection,
        patience: Duration,
    ) -> (Self, impl Future<Output = String> + Send) {
        let (sender, requests) = mpsc::channel(MAX_WAITING);
        let work = async move {
            let (reader, writer) = tokio::io::split(stream);
            let (sent, waiting) = mpsc::channel(MAX_WAITING);
            tokio::select! {
                _ = write(writer, requests, sent) => CLOSED.to_owned(),
                cause = read(reader, waiting, patience) => cause,
            }
        };
        (Self(sender), work)
    }

    /// Sends a command in its packed form, and waits for the reply.
    pub(super) async fn ask(&self, command: Vec<u8>) -> Result<Value, String> {
        let (asker, reply) = oneshot::channel();
        let request = Request { command: Zeroizing::new(command), asker };
        self.0.try_send(request).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => "too many commands wait for it",
            mpsc::error::TrySendError::Closed(_) => CLOSED,
        })?;
        match reply.await.map_err(|_| CLOSED)? {
            Value::ServerError(error) => Err(explain(error.code()).into()),
            value => Ok(value),
        }
    }
}

async fn write(
    writer: impl AsyncWrite + Unpin,
    mut requests: mpsc::Receiver<Request>,
    sent: mpsc::Sender<oneshot::Sender<Value>>,
) -> Option<()> {
    let mut writer = BufWriter::new(writer);
    loop {
        let Request { command, asker } = requests.recv().await?;
        // Whoever has given up no longer expects the command to take effect.
        if !asker.is_closed() {
            sent.send(asker).await.ok()?;
            writer.write_all(&command).await.ok()?;
        }
        if requests.is_empty() {
            writer.flush().await.ok()?;
        }
    }
}

async fn read(
    reader: impl AsyncRead + Unpin,
    mut waiting: mpsc::Receiver<oneshot::Sender<Value>>,
    patience: Duration,
) -> String {
    let mut reader = reader.take(MAX_REPLY_BYTES);
    let mut decoder = Default::default();
    loop {
        reader.set_limit(MAX_REPLY_BYTES);
        let (asker, outcome) = {
            let mut reply = pin!(parse_redis_value_async(&mut decoder, &mut reader));
            // Reading goes on while nobody waits, so that a close is noticed at once.
            tokio::select! {
                outcome = &mut reply => (waiting.try_recv().ok(), outcome),
                Some(asker) = waiting.recv() => match timeout(patience, reply).await {
                    Ok(outcome) => (Some(asker), outcome),
                    Err(_) => return silent(patience),
                },
            }
        };
        match (asker, outcome) {
            (Some(asker), Ok(value)) => drop(asker.send(value)),
            (None, Ok(_)) => return "it sent a reply that nobody asked for".into(),
            (_, Err(_)) if reader.limit() == 0 => return "its reply is longer than 2 MB".into(),
            (_, Err(error)) if error.is_io_error() => return CLOSED.into(),
            (_, Err(_)) => return "it does not speak the protocol of Valkey or Redis".into(),
        }
    }
}

pub(super) fn silent(patience: Duration) -> String {
    format!("it did not answer within {} seconds", patience.as_secs())
}

fn explain(code: &str) -> &'static str {
    match code {
        "NOSCRIPT" => UNKNOWN_SCRIPT,
        "FULL" => "the cluster has as many machines as it can have",
        "NOAUTH" => "it wants a password; write it as in redis://:PASSWORD@HOST",
        "WRONGPASS" => "it refuses the user or the password",
        "NOPERM" => "its access list does not allow this user our commands or keys",
        "DENIED" => "it is in protected mode; give it a password",
        "READONLY" | "MASTERDOWN" => "it is a replica; name the primary",
        "LOADING" => "it is still loading its data",
        "OOM" => "it is out of memory",
        "MISCONF" => "it cannot write to its disk",
        "BUSY" => "it is busy with a script",
        "MOVED" | "ASK" | "CROSSSLOT" | "CLUSTERDOWN" => {
            "it is in cluster mode, and redirections are never followed; name a single server"
        }
        _ => "it answered with an error",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks a server that sends `start`, and then `more` for ever. Returns the answer, or else why the
    /// connection ended.
    async fn ask(start: &[u8], more: &[u8]) -> Result<Value, String> {
        let (ours, mut theirs) = tokio::io::duplex(1 << 20);
        let (pipeline, work) = Pipeline::new(Box::new(ours), Duration::from_secs(5));
        let serve = async {
            theirs.read_u8().await.unwrap();
            theirs.write_all(start).await.unwrap();
            while !more.is_empty() && theirs.write_all(more).await.is_ok() {}
            std::future::pending().await
        };
        tokio::select! {
            biased;
            cause = work => Err(cause),
            answer = pipeline.ask(b"PING\r\n".to_vec()) => answer,
            never = serve => never,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_is_endless_deep_late_or_strange_ends_the_connection() {
        assert_eq!(ask(b":7\r\n", b"").await, Ok(Value::Int(7)));
        let strings = [&b"$60000\r\n"[..], &[0; 60000], b"\r\n"].concat();
        for (start, more, cause) in [
            (&b"$9000000000000\r\n"[..], &[0; 1 << 16][..], "longer than"),
            (b"*9000000000000\r\n", &strings, "longer than"),
            (&b"*1\r\n".repeat(1000), b"", "does not speak"),
            (b"HTTP/1.1 400 Bad Request\r\n", b"", "does not speak"),
            (b"$5\r\nab", b"", "did not answer"),
            (b":1\r\n:2\r\n", b"", "nobody asked"),
        ] {
            let error = ask(start, more).await.unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_stores_words_are_not_repeated_and_a_redirection_is_an_error() {
        let echo = ask(b"-ERR unknown command AUTH secret\x1b\r\n", b"").await;
        assert_eq!(echo.unwrap_err(), "it answered with an error");
        let moved = ask(b"-MOVED 1 192.0.2.1:6379\r\n", b"").await;
        assert!(moved.unwrap_err().contains("never followed"));
    }
}
