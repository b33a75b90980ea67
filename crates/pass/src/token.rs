//! What a token is: an input of the VOPRF of <https://www.rfc-editor.org/rfc/rfc9497>
//! (ristretto255-SHA512), and the secret that it yields.

use std::fmt;

use rand::CryptoRng;
use zeroize::{Zeroize, Zeroizing};

/// The paper's batch size, at which the proof adds little to the cost of a pass.
pub const DEFAULT_BATCH: usize = 30;
/// The most tokens in one request.
pub const MAX_BATCH: usize = 100;

pub(crate) type Suite = voprf::Ristretto255;
/// A serialised group element. Decoding it is a group operation, so it stays bytes until needed.
pub(crate) type Element = [u8; 32];
/// The client's random name for a token. The service first sees it at redemption.
pub(crate) type Nonce = [u8; 32];

/// A service's Ed25519 identity key, which its address spells out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ServiceId(pub [u8; 32]);

/// It prints no key, so that the sites which a user visits stay out of logs.
impl fmt::Debug for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ServiceId(..)")
    }
}

/// The VOPRF's input. It names the service, so two services that share a key share no passes.
pub(crate) fn input(service: ServiceId, nonce: &Nonce) -> Zeroizing<Vec<u8>> {
    Zeroizing::new([&b"Tearless pass v1 token"[..], &service.0, nonce].concat())
}

/// The first half of the VOPRF's output, which keys the MAC. The rest is wiped.
pub(crate) fn secret(mut output: sha2::digest::Output<sha2::Sha512>) -> Zeroizing<[u8; 32]> {
    let mut secret = Zeroizing::new([0; 32]);
    secret.copy_from_slice(&output[..32]);
    output[..].zeroize();
    secret
}

/// Lends a generator to `voprf`, which takes an earlier generation of the random traits.
pub(crate) struct VoprfRng<'a, R>(pub(crate) &'a mut R);

impl<R: CryptoRng> rand_core::CryptoRng for VoprfRng<'_, R> {}

impl<R: CryptoRng> rand_core::RngCore for VoprfRng<'_, R> {
    fn next_u32(&mut self) -> u32 {
        self.0.next_u32()
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        self.0.fill_bytes(bytes);
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), rand_core::Error> {
        self.0.fill_bytes(bytes);
        Ok(())
    }
}
