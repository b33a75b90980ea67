//! Joins a local socket to a stream.

use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::{Meter, Stream};

const CHUNK: usize = 16 * 1024;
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
        let mut chunk = vec![0; CHUNK];
        while let Ok(len @ 1..) = reader.read(&mut chunk).await {
            meter.note_read(len);
            if stream.write_all(&chunk[..len]).await.is_err() {
                let mut rest = reader.take(LINGER_BYTES);
                return tokio::io::copy(&mut rest, &mut tokio::io::sink()).await.ok()
                    != Some(LINGER_BYTES);
            }
        }
        let _already_over = stream.finish().await;
        true
    });
    let mut inward = pin!(async {
        let mut chunk = vec![0; CHUNK];
        while let Ok(len @ 1..) = stream.read(&mut chunk).await {
            meter.note_written(len);
            // A socket that refuses writes will end the other direction, once that is read out.
            let mut write = pin!(writer.write_all(&chunk[..len]));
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
