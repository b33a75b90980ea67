//! What services and clients say to an introduction point itself: ESTABLISH_INTRO and INTRODUCE_ACK
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>).

use tor_llcrypto::pk::ed25519::{Keypair, PublicKey, Signature};

use crate::Violation;
use crate::crypto::{authenticate, onion_mac};
use crate::handshake::extensions;
use crate::violation::{parse, take_long};

/// The type and length that precede an Ed25519 authentication key.
pub(super) const AUTH_KEY_HEADER: [u8; 3] = [2, 0, 32];
const SIGNATURE_PREFIX: &[u8] = b"Tor establish-intro cell v1";
const DOS_PARAMS_EXTENSION: u8 = 1;
const RATE: u8 = 1;
const BURST: u8 = 2;

/// How many introductions a service wants passed on. If either number is 0, there is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateLimit {
    /// The rate that each introduction point keeps to.
    pub per_second: u64,
    /// How many it passes on at once after a pause.
    pub burst: u64,
}

/// The body of ESTABLISH_INTRO, for the circuit whose last hop shares `binding` with us.
pub fn establish_intro(
    auth_key: &Keypair,
    binding: &[u8; 20],
    limit: Option<RateLimit>,
) -> Vec<u8> {
    let mut body = [&AUTH_KEY_HEADER[..], auth_key.verifying_key().as_bytes()].concat();
    let dos_params = limit.map(encode_limit);
    let extension = dos_params.as_deref().map(|params| (DOS_PARAMS_EXTENSION, params));
    body.extend(extensions::encode_list(extension.as_slice()));
    body.extend(onion_mac(binding, &body));
    let signature = auth_key.sign(&[SIGNATURE_PREFIX, &body].concat());
    body.extend([0, 64]);
    body.extend(signature.to_bytes());
    body
}

/// The fields of ESTABLISH_INTRO, as yet unchecked.
struct EstablishIntro<'a> {
    key_header: &'a [u8],
    auth_key: [u8; 32],
    extensions: Vec<(u8, &'a [u8])>,
    /// The length of what the MAC covers.
    mac_at: usize,
    mac: &'a [u8],
    signature: &'a [u8],
}

/// Checks an ESTABLISH_INTRO that came over the hop with this `binding`, and returns the key
/// that it proves with the limit that it asks for.
pub fn verify_establish_intro(
    body: &[u8],
    binding: &[u8; 20],
) -> Result<([u8; 32], Option<RateLimit>), Violation> {
    let EstablishIntro { key_header, auth_key, extensions: list, mac_at, mac, signature } =
        parse("ESTABLISH_INTRO", body, |reader| {
            Ok(EstablishIntro {
                key_header: reader.take(AUTH_KEY_HEADER.len())?,
                auth_key: reader.extract()?,
                extensions: extensions::take_list(reader)?,
                mac_at: reader.consumed(),
                mac: reader.take(32)?,
                signature: take_long(reader)?,
            })
        })?;
    let signature = signature.try_into().ok().filter(|_| key_header == AUTH_KEY_HEADER);
    let signature = signature.ok_or(Violation::Malformed("ESTABLISH_INTRO"))?;
    authenticate(&onion_mac(binding, &body[..mac_at]), mac)?;
    let signed = [SIGNATURE_PREFIX, &body[..mac_at + mac.len()]].concat();
    PublicKey::from_bytes(&auth_key)
        .and_then(|key| key.verify(&signed, &Signature::from_bytes(signature)))
        .map_err(|_| Violation::BadHandshake)?;
    Ok((auth_key, extensions::find(&list, DOS_PARAMS_EXTENSION).and_then(parse_limit)))
}

/// The body of the extension: a count of two parameters, and the type and value of each.
fn encode_limit(limit: RateLimit) -> Vec<u8> {
    [&[2, RATE][..], &limit.per_second.to_be_bytes(), &[BURST], &limit.burst.to_be_bytes()].concat()
}

/// As in tor, an extension that is cut short or has an unknown parameter is ignored, which leaves
/// the limit to the consensus. One whose values make no sense asks for no limit.
fn parse_limit(extension: &[u8]) -> Option<RateLimit> {
    const UNLIMITED: RateLimit = RateLimit { per_second: 0, burst: 0 };
    let read = parse("rate limit", extension, |reader| {
        let mut limit = UNLIMITED;
        for _ in 0..reader.take_u8()? {
            match (reader.take_u8()?, reader.take_u64()?) {
                (RATE, value) => limit.per_second = value,
                (BURST, value) => limit.burst = value,
                _ => return Ok(None),
            }
        }
        Ok(Some(limit))
    });
    let limit = read.ok()??;
    let is_sensible = (limit.per_second..=i32::MAX as u64).contains(&limit.burst);
    Some(if is_sensible { limit } else { UNLIMITED })
}

/// The status in INTRODUCE_ACK: 0 if the request was passed on to the service.
pub fn parse_introduce_ack(body: &[u8]) -> Result<u16, Violation> {
    parse("INTRODUCE_ACK", body, |reader| reader.take_u16())
}
