//! A directory server that keeps to the link and circuit protocols, and replies as a test tells it.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use tearless_channel::link::{CircuitPort, RelayCredentials, RelayHandler};
use tearless_circuits::Network;
use tearless_host::{key_rng, now};
use tearless_proto::cell::Cell;
use tearless_proto::circuit::{Inbound, RelayHop, Streams};
use tearless_proto::handshake::{OnionKeys, answer_create};
use tearless_proto::link::{Credentials, Padding, PaddingLevel};
use tearless_proto::relay::{EndReason, StreamId};
use tearless_proto::{Params, RelayIdentity, Target};
use tor_cert::x509::TlsKeyAndCert;
use tor_llcrypto::pk::{ed25519, rsa};

/// The pieces of a reply. An empty one is a pause of a second.
pub type Reply = Box<dyn Iterator<Item = Vec<u8>> + Send>;

static PORTS: AtomicU16 = AtomicU16::new(9001);

struct Impostor {
    credentials: Arc<RelayCredentials>,
    identity: RelayIdentity,
    answer: Box<dyn Fn(&str) -> Reply + Send + Sync>,
}

/// Starts one, which gives `answer` the path of each request. It refuses `/end/N` with that reason.
pub async fn impostor(
    config: tearless_circuits::Config,
    answer: impl Fn(&str) -> Reply + Send + Sync + 'static,
) -> Target {
    let network = Network::new(config).unwrap();
    let rng = &mut key_rng();
    let rsa = rsa::KeyPair::generate(rng).unwrap();
    let ed25519 = ed25519::ExpandedKeypair::from(&ed25519::Keypair::generate(rng));
    let tls = TlsKeyAndCert::create(rng, network.now(), "a.example", "b.example").unwrap();
    let certificate = tls.certificates_der()[0];
    let life = network.now()..tls.expiration();
    let link = Credentials::new(&rsa, &ed25519, Vec::new(), certificate.to_vec(), life, rng);
    let key = tls.private_key_pkcs8_der().unwrap();
    let credentials = RelayCredentials::new(link.unwrap(), certificate, &key).unwrap().into();
    let identity =
        RelayIdentity { rsa: rsa.to_public_key().to_rsa_identity().to_bytes(), ed25519: None };
    let impostor = Arc::new(Impostor { credentials, identity, answer: Box::new(answer) });

    let address = SocketAddr::from(([127, 3, 0, 1], PORTS.fetch_add(1, Relaxed)));
    let (mut incoming, _) = network.config().host.transport.listen(address).await.unwrap();
    tokio::spawn(async move {
        let links = network.links_for(Arc::downgrade(&impostor) as Weak<dyn RelayHandler>);
        while let Some(Ok((connection, peer))) = incoming.next().await {
            let padding = Padding::new(PaddingLevel::Off, &Params::default());
            links.accept(connection, peer, padding).await.unwrap();
        }
    });
    tearless_dir::directory_server(&[address], identity)
}

impl RelayHandler for Impostor {
    fn credentials(&self) -> Arc<RelayCredentials> {
        self.credentials.clone()
    }

    fn take_circuit(self: Arc<Self>, port: CircuitPort, create: Cell) {
        tokio::spawn(self.serve(port, create));
    }
}

struct Exchange {
    stream: StreamId,
    reply: Option<Reply>,
    piece: std::collections::VecDeque<u8>,
}

impl Impostor {
    async fn serve(self: Arc<Self>, port: CircuitPort, create: Cell) {
        let keys = OnionKeys { ntor: &[], kem: &[] };
        let flow = Arc::default();
        let (agreement, created) =
            answer_create(&create, &self.identity, keys, &flow, &mut key_rng()).unwrap();
        port.send(&mut vec![created]);
        let mut hop = RelayHop::new(&agreement, flow);
        let mut exchanges = Vec::new();
        loop {
            let mut cells = Vec::new();
            let status = port.collect(&mut cells);
            if status.end.is_some() {
                return;
            }
            for cell in cells.chunks_mut(1) {
                if let Ok((_, Some(Inbound::DirectoryStream(stream)))) = hop.receive(cell, now()) {
                    exchanges.push(Exchange { stream, reply: None, piece: Default::default() });
                }
            }
            let mut has_more = false;
            for exchange in &mut exchanges {
                has_more |= self.advance(exchange, hop.streams().unwrap());
            }
            let cells = std::iter::from_fn(|| hop.poll_transmit(now(), &mut rand::rng()));
            if port.send(&mut cells.take(status.room).collect()) == 0 || !has_more {
                drop(tokio::time::timeout(Duration::from_secs(1), port.wake().notified()).await);
            }
        }
    }

    /// Returns whether the stream's buffer is full.
    fn advance(
        &self,
        Exchange { stream, reply, piece }: &mut Exchange,
        streams: &mut Streams,
    ) -> bool {
        let mut request = [0; 4096];
        if streams.read(*stream, &mut request) > 0 && reply.is_none() {
            let path = str::from_utf8(&request).unwrap().split(' ').nth(1).unwrap();
            match path.strip_prefix("/end/") {
                Some(reason) => streams.finish(*stream, EndReason(reason.parse().unwrap())),
                None => streams.accept(*stream),
            }
            *reply = Some((self.answer)(path));
        }
        while let Some(reply) = reply {
            let written = streams.write(*stream, piece.as_slices().0);
            piece.drain(..written);
            if !piece.is_empty() {
                return true;
            }
            let Some(next) = reply.next() else {
                streams.finish(*stream, EndReason::DONE);
                break;
            };
            if next.is_empty() {
                break;
            }
            *piece = next.into();
        }
        false
    }
}
