//! hs-ntor, the key schedule between a client and a service
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>,
//! <https://spec.torproject.org/rend-spec/rendezvous-protocol.html>).

use zeroize::Zeroizing;

use super::Subcredential;
use crate::cipher::KeyMaterial;
use crate::crypto::{Kdf, RequestKeys, Secret, join_secret, onion_mac};

const PROTOID: &[u8] = b"tor-hs-ntor-curve25519-sha3-256-1";

fn label(name: &str) -> Vec<u8> {
    [PROTOID, b":", name.as_bytes()].concat()
}

/// What a service's proof says of the post-quantum upgrade. A rendezvous point sees only 32 bytes
/// that look random, and can turn none of these into another.
#[derive(Clone, Copy)]
pub(super) enum UpgradeStatus {
    /// The upgrade was not asked for, and the proof is that of the specification.
    Classical,
    /// The service has the descriptor's ML-KEM key that the client named.
    KeyHeld,
    /// The service lacks the key that the client named, or the client named none.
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
    /// The keys of the encrypted part of INTRODUCE1.
    pub(super) fn introduction_keys(&self, subcredential: &Subcredential) -> RequestKeys {
        let Self { auth_key, b, x, xb } = self;
        // The two labels are spelt out, since a flood has this done for each of its requests.
        RequestKeys::derive(&[
            &xb[..],
            auth_key,
            x,
            b,
            PROTOID,
            PROTOID,
            b":hs_key_extract",
            PROTOID,
            b":hs_key_expand",
            &subcredential.0,
        ])
    }

    /// The hop's keys, and the service's proof that it holds the key behind `b`.
    pub(super) fn rendezvous(
        &self,
        y: &[u8; 32],
        xy: &Secret<32>,
        status: UpgradeStatus,
    ) -> (KeyMaterial, [u8; 32]) {
        let Self { auth_key, b, x, xb } = self;
        let secret = join_secret(&[&xy[..], &xb[..], auth_key, b, x, y, PROTOID]);
        let seed = Zeroizing::new(onion_mac(&secret, &label("hs_key_extract")));
        let verify = onion_mac(&secret, &label("hs_verify"));
        let status: &[u8] = match status {
            UpgradeStatus::Classical => b"",
            UpgradeStatus::KeyHeld => b"Tearless pq-upgrade key held",
            UpgradeStatus::KeyMissing => b"Tearless pq-upgrade key missing",
        };
        let transcript = [&verify[..], auth_key, b, y, x, PROTOID, b"Server", status].concat();
        let material = KeyMaterial(Kdf::new(&[&seed[..], &label("hs_key_expand")]).take());
        (material, onion_mac(&transcript, &label("hs_mac")))
    }
}
