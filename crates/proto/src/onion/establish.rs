//! What services and clients say to an introduction point itself (rend-spec-v3, 3.1 and 3.2).

use tor_llcrypto::pk::ed25519::Keypair;

use crate::Violation;
use crate::crypto::onion_mac;
use crate::violation::parse;

/// The type and length that precede an Ed25519 authentication key.
pub(super) const AUTH_KEY_HEADER: [u8; 3] = [2, 0, 32];

/// The body of ESTABLISH_INTRO, for the circuit whose last hop shares `binding` with us.
pub fn establish_intro(auth_key: &Keypair, binding: &[u8; 20]) -> Vec<u8> {
    let no_extensions = [0];
    let public = auth_key.verifying_key();
    let mut body = [&AUTH_KEY_HEADER[..], public.as_bytes(), &no_extensions].concat();
    body.extend(onion_mac(binding, &body));
    let signature = auth_key.sign(&[&b"Tor establish-intro cell v1"[..], &body].concat());
    body.extend([0, 64]);
    body.extend(signature.to_bytes());
    body
}

/// The status in INTRODUCE_ACK: 0 if the request was passed on to the service.
pub fn parse_introduce_ack(body: &[u8]) -> Result<u16, Violation> {
    parse("INTRODUCE_ACK", body, |reader| reader.take_u16())
}
