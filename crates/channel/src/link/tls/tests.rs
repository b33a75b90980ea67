//! Our client against servers that the tests set up. The interop tests compare its hello with tor's.

use std::time::SystemTime;

use openssl::pkey::Private;
use openssl::rsa::Rsa;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tor_cert::x509::TlsKeyAndCert;

use super::*;

static RELAY: LazyLock<(X509, PKey<Private>)> = LazyLock::new(|| {
    let made = TlsKeyAndCert::create(&mut rand::rng(), SystemTime::now(), "a.net", "b.net");
    let made = made.unwrap();
    let key = PKey::private_key_from_pkcs8(&made.private_key_pkcs8_der().unwrap()).unwrap();
    (X509::from_der(made.certificates_der()[0]).unwrap(), key)
});

fn server(key: &PKey<Private>) -> SslContextBuilder {
    let mut context = SslContext::builder(SslMethod::tls()).unwrap();
    context.set_certificate(&RELAY.0).unwrap();
    context.set_private_key(key).unwrap();
    context
}

/// Our end and the server's.
async fn meet(server: SslContextBuilder) -> io::Result<(TlsStream, TlsStream)> {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    let mut session = Ssl::new(&server.build()).unwrap();
    session.set_accept_state();
    let (ours, theirs) =
        tokio::join!(connect(Box::new(ours)), TlsStream::handshake(session, Box::new(theirs)));
    Ok((ours?.0, theirs?))
}

/// A key with the public half of the relay's, so that a server takes it, and a wrong secret half.
fn forged_key() -> PKey<Private> {
    if let Ok(real) = RELAY.1.rsa() {
        let modulus = real.n().to_owned().unwrap();
        let exponent = real.e().to_owned().unwrap();
        let guess = Rsa::generate(1024).unwrap().d().to_owned().unwrap();
        let key = openssl::rsa::RsaPrivateKeyBuilder::new(modulus, exponent, guess).unwrap();
        return PKey::from_rsa(key.build()).unwrap();
    }
    let real = RELAY.1.ec_key().unwrap();
    let guess = openssl::bn::BigNum::from_u32(7).unwrap();
    let key = openssl::ec::EcKey::from_private_components(real.group(), &guess, real.public_key());
    PKey::from_ec_key(key.unwrap()).unwrap()
}

/// Anyone can copy a relay's certificate and replay its CERTS cell; only the key tells them apart.
#[tokio::test]
async fn a_copied_tls_certificate_is_refused() {
    for version in [SslVersion::TLS1_2, SslVersion::TLS1_3] {
        for (key, is_genuine) in [(RELAY.1.clone(), true), (forged_key(), false)] {
            let mut server = server(&key);
            server.set_max_proto_version(Some(version)).unwrap();
            let refusal = meet(server).await.err().map(|error| error.to_string());
            assert_eq!(refusal.is_none(), is_genuine, "{version:?}: {refusal:?}");
            assert!(refusal.is_none_or(|text| !text.contains("closed") && !text.contains("alert")));
        }
    }
}

#[tokio::test]
async fn tls_before_1_2_is_refused() {
    let mut server = server(&RELAY.1);
    server.set_security_level(0);
    server.set_max_proto_version(Some(SslVersion::TLS1_1)).unwrap();
    assert!(meet(server).await.is_err());
}

#[tokio::test]
async fn tls_has_the_hybrid_group_and_a_peer_without_it_costs_no_round_trip() {
    let has_ml_kem = openssl::version::number() >= OPENSSL_3_5;
    let groups = ["P-256", "X25519MLKEM768"].into_iter().take(1 + usize::from(has_ml_kem));
    for group in groups {
        let mut server = server(&RELAY.1);
        server.set_groups_list(group).unwrap();
        let hellos = Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let counter = hellos.clone();
        server.set_client_hello_callback(move |_, _| {
            counter.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            Ok(openssl::ssl::ClientHelloResponse::SUCCESS)
        });
        meet(server).await.unwrap();
        assert_eq!(hellos.load(std::sync::atomic::Ordering::Relaxed), 1, "{group}");
    }
}

#[tokio::test]
async fn one_read_gives_every_record_that_has_come_before_the_error_behind_them() {
    let (mut ours, mut theirs) = meet(server(&RELAY.1)).await.unwrap();
    for _ in 0..3 {
        theirs.write_all(&[1; 514]).await.unwrap();
    }
    let forged_record = [&[23, 3, 3, 0, 32][..], &[0; 32]].concat();
    theirs.inner.get_mut().write_all(&forged_record).await.unwrap();
    let mut buffer = [0; 4096];
    assert_eq!(ours.read(&mut buffer).await.unwrap(), 3 * 514);
    assert!(ours.read(&mut buffer).await.is_err());
}

/// tor closes a link with no farewell, which must not look like a broken path.
#[tokio::test]
async fn a_bare_end_of_the_socket_is_an_ordinary_end_and_draws_an_alert() {
    let (mut ours, mut theirs) = meet(server(&RELAY.1)).await.unwrap();
    theirs.write_all(&[1; 514]).await.unwrap();
    theirs.inner.get_mut().shutdown().await.unwrap();
    assert_eq!(ours.read_to_end(&mut Vec::new()).await.unwrap(), 514);
    drop(ours);
    assert_eq!(theirs.inner.get_mut().read_to_end(&mut Vec::new()).await.unwrap(), 5 + 2 + 17);
}
