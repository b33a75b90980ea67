//! The checks on one INTRODUCE2 message, cheapest first
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html#PROCESS_INTRO2>).

use std::sync::Arc;
use std::time::SystemTime;

use tearless_host::lock;
use tearless_pass::Rejection;
use tearless_proto::onion::{Blinded, Introduction, Puzzle, Sealed};
use tor_hscrypto::pk::HsId;
use tor_hscrypto::time::TimePeriod;

use super::counts::Outcome;
use super::inbox::Lane;
use super::{Admission, Admitted, IntroPoint, Unchecked};
use crate::replay::{Confirmation, ProofRejection};

/// The keys of a descriptor that clients may be holding.
pub(crate) struct AcceptedKey {
    blinded: Blinded,
    /// The period whose introduction points it lists. A frontend's may list any, and has none.
    period: Option<TimePeriod>,
}

impl AcceptedKey {
    /// Those of our own `address` and of any `frontends`, in the period `now` and those beside it.
    pub(crate) fn all(address: HsId, frontends: &[HsId], now: TimePeriod) -> Arc<[Self]> {
        let in_period = |period| {
            let addresses = frontends.iter().map(|&it| (it, None)).chain([(address, Some(period))]);
            addresses.filter_map(move |(address, listed)| {
                Some(Self { blinded: Blinded::new(address, period)?, period: listed })
            })
        };
        [Some(now), now.prev(), now.next()].into_iter().flatten().flat_map(in_period).collect()
    }

    /// Each key that is tried costs a junk request two hashes more.
    fn may_list(&self, point: &IntroPoint) -> bool {
        self.period.zip(point.period).is_none_or(|(listed, own)| listed == own)
    }
}

impl From<Rejection> for Outcome {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Malformed => Self::Invalid,
            Rejection::DeadKey => Self::Expired,
            Rejection::Spent => Self::Replayed,
            Rejection::Forged => Self::Forged,
        }
    }
}

impl Admission {
    /// Finds a request's lane, which is all that the network threads do in a flood. Spent passes
    /// stop here, or copies of one would push good passes out of their lane at no cost.
    pub(super) fn screen(
        &self,
        point: &Arc<IntroPoint>,
        body: Vec<u8>,
        now: SystemTime,
    ) -> Result<(Lane, Unchecked), (Lane, Outcome)> {
        let sealed = Sealed::parse(&body).map_err(|_| (Lane::Work, Outcome::Invalid))?;
        let shown = self.credentials.passes.as_ref().zip(sealed.pass());
        let pass = match shown.filter(|(passes, _)| passes.is_available()) {
            Some((passes, extension)) => {
                let claim = passes.screen(extension, now);
                Some(claim.map_err(|rejection| (Lane::Pass, rejection.into()))?)
            }
            None => None,
        };
        let lane = if pass.is_some() { Lane::Pass } else { Lane::Work };
        Ok((lane, Unchecked { point: point.clone(), body, pass }))
    }

    /// Does the public-key work: verifies the pass, decrypts the request, and verifies its proof.
    pub(super) fn check(&self, request: Unchecked) -> Result<Admitted, Outcome> {
        let Unchecked { point, body, pass } = request;
        let sealed = Sealed::parse(&body).map_err(|_| Outcome::Invalid)?;
        if point.replay_cache.contains(&sealed.id()) {
            return Err(Outcome::Replayed);
        }
        // The pass is spent even if the rest is junk, or it could buy any number of decryptions.
        let spent_pass = match self.credentials.passes.as_ref().zip(pass) {
            Some((passes, claim)) => {
                let verified = claim.verify(&sealed.covered_by_pass())?;
                Some(passes.spend(verified, self.clock.now())?)
            }
            None => None,
        };
        let keys = lock(&self.accepted_keys).clone();
        let periods = keys.iter().filter(|key| key.may_list(&point)).map(|key| &key.blinded);
        let introduction = sealed.open(&point.auth_key, &point.encryption_key, periods);
        let introduction = introduction.map_err(|_| Outcome::Invalid)?;
        // No handshake with this key can succeed, so a circuit for it would be built only to fail.
        if introduction.rendezvous.onion_key == [0; 32] {
            return Err(Outcome::Invalid);
        }
        if self.refuses_classical && !introduction.is_post_quantum() {
            return Err(Outcome::Classical);
        }
        let (lane, effort, confirmation) = match spent_pass {
            // Effort does not count beside a pass, or work could crowd passes out of their lane.
            Some(confirmation) => (Lane::Pass, 0, confirmation),
            None => match self.spend_proof(&introduction) {
                Ok((effort, confirmation)) => (Lane::Work, effort, confirmation),
                Err(NoEffort::Unproven) => (Lane::Work, 0, Confirmation::immediate()),
                Err(NoEffort::Refused(outcome)) => return Err(outcome),
            },
        };
        let checked = tearless_host::now();
        Ok(Admitted { id: sealed.id(), point, introduction, effort, lane, checked, confirmation })
    }

    /// Verifies and records the request's proof of work, and returns its effort.
    fn spend_proof(&self, introduction: &Introduction) -> Result<(u32, Confirmation), NoEffort> {
        let seeds = self.credentials.seeds.as_ref().ok_or(NoEffort::Unproven)?;
        let proof = introduction.proof.ok_or(NoEffort::Unproven)?;
        let seed = seeds.screen(&proof)?;
        let puzzle = Puzzle::for_introduction(&introduction.blinded_id, &seed, proof.effort);
        puzzle.check(&proof.work).map_err(|_| NoEffort::Refused(Outcome::Forged))?;
        // Only a verified proof is recorded, or junk could fill the record at no cost. This fails
        // if another thread has verified a copy meanwhile.
        Ok((proof.effort, seeds.spend(&proof)?))
    }
}

/// Why a request is credited with no effort.
enum NoEffort {
    /// It has no proof that counts, and waits behind all that have one.
    Unproven,
    /// Its proof is forged or replayed, so it is dropped.
    Refused(Outcome),
}

impl From<ProofRejection> for NoEffort {
    fn from(rejection: ProofRejection) -> Self {
        match rejection {
            // Its client may only have a slow clock, and a calm service can serve it.
            ProofRejection::Worthless => Self::Unproven,
            ProofRejection::Replayed => Self::Refused(Outcome::Replayed),
        }
    }
}
