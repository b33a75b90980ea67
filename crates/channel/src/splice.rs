//! Copies data both ways between a local socket and a stream
//! (<https://spec.torproject.org/tor-spec/flow-control.html>).

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;

use tearless_host::Meter;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{sleep, timeout};

use crate::{Error, Stream};

const CHUNK: usize = 32 * 1024;
/// After the stream ends, we discard the socket's input for up to this long and this many bytes.
/// Closing it with input unread would reset it, and lose the data that we last wrote.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_BYTES: u64 = 1 << 20;
/// How long the socket may refuse what is left of a stream that has ended cleanly.
const STALL: Duration = Duration::from_secs(5 * 60);
/// This replaces both waits when no data can be lost: the stream was cut short anyway, or all that
/// we wrote has reached the other socket.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// Any socket takes this much, though its owner never reads.
const LEAST_WINDOW: usize = 16 * 1024;

/// Copies both ways, each at the pace of its reader, until both are done.
///
/// Tor has no half-close, so the end of either direction ends the stream. All that either side
/// sent before that is still delivered. `meter` counts what is read from the socket and written to it.
pub async fn splice(socket: impl AsyncRead + AsyncWrite, stream: &Stream, meter: &Meter) {
    let (mut reader, mut writer) = tokio::io::split(socket);
    // Its result is whether the socket's owner stopped writing by itself.
    let mut outward = pin!(async {
        while let Some(chunk) = next_chunk(&mut reader).await {
            meter.note_read(chunk.len());
            if send(stream, chunk).await.is_err() {
                let mut rest = reader.take(LINGER_BYTES);
                let discarded = tokio::io::copy(&mut rest, &mut tokio::io::sink()).await;
                return discarded.ok() != Some(LINGER_BYTES);
            }
        }
        let _already_over = stream.finish().await;
        true
    });
    // Its result is how long the other direction may go on afterwards.
    let mut inward = pin!(async {
        let mut written = 0usize;
        let is_clean = loop {
            let chunk = match stream.read_up_to(CHUNK).await {
                Ok(chunk) if !chunk.is_empty() => chunk,
                end => break end.is_ok(),
            };
            meter.note_written(chunk.len());
            written = written.saturating_add(chunk.len());
            let _charged = stream.in_transit(chunk.len());
            tokio::select! {
                biased;
                // A socket that refuses writes will end the other direction, once that is read out.
                _ = writer.write_all(&chunk) => {}
                () = async { Box::pin(give_up_on_socket(stream)).await } => return Duration::ZERO,
            }
        };
        let _closed = writer.shutdown().await;
        if is_clean && written > LEAST_WINDOW { LINGER } else { SHORT_WAIT }
    });
    tokio::select! {
        stopped = &mut outward => match stopped {
            true => drop(inward.await),
            false => drop(timeout(LINGER, inward).await),
        },
        linger = &mut inward => drop(timeout(linger, outward).await),
    }
}

async fn send(stream: &Stream, chunk: Vec<u8>) -> Result<(), Error> {
    let _charged = stream.in_transit(chunk.len());
    stream.write_all(&chunk).await
}

/// Waits until a write that the socket does not take is no longer worth waiting for.
async fn give_up_on_socket(stream: &Stream) {
    stream.ended().await;
    if timeout(STALL, stream.broken()).await.is_ok() && !stream.was_shed() {
        sleep(SHORT_WAIT).await;
    }
}

/// Reads what the socket has, or `None` at its end or on an error. It holds no buffer while it
/// waits, because most streams are idle most of the time.
async fn next_chunk(reader: &mut (impl AsyncRead + Unpin)) -> Option<Vec<u8>> {
    let poll = |context: &mut std::task::Context<'_>| {
        let mut room = [MaybeUninit::uninit(); CHUNK];
        let mut buffer = ReadBuf::uninit(&mut room);
        let outcome = ready!(Pin::new(&mut *reader).poll_read(context, &mut buffer));
        Poll::Ready(outcome.ok().map(|()| buffer.filled().to_vec()))
    };
    poll_fn(poll).await.filter(|chunk| !chunk.is_empty())
}
