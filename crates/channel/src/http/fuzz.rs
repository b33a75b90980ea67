//! Fuzzing harnesses for a directory's replies.

use tearless_fuzz::Harness;

use super::*;

pub(super) const CONCATENABLE: [&str; 4] = ["identity", "deflate", "x-zstd", "gzip"];
/// 100,000 zeros, compressed by `xz --format=lzma -0`.
pub(super) const LZMA_SAMPLE: [u8; 103] = [
    93, 0, 0, 4, 0, 255, 255, 255, 255, 255, 255, 255, 255, 0, 0, 111, 253, 255, 255, 163, 183,
    255, 71, 62, 72, 21, 114, 57, 97, 81, 184, 146, 40, 230, 163, 134, 7, 249, 238, 228, 30, 130,
    211, 47, 197, 58, 60, 1, 75, 177, 126, 201, 138, 138, 77, 47, 163, 13, 217, 127, 166, 227, 140,
    35, 17, 83, 224, 89, 24, 197, 117, 138, 226, 119, 248, 182, 148, 127, 12, 106, 192, 222, 116,
    73, 100, 226, 233, 92, 83, 178, 4, 214, 177, 246, 68, 181, 91, 255, 255, 185, 170, 0, 0,
];

pub(super) fn reply(encoding: &str, streams: &[&[u8]]) -> Vec<u8> {
    let mut reply = format!("HTTP/1.0 200 OK\r\nContent-Encoding: {encoding}\r\n\r\n").into_bytes();
    for &stream in streams {
        match encoding {
            "deflate" => {
                let mut encoder = flate2::bufread::ZlibEncoder::new(stream, Default::default());
                encoder.read_to_end(&mut reply).unwrap();
            }
            "gzip" => {
                let mut encoder = flate2::bufread::GzEncoder::new(stream, Default::default());
                encoder.read_to_end(&mut reply).unwrap();
            }
            "x-zstd" => reply.extend(zstd::bulk::compress(stream, 1).unwrap()),
            _ => reply.extend(stream),
        }
    }
    reply
}

pub const REPLY: Harness = Harness {
    check: |mut input| {
        let limit = input.u16().into();
        assert!(parse(input.0, limit).unwrap_or_default().len() <= limit);
    },
    seeds: || {
        let streams: [&[u8]; 2] = [b"network-status-version 3\n", &[0; 9000]];
        let seed = |encoding| {
            let count = if encoding == "identity" { 1 } else { 2 };
            [vec![64, 0], reply(encoding, &streams[..count])].concat()
        };
        let lzma = [&[64, 0], &reply("x-tor-lzma", &[])[..], &LZMA_SAMPLE].concat();
        CONCATENABLE.map(seed).into_iter().chain([lzma]).collect()
    },
};

/// A body that is soundly compressed, in any pieces, comes back whole unless it is too long.
pub const BODY: Harness = Harness {
    check: |mut input| {
        let limit = input.u16().into();
        let encoding = input.pick(&CONCATENABLE);
        let streams: Vec<_> = input.chunks().take(3).collect();
        let body = streams.concat();
        let expected =
            if body.len() <= limit { Ok(body) } else { Err(Error::BadReply("too long")) };
        assert_eq!(parse(&reply(encoding, &streams), limit), expected);
    },
    seeds: || (0..4).map(|encoding| vec![0, 3, encoding, 0, 1, 7, 0, 2, 8, 9]).collect(),
};
