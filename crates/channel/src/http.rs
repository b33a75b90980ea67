//! Speaks HTTP/1.0 to a relay's directory, inside a circuit
//! (<https://spec.torproject.org/dir-spec/general-use-http-urls.html>).

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use lzma_rust2::LzmaReader;
use tearless_host::off_reactor;
use tokio::time::timeout;

use crate::{Circuit, Error};

const MAX_HEADER_BYTES: usize = 16 * 1024;
/// Longer replies are parsed off the reactor, since a run of empty blocks can take seconds.
const MAX_INLINE_BYTES: usize = 128 * 1024;
/// A request fails when nothing has come for this long.
const SILENCE: Duration = Duration::from_secs(30);
/// The log2 of the largest Zstandard window; tor's are smaller.
const ZSTD_WINDOW_LOG: u32 = 24;
/// The most memory that tor itself gives an LZMA decoder.
const LZMA_KIBIBYTES: u32 = 16 * 1024;

/// The encodings that we can read, as tor lists them. It names none over an anonymous circuit.
pub const ENCODINGS: &str = "x-tor-lzma, x-zstd, deflate, gzip, identity";

/// Gets `path`, whose body may be `limit` bytes long, before and after decompression.
pub async fn get(
    circuit: &Circuit,
    path: &str,
    headers: &[(&str, String)],
    limit: usize,
) -> Result<Vec<u8>, Error> {
    get_beside_others(circuit, path, headers, limit, 1).await
}

/// Like [`get`], on a circuit that is busy with other replies. The timeout is multiplied by
/// `timeout_factor`, because those may keep this one waiting.
pub async fn get_beside_others(
    circuit: &Circuit,
    path: &str,
    headers: &[(&str, String)],
    limit: usize,
    timeout_factor: u32,
) -> Result<Vec<u8>, Error> {
    exchange(circuit, &head(circuit, "GET", path, headers), limit, timeout_factor * SILENCE).await
}

/// Posts `body` to `path`.
pub async fn post(circuit: &Circuit, path: &str, body: &str) -> Result<(), Error> {
    let head = head(circuit, "POST", path, &[("Content-Length", body.len().to_string())]);
    exchange(circuit, &(head + body), 1024, SILENCE).await.map(drop)
}

/// The start of a request, laid out as tor's is.
fn head(circuit: &Circuit, method: &str, path: &str, headers: &[(&str, String)]) -> String {
    // A lone hop is named by the address that we dialled, and any other by its IPv4 address.
    let address = match circuit.path() {
        [_, .., last] => {
            last.specifiers.addresses().iter().copied().min_by_key(SocketAddr::is_ipv6)
        }
        _ => Some(circuit.link().peer().address),
    };
    let host = address.map(|address| address.to_string()).unwrap_or_default();
    let host = host.strip_suffix(":80").unwrap_or(&host);
    let headers: String =
        headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("{method} {path} HTTP/1.0\r\nHost: {host}\r\n{headers}\r\n")
}

async fn exchange(
    circuit: &Circuit,
    request: &str,
    limit: usize,
    silence: Duration,
) -> Result<Vec<u8>, Error> {
    let stream = circuit.connect_to_directory()?;
    timeout(silence, stream.write_all(request.as_bytes())).await??;
    let mut reply = Vec::new();
    let mut chunk = vec![0; 16 * 1024];
    while let len @ 1.. = timeout(silence, stream.read(&mut chunk)).await?? {
        reply.extend(&chunk[..len]);
        if reply.len() > MAX_HEADER_BYTES + limit {
            // The rest would keep coming, and an endless reply can mark the circuit.
            circuit.close();
            return Err(Error::BadReply("too long"));
        }
    }
    if reply.len() > MAX_INLINE_BYTES {
        return off_reactor(|| parse(&reply, limit));
    }
    parse(&reply, limit)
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
        let before = rest.len();
        let room = (limit + 1 - body.len()) as u64;
        let read = match encoding.map_or(&b"identity"[..], |header| header.value) {
            b"identity" => (&mut rest).take(room).read_to_end(&mut body),
            b"deflate" => {
                flate2::bufread::ZlibDecoder::new(&mut rest).take(room).read_to_end(&mut body)
            }
            b"gzip" => flate2::bufread::GzDecoder::new(&mut rest).take(room).read_to_end(&mut body),
            // tor sends one stream only. Each further one would cost megabytes to set up.
            b"x-tor-lzma" => {
                LzmaReader::new_mem_limit(std::mem::take(&mut rest), LZMA_KIBIBYTES, None)
                    .and_then(|decoder| decoder.take(room).read_to_end(&mut body))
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

    use super::fuzz::{CONCATENABLE as ENCODINGS, LZMA_SAMPLE, reply};
    use super::*;

    fn lzma_reply(stream: &[u8]) -> Vec<u8> {
        [&reply("x-tor-lzma", &[]), stream].concat()
    }

    #[test]
    fn lzma_is_read_within_the_limits_on_length_and_memory() {
        assert_eq!(parse(&lzma_reply(&LZMA_SAMPLE), 100_000).unwrap(), [0; 100_000]);
        assert_eq!(parse(&lzma_reply(&LZMA_SAMPLE), 99_999), Err(Error::BadReply("too long")));
        let mut huge_dictionary = LZMA_SAMPLE;
        huge_dictionary[4] = 0x40;
        let cut_short = (1..LZMA_SAMPLE.len() - 1).map(|len| &LZMA_SAMPLE[..len]);
        for stream in cut_short.chain([&huge_dictionary[..]]) {
            let refusal = parse(&lzma_reply(stream), 100_000);
            assert_eq!(refusal, Err(Error::BadReply("badly compressed")), "{stream:?}");
        }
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
    fn a_compression_bomb_of_many_small_streams_is_refused() {
        for encoding in ENCODINGS {
            let bomb = reply(encoding, &[&[0; 1000][..]; 51]);
            assert_eq!(parse(&bomb, 50_000), Err(Error::BadReply("too long")));
        }
    }

    #[test]
    fn a_stream_that_is_cut_short_is_refused() {
        for encoding in ["deflate", "gzip", "x-zstd"] {
            let head = reply(encoding, &[]).len();
            let whole = reply(encoding, &[b"one two three"]);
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
        fn a_damaged_lzma_reply_never_exceeds_the_limit(at: prop::sample::Index, byte: u8) {
            let mut stream = LZMA_SAMPLE;
            *at.get_mut(&mut stream) = byte;
            prop_assert!(parse(&lzma_reply(&stream), 200).unwrap_or_default().len() <= 200);
        }

        #[test]
        fn a_damaged_reply_never_exceeds_the_limit(
            encoding in 0..ENCODINGS.len(),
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
