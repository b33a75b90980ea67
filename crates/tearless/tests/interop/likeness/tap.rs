//! Records what stock relays see of one daemon: the bytes that it sends, and the cells inside TLS.
//!
//! The tap ends the daemon's TLS connection and opens its own to the relay. It passes every cell on
//! unchanged, but for CERTS, in which it certifies its own TLS key with the relay's signing key
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant, SystemTime};

use openssl::asn1::Asn1Time;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::ssl::{Ssl, SslContext, SslMethod};
use openssl::x509::X509;
use tearless_host::lock;
use tearless_lab::{NetworkConfig, public_rules};
use tearless_proto::cell::{Frame, LinkCommand};
use tearless_proto::link::certify;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio_openssl::SslStream;
use tor_cert::{CertType, CertifiedKey};
use tor_llcrypto::pk::ed25519::ExpandedKeypair;

use crate::harness::Scene;

const BUFFER_BYTES: usize = 64 << 10;

/// The TLS key and certificate with which every tap stands in for every relay.
static TLS_IDENTITY: LazyLock<(PKey<Private>, X509)> = LazyLock::new(|| {
    let key = PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap();
    let mut certificate = X509::builder().unwrap();
    certificate.set_pubkey(&key).unwrap();
    certificate.set_not_before(&Asn1Time::from_unix(0).unwrap()).unwrap();
    certificate.set_not_after(&Asn1Time::days_from_now(30).unwrap()).unwrap();
    certificate.sign(&key, MessageDigest::sha256()).unwrap();
    (key, certificate.build())
});

/// Serves TLS under that certificate, and as a client accepts any.
pub fn tls_context() -> io::Result<SslContext> {
    let mut context = SslContext::builder(SslMethod::tls())?;
    context.set_private_key(&TLS_IDENTITY.0)?;
    context.set_certificate(&TLS_IDENTITY.1)?;
    Ok(context.build())
}

/// A network that can be tapped: stock relays, under the public network's rules.
pub fn plan() -> NetworkConfig {
    // Without a delay, answers would come between cells that are sent together.
    let delay = Duration::from_millis(10);
    NetworkConfig { public_rules: true, delay, relays: 6, ..NetworkConfig::default() }
}

/// A scene on the one such network that the tests share.
pub fn scene() -> Scene {
    static NETWORK: LazyLock<Arc<tearless_lab::PrivateNetwork>> =
        LazyLock::new(|| Scene::private(&plan()).network.clone());
    Scene::on_network(NETWORK.clone())
}

/// One connection from the daemon to a relay.
#[derive(Clone)]
pub struct Link {
    /// The relay's nickname.
    pub relay: String,
    pub closed: Option<Instant>,
    /// What the daemon sent over TCP, read by read.
    pub sent: Vec<(Instant, Vec<u8>)>,
    /// The cells of both directions, in the order in which they passed the tap.
    pub cells: Vec<Cell>,
}

#[derive(Clone)]
pub struct Cell {
    pub at: Instant,
    /// Whether the daemon sent it.
    pub outbound: bool,
    pub circuit: u32,
    pub command: LinkCommand,
    pub body: Vec<u8>,
}

type Recording = Arc<Mutex<Link>>;

/// It must outlive the daemon, whose links end with it.
pub struct Tap {
    links: Arc<Mutex<Vec<Recording>>>,
    blocks_extensions: Arc<AtomicBool>,
    _runtime: Runtime,
}

/// A node of the network, as the tap impersonates it.
struct Relay {
    nickname: String,
    address: SocketAddrV4,
    /// Certifies the tap's TLS certificate as this relay's.
    link_certificate: Vec<u8>,
    blocks_extensions: Arc<AtomicBool>,
}

impl Tap {
    /// Taps every link of the daemon that `scene` will start as `name`.
    pub fn start(scene: &Scene, name: &str) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let member = public_rules::address_of(&scene.path(name));
        let access_link = scene.network.access_link(member).unwrap();
        let links = Arc::new(Mutex::new(Vec::new()));
        let blocks_extensions = Arc::new(AtomicBool::new(false));
        for home in scene.network.directory().join("nodes").read_dir().unwrap() {
            let Some(relay) = Relay::at(&home.unwrap().path(), &blocks_extensions) else {
                continue;
            };
            let relay = Arc::new(relay);
            let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
            let port = listener.local_addr().unwrap().port();
            access_link.divert(relay.address, SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
            runtime.spawn(serve(listener, relay, links.clone()));
        }
        Self { links, blocks_extensions, _runtime: runtime }
    }

    /// From now on no RELAY_EARLY cell reaches a guard, so no new circuit gets beyond it.
    pub fn block_extensions(&self) {
        self.blocks_extensions.store(true, Relaxed);
    }

    /// All that it has seen so far, the oldest link first.
    pub fn links(&self) -> Vec<Link> {
        lock(&self.links).iter().map(|link| lock(link).clone()).collect()
    }
}

impl Relay {
    /// The node in `home`, if that is a node's directory.
    fn at(home: &Path, blocks_extensions: &Arc<AtomicBool>) -> Option<Self> {
        let torrc = std::fs::read_to_string(home.join("torrc")).ok()?;
        let listener = torrc.lines().find_map(|line| line.strip_suffix(" NoAdvertise")).unwrap();
        let key_file = std::fs::read(home.join("keys/ed25519_signing_secret_key")).unwrap();
        let signing_key = ExpandedKeypair::from_secret_key_bytes(*key_file.last_chunk().unwrap());
        let digest = openssl::sha::sha256(&TLS_IDENTITY.1.to_der().unwrap());
        let link_certificate = certify(
            CertType::SIGNING_V_TLS_CERT,
            CertifiedKey::X509Sha256Digest(digest),
            &signing_key.unwrap(),
            SystemTime::now() + Duration::from_secs(24 * 3600),
        );
        Some(Self {
            nickname: home.file_name().unwrap().display().to_string(),
            address: listener.strip_prefix("ORPort ").unwrap().parse().unwrap(),
            link_certificate: link_certificate.unwrap(),
            blocks_extensions: blocks_extensions.clone(),
        })
    }

    /// The body of its CERTS cell, with the tap's link certificate in the place of its own.
    fn recertify(&self, certs: &[u8]) -> Vec<u8> {
        let mut body = vec![certs[0]];
        let mut rest = &certs[1..];
        while let [kind, high, low, tail @ ..] = rest {
            let mut certificate;
            (certificate, rest) = tail.split_at(u16::from_be_bytes([*high, *low]).into());
            if CertType::from(*kind) == CertType::SIGNING_V_TLS_CERT {
                certificate = &self.link_certificate;
            }
            body.push(*kind);
            body.extend((certificate.len() as u16).to_be_bytes());
            body.extend(certificate);
        }
        body
    }
}

async fn serve(listener: TcpListener, relay: Arc<Relay>, links: Arc<Mutex<Vec<Recording>>>) {
    while let Ok((connection, _)) = listener.accept().await {
        let link = Arc::new(Mutex::new(Link {
            relay: relay.nickname.clone(),
            closed: None,
            sent: Vec::new(),
            cells: Vec::new(),
        }));
        lock(&links).push(link.clone());
        let relay = relay.clone();
        tokio::spawn(async move {
            let _either_side_may_hang_up = stand_between(connection, &relay, &link).await;
            lock(&link).closed = Some(Instant::now());
        });
    }
}

async fn stand_between(near: TcpStream, relay: &Relay, link: &Recording) -> io::Result<()> {
    // The relay must see the daemon's address, by which it counts links and circuits.
    let far = TcpSocket::new_v4()?;
    far.bind((near.peer_addr()?.ip(), 0).into())?;
    let far = far.connect(relay.address.into()).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;

    let (outer, inner) = tokio::io::duplex(BUFFER_BYTES);
    let (from_daemon, mut to_daemon) = near.into_split();
    let (mut from_tls, to_tls) = split(outer);
    tokio::spawn(record_bytes(from_daemon, to_tls, link.clone()));
    tokio::spawn(async move { tokio::io::copy(&mut from_tls, &mut to_daemon).await });

    let context = tls_context()?;
    let mut near = SslStream::new(Ssl::new(&context)?, inner)?;
    let mut far = SslStream::new(Ssl::new(&context)?, far)?;
    tokio::try_join!(Pin::new(&mut near).accept(), Pin::new(&mut far).connect())
        .map_err(io::Error::other)?;

    let (from_near, to_near) = split(near);
    let (from_far, to_far) = split(far);
    tokio::select! {
        ended = record_cells(from_near, to_far, true, relay, link) => ended,
        ended = record_cells(from_far, to_near, false, relay, link) => ended,
    }
}

async fn record_bytes(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    link: Recording,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        lock(&link).sent.push((Instant::now(), buffer[..length].to_vec()));
        to.write_all(&buffer[..length]).await?;
    }
    to.shutdown().await
}

async fn record_cells(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    outbound: bool,
    relay: &Relay,
    link: &Recording,
) -> io::Result<()> {
    // The first cell, VERSIONS, has a circuit id of two bytes. Two more make it like the others.
    let mut received = vec![0; 2];
    let mut added_bytes = received.len();
    let mut buffer = vec![0; BUFFER_BYTES];
    while let length @ 1.. = from.read(&mut buffer).await? {
        received.extend(&buffer[..length]);
        let mut rest = &received[..];
        let mut passed = Vec::new();
        while let Some((frame, tail)) = Frame::split(rest) {
            let Frame { circuit, command, body } = frame;
            let cell = Cell { at: Instant::now(), outbound, circuit, command, body: body.to_vec() };
            lock(link).cells.push(cell);
            if command == LinkCommand::CERTS && !outbound {
                Frame { body: &relay.recertify(body), ..frame }.write(&mut passed);
            } else if command != LinkCommand::RELAY_EARLY || !relay.blocks_extensions.load(Relaxed)
            {
                passed.extend(&rest[std::mem::take(&mut added_bytes)..rest.len() - tail.len()]);
            }
            rest = tail;
        }
        received = rest.to_vec();
        to.write_all(&passed).await?;
        to.flush().await?;
    }
    Ok(())
}
