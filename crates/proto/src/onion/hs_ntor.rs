//! The key schedule between a client and a service (rend-spec-v3, sections 3.3.2 and 4.2.1).

use zeroize::Zeroizing;

use super::Subcredential;
use crate::cipher::KeyMaterial;
use crate::crypto::{Secret, join_secret, onion_mac, shake};

const PROTOID: &[u8] = b"tor-hs-ntor-curve25519-sha3-256-1";

fn label(name: &str) -> Vec<u8> {
    [PROTOID, b":", name.as_bytes()].concat()
}

/// What a service's proof says of the post-quantum upgrade. A rendezvous point sees only 32 bytes
/// that look random, and can turn none of these into another.
#[derive(Clone, Copy)]
pub(super) enum Verdict {
    /// It was not asked for. This is the proof of the specification.
    Classical,
    /// The service has the descriptor's ML-KEM key that the client named.
    KeyHeld,
    /// It does not, or the client named none.
    KeyMissing,
}

/// What both sides know once the introduction is sent, named as in the specification.
pub(super) struct Transcript {
    pub(super) auth_key: [u8; 32],
    pub(super) b: [u8; 32],
    pub(super) x: [u8; 32],
    pub(super) xb: Secret<32>,
}

impl Transcript {
    /// The cipher key, then the MAC key, of the introduction.
    pub(super) fn introduction_keys(&self, subcredential: &Subcredential) -> Secret<64> {
        let Self { auth_key, b, x, xb } = self;
        let extract = label("hs_key_extract");
        let expand = label("hs_key_expand");
        shake(&[&xb[..], auth_key, x, b, PROTOID, &extract, &expand, &subcredential.0])
    }

    /// The hop's keys, and the service's proof that it holds the key behind `b`.
    pub(super) fn rendezvous(
        &self,
        y: &[u8; 32],
        xy: &Secret<32>,
        verdict: Verdict,
    ) -> (KeyMaterial, [u8; 32]) {
        let Self { auth_key, b, x, xb } = self;
        let secret = join_secret(&[&xy[..], &xb[..], auth_key, b, x, y, PROTOID]);
        let seed = Zeroizing::new(onion_mac(&secret, &label("hs_key_extract")));
        let verify = onion_mac(&secret, &label("hs_verify"));
        let verdict: &[u8] = match verdict {
            Verdict::Classical => b"",
            Verdict::KeyHeld => b"Tearless pq-upgrade key held",
            Verdict::KeyMissing => b"Tearless pq-upgrade key missing",
        };
        let transcript = [&verify[..], auth_key, b, y, x, PROTOID, b"Server", verdict].concat();
        let material = KeyMaterial(shake(&[&seed[..], &label("hs_key_expand")]));
        (material, onion_mac(&transcript, &label("hs_mac")))
    }
}
