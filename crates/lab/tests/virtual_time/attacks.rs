//! Peers that try to exhaust us, each under a cap on memory and time (`docs/reference/limits.md`).

use std::io::Read;
use std::iter::{once, repeat, repeat_n};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslContext, SslMethod};
use openssl::x509::X509;
use safelog::DisplayRedacted;
use tearless_channel::{Error, http};
use tearless_circuits::Network;
use tearless_client::{Client, Listener};
use tearless_dir::Authorities;
use tearless_host::{Connection, key_rng};
use tearless_lab::embedded::{HostLink, Memory};
use tearless_proto::link::{Padding, PaddingLevel};
use tearless_proto::onion::{BlindedSecret, Descriptor, IntroductionPoint};
use tearless_proto::relay::{Begin, Command, IpPreference};
use tearless_proto::{LinkSpecifiers, Params, RelayIdentity, Violation, X25519Secret};
use tearless_service::Service;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};
use tokio_openssl::SslStream;
use tor_cert::x509::TlsKeyAndCert;
use tor_hscrypto::pk::{HsId, HsIdKey, HsIdKeypair};
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

use crate::capped::{MEMORY, capped};
use crate::impostor::{Reply, impostor};
use crate::world::{ECHO, SOURCE, UNPADDED, Visitor, World, backends, round_trip};

const SECOND: Duration = Duration::from_secs(1);
const MIB: usize = 1 << 20;

/// The settings for a host that is alone in its network.
fn alone() -> (tearless_circuits::Config, TempDir) {
    let (signers, pin, servers, fallbacks) = Default::default();
    let authorities = Authorities { signers, pin, servers, fallbacks, testing: true };
    let host = Memory::default().host([127, 3, 0, 1].into(), HostLink::default());
    let directory = TempDir::new().unwrap();
    let config = tearless_circuits::Config::new(authorities, directory.path().into());
    (tearless_circuits::Config { host, ..config }, directory)
}

fn reply(encoding: &str, body: impl Iterator<Item = Vec<u8>> + Send + 'static) -> Reply {
    let head = format!("HTTP/1.0 200 OK\r\nContent-Encoding: {encoding}\r\n\r\n");
    Box::new(once(head.into_bytes()).chain(body))
}

fn deflate(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::read::ZlibEncoder::new(text, Default::default());
    let mut out = vec![];
    encoder.read_to_end(&mut out).unwrap();
    out
}

/// A Zstandard frame of a gigabyte of zeros, in blocks that each repeat one byte (RFC 8878).
fn zstd_bomb(window_log: u8) -> Reply {
    let head = vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3];
    reply("x-zstd", [head, [2, 0, 0x10, 0].repeat(8191), vec![3, 0, 0x10, 0]].into_iter())
}

#[test]
fn bombs_and_endless_or_silent_replies_are_refused() {
    capped(async {
        let (config, _directory) = alone();
        let answer = |path: &str| match path {
            "/zstd" => zstd_bomb(20),
            "/window" => zstd_bomb(30),
            "/deflate" => reply("deflate", repeat_n(deflate(&vec![0; MIB]), 2 * MEMORY / MIB)),
            "/endless" => reply("identity", repeat(vec![b'a'; 4096])),
            "/headers" => reply(&format!("identity\r\nA: {}", "a".repeat(17_000)), once(vec![1])),
            _ => reply("identity", repeat(Vec::new())),
        };
        let server = impostor(config.clone(), answer).await;
        let network = Network::new(config).unwrap();
        for (path, refusal, seconds) in [
            ("/zstd", Error::BadReply("too long"), 0),
            ("/window", Error::BadReply("badly compressed"), 0),
            ("/deflate", Error::BadReply("too long"), 0),
            ("/endless", Error::BadReply("too long"), 0),
            ("/headers", Error::BadReply("not HTTP"), 0),
            ("/silent", Error::Timeout, 30),
        ] {
            let circuit = network.circuit_through(vec![server.clone()]).await.unwrap();
            let began = Instant::now();
            assert_eq!(
                http::get(&circuit, path, &[], 16 * MIB).await.err(),
                Some(refusal),
                "{path}"
            );
            assert!((seconds..seconds + 3).contains(&began.elapsed().as_secs()), "{path}");
        }
    });
}

/// How long a client takes to bootstrap if its only fallback gives these replies for the consensus,
/// and how many requests for microdescriptors that gets. It answers each with one.
async fn bootstrap_past(
    world: &mut World,
    consensus: fn(&str, usize) -> Reply,
    has_lost_its_guards: bool,
) -> (Duration, usize) {
    let documents = world.embedded.documents().unwrap();
    let counts = Arc::<[AtomicUsize; 2]>::default();
    let asked = counts.clone();
    let answer = move |path: &str| {
        if path.contains("consensus") {
            return consensus(&documents.consensus, asked[0].fetch_add(1, Relaxed));
        }
        let text = match path.strip_prefix("/tor/micro/d/") {
            Some(digests) => {
                asked[1].fetch_add(1, Relaxed);
                let digest = data_encoding::BASE64_NOPAD.decode(&digests.as_bytes()[..43]).unwrap();
                &documents.microdescriptors[&digest[..]]
            }
            None => &documents.certificates[0].text,
        };
        reply("identity", once(text.to_vec()))
    };
    let mut host = world.new_host(HostLink::default());
    host.authorities.fallbacks = vec![impostor(world.new_host(HostLink::default()), answer).await];
    if has_lost_its_guards {
        let unlisted = format!("Guard in=default rsa_id={} listed=1\n", "F".repeat(40));
        std::fs::write(host.data_directory.join("state"), unlisted).unwrap();
    }
    let began = Instant::now();
    let visitor = Visitor::start(host, Default::default());
    visitor.network.directory().view().await;
    visitor.network.set_offline(true);
    assert!(counts[0].load(Relaxed) > 0);
    (began.elapsed(), counts[1].load(Relaxed))
}

#[test]
fn a_directory_that_swells_trickles_or_drips_its_documents_is_left() {
    capped(async {
        let world = &mut World::start(8, &UNPADDED, |_| {}).await;
        let swollen = |consensus: &str, tries| {
            let (head, rest) = consensus.split_once("known-flags").unwrap();
            let (before, filler, copies, after) = match tries {
                0 => ("", "x\n", 60, "known-flags"),
                1 => ("known-flags", " x", 60, ""),
                // As many lines as are allowed. It is parsed, and fails by its signature.
                _ => ("", "x\n", 2, "known-flags"),
            };
            let [head, filler, rest] =
                [[head, before].concat(), filler.repeat(124_000), [after, rest].concat()]
                    .map(|text| deflate(text.as_bytes()));
            reply("deflate", once(head).chain(repeat_n(filler, copies)).chain([rest]))
        };
        assert!(bootstrap_past(world, swollen, false).await.0 < 10 * SECOND);

        let trickle = |_: &str, _| reply("identity", [vec![b'a'], Vec::new()].into_iter().cycle());
        let minutes = bootstrap_past(world, trickle, false).await.0.as_secs() / 60;
        assert_eq!(minutes, 3 * 5, "an authority is asked after three failures");

        let honest = |consensus: &str, _| reply("identity", once(consensus.as_bytes().to_vec()));
        assert_eq!(bootstrap_past(world, honest, false).await.1, 0, "guards are asked for those");
        assert_eq!(bootstrap_past(world, honest, true).await.1, 3);
    });
}

/// Sends `opening`, and then `filler` after each `pause`. Returns when the peer has hung up.
async fn pester(connection: Connection, opening: &[u8], filler: &[u8], pause: Duration) {
    let (mut reader, mut writer) = tokio::io::split(connection);
    let write = async {
        let mut result = writer.write_all(opening).await;
        while result.and(writer.flush().await).is_ok() {
            sleep(pause).await;
            result = writer.write_all(filler).await;
        }
    };
    let mut sink = tokio::io::sink();
    tokio::select! {
        () = write => {}
        _ = tokio::io::copy(&mut reader, &mut sink) => {}
    }
}

/// The start of a TLS record of 16 KiB.
const RECORD: [u8; 5] = [22, 3, 3, 0x40, 0];

#[test]
fn a_relay_that_stalls_or_pads_its_handshake_is_given_up() {
    capped(async {
        let (config, _directory) = alone();
        let network = Network::new(config).unwrap();
        let relay = RelayIdentity { rsa: [1; 20], ed25519: None };
        let tls = TlsKeyAndCert::create(&mut key_rng(), network.now(), "a", "b").unwrap();
        let key = PKey::private_key_from_pkcs8(&tls.private_key_pkcs8_der().unwrap()).unwrap();
        let mut server = SslContext::builder(SslMethod::tls()).unwrap();
        server.set_certificate(&X509::from_der(tls.certificates_der()[0]).unwrap()).unwrap();
        server.set_private_key(&key).unwrap();
        let server = server.build();

        let padding = [&[0, 0, 128, 0xff, 0xff][..], &[0; 0xffff]].concat();
        let cases = [
            (false, &[][..], &[][..], Error::Timeout, 20),
            (false, &RECORD, &[0], Error::Timeout, 20),
            (true, &[], &[], Error::Timeout, 20),
            (true, &[], &[0, 0, 128, 0, 0], Error::Timeout, 20),
            (true, &padding, &padding, Violation::Overflow.into(), 1),
        ];
        for (port, (finishes_tls, opening, filler, refusal, seconds)) in (1..).zip(cases) {
            let address = SocketAddr::from(([127, 3, 0, 1], port));
            let (mut incoming, _) = network.config().host.transport.listen(address).await.unwrap();
            let attack = async {
                let mut connection = incoming.next().await.unwrap().unwrap().0;
                if finishes_tls {
                    let mut stream =
                        SslStream::new(Ssl::new(&server).unwrap(), connection).unwrap();
                    std::pin::Pin::new(&mut stream).accept().await.unwrap();
                    connection = Box::new(stream);
                }
                pester(connection, opening, filler, SECOND).await;
            };
            let began = Instant::now();
            let place = LinkSpecifiers::new(&[address], relay);
            let link =
                network.links().get(&place, Padding::new(PaddingLevel::Off, &Params::default()));
            assert_eq!(
                tokio::join!(link, attack).0.err().map(|failure| failure.error),
                Some(refusal),
                "case {port}"
            );
            assert_eq!(began.elapsed().as_secs(), seconds, "case {port}");
        }
    });
}

async fn stall_in_tls(world: &mut World) {
    let [relay] = world.targets();
    let host = world.memory.host([127, 3, 0, 1].into(), HostLink::default());
    let stall = async |number| {
        let began = Instant::now();
        let connection = host.transport.dial(relay.specifiers.addresses()[0]).await.unwrap();
        let filler = if number % 2 == 0 { &[][..] } else { &[0] };
        pester(connection, &RECORD, filler, 3 * SECOND).await;
        assert_eq!(began.elapsed().as_secs(), 20);
    };
    let visit = async {
        sleep(SECOND).await;
        let network = world.visitor(HostLink::default()).await.network;
        timeout(SECOND, network.circuit_through(vec![relay.clone()])).await.unwrap().unwrap();
    };
    tokio::join!(join_all((0..200).map(stall)), visit);
}

#[test]
fn silent_slow_and_endless_socks_peers_are_dropped() {
    capped(async {
        let (config, _directory) = alone();
        let client = Client::new(Network::new(config).unwrap(), Default::default());
        let listener = Listener::default();
        let socks4 = [4, 1, 0, 80, 0, 0, 0, 1];
        let endless = [b'a'; 4096];
        let cases: [(&[u8], &[u8], u64); 3] =
            [(&[], &[], 120), (&[5, 255], &[0], 120), (&socks4, &endless, 7)];
        let peers = cases.iter().cycle().take(300).map(async |&(opening, filler, seconds)| {
            let began = Instant::now();
            let (ours, theirs) = tokio::io::duplex(4096);
            let attack = pester(Box::new(theirs), opening, filler, 7 * SECOND);
            assert!(tokio::join!(client.serve(ours, &listener, None), attack).0.is_err());
            assert_eq!(began.elapsed().as_secs(), seconds);
        });
        join_all(peers).await;
    });
}

/// A published service that may queue this much, and a visitor to it.
async fn service_and_visitor(world: &mut World, memory_limit: usize) -> (HsId, Visitor) {
    let config = tearless_circuits::Config { memory_limit, ..world.new_host(HostLink::default()) };
    let host = Visitor::start(config, Default::default());
    let ports = backends(&host.network.config().host).await;
    let config = tearless_service::Config::new(Default::default(), ports);
    let service = Service::ephemeral(&[64; 64], config, host.network.clone()).unwrap();
    let address = service.address();
    tokio::spawn(async move { (service.run().await, host) });
    sleep(30 * SECOND).await;
    (address, world.visitor(HostLink::default()).await)
}

fn begin(port: u16) -> Begin<'static> {
    Begin { host: "", port, preference: IpPreference::default() }
}

async fn never_read(world: &mut World, address: HsId, attacker: &Visitor) {
    // Its streams always have data waiting at the service, and have had for longer.
    let bystander = world.visitor(HostLink { delay: Duration::ZERO, rate: Some(12_000) }).await;
    let busy = bystander.client.visit(address, ECHO).await.unwrap().circuit().clone();
    for _ in 0..5 {
        let stream = busy.connect(begin(SOURCE)).await.unwrap();
        tokio::spawn(async move { while stream.read(&mut [0; 4096]).await.is_ok() {} });
    }
    sleep(5 * SECOND).await;

    let hoard = attacker.client.visit(address, ECHO).await.unwrap().circuit().clone();
    let mut streams = Vec::new();
    for _ in 0..4 {
        streams.push(hoard.connect(begin(SOURCE)).await.unwrap());
    }
    sleep(60 * SECOND).await;
    assert!(!hoard.is_closed());
    let more = attacker.client.visit(address, ECHO).await.unwrap().circuit().clone();
    while timeout(SECOND, hoard.closed()).await.is_err() {
        streams.push(more.connect(begin(SOURCE)).await.unwrap());
        assert!(streams.len() <= 20);
    }
    more.close();
    busy.connect(begin(ECHO)).await.unwrap();
    busy.close();
}

async fn forge_sendmes(address: HsId, visitor: &Visitor) {
    let guess = [&[1, 0, 16][..], &[0; 16]].concat();
    for (port, body) in [(ECHO, &guess[..]), (SOURCE, &guess), (SOURCE, &[0, 0, 0]), (SOURCE, &[])]
    {
        // Until a stream is connected, the upgrade lets nothing else be sent.
        let first = visitor.client.visit(address, ECHO).await.unwrap();
        let stream = first.circuit().connect(begin(port)).await.unwrap();
        let cheat = stream.circuit().request(Command::Sendme, body.to_vec(), Command::Drop);
        assert_eq!(timeout(SECOND, cheat).await, Ok(Err(Error::Destroyed)));
    }
}

async fn visit_degenerate_keys(world: &mut World, visitor: &Visitor) {
    let network = &visitor.network;
    let rng = &mut key_rng();
    let [relay] = world.targets();
    let view = network.directory().view().await;
    let sound = IntroductionPoint {
        specifiers: relay.specifiers,
        onion_key: relay.onion_key.unwrap(),
        auth_key: Keypair::generate(rng).verifying_key().to_bytes(),
        encryption_key: *X25519Secret::generate(rng).public(),
    };
    let one = std::array::from_fn(|index| u8::from(index == 0));
    let introduction_points = [[0; 32], one].into_iter().flat_map(|key| {
        [
            IntroductionPoint { onion_key: key, ..sound.clone() },
            IntroductionPoint { auth_key: key, ..sound.clone() },
            IntroductionPoint { encryption_key: key, ..sound.clone() },
        ]
    });
    let (offer, defences) = Default::default();
    let introduction_points = introduction_points.collect();
    let descriptor =
        Descriptor { revision: 1, offer, kem_key: None, defences, introduction_points };
    let identity = HsIdKeypair::from(ExpandedKeypair::from(&Keypair::generate(rng)));
    let keys = BlindedSecret::new(&identity, view.time_period(), rng).unwrap();
    let text = descriptor.encode(&keys, network.now(), rng).unwrap();
    let everywhere = view.relays().map(|relay| *relay.identity()).collect();
    network.post_descriptor(&text, None, everywhere).await.unwrap();

    let name = |address: HsId| address.display_unredacted().to_string();
    for (address, refusal) in [(HsIdKey::from(&identity).id(), 0xf2), (one.into(), 0xf6)] {
        let outcome = timeout(90 * SECOND, visitor.connect(&name(address), ECHO)).await;
        assert_eq!(outcome.unwrap().err(), Some(refusal));
    }
}

/// They share a network, which takes longer to start than they do to run.
#[test]
fn hostile_peers_cost_only_their_own_link_circuit_or_visit() {
    capped(async {
        // An early XOFF, so that little must be sent before a stream backs up.
        let params = [&UNPADDED[..], &[("cc_xoff_client", 20)]].concat();
        let world = &mut World::start(6, &params, |_| {}).await;
        let (address, visitor) = service_and_visitor(world, 640 << 10).await;
        let name = address.display_unredacted().to_string();
        let mut bystander = visitor.connect(&name, ECHO).await.unwrap();
        stall_in_tls(world).await;
        forge_sendmes(address, &visitor).await;
        never_read(world, address, &visitor).await;
        visit_degenerate_keys(world, &visitor).await;
        round_trip(&mut bystander).await;
        round_trip(&mut visitor.connect(&name, ECHO).await.unwrap()).await;
    });
}
