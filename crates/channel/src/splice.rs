//! Joins a local socket to a stream.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;

use tearless_host::Meter;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;

use crate::Stream;

const CHUNK: usize = 32 * 1024;
/// After the stream ends, we discard the socket's input for up to this long and this many bytes.
/// Closing it with input unread would reset it, and lose the data that we last wrote.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_BYTES: u64 = 1 << 20;
/// How long the socket may refuse what is left of a stream that has ended.
const STALL: Duration = Duration::from_secs(5 * 60);

/// Copies both ways, each at the pace of its reader, until both are done.
///
/// Tor has no half-close, so the end of either direction ends the stream. All that either side
/// sent before that is still delivered. `meter` counts what is read from the socket and written to it.
pub async fn splice(socket: impl AsyncRead + AsyncWrite, stream: &Stream, meter: &Meter) {
    let (mut reader, mut writer) = tokio::io::split(socket);
    // Says whether the socket's owner stopped writing by itself.
    let mut outward = pin!(async {
        while let Some(chunk) = next_chunk(&mut reader).await {
            meter.note_read(chunk.len());
            if stream.write_all(&chunk).await.is_err() {
                let mut rest = reader.take(LINGER_BYTES);
                return tokio::io::copy(&mut rest, &mut tokio::io::sink()).await.ok()
                    != Some(LINGER_BYTES);
            }
        }
        let _already_over = stream.finish().await;
        true
    });
    let mut inward = pin!(async {
        while let Ok(chunk) = stream.read_up_to(CHUNK).await
            && !chunk.is_empty()
        {
            meter.note_written(chunk.len());
            // A socket that refuses writes will end the other direction, once that is read out.
            let mut write = pin!(writer.write_all(&chunk));
            while timeout(STALL, &mut write).await.is_err() {
                if stream.has_ended() {
                    return;
                }
            }
        }
        let _closed = writer.shutdown().await;
    });
    tokio::select! {
        stopped = &mut outward => match stopped {
            true => inward.await,
            false => drop(timeout(LINGER, inward).await),
        },
        () = &mut inward => drop(timeout(LINGER, outward).await),
    }
}

/// `None` at the end, or on an error. It holds no buffer while it waits, as most streams do.
async fn next_chunk(reader: &mut (impl AsyncRead + Unpin)) -> Option<Vec<u8>> {
    let poll = |context: &mut std::task::Context<'_>| {
        let mut room = [MaybeUninit::uninit(); CHUNK];
        let mut buffer = ReadBuf::uninit(&mut room);
        let outcome = ready!(Pin::new(&mut *reader).poll_read(context, &mut buffer));
        Poll::Ready(outcome.ok().map(|()| buffer.filled().to_vec()))
    };
    poll_fn(poll).await.filter(|chunk| !chunk.is_empty())
}
