//! A service's admission behind one introduction circuit, with the relays' ends of that circuit.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use tearless_proto::cell::Cell;
use tearless_proto::cipher::Side;
use tearless_proto::circuit::{Circuit, Event, RelayHop};
use tearless_proto::flow::FlowParams;
use tearless_proto::handshake::{Agreement, Handshake};
use tearless_proto::onion::{
    Blinded, Cookie, Credential, IntroduceSealer, IntroductionPoint, RendezvousPoint, Sealed,
    ServiceCapabilities,
};
use tearless_proto::relay::Command;
use tearless_proto::{LinkSpecifiers, RelayIdentity, X25519Secret};
use tearless_service::{BareAdmission, LaneCounts};
use tokio::runtime::Runtime;
use tor_hscrypto::pk::HsId;
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::Keypair;

const HOPS: usize = 4;
/// The cells in one read from a busy link.
const BATCH: usize = 32;
/// The most requests that are left waiting. The inbox has room for them, so none is shed unchecked.
const BACKLOG: u64 = 2000;
/// Less than the time for which a checking thread waits for more.
const POLL: Duration = Duration::from_millis(3);
const OFFER: ServiceCapabilities =
    ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false };

/// Picks the count to which each request of a flood should add.
pub(super) type Outcome = fn(&LaneCounts) -> u64;

pub(super) struct Target {
    pub(super) admission: BareAdmission,
    pub(super) address: HsId,
    pub(super) blinded: Blinded,
    sealer: IntroduceSealer,
    circuit: Circuit,
    /// The introduction point comes last.
    relays: Vec<RelayHop>,
    runtime: Runtime,
}

impl Target {
    pub(super) fn new(threads: usize) -> Result<Self> {
        let address = HsId::from(Keypair::generate(&mut rand::rng()).verifying_key().to_bytes());
        let period =
            TimePeriod::new(Duration::from_secs(86_400), SystemTime::now(), Duration::ZERO)?;
        let blinded = Blinded::new(address, period).context("the address has no key")?;
        let admission = BareAdmission::new(address, period, threads);
        let sealer = sealer_for(admission.auth_key(), admission.encryption_key(), &blinded)?;

        let params = Arc::new(FlowParams::default());
        let mut circuit = Circuit::new(params.clone());
        let mut relays = Vec::new();
        for _ in 0..HOPS {
            let agreement = fresh_cgo_keys(&blinded)?;
            circuit.add_hop(&agreement, Side::Initiator);
            relays.push(RelayHop::new(&agreement, params.clone()));
        }
        circuit.request(Command::EstablishIntro, Vec::new(), Command::IntroEstablished)?;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_time().build()?;
        let mut target = Self { admission, address, blinded, sealer, circuit, relays, runtime };
        let mut established = target.cell(Command::IntroEstablished, &[0])?;
        target.circuit.receive(&mut established, Instant::now())?;
        target.circuit.poll_event().context("the introduction point was not established")?;
        Ok(target)
    }

    /// A sound request. All share one key, which saves the service nothing.
    pub(super) fn request(&self, credential: Credential) -> Vec<u8> {
        self.sealer.seal(OFFER, &rendezvous_point(), credential)
    }

    /// The next `count` cells of the circuit, which carry `bodies` over and over.
    pub(super) fn cells(&mut self, bodies: &[Vec<u8>], count: usize) -> Result<Vec<Cell>> {
        bodies.iter().cycle().take(count).map(|body| self.cell(Command::Introduce2, body)).collect()
    }

    fn cell(&mut self, command: Command, body: &[u8]) -> Result<Cell> {
        let (last, others) = self.relays.split_last_mut().context("the circuit has no hop")?;
        let mut cell = last.originate(command, body, &mut rand::rng())?;
        for relay in others.iter_mut().rev() {
            relay.pass_back(std::slice::from_mut(&mut cell))?;
        }
        Ok(cell)
    }

    /// Returns once all the requests in `cells` have been checked, and fails unless each had this
    /// `outcome`.
    pub(super) fn flood(&mut self, mut cells: Vec<Cell>, outcome: Outcome) -> Result<()> {
        let _inside = self.runtime.enter();
        let admission = &self.admission;
        let before = admission.requests();
        let wait_until_decided = |count: u64| {
            while admission.requests().both(decided) < before.both(decided) + count {
                sleep(POLL);
            }
        };
        let mut sent = 0;
        for batch in cells.chunks_mut(BATCH) {
            sent += batch.len() as u64;
            wait_until_decided(sent.saturating_sub(BACKLOG));
            let now = Instant::now();
            batch.iter_mut().try_for_each(|cell| self.circuit.receive(cell, now))?;
            let mut bodies = Vec::new();
            while let Some(Event::Message(_, body)) = self.circuit.poll_event() {
                bodies.push(body);
            }
            admission.submit(bodies);
        }
        wait_until_decided(sent);
        let after = admission.requests();
        ensure!(
            after.both(outcome) - before.both(outcome) == sent,
            "a flood met another fate than it was made for: {after:?}"
        );
        Ok(())
    }
}

fn decided(counts: &LaneCounts) -> u64 {
    let LaneCounts { shed, invalid, forged, replayed, expired, classical, queued, .. } = counts;
    shed + invalid + forged + replayed + expired + classical + queued
}

fn rendezvous_point() -> RendezvousPoint {
    let relay = RelayIdentity { rsa: [1; 20], ed25519: Some([2; 32]) };
    let specifiers = LinkSpecifiers::new(&[([127, 0, 0, 1], 1).into()], relay);
    RendezvousPoint { specifiers, onion_key: [9; 32], cookie: Cookie::random(&mut rand::rng()) }
}

fn sealer_for(
    auth_key: [u8; 32],
    encryption_key: [u8; 32],
    blinded: &Blinded,
) -> Result<IntroduceSealer> {
    let RendezvousPoint { specifiers, onion_key, .. } = rendezvous_point();
    let point = IntroductionPoint { specifiers, onion_key, auth_key, encryption_key };
    Ok(IntroduceSealer::new(&point, &blinded.subcredential, &mut rand::rng())?)
}

/// The keys of one hop. Any handshake will do to make them.
fn fresh_cgo_keys(blinded: &Blinded) -> Result<Agreement> {
    let rng = &mut rand::rng();
    let secret = X25519Secret::generate(rng);
    let sealer = sealer_for([0; 32], *secret.public(), blinded)?;
    let request = sealer.seal(OFFER, &rendezvous_point(), Credential::None);
    let introduction = Sealed::parse(&request)?.open(&[0; 32], &secret, [blinded])?;
    Ok(Agreement { handshake: Handshake::NtorV3, ..introduction.answer(OFFER, &[], rng)?.0 })
}
