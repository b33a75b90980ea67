//! The URL of a store, in the forms that Valkey's and Redis's own clients take
//! (<https://www.iana.org/assignments/uri-schemes/prov/redis>).
//!
//! A URL holds a password, and a mistyped one may hold it anywhere. So no error repeats any of it.

#[cfg(test)]
mod fuzz;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use subtle::ConstantTimeEq;
use tearless_dir::is_internal;
use tor_hscrypto::pk::HsId;
use zeroize::Zeroizing;

const MAX_BYTES: usize = 2048;
const DEFAULT_PORT: u16 = 6379;
/// The room in a `sockaddr_un`, less the closing zero.
const MAX_SOCKET_PATH_BYTES: usize = 107;
/// What is shown in place of a password.
const HIDDEN: &str = "***";
/// Where systems keep their certificate authorities. A vendored OpenSSL knows none of these places.
const SYSTEM_AUTHORITIES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Where a Valkey or Redis server is, and how to log in to it. It displays without its password.
///
/// | Form | Reached |
/// |---|---|
/// | `redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]` | By TCP, only on the private network |
/// | `rediss://...[?ca=FILE][&cert=FILE&key=FILE]` | By TLS, with the certificate and its name verified |
/// | `redis://...ADDRESS.onion...` | Over the instance's own circuits |
/// | `unix://[USER:PASSWORD@]/PATH[?db=DATABASE]` | By a Unix socket |
#[derive(Clone, PartialEq)]
pub struct StoreUrl {
    pub(crate) place: Place,
    pub(crate) tls: Option<TlsFiles>,
    pub(crate) login: Option<Login>,
    pub(crate) database: u16,
    shown: String,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Place {
    Address(IpAddr, u16),
    Name(String, u16),
    Onion(String, u16),
    Socket(PathBuf),
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsFiles {
    authorities: Option<PathBuf>,
    /// Our certificate and its key, for a server that asks for one.
    pub(crate) identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone)]
pub(crate) struct Login {
    /// It is empty for the server's default user.
    pub(crate) user: Vec<u8>,
    pub(crate) password: Zeroizing<Vec<u8>>,
}

/// What is wrong with a URL, and what to write instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UrlError(&'static str);

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    Plain,
    Tls,
    Unix,
}

impl StoreUrl {
    /// Whether the store is an onion service.
    pub fn is_onion(&self) -> bool {
        matches!(self.place, Place::Onion(..))
    }

    /// Whether it names an IP address beyond the private network.
    pub fn has_public_address(&self) -> bool {
        matches!(self.place, Place::Address(ip, _) if !is_internal(ip))
    }

    /// The files that are read for each connection.
    pub fn files(&self) -> Vec<&Path> {
        let Some(tls) = &self.tls else { return Vec::new() };
        let identity = tls.identity.iter().flat_map(|(certificate, key)| [&**certificate, &**key]);
        tls.authorities().into_iter().chain(identity).collect()
    }
}

impl TlsFiles {
    /// The file of the only authorities that are trusted.
    pub(crate) fn authorities(&self) -> Option<&Path> {
        let of_system = || SYSTEM_AUTHORITIES.into_iter().map(Path::new).find(|it| it.exists());
        self.authorities.as_deref().or_else(of_system)
    }
}

impl FromStr for StoreUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        if text.len() > MAX_BYTES {
            return Err(UrlError("the URL is longer than 2,048 bytes"));
        }
        if !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(UrlError(
                "the URL has a space or a character beyond ASCII; write such a byte as %XX",
            ));
        }
        let (scheme, rest) = split_scheme(text)?;
        let prefix = text.strip_suffix(rest).unwrap_or_default();
        // The last `@` ends the login, so that no part of a password is ever taken for a host.
        let is_only_a_path = scheme == Scheme::Unix && rest.starts_with('/');
        let (login, shown, rest) = match rest.rsplit_once('@').filter(|_| !is_only_a_path) {
            Some((login, rest)) => {
                // As for `valkey-cli`, a login without a colon is a password.
                let (user, password) = login.split_once(':').unwrap_or(("", login));
                (Some(Login::new(user, password)?), format!("{prefix}{user}:{HIDDEN}@{rest}"), rest)
            }
            None => (None, text.to_owned(), rest),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (place, database) = match scheme {
            Scheme::Unix => (Place::Socket(socket_path(rest)?), ""),
            Scheme::Plain | Scheme::Tls => {
                let (host_and_port, database) = rest.split_once('/').unwrap_or((rest, ""));
                (host(host_and_port)?, database)
            }
        };
        let database = if database.is_empty() { 0 } else { database_number(database)? };
        let tls = (scheme == Scheme::Tls).then(TlsFiles::default);
        let mut url = Self { place, tls, login, database, shown };
        url.read_query(query)?;
        if url.tls.is_none() && url.has_public_address() {
            return Err(UrlError(
                "a plain store beyond the private network would let anyone on the way link the \
                 machines; use a private address, an onion address or rediss://",
            ));
        }
        Ok(url)
    }
}

impl StoreUrl {
    fn read_query(&mut self, query: &str) -> Result<(), UrlError> {
        let (mut certificate, mut key) = (None, None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match (pair.split_once('='), &mut self.tls) {
                (Some(("db", number)), _) => self.database = database_number(number)?,
                (Some(("ca", file)), Some(tls)) => tls.authorities = Some(path(file)?),
                (Some(("cert", file)), Some(_)) => certificate = Some(path(file)?),
                (Some(("key", file)), Some(_)) => key = Some(path(file)?),
                _ => {
                    return Err(UrlError(
                        "only db= can follow the ?, and with rediss:// also ca=, cert= and key=; a \
                         password goes before the host, as :PASSWORD@",
                    ));
                }
            }
        }
        if certificate.is_some() != key.is_some() {
            return Err(UrlError("cert= and key= go together; give both or neither"));
        }
        if let Some(tls) = &mut self.tls {
            tls.identity = certificate.zip(key);
        }
        Ok(())
    }
}

fn split_scheme(text: &str) -> Result<(Scheme, &str), UrlError> {
    let schemes = [
        ("redis://", Scheme::Plain),
        ("valkey://", Scheme::Plain),
        ("rediss://", Scheme::Tls),
        ("valkeys://", Scheme::Tls),
        ("redis+unix://", Scheme::Unix),
        ("unix://", Scheme::Unix),
        ("unix:", Scheme::Unix),
    ];
    for (prefix, scheme) in schemes {
        if let Some((start, rest)) = text.split_at_checked(prefix.len())
            && start.eq_ignore_ascii_case(prefix)
        {
            return Ok((scheme, rest));
        }
    }
    if matches!(host(text), Ok(Place::Onion(..))) {
        return Ok((Scheme::Plain, text));
    }
    Err(UrlError("write redis://HOST, rediss://HOST, redis://ADDRESS.onion or unix:///PATH"))
}

fn host(text: &str) -> Result<Place, UrlError> {
    let wrong = UrlError(
        "the host is not a name, an IPv4 address or an IPv6 address in brackets; in a password, \
         write # as %23",
    );
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    };
    let port = port.map_or(Some(DEFAULT_PORT), number).filter(|&port| port != 0).ok_or(
        UrlError("the port is not a number from 1 to 65535; in a password, write # as %23"),
    )?;
    if let Some(inside) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        let ip: Ipv6Addr = inside.parse().map_err(|_| wrong)?;
        return Ok(Place::Address(ip.into(), port));
    }
    if let Ok(ip) = host.parse() {
        return Ok(Place::Address(IpAddr::V4(ip), port));
    }
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    let labels: Vec<_> = name.split('.').collect();
    // A name that ends in a number is a mistyped address.
    if !labels.iter().all(|label| !label.is_empty() && label.bytes().all(is_allowed))
        || labels.last().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()))
    {
        return Err(wrong);
    }
    // A mistyped onion address must not go to a resolver either.
    if labels.iter().any(|&label| label == "onion" || label.len() == 56) {
        let wrong = UrlError("the host is not a whole onion address; copy the store's again");
        return name.parse::<HsId>().map(|_| Place::Onion(name.clone(), port)).map_err(|_| wrong);
    }
    Ok(Place::Name(name, port))
}

fn number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn database_number(text: &str) -> Result<u16, UrlError> {
    number(text).ok_or(UrlError("the database is not a number from 0 to 65535"))
}

fn path(text: &str) -> Result<PathBuf, UrlError> {
    let path = percent_decode_str(text).decode_utf8().ok();
    let path = path.filter(|path| path.starts_with('/') && !path.contains(char::is_control));
    path.map(|path| PathBuf::from(&*path)).ok_or(UrlError(
        "a path must be absolute, as in unix:///run/valkey/socket or ca=/etc/ca.pem",
    ))
}

fn socket_path(text: &str) -> Result<PathBuf, UrlError> {
    let path = path(text)?;
    if path.as_os_str().len() > MAX_SOCKET_PATH_BYTES {
        return Err(UrlError("a socket's path can have at most 107 bytes; use a shorter one"));
    }
    Ok(path)
}

impl Login {
    fn new(user: &str, password: &str) -> Result<Self, UrlError> {
        if password == HIDDEN {
            return Err(UrlError("*** only stands for a password; write the password itself"));
        }
        // With room for all of it, the vector never moves and leaves a copy.
        let mut decoded = Zeroizing::new(Vec::with_capacity(password.len()));
        decoded.extend(percent_decode_str(password));
        Ok(Self { user: percent_decode_str(user).collect(), password: decoded })
    }
}

impl PartialEq for Login {
    fn eq(&self, other: &Self) -> bool {
        self.user == other.user && bool::from(self.password.ct_eq(&other.password))
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

/// Shows nothing of it. An onion store's address must not reach a log by accident either.
impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreUrl").finish_non_exhaustive()
    }
}
