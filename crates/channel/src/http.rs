//! HTTP/1.0 to a relay's directory, inside a circuit (dir-spec, section 6).

use std::io::Read;
use std::time::Duration;

use tearless_host::off_reactor;
use tokio::time::timeout;

use crate::{Circuit, Error};

const MAX_HEADER_BYTES: usize = 16 * 1024;
const SILENCE: Duration = Duration::from_secs(30);
/// The log2 of the largest Zstandard window; tor's are smaller.
const ZSTD_WINDOW_LOG: u32 = 24;

/// Gets `path`, whose body may be `limit` bytes long, before and after decompression.
pub async fn get(
    circuit: &Circuit,
    path: &str,
    headers: &[(&str, String)],
    limit: usize,
) -> Result<Vec<u8>, Error> {
    let headers: String =
        headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    exchange(circuit, &format!("GET {path} HTTP/1.0\r\n{headers}\r\n"), limit).await
}

/// Posts `body` to `path`.
pub async fn post(circuit: &Circuit, path: &str, body: &str) -> Result<(), Error> {
    let request = format!("POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    exchange(circuit, &request, 1024).await.map(drop)
}

async fn exchange(circuit: &Circuit, request: &str, limit: usize) -> Result<Vec<u8>, Error> {
    let stream = circuit.connect_to_directory()?;
    timeout(SILENCE, stream.write_all(request.as_bytes())).await??;
    let (mut reply, mut chunk) = (Vec::new(), vec![0; 16 * 1024]);
    while let len @ 1.. = timeout(SILENCE, stream.read(&mut chunk)).await?? {
        reply.extend(&chunk[..len]);
        if reply.len() > MAX_HEADER_BYTES + limit {
            // The rest would keep coming, and an endless reply can mark the circuit.
            circuit.close();
            return Err(Error::BadReply("too long"));
        }
    }
    // A long run of empty blocks takes seconds to decompress.
    if reply.len() > 1 << 17 { off_reactor(|| parse(&reply, limit)) } else { parse(&reply, limit) }
}

/// The decompressed body of a successful reply.
fn parse(reply: &[u8], limit: usize) -> Result<Vec<u8>, Error> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    let head = &reply[..reply.len().min(MAX_HEADER_BYTES)];
    let Ok(httparse::Status::Complete(header_len)) = response.parse(head) else {
        return Err(Error::BadReply("not HTTP"));
    };
    if let Some(status) = response.code.filter(|&status| status != 200) {
        return Err(Error::Status(status));
    }
    let mut headers = response.headers.iter();
    let encoding = headers.find(|header| header.name.eq_ignore_ascii_case("Content-Encoding"));

    let mut rest = &reply[header_len..];
    let mut body = Vec::new();
    // A body may be several compressed streams, one after the other.
    while !rest.is_empty() {
        let (before, room) = (rest.len(), (limit + 1 - body.len()) as u64);
        let read = match encoding.map_or(&b"identity"[..], |header| header.value) {
            b"identity" => (&mut rest).take(room).read_to_end(&mut body),
            b"deflate" => {
                flate2::bufread::ZlibDecoder::new(&mut rest).take(room).read_to_end(&mut body)
            }
            b"x-zstd" => zstd::Decoder::with_buffer(&mut rest).and_then(|mut decoder| {
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                decoder.take(room).read_to_end(&mut body)
            }),
            _ => return Err(Error::BadReply("in an unknown encoding")),
        };
        if body.len() > limit {
            return Err(Error::BadReply("too long"));
        }
        if read.is_err() || rest.len() == before {
            return Err(Error::BadReply("badly compressed"));
        }
    }
    Ok(body)
}

#[cfg(test)]
pub(crate) mod fuzz;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ENCODINGS: [&str; 3] = ["identity", "deflate", "x-zstd"];

    fn reply(encoding: &str, parts: &[&[u8]]) -> Vec<u8> {
        let mut reply =
            format!("HTTP/1.0 200 OK\r\ncontent-encoding: {encoding}\r\n\r\n").into_bytes();
        for &part in parts {
            match encoding {
                "deflate" => {
                    let mut encoder =
                        flate2::read::ZlibEncoder::new(part, flate2::Compression::fast());
                    encoder.read_to_end(&mut reply).map(drop).unwrap();
                }
                "x-zstd" => reply.extend(zstd::encode_all(part, 1).unwrap()),
                _ => reply.extend(part),
            }
        }
        reply
    }

    #[test]
    fn concatenated_streams_are_joined() {
        for encoding in ENCODINGS {
            assert_eq!(parse(&reply(encoding, &[b"one ", b"two"]), 7).unwrap(), b"one two");
        }
    }

    #[test]
    fn a_compression_bomb_is_refused() {
        for encoding in ENCODINGS {
            let bomb = reply(encoding, &[&vec![0; 1 << 20]]);
            assert_eq!(parse(&bomb, 50_000), Err(Error::BadReply("too long")));
        }
    }

    #[test]
    fn so_is_one_made_of_many_small_streams() {
        for encoding in ENCODINGS {
            let bomb = reply(encoding, &[&[0; 1000][..]; 51]);
            assert_eq!(parse(&bomb, 50_000), Err(Error::BadReply("too long")));
        }
    }

    #[test]
    fn a_stream_that_is_cut_short_is_refused() {
        for encoding in ["deflate", "x-zstd"] {
            let (head, whole) = (reply(encoding, &[]).len(), reply(encoding, &[b"one two three"]));
            for len in head + 1..whole.len() {
                assert_eq!(parse(&whole[..len], 100), Err(Error::BadReply("badly compressed")));
            }
        }
    }

    #[test]
    fn a_failure_is_reported_by_its_status() {
        assert_eq!(parse(b"HTTP/1.0 404 Not found\r\n\r\n", 10), Err(Error::Status(404)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_reply_never_exceeds_the_limit(
            encoding in 0..3usize,
            body in prop::collection::vec(0..4u8, 0..300),
            at: prop::sample::Index,
            byte: u8,
        ) {
            let mut reply = reply(ENCODINGS[encoding], &[&body]);
            prop_assert_eq!(parse(&reply, 200).ok(), (body.len() <= 200).then_some(body));
            *at.get_mut(&mut reply) = byte;
            prop_assert!(parse(&reply, 200).unwrap_or_default().len() <= 200);
        }
    }
}
