//! A client in this process that follows the descriptor, and chooses the introduction point of each
//! visit (<https://spec.torproject.org/rend-spec/introduction-protocol.html>). It learns which
//! machine is behind a point only by visiting it.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rand::SeedableRng;
use rand::rngs::StdRng;
use tearless_channel::{Circuit, Stream};
use tearless_dir::Purpose;
use tearless_proto::onion::{
    Cookie, Credential, Descriptor, IntroductionPoint, PendingRendezvous, RendezvousPoint,
    ServiceCapabilities, parse_introduce_ack,
};
use tearless_proto::relay::{Begin, Command, IpPreference};
use tokio::time::timeout;

use super::fleet::{ECHO_PORT, MACHINES, PAGE_PORT};
use super::{SETUP_TIMEOUT, wait_for};
use crate::flood::{DescriptorWatch, buy_hoard};
use crate::process::POLL_INTERVAL;
use crate::{PrivateNetwork, Scratch, Visitor};

/// How long a request is given to be answered.
const VISIT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the others in a race are given once one has been served.
const RUNNER_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// A lower effort counts as none.
const LEAST_EFFORT: u32 = 8;
static DOWNLOAD_PIECE: [u8; 20_000] = [7; 20_000];

/// Looks at one address as a visitor can.
pub struct Prober {
    address: String,
    descriptors: DescriptorWatch,
    visitor: Visitor,
    _home: Scratch,
}

/// A stream that has carried half of its data.
pub struct Download<'a> {
    prober: &'a Prober,
    stream: Stream,
    _circuit: Circuit,
}

/// A request that is ready to be sent.
struct Attempt {
    meeting: Circuit,
    introduction: Circuit,
    request: Vec<u8>,
}

impl Prober {
    /// Returns once every directory has a descriptor for `address`.
    pub fn start(network: &PrivateNetwork, address: &str) -> Result<Self> {
        let home = Scratch::new()?;
        let visitor = Visitor::join(network, home.path().join("data"))?;
        let descriptors = DescriptorWatch::start(&visitor, address, SETUP_TIMEOUT)?;
        Ok(Self { address: address.into(), descriptors, visitor, _home: home })
    }

    /// The newest descriptor.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptors.current().descriptor.clone()
    }

    /// Waits until every machine answers through the descriptor, and returns the points of each.
    pub fn points_of_all(&self) -> Result<[Vec<IntroductionPoint>; MACHINES]> {
        wait_for("not every machine answers through the descriptor", || {
            let listed = self.descriptors.current().listed.clone();
            let visits = listed.iter().map(|point| in_time(self.machine_behind(point)));
            let machines = self.visitor.block_on(join_all(visits));
            let mut points: [Vec<_>; MACHINES] = Default::default();
            for (point, machine) in listed.into_iter().zip(machines) {
                points.get_mut(machine.ok()?)?.push(point);
            }
            points.iter().all(|points| !points.is_empty()).then_some(points)
        })
    }

    /// Whether a time comes within `limit` when no directory lists any of `points`.
    pub fn wait_until_unlisted(&self, points: &[IntroductionPoint], limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        let is_one =
            |it: &IntroductionPoint| points.iter().any(|ours| ours.auth_key == it.auth_key);
        while self.descriptors.current().listed.iter().any(is_one) {
            if Instant::now() > deadline {
                return false;
            }
            thread::sleep(POLL_INTERVAL);
        }
        true
    }

    /// Whether `point` says at once that it leads nowhere, so that a visitor goes on to another.
    pub fn is_refused_at(&self, point: &IntroductionPoint) -> bool {
        let ask = async { self.prepare(point, Credential::None).await?.is_passed_on().await };
        matches!(self.visitor.block_on(in_time(ask)), Ok(false))
    }

    /// Buys one pass, and returns `N` copies of it, which no honest client could have.
    pub fn copies_of_a_pass<const N: usize>(&self) -> Result<[Credential; N]> {
        let keys = self.descriptor().defences.pass_keys;
        let seed = rand::random();
        let mut copies = Vec::new();
        for _ in 0..N {
            // The same random numbers give the same pass.
            let rng = &mut StdRng::from_seed(seed);
            let passes = buy_hoard(&self.visitor, &self.address, &keys, 1, rng)?;
            copies.extend(passes.into_iter().map(Credential::Pass));
        }
        copies.try_into().ok().context("the service issued too few passes")
    }

    /// Returns `N` copies of one proof of work.
    pub fn copies_of_a_proof<const N: usize>(&self) -> Result<[Credential; N]> {
        let published = self.descriptors.current();
        let (puzzle, proof) = published.puzzle(published.effort.max(LEAST_EFFORT));
        let solver = &mut tearless_equix::Solver::new();
        let work = std::iter::repeat_with(rand::random).find_map(|it| puzzle.attempt(solver, it));
        let proof = proof(work.context("the puzzle has no solution")?);
        Ok(std::array::from_fn(|_| Credential::Work(proof)))
    }

    /// Sends a request to each point at the same moment, and counts those that are served.
    pub fn race<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a IntroductionPoint, Credential)>,
    ) -> Result<usize> {
        let prepare = |(point, credential)| in_time(self.prepare(point, credential));
        self.visitor.block_on(async {
            let attempts = join_all(requests.into_iter().map(prepare)).await;
            let attempts = attempts.into_iter().collect::<Result<Vec<_>>>()?;
            let mut answers: FuturesUnordered<_> =
                attempts.into_iter().map(Attempt::send).collect();
            let mut served = 0;
            let mut limit = VISIT_TIMEOUT;
            while let Ok(Some(answer)) = timeout(limit, answers.next()).await {
                if answer.is_ok() {
                    served += 1;
                    limit = RUNNER_UP_TIMEOUT;
                }
            }
            Ok(served)
        })
    }

    /// Begins a download from the machine behind `point`.
    pub fn download(&self, point: &IntroductionPoint) -> Result<Download<'_>> {
        let begin = async || {
            let (circuit, stream) = self.open(point, ECHO_PORT).await?;
            carry_a_piece(&stream).await?;
            Ok(Download { prober: self, stream, _circuit: circuit })
        };
        wait_for("no download begins", || self.visitor.block_on(in_time(begin())).ok())
    }

    async fn machine_behind(&self, point: &IntroductionPoint) -> Result<usize> {
        let (_circuit, stream) = self.open(point, PAGE_PORT).await?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        let mut reply = Vec::new();
        let mut buffer = [0; 500];
        while let Ok(length @ 1..) = stream.read(&mut buffer).await {
            reply.extend(&buffer[..length]);
        }
        let (_, page) = str::from_utf8(&reply)?.split_once("\r\n\r\n").context("no page came")?;
        Ok(page.parse()?)
    }

    async fn open(&self, point: &IntroductionPoint, port: u16) -> Result<(Circuit, Stream)> {
        let circuit = self.prepare(point, Credential::None).await?.send().await?;
        let begin = Begin { host: "", port, preference: IpPreference::Ipv4Only };
        let stream = circuit.connect(begin).await?;
        Ok((circuit, stream))
    }

    async fn prepare(&self, point: &IntroductionPoint, credential: Credential) -> Result<Attempt> {
        let network = self.visitor.network();
        let view = network.directory().view().await;
        let relay = view.named_by_peer(&point.specifiers, point.onion_key);
        let relay = relay.context("the descriptor names an unknown relay")?;
        let (meeting, introduction) = tokio::try_join!(
            network.circuit(Purpose::Rendezvous),
            network.circuit(Purpose::Onion(&relay))
        )?;
        let last = meeting.path().last().context("a circuit has no hops")?;
        let place = RendezvousPoint {
            specifiers: last.specifiers.clone(),
            onion_key: last.onion_key.context("a relay has no onion key")?,
            cookie: Cookie::random(&mut rand::rng()),
        };
        let cookie = place.cookie.0.to_vec();
        meeting
            .request(Command::EstablishRendezvous, cookie, Command::RendezvousEstablished)
            .await?;

        let published = self.descriptors.current();
        let (pending, request) = PendingRendezvous::new(
            point,
            &published.blinded.subcredential,
            ServiceCapabilities { post_quantum: false, ..published.descriptor.offer },
            &place,
            credential,
            &mut rand::rng(),
        )?;
        meeting.await_rendezvous(pending)?;
        Ok(Attempt { meeting, introduction, request })
    }
}

impl Attempt {
    /// Sends the request, and returns the introduction point's answer.
    async fn is_passed_on(&self) -> Result<bool> {
        let request = self.request.clone();
        let ack = self.introduction.request(Command::Introduce1, request, Command::IntroduceAck);
        Ok(parse_introduce_ack(&ack.await?)? == 0)
    }

    /// Returns the circuit to the service, once that has answered.
    async fn send(self) -> Result<Circuit> {
        ensure!(self.is_passed_on().await?, "the introduction point refused");
        self.meeting.hop_added().await?;
        Ok(self.meeting)
    }
}

impl Download<'_> {
    /// Whether the other half arrives too. The stream is closed afterwards.
    pub fn finish(self) -> bool {
        self.prober.visitor.block_on(async move {
            let download = self;
            matches!(timeout(SETUP_TIMEOUT, carry_a_piece(&download.stream)).await, Ok(Ok(())))
        })
    }
}

async fn carry_a_piece(stream: &Stream) -> Result<()> {
    stream.write_all(&DOWNLOAD_PIECE).await?;
    let mut left = DOWNLOAD_PIECE.len();
    let mut buffer = [0; 4096];
    while left > 0 {
        let length = stream.read(&mut buffer).await?;
        ensure!(length > 0, "the stream was cut");
        left = left.saturating_sub(length);
    }
    Ok(())
}

async fn in_time<T>(visit: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(VISIT_TIMEOUT, visit).await?
}
