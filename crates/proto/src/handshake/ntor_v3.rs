//! The ntor-v3 handshake, which carries an encrypted message each way
//! (<https://spec.torproject.org/proposals/332-ntor-v3-with-extra-data.html>).

use rand::CryptoRng;
use zeroize::Zeroizing;

use crate::cipher::KeyMaterial;
use crate::crypto::{
    Kdf, RequestKeys, Secret, ZERO_IV, aes256_ctr, authenticate, join_secret, length, sha3,
};
use crate::violation::parse;
use crate::{Violation, X25519Secret};

const PROTOID: &[u8] = b"ntor3-curve25519-sha3_256-1";
const VERIFICATION: &[u8] = b"circuit extend";

/// The side that builds the circuit.
pub struct Client {
    secret: X25519Secret,
    request: Request,
    request_mac: [u8; 32],
}

/// What both sides know once the first message is sent, named as in the proposal.
struct Request {
    id: [u8; 32],
    b: [u8; 32],
    x: [u8; 32],
    bx: Secret<32>,
}

/// What both sides derive from the relay's fresh key.
struct Session {
    y: [u8; 32],
    verify: [u8; 32],
    /// Encrypts the relay's message.
    enc_key: Secret<32>,
    material: KeyMaterial,
}

impl Client {
    /// Starts a handshake that carries `message` to the relay with these keys.
    pub fn new(
        identity: &[u8; 32],
        onion_key: &[u8; 32],
        message: &[u8],
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let secret = X25519Secret::generate(rng);
        let bx = secret.agree(onion_key)?;
        let request = Request { id: *identity, b: *onion_key, x: *secret.public(), bx };
        let keys = request.keys();
        let mut sealed = message.to_vec();
        keys.apply_keystream(&mut sealed);
        let request_mac = request.mac(&keys, &sealed);
        let bytes = [identity, onion_key, &request.x, &sealed[..], &request_mac].concat();
        Ok((Self { secret, request, request_mac }, bytes))
    }

    /// Checks the relay's answer, and returns the keys with the message that it carried.
    pub fn finish(self, reply: &[u8]) -> Result<(KeyMaterial, Vec<u8>), Violation> {
        let (y, proof, sealed) =
            parse("ntor-v3 reply", reply, |r| Ok((r.extract()?, r.take(32)?, r.take_rest())))?;
        let session = self.request.session(y, &self.secret.agree(&y)?);
        authenticate(&self.request.proof(&session, &self.request_mac, sealed), proof)?;
        let mut message = sealed.to_vec();
        aes256_ctr(&session.enc_key, &ZERO_IV, &mut message);
        Ok((session.material, message))
    }
}

/// Answers a client as the relay with these keys. `answer` turns the client's message into ours.
pub fn respond(
    identity: &[u8; 32],
    onion_key: &X25519Secret,
    bytes: &[u8],
    answer: impl FnOnce(&[u8]) -> Result<Vec<u8>, Violation>,
    rng: &mut impl CryptoRng,
) -> Result<(KeyMaterial, Vec<u8>), Violation> {
    let (names, x, sealed, mac) = parse("ntor-v3 request", bytes, |reader| {
        let identity_and_onion_key = reader.take(64)?;
        let x = reader.extract()?;
        let sealed = reader.take_all_but(32)?;
        let mac: [u8; 32] = reader.extract()?;
        Ok((identity_and_onion_key, x, sealed, mac))
    })?;
    authenticate(&[&identity[..], onion_key.public()].concat(), names)?;
    let request = Request { id: *identity, b: *onion_key.public(), x, bx: onion_key.agree(&x)? };
    let keys = request.keys();
    authenticate(&request.mac(&keys, sealed), &mac)?;
    let mut message = sealed.to_vec();
    keys.apply_keystream(&mut message);

    let mut sealed = answer(&message)?;
    let secret = X25519Secret::generate(rng);
    let session = request.session(*secret.public(), &secret.agree(&x)?);
    aes256_ctr(&session.enc_key, &ZERO_IV, &mut sealed);
    let proof = request.proof(&session, &mac, &sealed);
    Ok((session.material, [&session.y[..], &proof, &sealed].concat()))
}

/// The prefix that separates one use of a hash from the others.
fn tweak(name: &str) -> Vec<u8> {
    let label = [PROTOID, b":", name.as_bytes()].concat();
    [&length(&label)[..], &label].concat()
}

fn suffix() -> Vec<u8> {
    [PROTOID, &length(VERIFICATION), VERIFICATION].concat()
}

impl Request {
    fn keys(&self) -> RequestKeys {
        RequestKeys::derive(&[
            &tweak("kdf_phase1"),
            &self.bx[..],
            &self.id,
            &self.x,
            &self.b,
            &suffix(),
        ])
    }

    fn mac(&self, keys: &RequestKeys, sealed: &[u8]) -> [u8; 32] {
        let key = &keys.mac_key[..];
        sha3(&[&tweak("msg_mac"), &length(key), key, &self.id, &self.b, &self.x, sealed])
    }

    fn session(&self, y: [u8; 32], xy: &Secret<32>) -> Session {
        let Self { id, b, x, bx } = self;
        let secret = join_secret(&[&xy[..], &bx[..], id, b, x, &y, &suffix()]);
        let seed = Zeroizing::new(sha3(&[&tweak("key_seed"), &secret]));
        let verify = sha3(&[&tweak("verify"), &secret]);
        let mut kdf = Kdf::new(&[&tweak("kdf_final"), &seed[..]]);
        Session { y, verify, enc_key: kdf.take(), material: KeyMaterial(kdf.take()) }
    }

    /// AUTH, the relay's proof that it holds the secret half of `b`.
    fn proof(&self, session: &Session, mac: &[u8; 32], sealed: &[u8]) -> [u8; 32] {
        let Self { id, b, x, .. } = self;
        let Session { y, verify, .. } = session;
        let label = tweak("auth_final");
        sha3(&[&label, verify, id, b, y, x, mac, &length(sealed), sealed, PROTOID, b"Server"])
    }
}
