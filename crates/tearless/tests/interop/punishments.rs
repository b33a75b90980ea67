//! Our relay and stock tor punish alike: the same client takes the same steps against each, under
//! the public network's rules.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use tearless_channel::{Circuit, Error};
use tearless_circuits::{Config, Network, PostQuantum};
use tearless_dir::Authorities;
use tearless_host::{Connection, Host};
use tearless_lab::embedded::{Node, NodeAddress, Settings};
use tearless_proto::Target;
use tearless_proto::onion::{RateLimit, establish_intro, parse_introduce_ack};
use tearless_proto::relay::Command;
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tor_llcrypto::pk::ed25519::Keypair;

use crate::harness::{Implementation, Observer, PATIENCE, Scene, build_despite_overload};

const CIRCUIT_BURST: u64 = 60;
const CIRCUITS_PER_SECOND: u64 = 2;
const MAX_QUEUED_INWARDS: usize = 1750;

/// Makes a module of two tests from `fn(&Stage)`: one against each implementation's relays.
macro_rules! against_both {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use crate::harness::Implementation::{Ours, Stock};

            #[test]
            fn stock() {
                super::$case(&super::Stage::new(Stock));
            }

            #[test]
            fn ours() {
                super::$case(&super::Stage::new(Ours));
            }
        }
    )*};
}

against_both!(
    one_link_is_never_banned_but_a_second_is,
    with_two_links_the_burst_is_all_that_is_granted,
    an_address_may_hold_fifty_one_connections,
    connecting_too_fast_earns_a_ban,
    the_fifth_outward_overflow_earns_a_ban,
    an_introduction_circuit_is_destroyed_at_the_queue_limit,
    the_last_token_of_an_introduction_point_passes_nothing,
);

/// Two relays, and a runtime for the test's clients.
struct Stage {
    scene: Scene,
    relay: Target,
    other: Target,
    runtime: Runtime,
}

impl Stage {
    fn new(implementation: Implementation) -> Self {
        static RELAYS: [OnceLock<Vec<Target>>; 2] = [const { OnceLock::new() }; 2];
        let scene = Scene::public_rules(implementation);
        let relays = RELAYS[implementation as usize]
            .get_or_init(|| Observer::join(&scene).view.relays().collect());
        let relay = relays[0].clone();
        let other = relays[1].clone();
        Self { scene, relay, other, runtime: Runtime::new().unwrap() }
    }

    fn run<T>(&self, steps: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { timeout(2 * PATIENCE, steps).await.unwrap() })
    }

    /// A client at an address of its own. It does only what it is told, and fetches no directory.
    fn client(&self) -> Network {
        static CLIENTS: AtomicU8 = AtomicU8::new(1);
        let number = CLIENTS.fetch_add(1, Relaxed);
        let directory = self.scene.path(&format!("client{number}"));
        std::fs::create_dir(&directory).unwrap();
        let address = std::net::IpAddr::from([127, 250, 0, number]);
        let config = Config {
            host: Host::bound_to(address.into()),
            post_quantum: PostQuantum::Off,
            ..Config::new(self.scene.network.authorities().clone(), directory)
        };
        Network::new(config).unwrap()
    }

    /// A connection that says nothing, which a relay counts all the same.
    async fn connect(&self, client: &Network) -> Connection {
        let address = self.relay.specifiers.addresses()[0];
        client.config().host.transport.dial(address).await.unwrap()
    }

    async fn create(&self, client: &Network) -> Result<Circuit, Error> {
        build_despite_overload(client, std::slice::from_ref(&self.relay)).await
    }

    /// How many circuits are granted before the first is refused.
    async fn create_until_refused(&self, client: &Network) -> u64 {
        for granted in 0..2000 {
            if let Err(error) = self.create(client).await {
                assert_eq!(error, Error::Destroyed);
                return granted;
            }
        }
        panic!("no circuit was refused");
    }

    /// Makes the relay an introduction point for `service`. Returns a request that it passes on.
    async fn establish(&self, service: &Network, limit: Option<RateLimit>) -> (Circuit, Vec<u8>) {
        let auth_key = Keypair::from_bytes(&rand::random());
        let circuit = self.create(service).await.unwrap();
        let body = |binding: &_| establish_intro(&auth_key, binding, limit);
        circuit.establish_introduction(body).await.unwrap();
        let public = auth_key.verifying_key();
        (circuit, [&[0; 20][..], &[2, 0, 32], public.as_bytes(), &[0; 200]].concat())
    }

    /// Whether the introduction point says that it has passed `request` on.
    async fn introduce(&self, client: &Network, request: &[u8]) -> bool {
        let hops = [self.other.clone(), self.relay.clone()];
        let circuit = build_despite_overload(client, &hops).await.unwrap();
        let reply = circuit.request(Command::Introduce1, request.into(), Command::IntroduceAck);
        parse_introduce_ack(&reply.await.unwrap()).unwrap() == 0
    }
}

/// A runtime whose tasks read from their sockets only while the test drives it.
fn stalling_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn is_closed(connection: &mut Connection) -> bool {
    connection.read_u8().now_or_never().is_some()
}

fn allowance_since(began: Instant) -> u64 {
    CIRCUIT_BURST + CIRCUITS_PER_SECOND * (began.elapsed().as_secs() + 1)
}

fn one_link_is_never_banned_but_a_second_is(stage: &Stage) {
    stage.run(async {
        let client = stage.client();
        let began = Instant::now();
        let mut granted = 0;
        while granted < allowance_since(began) + 100 {
            stage.create(&client).await.unwrap();
            granted += 1;
        }
        let second = stage.connect(&client).await;
        stage.create_until_refused(&client).await;

        // Neither closing that link nor a bucket that has tokens again ends the ban.
        drop(second);
        sleep(Duration::from_secs(3)).await;
        assert_eq!(stage.create(&client).await.err(), Some(Error::Destroyed));
        assert!(stage.create(&stage.client()).await.is_ok());
    });
}

fn with_two_links_the_burst_is_all_that_is_granted(stage: &Stage) {
    stage.run(async {
        let client = stage.client();
        let mut silent = vec![stage.connect(&client).await];
        // A relay gives up a connection that says nothing, which on a slow machine may come first.
        let renew = async {
            loop {
                sleep(Duration::from_secs(10)).await;
                silent.push(stage.connect(&client).await);
            }
        };
        let began = Instant::now();
        let granted = tokio::select! {
            granted = stage.create_until_refused(&client) => granted,
            never = renew => never,
        };
        assert!((CIRCUIT_BURST - 1..allowance_since(began)).contains(&granted), "{granted}");
    });
}

fn an_address_may_hold_fifty_one_connections(stage: &Stage) {
    stage.run(async {
        let client = stage.client();
        let mut connections = Vec::new();
        // A relay that stalls accepts all that waits at once, and 40 would earn a ban. It accepts
        // in order, so its answer on another client's new link shows that it has caught up.
        for _ in 0..4 {
            for _ in 0..13 {
                connections.push(stage.connect(&client).await);
            }
            stage.create(&stage.client()).await.unwrap();
            sleep(Duration::from_millis(1100)).await;
        }
        assert!(connections.pop().unwrap().read_u8().await.is_err());
        assert!(!connections.iter_mut().any(is_closed));
    });
}

fn connecting_too_fast_earns_a_ban(stage: &Stage) {
    stage.run(async {
        let client = stage.client();
        for _ in 0..3 {
            drop(join_all((0..45).map(|_| stage.connect(&client))).await);
        }
        sleep(Duration::from_secs(3)).await;
        assert!(matches!(stage.create(&client).await, Err(Error::Link(_))));
        assert!(stage.create(&stage.client()).await.is_ok());
    });
}

fn the_fifth_outward_overflow_earns_a_ban(stage: &Stage) {
    let stalling = stalling_runtime();
    let next = stalling.block_on(unlisted_relay(stage));
    let client = stage.run(async { stage.client() });
    // Once the link to the next relay is clogged, no circuit can be extended over it.
    let builds = [(); 5].map(|()| {
        let client = client.clone();
        let hops = [stage.relay.clone(), next.target.clone()];
        stage.runtime.spawn(async move { build_despite_overload(&client, &hops).await.unwrap() })
    });
    let circuits = stalling.block_on(join_all(builds));
    stage.run(async {
        for circuit in circuits.into_iter().map(Result::unwrap) {
            assert!(stage.create(&client).await.is_ok());
            while !circuit.is_closed() {
                for _ in 0..100 {
                    circuit.request(Command::Drop, Vec::new(), Command::Drop).now_or_never();
                }
                sleep(Duration::from_millis(10)).await;
            }
            assert_eq!(circuit.closed().await, Error::Destroyed);
        }
        assert_eq!(stage.create(&client).await.err(), Some(Error::Destroyed));
    });
}

/// A relay that tells no authority of itself.
async fn unlisted_relay(stage: &Stage) -> Node {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let authorities = Authorities {
        servers: Vec::new(),
        fallbacks: Vec::new(),
        ..stage.scene.network.authorities().clone()
    };
    let place = NodeAddress { advertise: address, listen: address };
    let settings = Settings::new(Host::default(), authorities, &stage.scene.path("next"), place);
    Node::start(settings.unwrap()).await.unwrap()
}

fn an_introduction_circuit_is_destroyed_at_the_queue_limit(stage: &Stage) {
    let stalling = stalling_runtime();
    let service = stalling.block_on(async { stage.client() });
    let (circuit, request) = stalling.block_on(stage.establish(&service, None));
    let passed = stage.run(async {
        let client = stage.client();
        let answers = stream::iter(0..20_000).map(|_| stage.introduce(&client, &request));
        answers.buffered(16).take_while(|&passed| async move { passed }).count().await
    });
    // The rest of what passed is in the buffers of the two sockets.
    assert!((MAX_QUEUED_INWARDS..20_000).contains(&passed), "{passed}");
    let ended = stalling.block_on(async {
        let drain = async { while circuit.next_introductions().await.is_ok() {} };
        timeout(PATIENCE, drain).await.unwrap();
        circuit.closed().await
    });
    assert_eq!(ended, Error::Destroyed);
}

fn the_last_token_of_an_introduction_point_passes_nothing(stage: &Stage) {
    const REQUESTS: u64 = 30;
    stage.run(async {
        let service = stage.client();
        let client = stage.client();
        let passed = async |per_second, burst| {
            let began = Instant::now();
            let limit = Some(RateLimit { per_second, burst });
            let (_circuit, request) = stage.establish(&service, limit).await;
            let answers = join_all((0..REQUESTS).map(|_| stage.introduce(&client, &request))).await;
            let count = answers.into_iter().filter(|&passed| passed).count() as u64;
            (count, began.elapsed().as_secs() + 1)
        };
        assert_eq!(passed(1, 1).await.0, 0);
        let (count, refills) = passed(2, 10).await;
        assert!((9..=9 + 2 * refills).contains(&count), "{count} with {refills} refills");
        // A limit that makes no sense is no limit.
        for (per_second, burst) in [(5, 4), (0, 1), (1, 0), (1, 1 << 31)] {
            assert_eq!(passed(per_second, burst).await.0, REQUESTS, "{per_second}, {burst}");
        }
    });
}
