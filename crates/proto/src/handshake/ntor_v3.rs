//! The ntor-v3 handshake, which carries an encrypted message each way (proposal 332).

use rand::CryptoRng;
use zeroize::Zeroizing;

use crate::cipher::{KEY_MATERIAL_LEN, KeyMaterial};
use crate::crypto::{Secret, aes256_ctr, authenticate, join_secret, length, sha3, shake};
use crate::violation::parse;
use crate::{Violation, X25519Secret};

const PROTOID: &[u8] = b"ntor3-curve25519-sha3_256-1";
const VERIFICATION: &[u8] = b"circuit extend";
const ZERO_IV: [u8; 16] = [0; 16];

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
    stream: Secret<{ 32 + KEY_MATERIAL_LEN }>,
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
        aes256_ctr(&keys[..32], &ZERO_IV, &mut sealed);
        let request_mac = request.mac(&keys[32..], &sealed);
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
        aes256_ctr(&session.stream[..32], &ZERO_IV, &mut message);
        Ok((session.material(), message))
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
    let (names, x, sealed, mac) = parse("ntor-v3 request", bytes, |r| {
        Ok((r.take(64)?, r.extract()?, r.take_all_but(32)?, r.extract::<[u8; 32]>()?))
    })?;
    authenticate(&[&identity[..], onion_key.public()].concat(), names)?;
    let request = Request { id: *identity, b: *onion_key.public(), x, bx: onion_key.agree(&x)? };
    let keys = request.keys();
    authenticate(&request.mac(&keys[32..], sealed), &mac)?;
    let mut message = sealed.to_vec();
    aes256_ctr(&keys[..32], &ZERO_IV, &mut message);

    let mut sealed = answer(&message)?;
    let secret = X25519Secret::generate(rng);
    let session = request.session(*secret.public(), &secret.agree(&x)?);
    aes256_ctr(&session.stream[..32], &ZERO_IV, &mut sealed);
    let proof = request.proof(&session, &mac, &sealed);
    Ok((session.material(), [&session.y[..], &proof, &sealed].concat()))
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
    /// The cipher key, then the MAC key, of the client's message.
    fn keys(&self) -> Secret<64> {
        shake(&[&tweak("kdf_phase1"), &self.bx[..], &self.id, &self.x, &self.b, &suffix()])
    }

    fn mac(&self, key: &[u8], sealed: &[u8]) -> [u8; 32] {
        sha3(&[&tweak("msg_mac"), &length(key), key, &self.id, &self.b, &self.x, sealed])
    }

    fn session(&self, y: [u8; 32], xy: &Secret<32>) -> Session {
        let Self { id, b, x, bx } = self;
        let secret = join_secret(&[&xy[..], &bx[..], id, b, x, &y, &suffix()]);
        let seed = Zeroizing::new(sha3(&[&tweak("key_seed"), &secret]));
        let verify = sha3(&[&tweak("verify"), &secret]);
        Session { y, verify, stream: shake(&[&tweak("kdf_final"), &seed[..]]) }
    }

    fn proof(&self, session: &Session, mac: &[u8; 32], sealed: &[u8]) -> [u8; 32] {
        let Self { id, b, x, .. } = self;
        let Session { y, verify, .. } = session;
        let label = tweak("auth_final");
        sha3(&[&label, verify, id, b, y, x, mac, &length(sealed), sealed, PROTOID, b"Server"])
    }
}

impl Session {
    fn material(&self) -> KeyMaterial {
        let mut material = Zeroizing::new([0; KEY_MATERIAL_LEN]);
        material.copy_from_slice(&self.stream[32..]);
        KeyMaterial(material)
    }
}
