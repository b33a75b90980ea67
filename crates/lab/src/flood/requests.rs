//! Makes the INTRODUCE1 requests of a flood
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>). None may be one that a replay
//! cache stops early.
//!
//! They share a few client keys, which makes them cheap for the lab. Neither service keeps a
//! Diffie-Hellman result, so each costs it as much as a real client's.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rand::RngExt;
use rand::seq::IndexedRandom;
use tearless_pass::{EXTENSION_LEN, Pass};
use tearless_proto::Target;
use tearless_proto::onion::{
    BadWork, Cookie, Credential, IntroduceSealer, IntroductionPoint, Proof, Puzzle,
    RendezvousPoint, Seed, Work,
};

use super::Kind;
use super::descriptors::Published;

const KEYS_PER_INTRODUCTION_POINT: usize = 32;
/// With this many different proofs, the service's CPU cannot learn the branches of their programs.
const BAD_PROOFS: usize = 1024;
/// A bad proof claims twice the suggested effort, within these bounds, so that a service cannot set
/// it aside unchecked. A claim costs the lab as many hashes.
const CLAIMED_EFFORTS: RangeInclusive<u32> = 10..=500;
/// The offset of N_EXTENSIONS, which counts the extensions outside the encrypted part.
const OUTER_EXTENSIONS: usize = 55;
const PASS_EXTENSION: u8 = 225;
/// How many spent passes are kept, to be sent again once the hoard has run out.
const SPENT_KEPT: usize = 4096;

/// What is prepared from one descriptor.
pub(super) struct Prepared {
    pub(super) published: Arc<Published>,
    sealers: Vec<Vec<IntroduceSealer>>,
    bad_proofs: Vec<Proof>,
}

/// The state of a flood that outlasts descriptors.
pub(super) struct RequestMaker {
    pub(super) kind: Kind,
    /// The rendezvous points to name. Each is a real relay, where nobody waits.
    pub(super) relays: Vec<Target>,
    pub(super) hoard: Vec<Pass>,
    pub(super) spent: Vec<Vec<u8>>,
}

impl Published {
    /// The puzzle at `effort`, and the proof that work makes of it. A service with no seed gets
    /// proofs all the same.
    pub(crate) fn puzzle(&self, effort: u32) -> (Puzzle, impl Fn(Work) -> Proof + use<>) {
        let seed = self.descriptor.defences.pow.map_or(Seed([0; 32]), |pow| pow.seed);
        let proof = move |work| Proof { effort, seed_head: seed.head(), work };
        (Puzzle::for_introduction(&self.blinded.id, &seed, effort), proof)
    }
}

impl Prepared {
    pub(super) fn new(published: Arc<Published>, kind: Kind) -> Result<Self> {
        let rng = &mut rand::rng();
        let mut sealers = |point: &IntroductionPoint| {
            let new = |_| IntroduceSealer::new(point, &published.blinded.subcredential, rng);
            (0..KEYS_PER_INTRODUCTION_POINT).map(new).collect::<Result<Vec<_>, _>>()
        };
        let points = published.descriptor.introduction_points.iter();
        let sealers = points.map(&mut sealers).collect::<Result<_, _>>()?;

        let twice = published.effort.saturating_mul(2);
        let claimed = twice.clamp(*CLAIMED_EFFORTS.start(), *CLAIMED_EFFORTS.end());
        let (puzzle, proof) = published.puzzle(claimed);
        let guess = || {
            // Ascending indices are in Equi-X's order, so the verifier has to generate the program.
            let mut indices: [u16; 8] = rng.random();
            indices.sort_unstable();
            let bytes = indices.map(u16::to_le_bytes);
            Work { nonce: rng.random(), solution: std::array::from_fn(|at| bytes[at / 2][at % 2]) }
        };
        let bad_proofs = std::iter::repeat_with(guess)
            .filter(|work| matches!(puzzle.check(work), Err(BadWork::Solution(_))))
            .map(proof)
            .take(if kind == Kind::BadProof { BAD_PROOFS } else { 0 })
            .collect();
        Ok(Self { published, sealers, bad_proofs })
    }

    /// Whether these keys and proofs are still right for the `newer` descriptor.
    pub(super) fn suits(&self, newer: &Published) -> bool {
        let seed = |it: &Published| it.descriptor.defences.pow.map(|pow| pow.seed);
        let ours = &*self.published;
        let suggested = newer.effort.min(*CLAIMED_EFFORTS.end());
        self.bad_proofs.first().is_none_or(|proof| proof.effort >= suggested)
            && ours.blinded == newer.blinded
            && seed(ours) == seed(newer)
            && ours.descriptor.introduction_points == newer.descriptor.introduction_points
    }
}

impl RequestMaker {
    /// A request for the introduction point with this index. `paid` is the proof of a paid flood.
    pub(super) fn request(
        &mut self,
        prepared: &Prepared,
        point: usize,
        paid: Option<Proof>,
    ) -> Result<Vec<u8>> {
        let descriptor = &prepared.published.descriptor;
        let rng = &mut rand::rng();
        let relay = self.relays.choose(rng).context("the network has no relay")?;
        let rendezvous = RendezvousPoint {
            specifiers: relay.specifiers.clone(),
            onion_key: relay.onion_key.unwrap_or_default(),
            cookie: Cookie::random(rng),
        };
        let sealer = prepared.sealers[point].choose(rng).context("no key is prepared")?;
        let seal = |credential| sealer.seal(descriptor.offer, &rendezvous, credential);
        Ok(match self.kind {
            Kind::Plain | Kind::BadProof | Kind::Paid(_) => {
                let proof = paid.or(prepared.bad_proofs.choose(rng).copied());
                seal(proof.map_or(Credential::None, Credential::Work))
            }
            Kind::ForgedPass => {
                let mut forged: [u8; EXTENSION_LEN] = rng.random();
                if let Ok(key) = descriptor.defences.pass_keys.current(SystemTime::now()) {
                    forged[..key.id().0.len()].copy_from_slice(&key.id().0);
                }
                with_pass(seal(Credential::None), &forged)
            }
            Kind::HoardedPass(_) => match self.hoard.pop() {
                Some(pass) => {
                    let request = seal(Credential::Pass(pass));
                    if self.spent.len() < SPENT_KEPT {
                        self.spent.push(request[OUTER_EXTENSIONS + 3..][..EXTENSION_LEN].to_vec());
                    }
                    request
                }
                None => {
                    with_pass(seal(Credential::None), self.spent.choose(rng).context("no hoard")?)
                }
            },
        })
    }
}

/// Puts `pass` into a request that has none. That spoils the encrypted part, which does not matter,
/// as a service checks the pass first.
fn with_pass(mut request: Vec<u8>, pass: &[u8]) -> Vec<u8> {
    let len = request.len();
    let extension = [&[1, PASS_EXTENSION, pass.len() as u8], pass].concat();
    request.splice(OUTER_EXTENSIONS..=OUTER_EXTENSIONS, extension);
    request.truncate(len);
    request
}
