//! TOKEN1, the client's request, and TOKEN2, the service's reply.
//!
//! Group elements stay bytes here, so a request that is never paid for costs no group operation.

use sha2::{Digest, Sha256};

use super::fragments::{self, Malformed, Reassembly};
use crate::codec::read_all;
use crate::token::Element;
use crate::{KeyId, MAX_BATCH};

/// The longest answer to a challenge.
pub const MAX_ANSWER_LEN: usize = 64;

const ENQUIRY: u8 = 1;
const TOKENS: u8 = 2;
const PUSH_APPROVAL: u8 = 1;

const ISSUED: u8 = 1;
const PRICE: u8 = 2;
const APPROVAL: u8 = 3;
const REFUSED: u8 = 4;

/// TOKEN1: blinded tokens from [`Batch::request`](crate::Batch::request), or an enquiry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    key: KeyId,
    count: u8,
    tokens: Vec<Element>,
    answer: Vec<u8>,
    /// Asks the service to send [`Reply::Approval`] again when the application grants passes.
    pub push_approval: bool,
}

impl Request {
    const MAX_LEN: usize = 11 + 32 * MAX_BATCH + 1 + MAX_ANSWER_LEN;

    /// Asks what `count` passes would take: at least one, and at most [`MAX_BATCH`].
    pub fn enquiry(key: KeyId, count: usize) -> Self {
        let count = count.clamp(1, MAX_BATCH) as u8;
        Self { key, count, tokens: Vec::new(), answer: Vec::new(), push_approval: false }
    }

    pub(super) fn for_tokens(key: KeyId, tokens: Vec<Element>) -> Self {
        let enquiry = Self::enquiry(key, tokens.len());
        Self { tokens, ..enquiry }
    }

    /// Adds the answer to the service's challenge, of at most [`MAX_ANSWER_LEN`] bytes.
    pub fn with_answer<const N: usize>(self, answer: [u8; N]) -> Self {
        const { assert!(N <= MAX_ANSWER_LEN) };
        Self { answer: answer.to_vec(), ..self }
    }

    /// The key that is to issue.
    pub fn key(&self) -> KeyId {
        self.key
    }

    /// How many passes it is about.
    pub fn count(&self) -> usize {
        self.count.into()
    }

    /// Whether it only asks, and holds no tokens.
    pub fn is_enquiry(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The answer to the service's challenge, which may be empty.
    pub fn answer(&self) -> &[u8] {
        &self.answer
    }

    /// A hash of the key id, count and tokens. Work that covers it pays for no other batch.
    pub fn digest(&self) -> [u8; 32] {
        let hash = Sha256::new_with_prefix("Tearless pass v1 request").chain_update(self.key.0);
        hash.chain_update([self.count]).chain_update(self.tokens.as_flattened()).finalize().into()
    }

    pub(super) fn tokens(&self) -> &[Element] {
        &self.tokens
    }

    /// The bodies of its TOKEN1 messages, to be sent in order.
    pub fn encode(&self) -> Vec<Vec<u8>> {
        let kind = if self.is_enquiry() { ENQUIRY } else { TOKENS };
        let flags = if self.push_approval { PUSH_APPROVAL } else { 0 };
        let tokens = self.tokens.as_flattened();
        let answer_len = [self.answer.len() as u8];
        let fields = [&[kind, flags][..], &self.key.0, &[self.count], tokens, &answer_len];
        fragments::split(&[&fields.concat()[..], &self.answer].concat())
    }

    fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let request = read_all(bytes, |reader| {
            let kind = reader.u8()?;
            let flags = reader.u8()?;
            let key = KeyId(reader.array()?);
            let count = reader.u8().filter(|&count| (1..=MAX_BATCH).contains(&count.into()))?;
            let tokens = match kind {
                ENQUIRY => Vec::new(),
                TOKENS => reader.take(32 * usize::from(count))?.as_chunks().0.to_vec(),
                _ => return None,
            };
            let answer = reader.list(MAX_ANSWER_LEN, |reader| reader.u8())?;
            Some(Self { key, count, tokens, answer, push_approval: flags & PUSH_APPROVAL != 0 })
        });
        request.ok_or(Malformed::Contents)
    }
}

/// The evaluated tokens of one batch, and the proof that one key evaluated them all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evaluations {
    pub(super) elements: Vec<Element>,
    pub(super) proof: [u8; 64],
}

/// Why a service issues nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The key is unknown or no longer issues. A newer descriptor has the one that does.
    #[error("the service no longer issues under that key")]
    OldKey = 1,
    /// This circuit has had its share.
    #[error("the service issues no more passes on this circuit")]
    CircuitCap = 2,
    /// All visitors together have had this hour's share.
    #[error("the service issues no more passes this hour")]
    HourlyCap = 3,
    /// The answer does not meet the challenge.
    #[error("the service did not accept the answer to its challenge")]
    BadAnswer = 4,
    /// There is no token, or one is not a group element.
    #[error("the service found the tokens malformed")]
    BadTokens = 5,
    /// The service is busy or at fault, or gave a reason that this version does not know.
    #[error("the service cannot issue passes now")]
    Unavailable = 6,
}

impl Refusal {
    fn from_code(code: u8) -> Self {
        [Self::OldKey, Self::CircuitCap, Self::HourlyCap, Self::BadAnswer, Self::BadTokens]
            .into_iter()
            .find(|&reason| reason as u8 == code)
            .unwrap_or(Self::Unavailable)
    }
}

/// TOKEN2: the passes, or what the service wants for them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The evaluations, for [`Batch::finish`](crate::Batch::finish).
    Issued(Evaluations),
    /// The service wants work.
    Price {
        /// The effort that the whole batch costs.
        effort: u32,
        /// A random value that is good for one attempt. The work covers it and [`Request::digest`].
        quote: [u8; 32],
    },
    /// The service wants its application's approval.
    Approval {
        /// The passes that are granted and not yet collected. Zero means wait.
        granted: u16,
    },
    /// The service issues nothing.
    Refused(Refusal),
}

impl Reply {
    const MAX_LEN: usize = 2 + 32 * MAX_BATCH + 64;

    /// The bodies of its TOKEN2 messages, to be sent in order.
    pub fn encode(&self) -> Vec<Vec<u8>> {
        fragments::split(&match self {
            Self::Issued(Evaluations { elements, proof }) => {
                [&[ISSUED, elements.len() as u8][..], elements.as_flattened(), proof].concat()
            }
            Self::Price { effort, quote } => [&[PRICE][..], &effort.to_be_bytes(), quote].concat(),
            Self::Approval { granted } => [&[APPROVAL][..], &granted.to_be_bytes()].concat(),
            Self::Refused(reason) => vec![REFUSED, *reason as u8],
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let reply = read_all(bytes, |reader| {
            Some(match reader.u8()? {
                ISSUED => {
                    let elements = reader.list(MAX_BATCH, |reader| reader.array());
                    let elements = elements.filter(|elements| !elements.is_empty())?;
                    Self::Issued(Evaluations { elements, proof: reader.array()? })
                }
                PRICE => {
                    let effort = u32::from_be_bytes(reader.array()?);
                    Self::Price { effort, quote: reader.array()? }
                }
                APPROVAL => Self::Approval { granted: reader.u16()? },
                REFUSED => Self::Refused(Refusal::from_code(reader.u8()?)),
                _ => return None,
            })
        });
        reply.ok_or(Malformed::Contents)
    }
}

impl Reassembly {
    /// Takes the body of a TOKEN1 message, and returns the request if that completes it.
    pub fn request(&mut self, body: &[u8]) -> Result<Option<Request>, Malformed> {
        self.push(body, Request::MAX_LEN)?.map(|whole| Request::parse(&whole)).transpose()
    }

    /// Takes the body of a TOKEN2 message, and returns the reply if that completes it.
    pub fn reply(&mut self, body: &[u8]) -> Result<Option<Reply>, Malformed> {
        self.push(body, Reply::MAX_LEN)?.map(|whole| Reply::parse(&whole)).transpose()
    }
}
