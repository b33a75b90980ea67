//! Reads an HTTP request to the directory (<https://spec.torproject.org/dir-spec/index.html>).

use std::time::SystemTime;

use data_encoding::{BASE64_NOPAD, HEXUPPER_PERMISSIVE};
use tearless_dir::Certificate;

/// Room for the largest onion descriptor, or for a thousand digests.
const MAX_BYTES: usize = 56 * 1024;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Request<'a> {
    Consensus {
        since: Option<SystemTime>,
        deflate: bool,
    },
    /// The authority certificates with these names, or all of them if none is named.
    Certificates(Vec<CertificateName>),
    Microdescriptors(Vec<[u8; 32]>),
    /// The list of post-quantum keys for the consensus with this digest.
    KeyList([u8; 32]),
    /// The descriptor of the relay itself.
    OwnDescriptor,
    OnionDescriptor([u8; 32]),
    StoreOnionDescriptor(&'a str),
    StoreRelayDescriptor(&'a str),
    /// A request that we refuse with this status.
    Bad(u16),
}

/// Names the certificates of one authority, or only the one for a certain signing key.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct CertificateName {
    authority: [u8; 20],
    signing_key: Option<[u8; 20]>,
}

impl CertificateName {
    pub(super) fn matches(&self, certificate: &Certificate) -> bool {
        self.authority == certificate.authority
            && self.signing_key.is_none_or(|key| key == certificate.signing_key)
    }
}

/// The request at the start of `bytes`, or `None` if more of it is to come.
pub(super) fn parse(bytes: &[u8]) -> Option<Request<'_>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut request = httparse::Request::new(&mut headers);
    let head_len = match request.parse(bytes) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) if bytes.len() <= MAX_BYTES => return None,
        _ => return Some(Request::Bad(400)),
    };
    let header = |name: &str| {
        let header =
            request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
        str::from_utf8(header.value).ok()
    };
    let method = request.method?;
    let path = request.path?;
    if method == "GET" {
        let compressed = path.strip_suffix(".z");
        let deflate = compressed.is_some()
            || header("Accept-Encoding").is_some_and(|list| list.contains("deflate"));
        let since =
            header("If-Modified-Since").and_then(|date| httpdate::parse_http_date(date).ok());
        return Some(
            parse_get(compressed.unwrap_or(path), since, deflate).unwrap_or(Request::Bad(404)),
        );
    }
    let length = header("Content-Length").and_then(|length| length.parse::<usize>().ok());
    let Some(length) =
        length.filter(|&length| method == "POST" && length <= MAX_BYTES.saturating_sub(head_len))
    else {
        return Some(Request::Bad(400));
    };
    Some(match (path, str::from_utf8(bytes[head_len..].get(..length)?)) {
        ("/tor/hs/3/publish", Ok(text)) => Request::StoreOnionDescriptor(text),
        ("/tor/", Ok(text)) => Request::StoreRelayDescriptor(text),
        _ => Request::Bad(400),
    })
}

fn parse_get(path: &str, since: Option<SystemTime>, deflate: bool) -> Option<Request<'static>> {
    let base64 = |text: &str| BASE64_NOPAD.decode(text.as_bytes()).ok()?.try_into().ok();
    let hex = |text: &str| HEXUPPER_PERMISSIVE.decode(text.as_bytes()).ok()?.try_into().ok();
    let path = path.strip_prefix("/tor/")?;
    if let Some(signers) = path.strip_prefix("status-vote/current/consensus-microdesc") {
        // The client checks the signatures itself, so we ignore whose it asks for.
        (signers.is_empty() || signers.starts_with('/'))
            .then_some(Request::Consensus { since, deflate })
    } else if let Some(digests) = path.strip_prefix("micro/d/") {
        let mut digests: Vec<_> = digests.split('-').map(base64).collect::<Option<_>>()?;
        digests.sort_unstable();
        digests.dedup();
        Some(Request::Microdescriptors(digests))
    } else if let Some(list) = path.strip_prefix("keys/fp-sk/").or(path.strip_prefix("keys/fp/")) {
        let entry = |entry: &str| match entry.split_once('-') {
            Some((authority, signing_key)) => Some(CertificateName {
                authority: hex(authority)?,
                signing_key: Some(hex(signing_key)?),
            }),
            None => Some(CertificateName { authority: hex(entry)?, signing_key: None }),
        };
        list.split('+').map(entry).collect::<Option<_>>().map(Request::Certificates)
    } else if let Some(digest) = path.strip_prefix("post-quantum/keys/") {
        HEXUPPER_PERMISSIVE.decode(digest.as_bytes()).ok()?.try_into().ok().map(Request::KeyList)
    } else if path == "server/authority" {
        Some(Request::OwnDescriptor)
    } else if path == "keys/all" {
        Some(Request::Certificates(Vec::new()))
    } else {
        base64(path.strip_prefix("hs/3/")?).map(Request::OnionDescriptor)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn an_endless_or_oversized_request_is_refused() {
        let endless = [&b"GET /"[..], &[b'a'; MAX_BYTES]].concat();
        assert_eq!(parse(&endless), Some(Request::Bad(400)));
        assert_eq!(
            parse(b"POST /tor/ HTTP/1.0\r\nContent-Length: 18446744073709551615\r\n\r\n"),
            Some(Request::Bad(400))
        );
        assert_eq!(parse(b"GET /tor/server/all HTTP/1.0\r\n\r\n"), Some(Request::Bad(404)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_request_is_read_only_once_it_is_whole(id: [u8; 32], body in "\\PC{1,40}", cut: prop::sample::Index, byte: u8) {
            let digest = BASE64_NOPAD.encode(&id);
            let cases = [
                (format!("GET /tor/hs/3/{digest} HTTP/1.0\r\n\r\n"), Request::OnionDescriptor(id)),
                (format!("GET /tor/micro/d/{digest}-{digest}.z HTTP/1.0\r\n\r\n"), Request::Microdescriptors(vec![id])),
                (format!("GET /tor/post-quantum/keys/{} HTTP/1.0\r\n\r\n", HEXUPPER_PERMISSIVE.encode(&id)), Request::KeyList(id)),
                (format!("POST /tor/ HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()), Request::StoreRelayDescriptor(&body)),
            ];
            for (text, request) in cases {
                let mut bytes = text.into_bytes();
                prop_assert_eq!(parse(&bytes), Some(request));
                prop_assert_eq!(parse(&bytes[..cut.index(bytes.len())]), None);
                *cut.get_mut(&mut bytes) = byte;
                let _no_panic = parse(&bytes);
            }
        }
    }
}
