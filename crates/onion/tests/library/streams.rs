//! Streams as `AsyncRead` and `AsyncWrite`.

use std::io::ErrorKind;

use tearless_onion::{IsolationToken, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::{MINUTE, Scene, soon};

/// Bytes in which a lost, repeated or misplaced cell would show.
fn pattern(len: usize) -> Vec<u8> {
    (0..len as u32 / 4).flat_map(u32::to_be_bytes).collect()
}

async fn rest(mut stream: Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    soon(stream.read_to_end(&mut bytes)).await.unwrap();
    bytes
}

#[tokio::test(start_paused = true)]
async fn many_windows_pass_both_ways_at_once_from_separate_tasks() {
    let scene = Scene::start().await;
    let (near, far) = scene.open(IsolationToken::new()).await;
    assert_eq!((near.port(), far.port()), (80, 80));
    let (mut far_reader, mut far_writer) = tokio::io::split(far);
    tokio::spawn(async move { tokio::io::copy(&mut far_reader, &mut far_writer).await });

    let sent = pattern(1 << 20);
    let (mut reader, mut writer) = tokio::io::split(near);
    let data = sent.clone();
    tokio::spawn(async move { writer.write_all(&data).await.unwrap() });
    let mut echoed = vec![0; sent.len()];
    soon(reader.read_exact(&mut echoed)).await.unwrap();
    assert!(echoed == sent);
    let traffic = scene.service.status().traffic[&80];
    assert_eq!((traffic.read, traffic.written), (1 << 20, 1 << 20));
}

#[tokio::test(start_paused = true)]
async fn what_is_written_before_a_drop_or_a_shutdown_arrives() {
    let scene = Scene::start().await;
    let token = IsolationToken::new();
    let sent = pattern(200_000);
    for (is_from_service, shuts_down) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let (near, far) = scene.open(token).await;
        let (mut writer, reader) = if is_from_service { (far, near) } else { (near, far) };
        let write = async {
            writer.write_all(&sent).await.unwrap();
            if shuts_down {
                writer.shutdown().await.unwrap();
                assert_eq!(writer.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            }
            drop(writer);
        };
        assert!(tokio::join!(write, rest(reader)).1 == sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_stalls_holds_up_its_writer_and_no_other_stream() {
    let scene = Scene::start().await;
    let token = IsolationToken::new();
    let (mut writer, stalled) = scene.open(token).await;
    let data = pattern(4 << 20);
    let mut written = 0;
    while let Ok(len) = timeout(MINUTE, writer.write(&data[written..])).await {
        written += len.unwrap();
        assert!(written < data.len(), "the writer was never held up");
    }

    let (mut near, far) = scene.open(token).await;
    assert_eq!(far.circuit().id(), stalled.circuit().id());
    near.write_all(b"past it").await.unwrap();
    drop((near, writer));
    assert_eq!(rest(far).await, b"past it");
    assert!(rest(stalled).await == data[..written]);
}

#[tokio::test(start_paused = true)]
async fn flush_and_shutdown_fail_only_if_the_other_ends_close_has_lost_written_bytes() {
    let scene = Scene::start().await;
    let token = IsolationToken::new();
    let (mut writer, stalled) = scene.open(token).await;
    let data = pattern(1 << 16);
    while timeout(MINUTE, writer.write_all(&data)).await.is_ok() {}
    drop(stalled);
    assert_eq!(soon(writer.read(&mut [0])).await.unwrap(), 0);
    assert_eq!(writer.flush().await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(writer.shutdown().await.unwrap_err().kind(), ErrorKind::BrokenPipe);

    let (mut writer, mut reader) = scene.open(token).await;
    writer.write_u8(1).await.unwrap();
    soon(reader.read_u8()).await.unwrap();
    drop(reader);
    assert_eq!(soon(writer.read(&mut [0])).await.unwrap(), 0);
    writer.flush().await.unwrap();
    writer.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn closing_a_visitors_circuit_resets_its_streams_and_spares_other_visitors() {
    let scene = Scene::start().await;
    let pest = IsolationToken::new();
    let (mut first, accepted) = scene.open(pest).await;
    let (mut second, _accepted) = scene.open(pest).await;
    let (bystander, mut served) = scene.open(IsolationToken::new()).await;

    accepted.circuit().close();
    for stream in [&mut first, &mut second] {
        assert_eq!(soon(stream.read_u8()).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(stream.flush().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    served.write_all(b"still here").await.unwrap();
    drop(served);
    assert_eq!(rest(bystander).await, b"still here");
}
