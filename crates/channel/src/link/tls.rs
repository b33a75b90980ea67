//! TLS between a client or relay and a relay (tor-spec, section 2).

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ClientConfig, Resumption};
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, X25519, X25519MLKEM768};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ServerConfig};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use tearless_host::Connection;
use tearless_proto::link::{Credentials, random_host};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // The hello has shares for the first two. Stock tor has the first only with OpenSSL 3.5.
    provider.kx_groups = vec![X25519MLKEM768, X25519, SECP256R1];
    let verifier = Arc::new(KeyHolder(provider.signature_verification_algorithms));
    let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.2 and 1.3")
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    // A resumed session would link two connections, and skip the proof of the key.
    config.resumption = Resumption::disabled();
    Arc::new(config)
});

/// Starts TLS, and returns the certificate whose key the peer proved that it holds. Whose
/// certificate that is remains for the link handshake to establish.
pub(super) async fn connect(
    connection: Connection,
) -> io::Result<(TlsStream<Connection>, Vec<u8>)> {
    let name =
        ServerName::try_from(random_host("com", &mut rand::rng())).map_err(io::Error::other)?;
    let stream = TlsConnector::from(CONFIG.clone()).connect(name, connection).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let certificate = certificate.ok_or_else(|| io::Error::other("no TLS certificate"))?.to_vec();
    Ok((stream, certificate))
}

/// A relay's TLS key, with the certificates that tie it to the relay's identities.
pub struct RelayCredentials {
    pub(super) link: Arc<Credentials>,
    pub(super) acceptor: TlsAcceptor,
}

impl RelayCredentials {
    /// `link` must certify `certificate`, whose key is the PKCS #8 document `key`.
    pub fn new(link: Credentials, certificate: &[u8], key: &[u8]) -> Result<Self, Error> {
        let key = PrivatePkcs8KeyDer::from(key.to_vec());
        let mut config = ServerConfig::builder_with_provider(CONFIG.crypto_provider().clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.to_vec().into()], key.into())?;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { link: Arc::new(link), acceptor: Arc::new(config).into() })
    }
}

/// Accepts any certificate, but only from a peer that holds its key.
#[derive(Debug)]
struct KeyHolder(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for KeyHolder {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
