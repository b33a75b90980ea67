//! Fuzzing harnesses for relay certificates and key lists, which are signed whatever they hold.

use std::sync::LazyLock;

use tearless_fuzz::{Harness, Input, chunk};

use super::signature::{Domain, FRAME_LEN};
use super::*;
use crate::KemKey;
use crate::fuzz::fixtures::{specifiers, today};

const DESCRIPTOR: &str = "router example\n";

static KEY: LazyLock<MlDsaSecret> = LazyLock::new(|| MlDsaSecret::from_seed(&[1; 32]));
static HONEST: LazyLock<RelayCertificate> = LazyLock::new(|| {
    let onion_key = KemKey::parse(&[0; 1184]).unwrap();
    RelayCertificate::sign(specifiers().identity(), &onion_key, today()..today(), DESCRIPTOR, &KEY)
        .unwrap()
});

pub(crate) const RELAY_CERTIFICATE: Harness = Harness {
    check: |Input(body)| {
        assert!(RelayCertificate::verify(body).is_err());
        let bytes = KEY.sign(Domain::RelayCertificate, body).unwrap();
        if let Ok(read) = RelayCertificate::verify(&bytes) {
            assert!(read.as_bytes() == bytes && body.ends_with(read.onion_key().as_bytes()));
        }
    },
    seeds: || vec![HONEST.as_bytes()[1..][..certificate::LEN - FRAME_LEN].to_vec()],
};

/// A relay's descriptor, in which `@` stands for the lines of a sound certificate.
pub(crate) const RELAY_DESCRIPTOR: Harness = Harness {
    check: |input| {
        static LINES: LazyLock<String> = LazyLock::new(|| {
            HONEST.item().lines().filter(|line| !line.contains('-')).collect::<Vec<_>>().join("\n")
        });
        let text = input.text().replacen('@', &LINES, 2);
        if let Ok(Some(read)) = RelayCertificate::in_descriptor(&text) {
            assert!(read == *HONEST && text.starts_with(&format!("{DESCRIPTOR}pq-")));
        }
    },
    seeds: || {
        let item = HONEST.item();
        let lines: Vec<_> = item.lines().filter(|line| line.contains('-')).collect();
        let item = [lines[0], lines[1], "@", lines[2]].join("\n");
        tearless_fuzz::texts([format!("{DESCRIPTOR}{item}\nrouter-sig-ed25519 x\n")])
    },
};

/// A header, and then entries: sound certificates, each with its start overwritten.
pub(crate) const KEY_LIST: Harness = Harness {
    check: |mut input| {
        assert!(KeyList::verify(input.0, KEY.id()).is_err());
        let mut body = input.chunk().to_vec();
        for start in input.chunks().take(3) {
            body.extend([start, HONEST.as_bytes().get(start.len()..).unwrap_or_default()].concat());
        }
        if let Ok(list) = KeyList::verify(&KEY.sign(Domain::KeyList, &body).unwrap(), KEY.id()) {
            assert!(body.starts_with(list.consensus()));
            assert!(list.certificates().all(|certificate| certificate == *HONEST));
        }
    },
    seeds: || vec![[chunk([&[3; 32][..], &[0, 2]].concat()), chunk([]), chunk([1])].concat()],
};
