//! The handshakes that add a relay to a circuit, and the choice between them
//! (tor-spec, section 5.1).

pub(crate) mod extensions;
mod fast;
pub mod ntor;
pub mod ntor_v3;
mod responder;

use std::fmt;

use rand::CryptoRng;

use crate::cipher::{KeyMaterial, Suite};
use crate::flow::FlowParams;
use crate::violation::{parse, take_long};
use crate::{Target, Violation};
pub use extensions::Features;
pub use responder::{answer_create, extended_body, parse_extend};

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
}

/// A handshake that awaits the relay's answer.
pub(crate) enum Pending {
    Fast(fast::Client),
    Ntor(ntor::Client),
    NtorV3(ntor_v3::Client, Features),
}

impl Pending {
    /// Starts the best handshake that `target` offers, and returns the body of its CREATE_FAST or
    /// CREATE2 cell.
    pub(crate) fn start(
        target: &Target,
        params: &FlowParams,
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let Some(onion_key) = &target.onion_key else {
            let (client, body) = fast::Client::new(rng);
            return Ok((Self::Fast(client), body));
        };
        let offered = target.capabilities;
        let (pending, kind, data) = match target.identity().ed25519.filter(|_| offered.ntor_v3) {
            Some(identity) => {
                let congestion_control = offered.congestion_control && params.increment().is_some();
                let features = Features::best(congestion_control, offered.cgo);
                let (client, data) =
                    ntor_v3::Client::new(&identity, onion_key, &features.encode([]), rng)?;
                (Self::NtorV3(client, features), NTOR_V3, data)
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
        let tor1 = |handshake, material| Agreement {
            handshake,
            suite: Suite::Tor1,
            sendme_increment: None,
            material,
        };
        match self {
            Self::Fast(client) => Ok(tor1(Handshake::Fast, client.finish(body)?)),
            Self::Ntor(client) => Ok(tor1(Handshake::Ntor, client.finish(reply()?)?)),
            Self::NtorV3(client, asked) => {
                let (material, message) = client.finish(reply()?)?;
                let sendme_increment = extensions::parse_reply(&message)?;
                // CGO is not acknowledged and needs congestion control, so only a plain request
                // for congestion control may be declined.
                let acceptable = match sendme_increment {
                    Some(increment) => asked != Features::Plain && params.accepts(increment),
                    None => asked != Features::Cgo,
                };
                if !acceptable {
                    return Err(Violation::BadNegotiation);
                }
                let suite = if asked == Features::Cgo { Suite::Cgo } else { Suite::Tor1 };
                Ok(Agreement { handshake: Handshake::NtorV3, suite, sendme_increment, material })
            }
        }
    }
}
