//! The handshakes that add a relay to a circuit, and the choice between them
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html>).

pub(crate) mod extensions;
mod fast;
pub mod ntor;
pub mod ntor_v3;
mod responder;
mod upgrade;

use std::fmt;

use rand::CryptoRng;

use crate::cipher::{KeyMaterial, Suite};
use crate::flow::FlowParams;
use crate::violation::{parse, take_long};
use crate::{KemKey, Target, Violation};
pub use extensions::Features;
use extensions::Granted;
pub use responder::{OnionKeys, answer_create, extended_body, parse_extend};
pub use upgrade::{Exchange, Protection, Upgrade};
pub(crate) use upgrade::{OnionUpgrade, RelayUpgrade, Turn, Upgraded};

const NTOR: u16 = 2;
const NTOR_V3: u16 = 3;

/// How a hop's keys were agreed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Handshake {
    Fast,
    Ntor,
    NtorV3,
    HsNtor,
}

impl fmt::Display for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fast => "fast",
            Self::Ntor => "ntor",
            Self::NtorV3 => "ntor-v3",
            Self::HsNtor => "hs-ntor",
        })
    }
}

/// The outcome of a handshake: all that a new hop needs.
pub struct Agreement {
    /// The handshake that ran.
    pub handshake: Handshake,
    /// The cipher to use.
    pub suite: Suite,
    /// The cells between SENDMEs under congestion control; `None` means fixed windows.
    pub sendme_increment: Option<u8>,
    /// The keys.
    pub material: KeyMaterial,
    /// If this is set, the keys in `material` carry nothing but the post-quantum upgrade, which
    /// replaces them.
    pub upgrade: Option<Upgrade>,
}

impl Agreement {
    fn tor1(handshake: Handshake, material: KeyMaterial) -> Self {
        Self { handshake, suite: Suite::Tor1, sendme_increment: None, material, upgrade: None }
    }
}

/// A handshake that awaits the relay's answer.
pub(crate) enum ClientHandshake {
    Fast(fast::Client),
    Ntor(ntor::Client),
    NtorV3 { client: ntor_v3::Client, asked: Features, kem_key: Option<KemKey> },
}

impl ClientHandshake {
    /// Starts the best handshake that `target` offers, and returns the body of its CREATE_FAST or
    /// CREATE2 cell.
    pub(crate) fn start(
        target: &Target,
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let offered = target.capabilities;
        // ntor-v3 names the relay by its Ed25519 identity, and only ntor-v3 can ask for features.
        let has_ntor_v3 = offered.ntor_v3 && target.onion_key.is_some();
        let identity = target.identity().ed25519.filter(|_| has_ntor_v3);
        let congestion_control = identity.is_some() && offered.congestion_control;
        let features = Features::best(congestion_control, offered.cgo, offered.post_quantum);
        if target.kem_key.is_some() && features != Features::PostQuantum {
            return Err(Violation::BadNegotiation);
        }
        let Some(onion_key) = &target.onion_key else {
            let (client, body) = fast::Client::new(rng);
            return Ok((Self::Fast(client), body));
        };
        let (pending, kind, data) = match identity {
            Some(identity) => {
                let kem_key = target.kem_key.clone();
                let message = match &kem_key {
                    Some(key) => features.encode(None, &key.id()),
                    None => features.encode(None, &[]),
                };
                let (client, data) = ntor_v3::Client::new(&identity, onion_key, &message, rng)?;
                (Self::NtorV3 { client, asked: features, kem_key }, NTOR_V3, data)
            }
            None => {
                let (client, data) = ntor::Client::new(&target.identity().rsa, onion_key, rng);
                (Self::Ntor(client), NTOR, data)
            }
        };
        let len = data.len() as u16;
        Ok((pending, [&kind.to_be_bytes()[..], &len.to_be_bytes(), &data].concat()))
    }

    /// Checks the body of CREATED_FAST, CREATED2 or EXTENDED2.
    pub(crate) fn finish(self, body: &[u8], params: &FlowParams) -> Result<Agreement, Violation> {
        let reply = || parse("CREATED2", body, take_long);
        match self {
            Self::Fast(client) => Ok(Agreement::tor1(Handshake::Fast, client.finish(body)?)),
            Self::Ntor(client) => Ok(Agreement::tor1(Handshake::Ntor, client.finish(reply()?)?)),
            Self::NtorV3 { client, asked, kem_key } => {
                let (material, message) = client.finish(reply()?)?;
                let Granted { sendme_increment, upgrades } = Granted::parse(&message)?;
                // CGO is not acknowledged and needs congestion control, so only a plain request
                // for congestion control may be declined.
                let acceptable = match sendme_increment {
                    Some(increment) => asked != Features::Plain && params.accepts(increment),
                    None => asked < Features::Cgo,
                };
                // A relay that advertised the upgrade may not decline it, and none may claim one
                // that we did not ask for.
                if !acceptable || upgrades != (asked == Features::PostQuantum) {
                    return Err(Violation::BadNegotiation);
                }
                let suite = if asked >= Features::Cgo { Suite::Cgo } else { Suite::Tor1 };
                let upgrade = upgrades.then_some(Upgrade::Initiate(kem_key));
                Ok(Agreement {
                    handshake: Handshake::NtorV3,
                    suite,
                    sendme_increment,
                    material,
                    upgrade,
                })
            }
        }
    }
}
