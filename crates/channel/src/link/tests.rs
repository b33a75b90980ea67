//! A link in virtual time, with the test as the relay.

use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tearless_proto::Params;
use tearless_proto::link::PaddingLevel;
use tokio::io::DuplexStream;
use tokio::time::timeout;
use tor_cert::x509::TlsKeyAndCert;

use super::*;

fn start(version: u16, level: PaddingLevel) -> (Arc<Link>, DuplexStream) {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    let peer = Peer {
        address: ([192, 0, 2, 1], 1).into(),
        identity: None,
        version,
        was_dialled: true,
        sees_us_as: None,
    };
    let (host, families, budget) =
        (Host::default(), AddressFamilies::default(), Budget::new(1 << 30));
    let context = Arc::new(LinkContext {
        host,
        families,
        budget,
        reading: None,
        writing: None,
        meter: Default::default(),
        offline: Default::default(),
    });
    let padding = Padding::new(level, &Params::default());
    (Link::start(ours, Vec::new(), peer, padding, context, Role::Client(None)), theirs)
}

fn open(link: &Arc<Link>, for_users: bool) -> Port {
    if for_users {
        link.note_user_traffic();
    }
    link.open().unwrap()
}

/// The command of the next cell and the silence before it, or `None` if the link closed.
async fn next(relay: &mut DuplexStream) -> Option<(LinkCommand, Duration)> {
    let (mut cell, since) = ([0; 514], Instant::now());
    relay.read_exact(&mut cell).await.ok()?;
    Some((LinkCommand(cell[4]), since.elapsed()))
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_is_padded_as_the_user_asked() {
    let cases = [
        (5, PaddingLevel::Normal, false, 1500..=9500),
        (5, PaddingLevel::Reduced, true, 9000..=14_000),
        (4, PaddingLevel::Reduced, false, 9000..=14_000),
        (5, PaddingLevel::Off, true, 300_000..=300_000),
    ];
    for (version, level, negotiates, silences) in cases {
        let (link, mut relay) = start(version, level);
        let _circuit = open(&link, true);
        if negotiates {
            assert_eq!(next(&mut relay).await.unwrap().0, LinkCommand::PADDING_NEGOTIATE);
        }
        for _ in 0..50 {
            let (command, silence) = next(&mut relay).await.unwrap();
            assert!(command == LinkCommand::PADDING && silences.contains(&silence.as_millis()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_link_is_not_padded() {
    let (link, mut relay) = start(5, PaddingLevel::Normal);
    let circuit = open(&link, true);
    for _ in 0..100 {
        circuit.send(&mut vec![Cell::new(LinkCommand::RELAY, &[])]);
        assert_eq!(next(&mut relay).await.unwrap().0, LinkCommand::RELAY);
        relay.write_all(&[0; 514]).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_ends_if_its_relay_sends_nothing_for_a_minute_after_a_request_for_a_circuit() {
    for (asks, answers, ends) in [(true, false, true), (true, true, false), (false, false, false)] {
        let (link, mut relay) = start(5, PaddingLevel::Normal);
        let circuit = open(&link, true);
        let command = if asks { LinkCommand::CREATE2 } else { LinkCommand::RELAY };
        circuit.send(&mut vec![Cell::new(command, &[])]);
        assert!(timeout(Duration::from_secs(59), link.closed()).await.is_err());
        if answers {
            relay.write_all(&[0; 514]).await.unwrap();
        }
        assert_eq!(timeout(Duration::from_secs(120), link.closed()).await.is_ok(), ends);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unused_link_closes_by_itself() {
    for (for_users, minutes) in [(false, 3..=10), (true, 30..=60)] {
        let (link, mut relay) = start(5, PaddingLevel::Normal);
        drop(open(&link, for_users));
        let since = Instant::now();
        assert_eq!(next(&mut relay).await.unwrap().0, LinkCommand::DESTROY);
        while next(&mut relay).await.is_some() {}
        assert!(minutes.contains(&(since.elapsed().as_secs() / 60)) && !link.is_open());
    }
}

#[tokio::test(start_paused = true)]
async fn a_destroy_cell_gives_no_reason() {
    let (link, mut relay) = start(5, PaddingLevel::Normal);
    drop(open(&link, false));
    let mut cell = [1; 514];
    relay.read_exact(&mut cell).await.unwrap();
    assert_eq!((cell[4], &cell[5..]), (LinkCommand::DESTROY.0, &[0; 509][..]));
}

#[tokio::test(start_paused = true)]
async fn circuits_hear_when_their_link_dies() {
    let (link, relay) = start(5, PaddingLevel::Normal);
    let circuit = open(&link, true);
    drop(relay);
    timeout(Duration::from_secs(1), circuit.wake().notified()).await.unwrap();
    assert!(matches!(circuit.collect(&mut Vec::new()).end, Some(Error::Link(_))));
}

/// Anyone can copy a relay's certificate and replay its CERTS cell; only the key tells them apart.
#[tokio::test]
async fn a_copied_tls_certificate_is_refused() {
    let create =
        || TlsKeyAndCert::create(&mut rand::rng(), std::time::SystemTime::now(), "a.net", "b.net");
    let (relay, impostor) = (create().unwrap(), create().unwrap());
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        for (holder, accepted) in [(&relay, true), (&impostor, false)] {
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            let key = PrivatePkcs8KeyDer::from(holder.private_key_pkcs8_der().unwrap().to_vec());
            let key = provider.key_provider.load_private_key(key.into()).unwrap();
            let certificate = CertificateDer::from(relay.certificates_der()[0].to_vec());
            let config = rustls::ServerConfig::builder_with_provider(provider)
                .with_protocol_versions(&[version])
                .unwrap()
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(
                    vec![certificate],
                    key,
                ))));
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
            let serve = async { acceptor.accept(listener.accept().await?.0).await };
            let connection = Host::default().transport.dial(listener.local_addr().unwrap()).await;
            let (result, _) = tokio::join!(tls::connect(connection.unwrap()), serve);
            assert_eq!(result.is_ok(), accepted, "{version:?}");
        }
    }
}

#[tokio::test]
async fn tls_prefers_the_hybrid_group_and_a_peer_without_it_costs_no_round_trip() {
    use rustls::NamedGroup::{X25519, X25519MLKEM768};
    let relay =
        TlsKeyAndCert::create(&mut rand::rng(), std::time::SystemTime::now(), "a.net", "b.net")
            .unwrap();
    for (offered, expected) in
        [(&[X25519, X25519MLKEM768][..], X25519MLKEM768), (&[X25519], X25519)]
    {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.kx_groups.retain(|group| offered.contains(&group.name()));
        let key = PrivatePkcs8KeyDer::from(relay.private_key_pkcs8_der().unwrap().to_vec());
        let config = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![relay.certificates_der()[0].to_vec().into()], key.into());
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let accept = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap())).accept(theirs);
        let (connected, _accepted) = tokio::join!(tls::connect(Box::new(ours)), accept);
        let (_, session) = connected.unwrap().0.into_inner();
        assert_eq!(session.negotiated_key_exchange_group().unwrap().name(), expected);
        assert_eq!(session.handshake_kind(), Some(rustls::HandshakeKind::Full));
    }
}
