//! Issuance (`docs/spec/onion-pass.md`): the client blinds a batch of tokens, and the service
//! evaluates them with one proof.
//!
//! What earns a batch (work, or the application's approval) is the caller's business.

mod fragments;
mod messages;

use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use rand::CryptoRng;
use voprf::{BlindedElement, EvaluationElement, Group, Proof, VoprfClient};
use zeroize::Zeroizing;

pub use fragments::{MAX_BODY_LEN, Malformed, Reassembly};
pub use messages::{Evaluations, MAX_ANSWER_LEN, Refusal, Reply, Request};

use crate::redeem::Token;
use crate::token::{self, Element, Nonce, Suite, VoprfRng};
use crate::{BadKeys, Key, KeyRing, MAX_BATCH, Pass, PublishedKey, PublishedKeys, ServiceId};

/// The service's evaluations are not those of its published key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the service did not issue these passes with its published key, so they could be tagged")]
pub struct BadBatch;

/// A client's tokens, on their way to becoming passes.
pub struct Batch {
    service: ServiceId,
    key: PublishedKey,
    keys: PublishedKeys,
    nonces: Zeroizing<Vec<Nonce>>,
    blinds: Vec<VoprfClient<Suite>>,
    blinded: Vec<Element>,
}

/// A batch whose proof held, for [`Wallet::deposit`](crate::Wallet::deposit).
pub struct Earned {
    pub(crate) service: ServiceId,
    pub(crate) key: PublishedKey,
    pub(crate) keys: PublishedKeys,
    /// The new passes.
    pub passes: Vec<Pass>,
}

impl Batch {
    /// Blinds `count` tokens, but at least one and at most [`MAX_BATCH`], for the current key.
    pub fn new(
        service: ServiceId,
        keys: &PublishedKeys,
        count: usize,
        now: SystemTime,
        rng: &mut impl CryptoRng,
    ) -> Result<Self, BadKeys> {
        let key = *keys.current(now)?;
        let count = count.clamp(1, MAX_BATCH);
        let mut nonces = Zeroizing::new(vec![Nonce::default(); count]);
        let mut blinds = Vec::with_capacity(count);
        let mut blinded = Vec::with_capacity(count);
        for nonce in nonces.iter_mut() {
            rng.fill_bytes(nonce);
            let token = VoprfClient::blind(&token::input(service, nonce), &mut VoprfRng(rng));
            let token = token.expect("the input has a valid length");
            blinded.push(token.message.serialize().into());
            blinds.push(token.state);
        }
        Ok(Self { service, key, keys: keys.clone(), nonces, blinds, blinded })
    }

    /// The request for this batch, as yet without an answer.
    pub fn request(&self) -> Request {
        Request::for_tokens(self.key.id(), self.blinded.clone())
    }

    /// Checks the proof against the key from the descriptor, and unblinds. If any part is wrong,
    /// nothing is kept: a service could otherwise tag a client by which passes it lets through.
    pub fn finish(self, evaluations: &Evaluations) -> Result<Earned, BadBatch> {
        let passes = self.unblind(evaluations).map_err(|_| BadBatch)?;
        Ok(Earned { service: self.service, key: self.key, keys: self.keys, passes })
    }

    fn unblind(&self, evaluations: &Evaluations) -> voprf::Result<Vec<Pass>> {
        let key = Suite::deserialize_elem(&self.key.element)?;
        let proof = Proof::deserialize(&evaluations.proof)?;
        let elements = evaluations.elements.iter().map(|e| EvaluationElement::deserialize(e));
        let elements = elements.collect::<voprf::Result<Vec<_>>>()?;
        let inputs: Vec<_> = self.nonces.iter().map(|n| token::input(self.service, n)).collect();
        let outputs = VoprfClient::batch_finalize(&inputs, &self.blinds, &elements, &proof, key)?;
        let passes = outputs.zip(self.nonces.iter()).map(|(output, nonce)| {
            let token = Token { nonce: Zeroizing::new(*nonce), secret: token::secret(output?) };
            Ok(Pass { key: self.key.id(), token: Box::new(token) })
        });
        passes.collect()
    }
}

impl KeyRing {
    /// Whether the key that `request` names still issues. This is cheap: ask before naming a price.
    pub fn check_key(&self, request: &Request, now: SystemTime) -> Result<(), Refusal> {
        self.issuer(request, now).map(drop)
    }

    /// Evaluates a request that has been paid for or approved, at two scalar multiplications a token.
    pub fn issue(
        &self,
        request: &Request,
        now: SystemTime,
        rng: &mut impl CryptoRng,
    ) -> Result<Evaluations, Refusal> {
        let key = self.issuer(request, now)?;
        let tokens = request.tokens().iter().map(|token| BlindedElement::deserialize(token));
        let tokens = tokens.collect::<voprf::Result<Vec<_>>>().ok();
        let tokens = tokens.filter(|tokens| !tokens.is_empty()).ok_or(Refusal::BadTokens)?;
        // The limit is checked again as the count rises, since other threads issue at the same time.
        let add_batch =
            |issued| (issued < self.policy.max_issued).then(|| issued + tokens.len() as u64);
        key.issued.fetch_update(SeqCst, SeqCst, add_batch).map_err(|_| Refusal::OldKey)?;
        let batch = key.server.batch_blind_evaluate(&mut VoprfRng(rng), &tokens);
        let batch = batch.map_err(|_| Refusal::BadTokens)?;
        let elements = batch.messages.iter().map(|element| element.serialize().into()).collect();
        Ok(Evaluations { elements, proof: batch.proof.serialize().into() })
    }

    fn issuer(&self, request: &Request, now: SystemTime) -> Result<&Key, Refusal> {
        let current = self.keys.first().filter(|key| key.id() == request.key() && key.is_live(now));
        Ok(current.filter(|key| key.issued() < self.policy.max_issued).ok_or(Refusal::OldKey)?)
    }
}
