//! Fuzzing harnesses for each layer of a descriptor. A service signs whatever it likes.

use tearless_fuzz::{Harness, Input};
use tearless_pass::{KeyRing, Policy, ServiceId};

use super::*;
use crate::fuzz::fixtures::{rng, today};
use crate::onion::fuzz::{OFFER, SERVICE, point};
use crate::onion::{PowParams, Seed};

const REVISION: u64 = 7;

fn client() -> ClientKey {
    ClientKey::from_bytes(&[11; 32])
}

fn signing_key() -> [u8; 32] {
    SERVICE.signing.verifying_key().to_bytes()
}

fn outer(middle: &[u8]) -> String {
    format!(
        "hs-descriptor 3\ndescriptor-lifetime 180\n{}\nrevision-counter {REVISION}\n{}\n",
        CertificateItem::of_signing_key(&SERVICE, today()),
        document::with_object("superencrypted", MESSAGE, middle),
    )
}

fn signed(text: &str) -> String {
    let signature = SERVICE.signing.sign(&[SIGNATURE_PREFIX, text.as_bytes()].concat());
    format!("{text}signature {}\n", BASE64_NOPAD.encode(&signature.to_bytes()))
}

fn decode(text: &str) {
    let decoded = Descriptor::decode_with(Some(&client()), text, &SERVICE.public, today());
    if let Ok((_, expires)) = decoded {
        assert!(expires <= today() + Duration::from_secs(12 * 3600));
    }
}

/// The outer layer, which may be given a good signature.
pub(crate) const OUTER: Harness = Harness {
    check: |mut input| {
        let [is_signed] = input.flags();
        let text = input.text();
        decode(&if is_signed { signed(&text) } else { text.into() });
    },
    seeds: || {
        let text = outer(&[0; 50]);
        tearless_fuzz::texts([format!("\0{}", signed(&text)), format!("\x01{text}")])
    },
};

pub(crate) const MIDDLE: Harness = Harness {
    check: |Input(text)| {
        let sealed = Layer::middle(&SERVICE.public, REVISION).seal(text.into(), &mut rng());
        decode(&signed(&outer(&sealed)));
    },
    seeds: || {
        let seed = |clients| {
            let (entries, cookie) = client_auth::encode(clients, &SERVICE.public, &mut rng());
            let inner = Layer::inner(&SERVICE.public, REVISION, cookie.as_ref());
            let inner = inner.seal(b"create2-formats 2\n".into(), &mut rng());
            entries + &document::with_object("encrypted", MESSAGE, &inner)
        };
        tearless_fuzz::texts([seed(None), seed(Some(&[client().public()]))])
    },
};

pub(crate) const INNER: Harness = Harness {
    check: |input| {
        let decode = |text: &str| inner::decode(text, REVISION, &signing_key(), today());
        let encode = |read: &_| inner::encode(read, false, &SERVICE.signing, today());
        let Ok(read) = decode(&input.text()) else { return };
        assert!(read.introduction_points.len() <= 20 && read.offer.sendme_increment != Some(0));
        // The first writing may drop a fraction of a second. After that, nothing changes.
        if let Ok(text) = encode(&read) {
            let again = decode(&text).unwrap();
            assert_eq!(encode(&again), Ok(text));
            assert_eq!(
                (again.offer, again.kem_key, again.introduction_points),
                (read.offer, read.kem_key, read.introduction_points)
            );
        }
    },
    seeds: || {
        let mut ring = KeyRing::new(ServiceId([1; 32]), Policy::default());
        let rng = &mut rng();
        (0..2).for_each(|_| ring.rotate(today(), rng));
        let pow = PowParams { seed: Seed([5; 32]), suggested_effort: 9, expires: today() };
        let defences = Defences { pow: Some(pow), pass_keys: ring.published(today()) };
        let seed = |(defences, points)| {
            let introduction_points = vec![point(); points];
            // All zeros is a key that compresses well.
            let kem_key = KemKey::parse(&[0; 1184]).ok().filter(|_| points > 0);
            let whole =
                Descriptor { revision: 0, offer: OFFER, kem_key, defences, introduction_points };
            inner::encode(&whole, true, &SERVICE.signing, today()).unwrap()
        };
        tearless_fuzz::texts([(defences, 0), (Defences::default(), 1)].map(seed))
    },
};

/// All of a certificate but its signature.
pub(crate) const CERTIFICATE: Harness = Harness {
    check: |Input(body)| {
        let bytes = [body, &SERVICE.signing.sign(body).to_bytes()].concat();
        let text = document::with_object("auth-key", "ED25519 CERT", &bytes);
        let items = document::split(&text).unwrap();
        let _named = CertificateItem::AUTH.signer(&items);
        if let Ok(Certified { key: subject, expires }) =
            CertificateItem::AUTH.check(&items, &signing_key(), today())
        {
            assert!(subject == body[7..39] && expires >= today());
        }
    },
    seeds: || {
        let text = CertificateItem::AUTH.issue([1; 32], &SERVICE.signing, today());
        let bytes = document::split(&text).unwrap()[0].object("ED25519 CERT").unwrap();
        vec![bytes[..bytes.len() - 64].to_vec()]
    },
};
