//! A model of stock tor as a visitor, since tor itself cannot run in virtual time. `lab flood` has
//! the real one.
//!
//! It brings the effort that its descriptor suggests. Silence makes it try again after two to six
//! seconds, but neither raise its effort nor fetch the descriptor. It fetches only when the seed
//! has expired, or every introduction point has refused it. A refusal after it has sent a proof
//! leaves it hanging, unless that was its last point.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::IteratorRandom;
use tearless_channel::{Circuit, Error};
use tearless_circuits::{HedgedAttempts, HsDirRequest, Network};
use tearless_dir::Purpose;
use tearless_equix::Solver;
use tearless_proto::Target;
use tearless_proto::onion::{
    Blinded, Cookie, Credential, Descriptor, IntroductionPoint, PendingRendezvous, Proof, Puzzle,
    RendezvousPoint, ServiceCapabilities, parse_introduce_ack,
};
use tearless_proto::relay::{Begin, Command, IpPreference};
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use super::site::Site;
use crate::world::{ECHO, Visitor};

const WAIT_MILLISECONDS: std::ops::RangeInclusive<u64> = 2000..=6000;

/// A descriptor, with the keys of its time period.
pub struct Fetched {
    pub blinded: Blinded,
    pub descriptor: Descriptor,
}

/// Each visit through it has a memory of its own, as separate people would.
pub struct StockClient {
    visitor: Visitor,
    address: HsId,
}

enum Answer {
    Joined(Circuit),
    Refused,
    Silence,
}

impl Fetched {
    /// Asks one directory after another until one has it.
    pub async fn from_directories(network: &Network, address: HsId) -> Arc<Self> {
        let view = network.directory().view().await;
        let blinded = Blinded::new(address, view.time_period()).unwrap();
        let directories = view.directories_to_ask(blinded.id, &mut rand::rng());
        for directory in directories.iter().cycle() {
            if let Some(fetched) = Self::from_directory(network, &blinded, directory).await {
                return fetched;
            }
        }
        unreachable!("the service has directories")
    }

    pub async fn from_directory(
        network: &Network,
        blinded: &Blinded,
        directory: &Target,
    ) -> Option<Arc<Self>> {
        let hs_dir = HsDirRequest { network, address: None, blinded_id: blinded.id, directory };
        let fetch = |timer, _| async move { hs_dir.fetch(&timer).await };
        let body = HedgedAttempts::new(network).first_success(1, fetch).await.ok()?;
        let text = str::from_utf8(&body).unwrap();
        let (descriptor, _) = Descriptor::decode(text, blinded, network.now()).unwrap();
        Some(Arc::new(Self { blinded: *blinded, descriptor }))
    }

    /// A real proof.
    pub fn work(&self, effort: u32) -> Credential {
        let Some(pow) = self.descriptor.defences.pow.filter(|_| effort > 0) else {
            return Credential::None;
        };
        let puzzle = Puzzle::for_introduction(&self.blinded.id, &pow.seed, effort);
        let solver = &mut Solver::new();
        let work = std::iter::repeat_with(rand::random).find_map(|it| puzzle.attempt(solver, it));
        Credential::Work(Proof { effort, seed_head: pow.seed.head(), work: work.unwrap() })
    }
}

impl StockClient {
    pub async fn start(site: &mut Site) -> Self {
        Self::new(site.world.visitor(site.world.wire).await, site.service.address())
    }

    pub fn new(visitor: Visitor, address: HsId) -> Self {
        Self { visitor, address }
    }

    pub async fn fetch(&self) -> Arc<Fetched> {
        Fetched::from_directories(&self.visitor.network, self.address).await
    }

    /// One request and its reply, by a visitor who begins with the descriptor that it `holds`.
    pub async fn visit(&self, mut holds: Arc<Fetched>) -> Option<()> {
        let wait = Duration::from_millis(rand::random_range(WAIT_MILLISECONDS));
        let mut refused = HashSet::new();
        let pow = |fetched: &Fetched| fetched.descriptor.defences.pow.unwrap();
        if pow(&holds).expires < self.visitor.network.now() {
            holds = self.fetch().await;
        }
        let mut was_refused_with_proof = false;
        let circuit = loop {
            let untried = |fetched: &Fetched| {
                let points = fetched.descriptor.introduction_points.iter();
                points
                    .filter(|it| !refused.contains(&it.auth_key))
                    .choose(&mut rand::rng())
                    .cloned()
            };
            if untried(&holds).is_none() {
                holds = self.fetch().await;
            } else if was_refused_with_proof {
                return None;
            }
            let point = untried(&holds)?;
            match self.introduce(&holds, &point, wait).await {
                Ok(Answer::Joined(circuit)) => break circuit,
                Ok(Answer::Refused) => {
                    refused.insert(point.auth_key);
                    was_refused_with_proof = pow(&holds).suggested_effort > 0;
                }
                Ok(Answer::Silence) | Err(_) => was_refused_with_proof = false,
            }
        };
        let begin = Begin { host: "", port: ECHO, preference: IpPreference::Ipv4Only };
        let stream = circuit.connect(begin).await.ok()?;
        stream.write_all(&[1]).await.ok()?;
        (stream.read(&mut [0]).await == Ok(1)).then_some(())
    }

    async fn introduce(
        &self,
        fetched: &Fetched,
        point: &IntroductionPoint,
        wait: Duration,
    ) -> Result<Answer, Error> {
        let network = &self.visitor.network;
        let relay = network
            .directory()
            .view()
            .await
            .named_by_peer(&point.specifiers, point.onion_key)
            .unwrap();
        let ((meeting, place), introduction) =
            tokio::try_join!(self.establish_rendezvous(), network.circuit(Purpose::Onion(&relay)))?;

        let Fetched { blinded, descriptor } = fetched;
        let credential =
            fetched.work(descriptor.defences.pow.map_or(0, |pow| pow.suggested_effort));
        let offer = ServiceCapabilities { post_quantum: false, ..descriptor.offer };
        let (pending, request) = PendingRendezvous::new(
            point,
            &blinded.subcredential,
            offer,
            &place,
            credential,
            &mut rand::rng(),
        )?;
        meeting.await_rendezvous(pending)?;
        let ack = introduction.request(Command::Introduce1, request, Command::IntroduceAck).await?;
        if parse_introduce_ack(&ack)? != 0 {
            return Ok(Answer::Refused);
        }
        match timeout(wait, meeting.hop_added()).await {
            Ok(joined) => joined.map(|()| Answer::Joined(meeting)),
            Err(_) => Ok(Answer::Silence),
        }
    }

    async fn establish_rendezvous(&self) -> Result<(Circuit, RendezvousPoint), Error> {
        let circuit = self.visitor.network.circuit(Purpose::Rendezvous).await?;
        let relay = circuit.path().last().unwrap();
        let place = RendezvousPoint {
            specifiers: relay.specifiers.clone(),
            onion_key: relay.onion_key.unwrap(),
            cookie: Cookie::random(&mut rand::rng()),
        };
        let command = Command::EstablishRendezvous;
        let reply = Command::RendezvousEstablished;
        circuit.request(command, place.cookie.0.to_vec(), reply).await?;
        Ok((circuit, place))
    }
}
