//! Onion Pass beside its paper (Tables I and II, Figure 5) and beside the bare VOPRF.
//!
//! Every case runs once in each round, so that a busy machine slows all of them alike. Times are the
//! thread's CPU time, and the median round is reported.

mod memory;
mod plot;
mod rendezvous;
mod shedding;

use std::hint::black_box;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use tearless_pass::{
    Batch, DEFAULT_BATCH, EXTENSION_LEN, KeyRing, MAX_BATCH, Pass, Policy, Reassembly, Rejection,
    Reply, ServiceId,
};
use voprf::{Ristretto255, VoprfServer};

use crate::report::{Report, Row};
use crate::samples::Samples;

const ROUNDS: usize = 101;
/// The passes that a round spends.
const CHECKED: usize = DEFAULT_BATCH / 2;
/// The different spent passes that a round shows again.
const REPLAYED: usize = 10 * MAX_BATCH;
const SIZES: [usize; 14] = [1, 2, 3, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100];
const SERVICE: ServiceId = ServiceId([1; 32]);
/// The header, the client's key, and the ciphertext of an INTRODUCE1 that carries a pass.
const COVERED: &[&[u8]] = &[&[1; 55], &[2; 32], &[3; 296]];
/// The length of a token's input to the VOPRF.
const INPUT_LEN: usize = 86;

type Extension = [u8; EXTENSION_LEN];

/// The paper's means, in microseconds on an AMD Ryzen 3 1200, for batches of 30.
mod paper {
    pub(super) const RENDEZVOUS: f64 = 6416.0;
    pub(super) const VALIDATE: f64 = 134.0;
    pub(super) const BLIND: f64 = 3123.0;
    pub(super) const UNBLIND: f64 = 4156.0;
    pub(super) const PRESENT: f64 = 8.0;
    pub(super) const SIGN: f64 = 3482.0;
    pub(super) const VERIFY: f64 = 114.0;
}

/// Measures everything, and draws Figure 5 as SVG if given a path.
pub fn run(plot: Option<&Path>) -> Result<Report> {
    let service = Service::new();
    let memory = memory::fill(service.ring.keys().next().context("the ring has no key")?)?;
    let bare = VoprfServer::<Ristretto255>::new_from_seed(&[2; 32], b"").ok().context("no key")?;

    let mut issuing = SIZES.map(Issuing::new);
    let mut redeeming = Redeeming::default();
    let replayed = service.spend_for_replay()?;
    let (mut rendezvous, mut shed) = Default::default();
    for _ in 0..ROUNDS {
        for batch in &mut issuing {
            let passes = batch.sample(&service)?;
            if batch.size == DEFAULT_BATCH {
                redeeming.sample(&service, &bare, passes, &replayed)?;
            }
        }
        rendezvous::sample(&mut rendezvous)?;
        shedding::sample(&mut shed)?;
    }
    if let Some(path) = plot {
        plot::draw(path, &issuing).with_context(|| format!("cannot draw {path:?}"))?;
    }

    let Redeeming { present, verify, check, forged, spent, evaluate } = &redeeming;
    let usual = issuing.iter().find(|batch| batch.size == DEFAULT_BATCH).context("no such size")?;
    let beside_voprf =
        [("check", check), ("refuse-forged", forged), ("refuse-spent", spent), ("shed", &shed)];
    let beside_paper = [
        ("table-1/rendezvous", &rendezvous, 1, paper::RENDEZVOUS),
        ("table-1/validate", check, 1, paper::VALIDATE),
        ("table-2/blind", &usual.blind, DEFAULT_BATCH, paper::BLIND),
        ("table-2/unblind", &usual.unblind, DEFAULT_BATCH, paper::UNBLIND),
        ("table-2/present", present, 1, paper::PRESENT),
        ("table-2/sign", &usual.sign, DEFAULT_BATCH, paper::SIGN),
        ("table-2/verify", verify, 1, paper::VERIFY),
    ];

    let mut rows = Vec::from(beside_voprf.map(|(name, ours)| {
        row(name, 1000.0 * ours.micros(), 1000.0 * evaluate.micros(), "ns/pass")
    }));
    rows.extend(memory);
    rows.extend(beside_paper.map(|(name, ours, count, peer)| {
        row(name, ours.micros() * count as f64, peer, if count == 1 { "µs" } else { "µs/batch" })
    }));
    let single = &issuing[0];
    for Issuing { size, sign, unblind, .. } in &issuing {
        let steps = [("sign", sign, &single.sign), ("unblind", unblind, &single.unblind)];
        rows.extend(steps.map(|(step, ours, peer)| {
            row(&format!("figure-5/{step}-{size}"), ours.micros(), peer.micros(), "µs/token")
        }));
    }
    let method = format!(
        "Thread CPU time: the median of {ROUNDS} interleaved rounds, with ten million passes spent.\n\
         The peer of check, refuse-* and shed is voprf's bare evaluation; of spent-*, a hash set of \
         nonces;\nof table-*, the paper's mean on its own machine; of figure-5, our batch of one.\n\
         Our table-1/rendezvous counts only the handshakes."
    );
    Ok(Report { method, rows })
}

fn row(name: &str, ours: f64, peer: f64, unit: &'static str) -> Row {
    Row { name: name.into(), ours, peer, unit }
}

struct Service {
    ring: KeyRing,
    now: SystemTime,
}

impl Service {
    fn new() -> Self {
        let mut ring = KeyRing::new(SERVICE, Policy::default());
        let now = SystemTime::now();
        ring.maintain(now, &mut rand::rng());
        Self { ring, now }
    }

    fn spend_for_replay(&self) -> Result<Vec<Extension>> {
        let mut spent = Vec::new();
        while spent.len() < REPLAYED {
            let passes = Issuing::new(MAX_BATCH).sample(self)?;
            spent.extend(passes.into_iter().map(|pass| pass.present(COVERED)));
        }
        spent.iter().try_for_each(|extension| self.redeem(extension, COVERED))?;
        Ok(spent)
    }

    fn redeem(&self, extension: &[u8], covered: &[&[u8]]) -> Result<(), Rejection> {
        self.ring.record(self.ring.screen(extension, self.now)?.verify(covered)?).map(drop)
    }
}

/// The cost per token of each step of issuance, with its encoding and parsing.
#[derive(Default)]
struct Issuing {
    size: usize,
    blind: Samples,
    sign: Samples,
    unblind: Samples,
}

impl Issuing {
    fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    fn sample(&mut self, Service { ring, now }: &Service) -> Result<Vec<Pass>> {
        let keys = ring.published(*now);
        let rng = &mut rand::rng();
        let (batch, bodies) = self.blind.time(self.size, || {
            let batch = Batch::new(SERVICE, &keys, self.size, *now, rng)?;
            let bodies = batch.request().encode();
            anyhow::Ok((batch, bodies))
        })?;
        let mut reassembly = Reassembly::default();
        let bodies = self.sign.time(self.size, || {
            let request = bodies.iter().find_map(|body| reassembly.request(body).ok()?);
            let evaluations = ring.issue(&request.context("no request")?, *now, rng)?;
            anyhow::Ok(Reply::Issued(evaluations).encode())
        })?;
        self.unblind.time(self.size, || {
            match bodies.iter().find_map(|body| reassembly.reply(body).ok()?) {
                Some(Reply::Issued(evaluations)) => Ok(batch.finish(&evaluations)?.passes),
                other => anyhow::bail!("the reply was {other:?}"),
            }
        })
    }
}

/// The cost per pass of each way through redemption, and of the bare evaluation.
#[derive(Default)]
struct Redeeming {
    present: Samples,
    verify: Samples,
    check: Samples,
    forged: Samples,
    spent: Samples,
    evaluate: Samples,
}

impl Redeeming {
    /// The checks keep a row from measuring the wrong branch.
    fn sample(
        &mut self,
        service: &Service,
        bare: &VoprfServer<Ristretto255>,
        passes: Vec<Pass>,
        replayed: &[Extension],
    ) -> Result<()> {
        let count = passes.len();
        let present = || passes.into_iter().map(|pass| pass.present(COVERED)).collect();
        let extensions: Vec<_> = self.present.time(count, present);
        let all_end = |extensions: &[Extension], covered, end| {
            extensions.iter().all(|extension| service.redeem(extension, covered) == end)
        };
        // Each is new to the spent set, whose part for it is thus not in the cache.
        let (genuine, others) = extensions.split_at(CHECKED);
        ensure!(self.check.time(CHECKED, || all_end(genuine, COVERED, Ok(()))));
        let count = others.len();
        let lifted = [COVERED[0], &[9; 32], COVERED[2]];
        ensure!(self.forged.time(count, || all_end(others, &lifted, Err(Rejection::Forged))));
        let claims = others.iter().map(|extension| service.ring.screen(extension, service.now));
        let mut claims = claims.collect::<Result<Vec<_>, _>>()?.into_iter();
        ensure!(self.verify.time(count, || claims.all(|claim| claim.verify(COVERED).is_ok())));

        let inputs: Vec<[u8; INPUT_LEN]> = (0..count).map(|_| rand::rng().random()).collect();
        let evaluate = || inputs.iter().all(|input| black_box(bare.evaluate(input)).is_ok());
        ensure!(self.evaluate.time(count, evaluate));

        // An attacker replays so many different passes that none is in the cache.
        memory::flush_caches();
        ensure!(self.spent.time(REPLAYED, || all_end(replayed, COVERED, Err(Rejection::Spent))));
        Ok(())
    }
}
