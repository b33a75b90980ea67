//! The checks on one request, cheapest first.

use std::sync::Arc;
use std::time::SystemTime;

use tearless_host::lock;
use tearless_pass::Rejection;
use tearless_proto::onion::{Introduction, Puzzle, Sealed};

use super::counts::Fate;
use super::inbox::Lane;
use super::seeds::Standing;
use super::{Admission, Admitted, Gate, Unchecked};

impl From<Rejection> for Fate {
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
    /// All that the network threads do in a flood. Spent passes stop here, or copies of one would thin out the
    /// pass lane for nothing.
    pub(super) fn screen(
        &self,
        gate: &Arc<Gate>,
        body: Vec<u8>,
        now: SystemTime,
    ) -> Result<(Lane, Unchecked), (Lane, Fate)> {
        let sealed = Sealed::parse(&body).map_err(|_| (Lane::Work, Fate::Invalid))?;
        let pass = self.passes.as_ref().zip(sealed.pass());
        let pass = pass.map(|(store, extension)| store.screen(extension, now)).transpose();
        let pass = pass.map_err(|rejection| (Lane::Pass, rejection.into()))?;
        let lane = if pass.is_some() { Lane::Pass } else { Lane::Work };
        Ok((lane, Unchecked { gate: gate.clone(), body, pass }))
    }

    /// The public-key work.
    pub(super) fn check(&self, request: Unchecked) -> Result<Admitted, Fate> {
        let Unchecked { gate, body, pass } = request;
        let sealed = Sealed::parse(&body).map_err(|_| Fate::Invalid)?;
        if gate.has_served(&sealed.id()) {
            return Err(Fate::Replayed);
        }
        // Spent even if the rest is junk, or one pass could buy any number of decryptions.
        let spend = match self.passes.as_ref().zip(pass) {
            Some((store, claim)) => {
                Some(store.spend(claim.verify(&sealed.covered_by_pass())?, self.clock.now())?)
            }
            None => None,
        };
        let periods = lock(&self.periods).clone();
        let introduction = sealed.open(&gate.auth_key, &gate.encryption_key, &periods);
        let introduction = introduction.map_err(|_| Fate::Invalid)?;
        // No handshake with this key can succeed, so a circuit for it would be built only to fail.
        if introduction.rendezvous.onion_key == [0; 32] {
            return Err(Fate::Invalid);
        }
        if self.refuses_classical && !introduction.is_post_quantum() {
            return Err(Fate::Classical);
        }
        // The pass lane has no order, or work could crowd passes out of it.
        let effort = if spend.is_some() { 0 } else { self.proven_effort(&introduction)? };
        Ok(Admitted { id: sealed.id(), gate, introduction, effort, spend })
    }

    /// A proof that is only out of date counts as none: its client may have a slow clock, and a
    /// calm service can serve it.
    fn proven_effort(&self, introduction: &Introduction) -> Result<u32, Fate> {
        let Some((seeds, proof)) = self.seeds.as_ref().zip(introduction.proof) else {
            return Ok(0);
        };
        let seed = |record| match lock(seeds).standing(&proof, record) {
            Standing::Fresh(seed) => Ok(Some(seed)),
            Standing::Worthless => Ok(None),
            Standing::Replayed => Err(Fate::Replayed),
        };
        let Some(known) = seed(false)? else { return Ok(0) };
        let puzzle = Puzzle::for_introduction(&introduction.blinded_id, &known, proof.effort);
        puzzle.check(&proof.work).map_err(|_| Fate::Forged)?;
        // Another thread may have verified a copy meanwhile.
        Ok(seed(true)?.map_or(0, |_| proof.effort))
    }
}
