//! TLS to a relay (tor-spec, section 2).

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ClientConfig, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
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

/// Connects, and returns the certificate whose key the peer proved that it holds. Whose
/// certificate that is remains for the link handshake to establish.
pub(super) async fn connect(address: SocketAddr) -> io::Result<(TlsStream<TcpStream>, Vec<u8>)> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(&socket);
        // Cells that wait in the kernel cannot be overtaken by a quieter circuit's.
        socket.set_tcp_notsent_lowat(64 * 1024)?;
        // With this, padding reveals a dead path in a minute, not a quarter of an hour.
        socket.set_tcp_user_timeout(Some(std::time::Duration::from_secs(60)))?;
    }

    let stream = TlsConnector::from(CONFIG.clone()).connect(random_name(), socket).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let certificate = certificate.ok_or_else(|| io::Error::other("no TLS certificate"))?.to_vec();
    Ok((stream, certificate))
}

/// A server name of the form that tor makes up.
fn random_name() -> ServerName<'static> {
    const BASE32: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let letter = |_| char::from(BASE32[rand::random_range(0..BASE32.len())]);
    let label: String = (0..rand::random_range(4..=25)).map(letter).collect();
    ServerName::try_from(format!("www.{label}.com")).expect("the name is well formed")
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
