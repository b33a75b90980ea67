//! Which Tor network to join: `DirAuthority`, `FallbackDir` and `TestingTorNetwork`, as in tor's
//! manual page. `mldsa=` is described in `docs/spec/post-quantum-keys.md`.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_onion::config::MlDsaId;

use crate::report::{Report, quote};
use crate::settings::Settings;
use crate::table::Options;
use crate::value;

/// The SHA-1 digest of an RSA key.
type Fingerprint = [u8; 20];

/// The authorities and fallbacks that the torrc names.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    /// With none, it is the public network. Otherwise at least one has a `v3_identity`.
    pub(crate) authorities: Vec<Authority>,
    pub(crate) fallbacks: Vec<DirServer>,
    /// Whether to use the public network's built-in fallbacks. Lines of either kind turn that off.
    pub(crate) use_default_fallbacks: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Authority {
    /// The key that certifies its consensus signatures. A bridge authority has none.
    pub v3_identity: Option<Fingerprint>,
    /// The key that signs its lists of post-quantum keys. At most one authority has one.
    pub pin: Option<MlDsaId>,
    pub server: DirServer,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DirServer {
    pub rsa_identity: Fingerprint,
    /// The `orport=` on the main address, then the `ipv6=` address if there is one.
    pub or_addresses: Vec<SocketAddr>,
}

impl Network {
    pub(crate) fn pin(&self) -> Option<MlDsaId> {
        self.authorities.iter().find_map(|authority| authority.pin)
    }

    pub(super) fn read(settings: &Settings, options: &Options, report: &mut Report) -> Self {
        let lines: Vec<_> = settings.lines("DirAuthority").collect();
        let authorities: Vec<_> =
            lines.iter().filter_map(|line| report.parse(line, authority)).collect();
        let fallbacks: Vec<_> =
            settings.lines("FallbackDir").filter_map(|line| report.parse(line, fallback)).collect();
        let testing = settings.last("TestingTorNetwork").filter(|_| options.testing_network);

        if let Some(last) = lines.last()
            && authorities.iter().filter(|authority| authority.pin.is_some()).count() > 1
        {
            report.refuse(last, "only one authority can be pinned; keep mldsa= on one line");
        }
        let are_all_read = authorities.len() == lines.len();
        let has_signer = authorities.iter().any(|authority| authority.v3_identity.is_some());
        match (lines.first(), testing) {
            (None, Some(testing)) => report.refuse(
                testing,
                "this is unsafe on the public network; add your own network's DirAuthority lines",
            ),
            (Some(first), _) if are_all_read && !has_signer => {
                report.refuse(first, "no consensus could be checked; add v3ident= to these lines");
            }
            (Some(first), None) => {
                report.warn(first, "trusting other authorities sets you apart from other users");
            }
            (Some(_), Some(testing)) => {
                report.warn(testing, "this relaxes safety checks; use it only for testing");
            }
            (None, None) => {}
        }
        let names_none = authorities.is_empty() && fallbacks.is_empty();
        let use_default_fallbacks = options.use_default_fallbacks && names_none;
        Self { authorities, fallbacks, use_default_fallbacks }
    }
}

/// The flags that both kinds of line take.
#[derive(Default)]
struct OrPorts {
    port: Option<u16>,
    ipv6: Option<SocketAddrV6>,
}

impl OrPorts {
    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        match key {
            "orport" => self.port = Some(value::port(text)?),
            "ipv6" => {
                let wrong = |_| format!("{} is not [IPv6 address]:port", quote(text));
                self.ipv6 = Some(text.parse().map_err(wrong)?);
            }
            // A weight only spreads the load of bootstrapping.
            "weight" => {}
            _ => return Err(format!("unknown flag {}; correct or remove it", quote(key))),
        }
        Ok(())
    }

    fn server(self, address: &str, rsa_identity: Fingerprint) -> Result<DirServer, String> {
        let (host, dir_port) = value::host_and_port(address);
        let ip: IpAddr =
            host.parse().map_err(|_| format!("{} is not an IP address", quote(host)))?;
        // The DirPort is never dialled, but tor would refuse a malformed one.
        dir_port.filter(|port| *port != "0").map(value::port).transpose()?;
        let or_port =
            self.port.ok_or("directories are reached at their ORPort; add orport=PORT")?;
        let or_addresses = [Some((ip, or_port).into()), self.ipv6.map(SocketAddr::V6)];
        Ok(DirServer { rsa_identity, or_addresses: or_addresses.into_iter().flatten().collect() })
    }
}

/// `[nickname] [flags] address:dirport fingerprint`
fn authority(text: &str) -> Result<Authority, String> {
    let mut words = text.split_ascii_whitespace().peekable();
    let _nickname = words.next_if(|word| word.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    let mut or_ports = OrPorts::default();
    let mut v3_identity = None;
    let mut pin = None;
    while let Some(flag) = words.next_if(|word| !word.starts_with(|c: char| c.is_ascii_digit())) {
        let (key, argument) = flag.split_once('=').unwrap_or((flag, ""));
        match key.to_ascii_lowercase().as_str() {
            "v3ident" => v3_identity = Some(fingerprint(argument)?),
            "mldsa" => pin = Some(ml_dsa_id(argument)?),
            // These are obsolete, or of use only to relays, bridge users and other authorities.
            "bridge" | "hs" | "no-hs" | "no-v2" | "v1" | "upload" | "download" | "vote" => {}
            key => or_ports.set(key, argument)?,
        }
    }
    let address = words.next().ok_or("the line must end with address:dirport and a fingerprint")?;
    let server = or_ports.server(address, fingerprint(&words.collect::<String>())?)?;
    Ok(Authority { v3_identity, pin, server })
}

/// `address[:dirport] orport=PORT id=FINGERPRINT [flags]`, in any order.
fn fallback(text: &str) -> Result<DirServer, String> {
    let mut or_ports = OrPorts::default();
    let mut address = None;
    let mut identity = None;
    for word in text.split_ascii_whitespace() {
        match word.split_once('=') {
            Some((key, hex)) if key.eq_ignore_ascii_case("id") => {
                identity = Some(fingerprint(hex)?)
            }
            Some((key, argument)) => or_ports.set(&key.to_ascii_lowercase(), argument)?,
            None if address.is_none() => address = Some(word),
            None => return Err(format!("{} is a second address; use one line each", quote(word))),
        }
    }
    or_ports.server(
        address.ok_or("the address is missing; start the line with it")?,
        identity.ok_or("the identity is missing; add id=FINGERPRINT")?,
    )
}

fn ml_dsa_id(text: &str) -> Result<MlDsaId, String> {
    let wrong = || format!("{} is not 64 hex digits; copy mldsa= from network.torrc", quote(text));
    from_hex(text).map(MlDsaId).ok_or_else(wrong)
}

fn fingerprint(text: &str) -> Result<Fingerprint, String> {
    from_hex(text).ok_or_else(|| format!("{} is not a fingerprint of 40 hex digits", quote(text)))
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    HEXUPPER_PERMISSIVE.decode(text.as_bytes()).ok()?.try_into().ok()
}
