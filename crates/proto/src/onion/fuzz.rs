//! Fuzzing harnesses for introduction, rendezvous and proofs of work.

use std::sync::LazyLock;

use tearless_fuzz::{Harness, Input, chunk};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

pub(crate) use super::descriptor::fuzz::{CERTIFICATE, INNER, MIDDLE, OUTER};
use super::hs_ntor::Transcript;
use super::*;
use crate::crypto::{RequestKeys, onion_mac};
use crate::fuzz::fixtures::{KEM_KEY, NTOR_KEY, assert_is_coherent, rng, specifiers};
use crate::handshake::{Agreement, Features};
use crate::{Violation, X25519Secret};

pub(super) const OFFER: ServiceCapabilities =
    ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: true };
const PROOF: Proof =
    Proof { effort: 1, seed_head: [5; 4], work: Work { nonce: [0; 16], solution: [0; 16] } };

pub(super) static SERVICE: LazyLock<BlindedSecret> = LazyLock::new(|| {
    let identity = ExpandedKeypair::from(&Keypair::from_bytes(&[4; 32])).into();
    BlindedSecret::new(&identity, TimePeriod::from_parts(1440, 1, 43_200), &mut rng()).unwrap()
});
static AUTH_KEY: LazyLock<Keypair> = LazyLock::new(|| Keypair::from_bytes(&[5; 32]));

pub(super) fn point() -> IntroductionPoint {
    IntroductionPoint {
        specifiers: specifiers(),
        onion_key: [6; 32],
        auth_key: AUTH_KEY.verifying_key().to_bytes(),
        encryption_key: *NTOR_KEY.public(),
    }
}

pub(crate) fn offer(input: &mut Input<'_>) -> ServiceCapabilities {
    let [congestion_control, cgo, post_quantum] = input.flags();
    ServiceCapabilities { sendme_increment: congestion_control.then_some(31), cgo, post_quantum }
}

/// A client's request to the one service.
pub(crate) fn introduce(offer: ServiceCapabilities) -> (PendingRendezvous, Vec<u8>) {
    let meeting =
        RendezvousPoint { specifiers: specifiers(), onion_key: [7; 32], cookie: Cookie([8; 20]) };
    let subcredential = &SERVICE.public.subcredential;
    let credential = Credential::Work(PROOF);
    let descriptor = Descriptor {
        revision: 0,
        offer,
        kem_key: Some(KEM_KEY.public().clone()),
        defences: Defences::default(),
        introduction_points: Vec::new(),
    };
    PendingRendezvous::for_descriptor(
        &point(),
        subcredential,
        &descriptor,
        &meeting,
        credential,
        &mut rng(),
    )
    .unwrap()
}

/// The service's side of the new hop, and the body of RENDEZVOUS2.
pub(crate) fn answer(
    request: &[u8],
    offer: ServiceCapabilities,
) -> Result<(Agreement, Vec<u8>), Violation> {
    let sealed = Sealed::parse(request)?;
    assert!(request[request.len() - 32..].starts_with(&sealed.id().0));
    let periods = std::slice::from_ref(&SERVICE.public);
    let introduction = sealed.open(&point().auth_key, &NTOR_KEY, periods)?;
    let (agreement, reply) =
        introduction.answer(offer, std::slice::from_ref(&KEM_KEY), &mut rng())?;
    assert_is_coherent(&agreement);
    assert!(agreement.upgrade.is_none() || offer.upgrades());
    Ok((agreement, reply[20..].to_vec()))
}

/// The message, or all of it that comes before the MAC and the signature.
pub(crate) const ESTABLISH_INTRO: Harness = Harness {
    check: |mut input| {
        let [is_signed] = input.flags();
        let mut body = input.0.to_vec();
        if is_signed {
            body.extend(onion_mac(&[9; 20], &body));
            let signature = AUTH_KEY.sign(&[b"Tor establish-intro cell v1", &body[..]].concat());
            body.extend(chunk(signature.to_bytes()));
        }
        if let Ok((_, Some(RateLimit { per_second, burst }))) =
            verify_establish_intro(&body, &[9; 20])
        {
            assert!(burst == 0 || (per_second <= burst && burst <= i32::MAX as u64));
        }
    },
    seeds: || {
        let limit = RateLimit { per_second: 25, burst: 200 };
        let body = establish_intro(&AUTH_KEY, &[9; 20], Some(limit));
        vec![[&[0], &body[..]].concat(), [&[1], &body[..body.len() - 32 - 66]].concat()]
    },
};

pub(crate) const INTRODUCE: Harness =
    Harness { check: |Input(body)| drop(answer(body, OFFER)), seeds: || vec![introduce(OFFER).1] };

/// The outer extensions and the plaintext of a request whose MAC is right.
pub(crate) const SEALED_INTRODUCE: Harness = Harness {
    check: |mut input| {
        static KEYS: LazyLock<([u8; 32], RequestKeys)> = LazyLock::new(|| {
            let client = X25519Secret::from_bytes(&[10; 32]);
            let auth_key = point().auth_key;
            let b = *NTOR_KEY.public();
            let x = *client.public();
            let transcript = Transcript { auth_key, b, x, xb: client.agree(&b).unwrap() };
            (x, transcript.introduction_keys(&SERVICE.public.subcredential))
        });
        let offer = offer(&mut input);
        let outer = input.chunk();
        let (x, keys) = &*KEYS;
        let mut secret = input.0.to_vec();
        keys.apply_keystream(&mut secret);
        let mut body = [&[0; 20][..], &[2, 0, 32], &point().auth_key, outer, x, &secret].concat();
        body.extend(onion_mac(&*keys.mac_key, &body));
        drop(answer(&body, offer));
    },
    seeds: || {
        let list = Features::PostQuantum.encode(Some(&PROOF.encode()), &[0; 8]);
        let relay = specifiers();
        let secret = [&[8; 20][..], &list, &[1, 0, 32], &[7; 32], relay.as_bytes()].concat();
        let seed = |outer: &[u8]| [vec![7], chunk(outer), secret.clone()].concat();
        vec![seed(&[0]), seed(&[1, 225, 2, 0, 0])]
    },
};

pub(crate) const RENDEZVOUS: Harness = Harness {
    check: |Input(body)| {
        static HONEST: LazyLock<Vec<u8>> = LazyLock::new(|| (RENDEZVOUS.seeds)().remove(0));
        assert_eq!(introduce(OFFER).0.finish(body).is_ok(), body.starts_with(&HONEST));
    },
    seeds: || vec![answer(&introduce(OFFER).1, OFFER).unwrap().1[..64].to_vec()],
};

pub(crate) const PROOF_OF_WORK: Harness = Harness {
    check: |Input(body)| {
        assert!(Work::from_bytes(body).is_none_or(|work| work.to_bytes() == body));
        if let Ok(Some(proof)) = Proof::parse(body) {
            assert!(body.starts_with(&proof.encode()));
            let _verdict = puzzle(proof.effort).check(&proof.work);
        }
    },
    seeds: || {
        let solver = &mut tearless_equix::Solver::new();
        let work = (0..).find_map(|nonce| puzzle(1).attempt(solver, nonce)).unwrap();
        vec![PROOF.encode(), Proof { work, ..PROOF }.encode()]
    },
};

fn puzzle(effort: u32) -> Puzzle {
    Puzzle::for_introduction(&SERVICE.public.id, &Seed([5; 32]), effort)
}
