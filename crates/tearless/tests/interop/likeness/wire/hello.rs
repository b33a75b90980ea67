//! Takes a TLS ClientHello apart (<https://www.rfc-editor.org/rfc/rfc8446#section-4.1.2>).

use data_encoding::HEXLOWER;

const SERVER_NAME: u16 = 0;
const PADDING: u16 = 21;
const KEY_SHARE: u16 = 51;

/// Every byte of a hello's record, less what is drawn at random.
#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    /// That of the record, and that of the hello.
    versions: [String; 2],
    session_id_length: usize,
    pub suites: Vec<u16>,
    compression: String,
    /// In their order.
    extensions: Vec<(u16, String)>,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> &'a [u8] {
        self.0.split_off(..length).unwrap()
    }

    fn number(&mut self, length: usize) -> usize {
        self.take(length).iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
    }

    /// What follows a length of `prefix` bytes.
    fn vector(&mut self, prefix: usize) -> &'a [u8] {
        let length = self.number(prefix);
        self.take(length)
    }
}

impl Hello {
    /// Reads the record at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Self {
        let mut record = Reader(bytes);
        let record_version = HEXLOWER.encode(record.take(3));
        let mut handshake = Reader(record.vector(2));
        let length = handshake.0.len();
        assert_eq!(handshake.number(1), 1);
        let mut hello = Reader(handshake.vector(3));
        let version = HEXLOWER.encode(hello.take(2));
        let _random = hello.take(32);
        let session_id_length = hello.vector(1).len();
        let suites =
            hello.vector(2).as_chunks().0.iter().map(|&it| u16::from_be_bytes(it)).collect();
        let compression = HEXLOWER.encode(hello.vector(1));
        let mut rest = Reader(hello.vector(2));
        let mut extensions = Vec::new();
        while !rest.0.is_empty() {
            let kind = rest.number(2) as u16;
            let body = rest.vector(2);
            let outline = match kind {
                SERVER_NAME => outline_name(body),
                PADDING => format!("up to {length} bytes"),
                KEY_SHARE => outline_shares(body),
                _ => HEXLOWER.encode(body),
            };
            extensions.push((kind, outline));
        }
        Self {
            versions: [record_version, version],
            session_id_length,
            suites,
            compression,
            extensions,
        }
    }
}

fn outline_name(body: &[u8]) -> String {
    let name = str::from_utf8(&body[5..]).unwrap();
    let is_random = |label: &str| {
        (4..=25).contains(&label.len())
            && label.bytes().all(|it| matches!(it, b'a'..=b'z' | b'2'..=b'7'))
    };
    name.split('.')
        .map(|it| if is_random(it) { "RANDOM" } else { it })
        .collect::<Vec<_>>()
        .join(".")
}

fn outline_shares(body: &[u8]) -> String {
    let mut shares = Reader(Reader(body).vector(2));
    let mut outlines = Vec::new();
    while !shares.0.is_empty() {
        outlines.push(format!("group {} of {} bytes", shares.number(2), shares.vector(2).len()));
    }
    outlines.join(", ")
}
