//! Proxies, firewalls and limits on bandwidth, changed while an instance runs.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::future::BoxFuture;
use tearless_host::{Connection, Incoming, Transport, lock};
use tearless_onion::Config;
use tearless_onion::config::Bandwidth;
use tearless_onion::config::reach::{AddressRule, Proxy, ProxyProtocol};
use tearless_onion::events::EventKind;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::Instant;

use super::*;

/// Notes the addresses that are dialled as first hops, or as the way to them.
#[derive(Debug)]
struct Spy {
    base: Arc<dyn Transport>,
    dialled: Mutex<HashSet<SocketAddr>>,
}

impl Spy {
    fn on(config: &mut Config) -> Arc<Self> {
        let spy = Arc::new(Self { base: config.host.transport.clone(), dialled: Mutex::default() });
        config.host.transport = spy.clone();
        spy
    }

    fn take(&self) -> HashSet<SocketAddr> {
        std::mem::take(&mut lock(&self.dialled))
    }
}

impl Transport for Spy {
    fn dial(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        lock(&self.dialled).insert(address);
        self.base.dial(address)
    }

    fn listen(&self, at: SocketAddr) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        self.base.listen(at)
    }
}

/// Runs a proxy for HAProxy's header, on a host of its own.
async fn run_proxy(network: &TestNetwork, address: SocketAddr) {
    let transport = network.config().host.transport;
    let incoming = transport.listen(address).await.unwrap().0;
    tokio::spawn(incoming.for_each_concurrent(None, move |accepted| {
        let transport = transport.clone();
        async move {
            let mut near = BufReader::new(accepted.unwrap().0);
            let mut header = String::new();
            near.read_line(&mut header).await.unwrap();
            let words = Vec::from_iter(header.split_whitespace());
            let relay = format!("{}:{}", words[3], words[5]).parse().unwrap();
            let mut far = transport.dial(relay).await.unwrap();
            let _ended = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        }
    }));
}

#[tokio::test(start_paused = true)]
async fn a_proxy_that_is_down_is_not_bypassed_and_costs_no_guard() {
    let scene = Scene::start().await;
    let mut config = scene.network.config();
    let spy = Spy::on(&mut config);
    let client = Tor::new(config.clone()).unwrap();
    let (mut direct, _accepted) = open(&client, &scene.service, IsolationToken::new()).await;

    let address = SocketAddr::from(([127, 3, 0, 1], 1080));
    config.reach.proxy = Some(Proxy { address, protocol: ProxyProtocol::Haproxy });
    client.reconfigure(&config).unwrap();
    spy.take();
    assert!(soon(direct.read_u8()).await.is_err());

    let mut events = client.events();
    let mut wanted = HashSet::new();
    let note_dials = async {
        loop {
            if let EventKind::Link(link) = events.next().await.unwrap().kind {
                wanted.insert(link.address);
            }
        }
    };
    let keep_asking = async {
        let host = scene.service.hostname();
        for _ in 0..3 {
            assert!(client.connect(&host, 80, IsolationToken::new()).await.is_err());
        }
    };
    tokio::select! {
        () = note_dials => {}
        () = keep_asking => {}
    }
    // The public network has a client use two guards.
    assert!((1..=2).contains(&wanted.len()), "{wanted:?}");

    run_proxy(&scene.network, address).await;
    open(&client, &scene.service, IsolationToken::new()).await;
    assert_eq!(spy.take(), [address].into());
}

#[tokio::test(start_paused = true)]
async fn a_single_onion_service_dials_only_what_its_firewall_allows() {
    let network = TestNetwork::start().await.unwrap();
    let mut config = network.config();
    let spy = Spy::on(&mut config);
    let rule = |network: &str| AddressRule {
        accept: true,
        network: network.parse().unwrap(),
        ports: 9001..=9001,
    };
    // These are four of the ten relays, and the authority.
    let rules = vec![rule("127.0.1.0/30"), rule("127.0.1.250/32")];
    config.reach.reachable = Some(rules.clone());
    config.single_onion = true;
    let host = Tor::new(config).unwrap();
    let service = host.host(ephemeral()).unwrap();
    soon(service.reachable()).await;
    let visitor = network.instance().await.unwrap();
    for _ in 0..10 {
        open(&visitor, &service, IsolationToken::new()).await;
    }
    for address in spy.take() {
        assert!(rules.iter().any(|rule| rule.network.contains(&address.ip())), "{address}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_bandwidth_is_set_and_lifted_under_an_open_stream() {
    const BYTES: usize = 100_000;
    let scene = Scene::start().await;
    let mut config = scene.network.config();
    let client = Tor::new(config.clone()).unwrap();
    let (mut near, mut far) = open(&client, &scene.service, IsolationToken::new()).await;
    for (limit, seconds) in [(Some(Bandwidth { rate: 2000, burst: 2000 }), 30..120), (None, 0..10)]
    {
        config.bandwidth = limit;
        client.reconfigure(&config).unwrap();
        let began = Instant::now();
        let sent = vec![7; BYTES];
        let mut received = vec![0; BYTES];
        let (written, read) = tokio::join!(near.write_all(&sent), far.read_exact(&mut received));
        assert!(written.is_ok() && read.is_ok());
        assert!(seconds.contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }
}
