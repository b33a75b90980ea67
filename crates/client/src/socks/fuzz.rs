//! The fuzzing target for what applications and exits say to a client, and for its wallet file
//! (`docs/development/fuzzing.md`).

use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use futures::FutureExt;
use tearless_fuzz::{Harness, chunk, scratch};
use tearless_proto::relay::{Answer, Begin};

use super::*;
use crate::destination::{Destination, reverse_name, reversed_address};
use crate::isolation::{IsolationToken, Party};
use crate::request::lookup::{best_address, first_name};
use crate::stream_rules::Mapping;
use crate::{dns, http_tunnel, wallet};

const ONION: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";

#[test]
fn client_withstands_the_kept_inputs() {
    tearless_fuzz::run(
        "client",
        &[DESTINATION, SOCKS, WALLET_FILE, dns::tests::HARNESS, http_tunnel::tests::HARNESS],
    );
}

const DESTINATION: Harness = Harness {
    check: |input| check_host(&input.text()),
    seeds: || tearless_fuzz::texts([ONION, "a.example.", "a.exit", "a.local", "[::1]", "10.0.0.1"]),
};

fn check_host(host: &str) {
    if let Ok(mapping) = Mapping::new(host, "a.example") {
        assert_eq!(Mapping::new(&mapping.source(), &mapping.target()), Ok(mapping));
    }
    let Ok(destination) = Destination::parse(host) else { return };
    destination.is_internal();
    match destination {
        Destination::Name(name) => {
            assert!(!format!(".{name}").ends_with(".onion"), "an exit would see an onion address");
            let body = Begin { host: &name, port: 1, preference: IpPreference::Ipv4Only }.encode();
            assert_eq!(Begin::parse_port(&body), Ok(1));
        }
        Destination::Address(address) => {
            assert_eq!(reversed_address(&reverse_name(address)), Some(address));
        }
        Destination::Onion(_) => assert!(host.to_ascii_lowercase().contains(".onion")),
    }
}

/// An exit's RESOLVED, and then an application's bytes, which arrive in two parts.
const SOCKS: Harness = Harness {
    check: |mut input| {
        let answers = Answer::parse_all(input.chunk()).unwrap_or_default();
        let cut = input.u8();
        let bytes = input.0;
        let first = input.take(cut.into());
        let mut socket = tokio::io::join(AsyncReadExt::chain(first, input.0), Vec::new());
        let outcome = negotiate(&mut socket, drop).now_or_never().expect("memory never blocks");
        let (unread, sent) = socket.into_inner();
        assert!(sent.len() <= NOT_AN_HTTP_PROXY.len());
        let Ok((request, early)) = outcome else { return };
        let (first, second) = unread.into_inner();
        assert!(bytes.ends_with(&[&early, first, second].concat()));

        check_host(&request.addr().to_string());
        let origin = origin(&request, &Listener::default(), None);
        Party::of(&origin, ONION.parse().unwrap());
        IsolationToken::of(&origin, &request.addr().to_string(), request.port());
        let is_public = |address| !tearless_dir::is_internal(address);
        let address = best_address(&answers, IpPreference::Ipv6First, is_public);
        assert!(address.is_none_or(is_public));
        for found in [address.map(Resolved::Address), first_name(&answers).map(Resolved::Name)] {
            answer(&request, found.unwrap_or(Resolved::NotFound)).unwrap();
        }
    },
    seeds: || {
        let answers = chunk([&[4, 4, 1, 2, 3, 4][..], &[0, 1, b'a'], &[]].join(&[0; 4][..]));
        let onion = [&[5, 1, 0, 3, ONION.len() as u8], ONION.as_bytes(), &[0, 80]].concat();
        let requests: [&[u8]; 6] = [
            b"\x04\x01\x00\x50\xc0\x00\x02\x01user\0early",
            b"\x04\xf0\x00\x50\x00\x00\x00\x01\0a.example\0",
            b"\x05\x01\x00\x05\xf1\x00\x01\xc0\x00\x02\x01\x00\x00",
            &[&b"\x05\x01\x00\x05\x01\x00\x04"[..], &[1; 18]].concat(),
            &[&b"\x05\x01\x02\x01\x03a.b\x01c"[..], &onion].concat(),
            b"GET / HTTP/1.0\r\n\r\n",
        ];
        requests.map(|request| [&answers[..], &[3], request].concat()).into()
    },
};

/// The file, or all of it but its hash.
const WALLET_FILE: Harness = Harness {
    check: |mut input| {
        let [is_sealed] = input.flags();
        let mut file = input.0.to_vec();
        let home = scratch();
        if is_sealed {
            file.extend(digest(&SHA256, input.0).as_ref());
        }
        std::fs::write(home.path().join("tearless-wallet"), file).unwrap();
        let now = SystemTime::UNIX_EPOCH;
        for entry in wallet::list(home.path(), now).unwrap_or_default() {
            wallet::forget(home.path(), Some(entry.address)).unwrap();
            let left = wallet::list(home.path(), now).unwrap();
            assert!(left.iter().all(|other| other.address != entry.address));
        }
    },
    seeds: || {
        let holding = [&[2; 32][..], &3600u64.to_be_bytes(), &[0; 8], &[1], &[3; 64]].concat();
        let empty = tearless_pass::Wallet::default().encode();
        let one = [&b"\x01tearless-wallet 1\n\0\x01"[..], &[1; 33], &holding].concat();
        let chosen = [&b"\x01tearless-wallet 2\n\0\x01"[..], &[1; 32], &[2, 0]].concat();
        vec![[&[0], &empty[..]].concat(), one, chosen]
    },
};
