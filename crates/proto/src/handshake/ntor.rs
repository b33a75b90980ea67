//! The ntor handshake (<https://spec.torproject.org/tor-spec/create-created-cells.html>). Keys are
//! named as in the specification: `b` is the onion key, and `x` and `y` are the ephemeral keys of
//! the client and the relay.

use aws_lc_rs::{hkdf, hmac};
use rand::CryptoRng;
use zeroize::Zeroizing;

use crate::cipher::{KEY_MATERIAL_LEN, KeyMaterial};
use crate::crypto::{Secret, authenticate, join_secret};
use crate::violation::parse;
use crate::{Violation, X25519Secret};

const PROTOID: &[u8] = b"ntor-curve25519-sha256-1";

/// The side that builds the circuit.
pub struct Client {
    identity: [u8; 20],
    onion_key: [u8; 32],
    secret: X25519Secret,
}

impl Client {
    /// Starts a handshake with the relay that has these keys, and returns the first message.
    pub fn new(
        identity: &[u8; 20],
        onion_key: &[u8; 32],
        rng: &mut impl CryptoRng,
    ) -> (Self, Vec<u8>) {
        let secret = X25519Secret::generate(rng);
        let message = [&identity[..], onion_key, secret.public()].concat();
        (Self { identity: *identity, onion_key: *onion_key, secret }, message)
    }

    /// Checks the relay's answer.
    pub fn finish(self, reply: &[u8]) -> Result<KeyMaterial, Violation> {
        let (y, proof) = parse("ntor reply", reply, |r| Ok((r.extract()?, r.take(32)?)))?;
        let inputs = SecretInput {
            xy: self.secret.agree(&y)?,
            xb: self.secret.agree(&self.onion_key)?,
            id: &self.identity,
            b: &self.onion_key,
            x: self.secret.public(),
            y: &y,
        };
        let (material, expected) = derive(&inputs);
        authenticate(expected.as_ref(), proof)?;
        Ok(material)
    }
}

/// Answers a client as the relay with these keys.
pub fn respond(
    identity: &[u8; 20],
    onion_key: &X25519Secret,
    message: &[u8],
    rng: &mut impl CryptoRng,
) -> Result<(KeyMaterial, Vec<u8>), Violation> {
    let (names, x) = parse("ntor request", message, |r| Ok((r.take(52)?, r.extract()?)))?;
    authenticate(&[&identity[..], onion_key.public()].concat(), names)?;
    let secret = X25519Secret::generate(rng);
    let inputs = SecretInput {
        xy: secret.agree(&x)?,
        xb: onion_key.agree(&x)?,
        id: identity,
        b: onion_key.public(),
        x: &x,
        y: secret.public(),
    };
    let (material, proof) = derive(&inputs);
    Ok((material, [secret.public(), proof.as_ref()].concat()))
}

/// The parts of the specification's `secret_input`.
struct SecretInput<'a> {
    xy: Secret<32>,
    xb: Secret<32>,
    id: &'a [u8; 20],
    b: &'a [u8; 32],
    x: &'a [u8; 32],
    y: &'a [u8; 32],
}

/// The hop's keys, and AUTH, the relay's proof that it holds the secret half of `b`.
fn derive(inputs: &SecretInput<'_>) -> (KeyMaterial, hmac::Tag) {
    struct Length;
    impl hkdf::KeyType for Length {
        fn len(&self) -> usize {
            KEY_MATERIAL_LEN
        }
    }
    let SecretInput { ref xy, ref xb, id, b, x, y } = *inputs;
    let label = |name: &[u8]| [PROTOID, name].concat();
    let mac = |name, data| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &label(name)), data);

    let secret = join_secret(&[&xy[..], &xb[..], id, b, x, y, PROTOID]);
    let verify = mac(b":verify", &secret);
    let transcript = [verify.as_ref(), id, b, y, x, PROTOID, b"Server"].concat();
    let mut material = Zeroizing::new([0; KEY_MATERIAL_LEN]);
    hkdf::Salt::new(hkdf::HKDF_SHA256, &label(b":key_extract"))
        .extract(&secret)
        .expand(&[&label(b":key_expand")], Length)
        .and_then(|output| output.fill(&mut *material))
        .expect("HKDF yields far more than this");
    (KeyMaterial(material), mac(b":mac", &transcript))
}
