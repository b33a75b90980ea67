//! The kinds of junk, and the public-key work without which each cannot be refused
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>,
//! <https://spec.torproject.org/hspow-spec/v1-equix.html>).

use std::hint::black_box;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use tearless_equix::Solution;
use tearless_pass::{Batch, MAX_BATCH, ServiceId};
use tearless_proto::onion::{BadWork, Credential, Proof, Puzzle, Work};
use voprf::{Ristretto255, VoprfServer};

use super::target::{Outcome, Target};

/// With this many different proofs, the CPU cannot learn the branches of their programs.
const DIFFERENT: usize = 1024;
/// The least effort that counts.
const EFFORT: u32 = 8;
/// The longest request. Its MAC takes longest to check.
const LONGEST: usize = 490;
/// Where a request's extensions are counted, and the last byte of the pass that follows.
const EXTENSION_COUNT: usize = 55;
const END_OF_PASS: usize = EXTENSION_COUNT + 2 + tearless_pass::EXTENSION_LEN;
/// More than the queue holds, so that each further request pushes one out.
const QUEUE_FILLING: usize = 4500;
/// The length of a pass's input to the VOPRF.
const VOPRF_INPUT_LEN: usize = 86;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Malformed,
    Replayed,
    SpentPass,
    Undecryptable,
    /// It is sound, and is dropped from the queue in its turn.
    NoProof,
    BadProof,
    ForgedPass,
}

impl Kind {
    pub(super) const ALL: [Self; 7] = [
        Self::Malformed,
        Self::Replayed,
        Self::SpentPass,
        Self::Undecryptable,
        Self::NoProof,
        Self::BadProof,
        Self::ForgedPass,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Replayed => "replayed",
            Self::SpentPass => "spent-pass",
            Self::Undecryptable => "undecryptable",
            Self::NoProof => "no-proof",
            Self::BadProof => "bad-proof",
            Self::ForgedPass => "forged-pass",
        }
    }

    pub(super) fn outcome(self) -> Outcome {
        match self {
            Self::Malformed | Self::Undecryptable => |counts| counts.invalid,
            Self::Replayed | Self::SpentPass => |counts| counts.replayed,
            Self::NoProof => |counts| counts.queued,
            Self::BadProof | Self::ForgedPass => |counts| counts.forged,
        }
    }

    pub(super) fn needs_public_key_work(self) -> bool {
        !matches!(self, Self::Malformed | Self::Replayed | Self::SpentPass)
    }
}

/// Requests of one kind, and what their bare work takes.
pub(super) struct Junk {
    pub(super) bodies: Vec<Vec<u8>>,
    kind: Kind,
    /// The Equi-X challenge and the solution of each bad proof.
    puzzles: Vec<(Vec<u8>, Solution)>,
    curve_key: PrivateKey,
    peer_key: [u8; 32],
    voprf: VoprfServer<Ristretto255>,
}

impl Junk {
    /// Makes the requests, and brings `target` to the state in which a long flood would find it.
    pub(super) fn prepare(kind: Kind, target: &mut Target) -> Result<Self> {
        let mut puzzles = Vec::new();
        let mut bodies = match kind {
            Kind::SpentPass | Kind::ForgedPass => with_passes(target)?,
            Kind::BadProof => {
                let proofs = bad_proofs(target);
                puzzles.extend(proofs.iter().map(|proof| equix_input(target, proof)));
                proofs.into_iter().map(|proof| target.request(Credential::Work(proof))).collect()
            }
            _ => (0..DIFFERENT).map(|_| target.request(Credential::None)).collect(),
        };
        match kind {
            Kind::Malformed => bodies.iter_mut().for_each(|body| body[0] ^= 1),
            Kind::Undecryptable => bodies.iter_mut().for_each(|body| body.resize(LONGEST, 1)),
            Kind::ForgedPass => bodies.iter_mut().for_each(|body| body[END_OF_PASS] ^= 1),
            Kind::Replayed | Kind::SpentPass => {
                let cells = target.cells(&bodies, bodies.len())?;
                target.flood(cells, Kind::NoProof.outcome())?;
                target.admission.serve_queued();
            }
            Kind::NoProof => {
                let cells = target.cells(&bodies, QUEUE_FILLING)?;
                target.flood(cells, kind.outcome())?;
                ensure!(target.admission.requests().work.dropped > 0, "the queue never filled");
            }
            Kind::BadProof => {}
        }
        Ok(Self {
            bodies,
            kind,
            puzzles,
            curve_key: PrivateKey::generate(&X25519)?,
            peer_key: target.admission.encryption_key(),
            voprf: VoprfServer::new_from_seed(&[2; 32], b"").ok().context("no VOPRF key")?,
        })
    }

    /// Does the public-key work of `count` requests, and nothing else.
    pub(super) fn do_bare_work(&self, count: usize) -> Result<()> {
        if !self.kind.needs_public_key_work() {
            return Ok(());
        }
        let mut puzzles = self.puzzles.iter().cycle();
        for body in self.bodies.iter().cycle().take(count) {
            if self.kind == Kind::ForgedPass {
                let input = &body[EXTENSION_COUNT..][..VOPRF_INPUT_LEN];
                ensure!(black_box(self.voprf.evaluate(input)).is_ok());
                continue;
            }
            let peer = UnparsedPublicKey::new(&X25519, black_box(&self.peer_key));
            let agreed = agreement::agree(&self.curve_key, peer, (), |shared| Ok(shared[0]));
            ensure!(black_box(agreed).is_ok());
            if let Some((challenge, solution)) = puzzles.next() {
                ensure!(tearless_equix::verify(challenge, solution).is_err());
            }
        }
        Ok(())
    }
}

/// Sound requests, each with a pass of its own.
fn with_passes(target: &Target) -> Result<Vec<Vec<u8>>> {
    let service = ServiceId(*target.address.as_ref());
    let keys = target.admission.pass_keys();
    let mut bodies = Vec::new();
    while bodies.len() < DIFFERENT {
        let batch = Batch::new(service, &keys, MAX_BATCH, SystemTime::now(), &mut rand::rng())?;
        let evaluations = target.admission.issue(&batch.request()).context("no pass was issued")?;
        let passes = batch.finish(&evaluations)?.passes;
        bodies.extend(passes.into_iter().map(|pass| target.request(Credential::Pass(pass))));
    }
    Ok(bodies)
}

/// Proofs that pass the test of their effort, and fail only in Equi-X.
fn bad_proofs(target: &Target) -> Vec<Proof> {
    let seed = target.admission.seed;
    let puzzle = Puzzle::for_introduction(&target.blinded.id, &seed, EFFORT);
    let guess = || {
        // Ascending indices are in Equi-X's order, so the verifier has to generate the program.
        let mut indices: [u16; 8] = rand::random();
        indices.sort_unstable();
        let bytes = indices.map(u16::to_le_bytes);
        Work { nonce: rand::random(), solution: std::array::from_fn(|at| bytes[at / 2][at % 2]) }
    };
    std::iter::repeat_with(guess)
        .filter(|work| matches!(puzzle.check(work), Err(BadWork::Solution(_))))
        .map(|work| Proof { effort: EFFORT, seed_head: seed.head(), work })
        .take(DIFFERENT)
        .collect()
}

fn equix_input(target: &Target, proof: &Proof) -> (Vec<u8>, Solution) {
    let id: &[u8; 32] = target.blinded.id.as_ref();
    let seed = target.admission.seed.0;
    let effort = proof.effort.to_be_bytes();
    let challenge = [&b"Tor hs intro v1\0"[..], id, &seed, &proof.work.nonce, &effort].concat();
    (challenge, Solution::from_bytes(proof.work.solution))
}
