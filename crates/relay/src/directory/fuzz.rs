//! The fuzzing target of this crate, and the harnesses for its directory (`docs/development/fuzzing.md`).

use std::time::Duration;

use data_encoding::BASE64_NOPAD;
use tearless_fuzz::{Harness, Input};
use tearless_proto::onion::{BlindedSecret, Descriptor};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

use super::*;

#[test]
fn relay_withstands_the_kept_inputs() {
    tearless_fuzz::run("relay", &[REQUEST, ONION_STORE, crate::keys::fuzz::KEY_FILE]);
}

const REQUEST: Harness = Harness {
    check: |mut input| {
        let cut = input.u8();
        let bytes = input.0;
        let whole = request::parse(bytes);
        // How the bytes are cut into cells changes nothing.
        if let Some(early) = request::parse(&bytes[..bytes.len().saturating_sub(cut.into())]) {
            assert_eq!(Some(early), whole);
        }
    },
    seeds: || {
        let base64 = BASE64_NOPAD.encode(&[1; 32]);
        let hex = "AB".repeat(20);
        let paths = [
            "status-vote/current/consensus-microdesc/AB+CD.z".to_owned(),
            format!("micro/d/{base64}-{base64}.z"),
            format!("keys/fp/{hex}+{hex}"),
            format!("keys/fp-sk/{hex}-{hex}"),
            format!("post-quantum/keys/{}", "AB".repeat(32)),
            format!("hs/3/{base64}"),
            "keys/all".to_owned(),
        ];
        let headers =
            "Accept-Encoding: deflate\r\nIf-Modified-Since: Sun, 06 Nov 1994 08:49:37 GMT";
        let gets = paths.map(|path| format!("\x01GET /tor/{path} HTTP/1.0\r\n{headers}\r\n\r\n"));
        let posts = ["", "hs/3/publish"]
            .map(|path| format!("\x01POST /tor/{path} HTTP/1.0\r\nContent-Length: 2\r\n\r\nabc"));
        tearless_fuzz::texts(gets.into_iter().chain(posts))
    },
};

/// Uploads of four bytes each: the key, the revision, the length, and the minutes that then pass.
const ONION_STORE: Harness = Harness {
    check: |Input(script)| {
        const LIMIT: usize = 600;
        static ENVELOPE: std::sync::LazyLock<Mutex<DescriptorEnvelope>> =
            std::sync::LazyLock::new(|| envelope().into());
        let mut store = Store::new(LIMIT);
        let mut now = SystemTime::UNIX_EPOCH;
        let mut envelope = lock(&ENVELOPE);
        for &[key, revision, len, minutes] in script.as_chunks().0.iter().take(64) {
            let id = [key % 16; 32];
            let text = vec![revision; usize::from(len) + 1];
            let before = store.fetch(&id, now);
            envelope.blinded_id = id;
            envelope.revision = revision.into();
            envelope.expires = now + Descriptor::LIFETIME;
            let is_newer = before.as_ref().is_none_or(|before| before[0] < revision);
            assert_eq!(store.insert(&envelope, &text, now), is_newer);
            assert_eq!(store.fetch(&id, now), if is_newer { Some(text.into()) } else { before });
            let held = (0..16).filter_map(|key| store.fetch(&[key; 32], now));
            assert!(held.map(|text| text.len()).sum::<usize>() <= LIMIT);
            now += Duration::from_secs(60 * u64::from(minutes));
        }
    },
    seeds: || vec![vec![1, 1, 250, 1, 1, 2, 250, 1, 2, 1, 250, 200, 3, 1, 250, 0]],
};

fn envelope() -> DescriptorEnvelope {
    let now = SystemTime::UNIX_EPOCH;
    let rng = &mut rand::rng();
    let identity = ExpandedKeypair::from(&Keypair::from_bytes(&[1; 32])).into();
    let keys = BlindedSecret::new(&identity, TimePeriod::from_parts(1440, 1, 0), rng).unwrap();
    let descriptor = Descriptor {
        revision: 0,
        offer: Default::default(),
        kem_key: None,
        defences: Default::default(),
        introduction_points: Vec::new(),
    };
    DescriptorEnvelope::verify(&descriptor.encode(&keys, now, rng).unwrap(), now).unwrap()
}
