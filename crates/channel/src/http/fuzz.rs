//! Fuzzing harnesses for a directory's replies.

use tearless_fuzz::Harness;

use super::*;

const ENCODINGS: [&str; 3] = ["identity", "deflate", "x-zstd"];

fn reply(encoding: &str, streams: &[&[u8]]) -> Vec<u8> {
    let mut reply = format!("HTTP/1.0 200 OK\r\nContent-Encoding: {encoding}\r\n\r\n").into_bytes();
    for &stream in streams {
        match encoding {
            "deflate" => {
                let mut encoder = flate2::bufread::ZlibEncoder::new(stream, Default::default());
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
        ENCODINGS.map(seed).into()
    },
};

/// A body that is soundly compressed, in any pieces, comes back whole unless it is too long.
pub const BODY: Harness = Harness {
    check: |mut input| {
        let (limit, encoding) = (input.u16().into(), input.pick(&ENCODINGS));
        let streams: Vec<_> = input.chunks().take(3).collect();
        let body = streams.concat();
        let expected =
            if body.len() <= limit { Ok(body) } else { Err(Error::BadReply("too long")) };
        assert_eq!(parse(&reply(encoding, &streams), limit), expected);
    },
    seeds: || (0..3).map(|encoding| vec![0, 3, encoding, 0, 1, 7, 0, 2, 8, 9]).collect(),
};
