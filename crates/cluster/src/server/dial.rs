//! Opens a stream to the place that a URL names, if that shows an observer no more than is allowed.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::pin::Pin;

use futures::future::BoxFuture;
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslConnector, SslMethod, SslVersion};
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::{X509, X509VerifyResult};
use tearless_dir::is_internal;
use tearless_host::Connection;
use tokio::net::{UnixStream, lookup_host};
use tokio_openssl::SslStream;
use zeroize::Zeroizing;

use crate::url::{Place, StoreUrl, TlsFiles};

const PLAIN_BEYOND: &str = "its name leads beyond the private network, where anyone on the way \
                            could link the machines; use a private address, an onion address or \
                            rediss://";
const AROUND_THE_PROXY: &str = "a connection beyond the private network would go around the \
                                bridges or the proxy; use a private IP address or an onion address";

/// How far the machine may connect directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Range {
    /// It is offline, and connects to nothing.
    Offline,
    /// It uses bridges or a proxy, so nothing else may leave the private network.
    PrivateNetwork,
    /// It may connect to any address.
    Internet,
}

/// The ways in which a machine reaches a store.
pub trait Dialler: Send + Sync {
    /// How far it may connect at this moment.
    fn range(&self) -> Range;

    /// Connects by TCP.
    fn tcp(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Connection>>;

    /// Connects to an onion service, on circuits that nothing else uses.
    fn onion<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Connection>>;
}

impl Range {
    /// Says why a connection cannot be made or kept, if it cannot.
    pub(super) fn check(self, is_public: bool) -> Result<(), String> {
        match self {
            Self::Offline => Err("DisableNetwork is set".into()),
            Self::PrivateNetwork if is_public => Err(AROUND_THE_PROXY.into()),
            Self::PrivateNetwork | Self::Internet => Ok(()),
        }
    }
}

/// Returns the stream, and whether it goes directly to an address beyond the private network.
pub(super) async fn dial(
    url: &StoreUrl,
    dialler: &dyn Dialler,
) -> Result<(Connection, bool), String> {
    dialler.range().check(false)?;
    let (stream, is_public, name) = match &url.place {
        Place::Socket(path) => {
            let stream = UnixStream::connect(path).await.map_err(|error| error.to_string())?;
            return Ok((Box::new(stream), false));
        }
        Place::Onion(host, port) => {
            let stream = dialler.onion(host, *port).await.map_err(|error| error.to_string())?;
            (stream, false, host.clone())
        }
        Place::Address(ip, port) => {
            let (stream, is_public) = first_of(url, vec![(*ip, *port).into()], dialler).await?;
            (stream, is_public, ip.to_string())
        }
        Place::Name(name, port) => {
            // The question alone would go around a proxy, however private the name may look.
            dialler.range().check(name != "localhost")?;
            let found = lookup_host((name.as_str(), *port)).await;
            let found = found.map_err(|error| format!("its name is not found: {error}"))?;
            let (stream, is_public) = first_of(url, found.collect(), dialler).await?;
            (stream, is_public, name.clone())
        }
    };
    match &url.tls {
        Some(files) => Ok((start_tls(stream, files, &name).await?, is_public)),
        None => Ok((stream, is_public)),
    }
}

/// Connects to the first of `addresses` that is allowed and answers.
async fn first_of(
    url: &StoreUrl,
    addresses: Vec<SocketAddr>,
    dialler: &dyn Dialler,
) -> Result<(Connection, bool), String> {
    let mut failure = "its name has no address".to_owned();
    for address in addresses {
        let is_public = !is_internal(address.ip());
        failure = match dialler.range().check(is_public) {
            Err(cause) => cause,
            Ok(()) if is_public && url.tls.is_none() => PLAIN_BEYOND.into(),
            Ok(()) => match dialler.tcp(address).await {
                Ok(stream) => return Ok((stream, is_public)),
                Err(error) => error.to_string(),
            },
        };
    }
    Err(failure)
}

async fn start_tls(stream: Connection, files: &TlsFiles, name: &str) -> Result<Connection, String> {
    let (files, name) = (files.clone(), name.to_owned());
    // Reading all of a system's authorities takes a while.
    let session = tokio::task::spawn_blocking(move || tls_session(&files, &name)).await;
    let session = session.map_err(|error| error.to_string())?;
    let session = session.map_err(|error| format!("TLS cannot be set up: {error}"))?;
    let mut stream = SslStream::new(session, stream).map_err(|error| error.to_string())?;
    match (Pin::new(&mut stream).connect().await, stream.ssl().verify_result()) {
        (Ok(()), _) => Ok(Box::new(stream)),
        (Err(error), X509VerifyResult::OK) => Err(format!("the TLS handshake failed: {error}")),
        (Err(_), verdict) => Err(format!(
            "its certificate is refused: {verdict}; name a private authority with ?ca=FILE"
        )),
    }
}

/// The files are read each time, so that renewed ones are taken up.
fn tls_session(files: &TlsFiles, name: &str) -> io::Result<Ssl> {
    let read = |path: &Path| match std::fs::read(path) {
        Ok(bytes) => Ok(Zeroizing::new(bytes)),
        Err(error) => Err(io::Error::other(format!("cannot read {path:?}: {error}"))),
    };
    let certificates = |path: &Path| match X509::stack_from_pem(&read(path)?) {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(io::Error::other(format!("{path:?} holds no certificates in PEM"))),
    };
    let none = || io::Error::other("the system has no authorities; name one with ?ca=FILE");
    let mut trusted = X509StoreBuilder::new()?;
    for authority in certificates(files.authorities().ok_or_else(none)?)? {
        trusted.add_cert(authority)?;
    }
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    builder.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    builder.set_cert_store(trusted.build());
    if let Some((certificate, key)) = &files.identity {
        for (index, certificate) in certificates(certificate)?.into_iter().enumerate() {
            match index {
                0 => builder.set_certificate(&certificate)?,
                _ => builder.add_extra_chain_cert(certificate)?,
            }
        }
        // With an empty passphrase, OpenSSL does not ask the terminal for one.
        let key = PKey::private_key_from_pem_passphrase(&read(key)?, b"")?;
        builder.set_private_key(&key)?;
    }
    Ok(builder.build().configure()?.into_ssl(name)?)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use futures::FutureExt;
    use tearless_host::lock;

    use super::*;

    /// Notes where it is asked to connect, and opens no socket.
    struct Recorder(Range, Mutex<Vec<SocketAddr>>);

    impl Dialler for Recorder {
        fn range(&self) -> Range {
            self.0
        }

        fn tcp(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Connection>> {
            lock(&self.1).push(address);
            async { Err(io::ErrorKind::ConnectionRefused.into()) }.boxed()
        }

        fn onion<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Connection>> {
            unreachable!("no URL here has an onion address")
        }
    }

    #[tokio::test]
    async fn of_a_names_addresses_only_those_in_range_are_dialled() {
        let [public, private]: [SocketAddr; 2] =
            ["192.0.2.1:1", "10.0.0.1:1"].map(|it| it.parse().unwrap());
        for (url, range, dialled) in [
            ("redis://store", Range::Internet, vec![private]),
            ("rediss://store", Range::Internet, vec![public, private]),
            ("rediss://store", Range::PrivateNetwork, vec![private]),
            ("rediss://store", Range::Offline, vec![]),
        ] {
            let recorder = Recorder(range, Mutex::default());
            let url = url.parse().unwrap();
            assert!(first_of(&url, vec![public, private], &recorder).await.is_err());
            assert_eq!(*lock(&recorder.1), dialled);
        }
    }

    #[tokio::test]
    async fn behind_a_proxy_no_name_is_looked_up() {
        for url in ["rediss://store.invalid", "redis://store", "redis://store.lan"] {
            let recorder = Recorder(Range::PrivateNetwork, Mutex::default());
            let outcome = dial(&url.parse().unwrap(), &recorder).await;
            assert_eq!(outcome.err().unwrap(), AROUND_THE_PROXY, "{url}");
        }
    }
}
