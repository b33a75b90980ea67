//! TLS between a client or relay and a relay
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html#tls>).
//!
//! Anyone on the way reads a client's hello, so every setting that shapes it is tor's. OpenSSL
//! does the rest alike for both programs.

#[cfg(test)]
mod tests;

use std::io;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use openssl::error::ErrorStack;
use openssl::pkey::PKey;
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslOptions, SslSessionCacheMode,
    SslVerifyMode, SslVersion,
};
use openssl::x509::X509;
use tearless_host::Connection;
use tearless_proto::link::{Credentials, EXPORTER_LABEL, random_server_name};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio_openssl::SslStream;

const CLIENT_SUITES_1_3: [&str; 3] =
    ["TLS_AES_128_GCM_SHA256", "TLS_CHACHA20_POLY1305_SHA256", "TLS_AES_256_GCM_SHA384"];
/// The last four are not forward secret. No relay chooses them, and nobody on the way can make one
/// do so, because the handshake is signed.
const CLIENT_SUITES_1_2: [&str; 14] = [
    "ECDHE-ECDSA-AES128-GCM-SHA256",
    "ECDHE-RSA-AES128-GCM-SHA256",
    "ECDHE-ECDSA-CHACHA20-POLY1305",
    "ECDHE-RSA-CHACHA20-POLY1305",
    "ECDHE-ECDSA-AES256-GCM-SHA384",
    "ECDHE-RSA-AES256-GCM-SHA384",
    "ECDHE-ECDSA-AES256-SHA",
    "ECDHE-ECDSA-AES128-SHA",
    "ECDHE-RSA-AES128-SHA",
    "ECDHE-RSA-AES256-SHA",
    "AES128-GCM-SHA256",
    "AES256-GCM-SHA384",
    "AES128-SHA",
    "AES256-SHA",
];
const RELAY_SUITES_1_2: &str = "ECDHE+AESGCM:ECDHE+CHACHA20";

/// A star marks a group whose key share is in the hello, and a question mark one that the library
/// may lack. Slashes part the ranks of preference.
const GROUPS: &str = "?*X25519MLKEM768 / ?SecP256r1MLKEM768 / *P-256:?X25519:P-224";
/// A library before 3.5 has no ML-KEM, and may misread the marks without refusing them.
const CLASSICAL_GROUPS: &str = "P-256:X25519:P-224";
const OPENSSL_3_5: i64 = 0x3050_0000;
/// OpenSSL reads a record's header and its body apart, which without a buffer would be two system
/// calls for each.
const BUFFER_BYTES: usize = 64 * 1024;

static CLIENT: LazyLock<Result<SslContext, ErrorStack>> = LazyLock::new(|| {
    let mut context = common_settings()?;
    context.set_ciphersuites(&CLIENT_SUITES_1_3.join(":"))?;
    context.set_cipher_list(&CLIENT_SUITES_1_2.join(":"))?;
    Ok(context.build())
});

fn common_settings() -> Result<SslContextBuilder, ErrorStack> {
    let mut context = SslContext::builder(SslMethod::tls())?;
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    // The level also decides which groups and signature algorithms the hello lists.
    context.set_security_level(1);
    context.set_options(
        SslOptions::CIPHER_SERVER_PREFERENCE
            | SslOptions::NO_RENEGOTIATION
            | SslOptions::NO_COMPRESSION
            | SslOptions::from_bits_retain(openssl_sys::SSL_OP_TLSEXT_PADDING),
    );
    // A resumed session would link two connections, and skip the proof of the key.
    context.set_session_cache_mode(SslSessionCacheMode::OFF);
    // Any certificate will do here. OpenSSL still checks that the peer holds its key.
    context.set_verify(SslVerifyMode::NONE);
    context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER);
    let has_ml_kem = openssl::version::number() >= OPENSSL_3_5;
    context.set_groups_list(if has_ml_kem { GROUPS } else { CLASSICAL_GROUPS })?;
    Ok(context)
}

/// Starts TLS, and returns the certificate whose key the peer proved that it holds. Whose
/// certificate that is remains for the link handshake to establish.
pub(super) async fn connect(connection: Connection) -> io::Result<(TlsStream, Vec<u8>)> {
    let mut session = Ssl::new(CLIENT.as_ref().map_err(ErrorStack::clone)?)?;
    session.set_hostname(&random_server_name(&mut rand::rng()))?;
    session.set_connect_state();
    let stream = TlsStream::handshake(session, connection).await?;
    let certificate = stream.inner.ssl().peer_certificate();
    let certificate = certificate.ok_or_else(|| io::Error::other("no TLS certificate"))?;
    Ok((stream, certificate.to_der()?))
}

/// A relay's TLS key, with the certificates that tie it to the relay's identities.
pub struct RelayCredentials {
    pub(super) link: Arc<Credentials>,
    context: SslContext,
}

impl RelayCredentials {
    /// `link` must certify `certificate`, whose key is the PKCS #8 document `key`.
    pub fn new(link: Credentials, certificate: &[u8], key: &[u8]) -> io::Result<Self> {
        let mut context = common_settings()?;
        context.set_options(SslOptions::NO_TICKET);
        context.set_cipher_list(RELAY_SUITES_1_2)?;
        let certificate = X509::from_der(certificate)?;
        let key = PKey::private_key_from_pkcs8(key)?;
        context.set_certificate(&certificate)?;
        context.set_private_key(&key)?;
        context.check_private_key()?;
        Ok(Self { link: Arc::new(link), context: context.build() })
    }

    /// Answers a peer that starts TLS.
    pub(super) async fn accept(&self, connection: Connection) -> io::Result<TlsStream> {
        let mut session = Ssl::new(&self.context)?;
        session.set_accept_state();
        TlsStream::handshake(session, connection).await
    }
}

/// A TLS connection. One read gives all the records that have come, so that cells move in batches.
/// Each write is a record of its own, or several if it is over 16 KiB.
pub(super) struct TlsStream {
    inner: SslStream<BufReader<Connection>>,
    /// Set once OpenSSL has found the end, which may come before the socket's.
    has_ended: bool,
    /// An error that came behind data, which had to be given out first.
    deferred: Option<io::Error>,
}

impl TlsStream {
    async fn handshake(session: Ssl, connection: Connection) -> io::Result<Self> {
        let mut inner =
            SslStream::new(session, BufReader::with_capacity(BUFFER_BYTES, connection))?;
        let outcome = Pin::new(&mut inner).do_handshake().await;
        outcome.map_err(|error| error.into_io_error().unwrap_or_else(describe))?;
        Ok(Self { inner, has_ended: false, deferred: None })
    }

    /// Reads at most one record. OpenSSL is slow to say that it has nothing, so it is asked only
    /// when it may have something.
    fn poll_record(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.has_ended && self.inner.ssl().pending() == 0 {
            ready!(Pin::new(self.inner.get_mut()).poll_fill_buf(context))?;
        }
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.inner).poll_read(context, buffer))?;
        self.has_ended |= room > 0 && buffer.remaining() == room;
        Poll::Ready(Ok(()))
    }

    /// The secret that ties a relay's proof of its identity to this connection.
    pub(super) fn export_secret(&self, context: &[u8]) -> io::Result<[u8; 32]> {
        let label = str::from_utf8(EXPORTER_LABEL).map_err(io::Error::other)?;
        let mut secret = [0; 32];
        self.inner.ssl().export_keying_material(&mut secret, label, Some(context))?;
        Ok(secret)
    }
}

/// OpenSSL's own text is a list of codes and source files, of which only the reason helps a user.
fn describe(error: openssl::ssl::Error) -> io::Error {
    let reason = error.ssl_error().and_then(|stack| stack.errors().first()?.reason());
    io::Error::other(format!("TLS failed: {}", reason.unwrap_or("the peer closed the connection")))
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(error) = self.deferred.take() {
            return Poll::Ready(Err(error));
        }
        let room = buffer.remaining();
        ready!(self.poll_record(context, buffer))?;
        if self.has_ended {
            // tor's OpenSSL answers the end of its socket with an alert, which the wire shows.
            let _may_be_gone = Pin::new(&mut self.inner).poll_shutdown(context);
        }
        let mut room_before = room;
        while (1..room_before).contains(&buffer.remaining()) {
            room_before = buffer.remaining();
            if let Poll::Ready(Err(error)) = self.poll_record(context, buffer) {
                self.deferred = Some(error);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
