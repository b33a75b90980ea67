//! What the host in a request means (<https://spec.torproject.org/address-spec.html>).

use std::net::IpAddr;

use hickory_proto::rr::Name;
use tor_hscrypto::pk::HsId;

use tearless_channel::Failure;

/// The longest that DNS can carry (RFC 1035, section 2.3.4).
const MAX_NAME_LEN: usize = 253;
/// The length of an onion address without `.onion`.
const ONION_LABEL_LEN: usize = 56;

/// A host. It has no `Debug`, so that it cannot slip into a log.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Destination {
    Onion(HsId),
    Name(String),
    Address(IpAddr),
}

impl Destination {
    pub(crate) fn parse(host: &str) -> Result<Self, Failure> {
        if let Some(address) = ip_address(host) {
            return Ok(Self::Address(address));
        }
        let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        let mut labels = name.rsplit('.');
        match labels.next() {
            // A bad onion name must fail here, and never be shown to an exit.
            Some("onion") => {
                let address = format!("{}.onion", labels.next().unwrap_or_default());
                address.parse().map(Self::Onion).map_err(|_| Failure::BadOnionAddress)
            }
            Some("exit" | "noconnect") => Err(Failure::SpecialName),
            _ if is_name(&name) => Ok(Self::Name(name)),
            _ => Err(Failure::BadName),
        }
    }

    /// Whether it can only mean something on a local network.
    pub(crate) fn is_internal(&self) -> bool {
        match self {
            Self::Onion(_) => false,
            Self::Name(name) => matches!(name.rsplit('.').next(), Some("local" | "localhost")),
            Self::Address(address) => tearless_dir::is_internal(*address),
        }
    }
}

/// The one spelling of `host` under which it is mapped. An IPv6 address has brackets.
pub(crate) fn canonical(host: &str) -> String {
    match ip_address(host).map(|address| address.to_canonical()) {
        Some(IpAddr::V4(address)) => address.to_string(),
        Some(IpAddr::V6(address)) => format!("[{address}]"),
        None => host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase(),
    }
}

/// Whether `host` is an IP address or has the form of a name, whatever that name means.
pub(crate) fn is_well_formed(host: &str) -> bool {
    ip_address(host).is_some() || is_name(host)
}

/// Whether an onion address is any part of `host`.
pub(crate) fn holds_onion_address(host: &str) -> bool {
    let mut pairs = host.split('.').zip(host.split('.').skip(1));
    pairs.any(|(label, next)| label.len() == ONION_LABEL_LEN && next.eq_ignore_ascii_case("onion"))
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host).parse().ok()
}

fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN && name.split('.').all(is_label)
}

fn is_label(label: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    (1..=63).contains(&label.len()) && label.bytes().all(allowed)
}

/// The name whose PTR record names `address`.
pub(crate) fn reverse_name(address: IpAddr) -> String {
    match address {
        IpAddr::V4(ip) => {
            let [a, b, c, d] = ip.octets();
            format!("{d}.{c}.{b}.{a}.in-addr.arpa")
        }
        IpAddr::V6(ip) => {
            let nibbles = |byte: &u8| format!("{:x}.{:x}.", byte & 15, byte >> 4);
            ip.octets().iter().rev().map(nibbles).collect::<String>() + "ip6.arpa"
        }
    }
}

/// The address that `host` is, or whose [`reverse_name`] it is.
pub(crate) fn reversed_address(host: &str) -> Option<IpAddr> {
    match Destination::parse(host).ok()? {
        Destination::Address(address) => Some(address),
        Destination::Name(name) => {
            let name = Name::from_labels(name.split('.').map(str::as_bytes)).ok()?;
            let network = name.parse_arpa_name().ok()?;
            (network.prefix_len() == network.max_prefix_len()).then(|| network.addr())
        }
        Destination::Onion(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The example in the address specification.
    const ONION: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";

    #[test]
    fn an_onion_address_may_have_a_subdomain_capitals_or_a_final_dot() {
        let expected = Ok(Destination::Onion(ONION.parse().unwrap()));
        for host in
            [ONION.into(), format!("a.b.{ONION}"), ONION.to_uppercase(), format!("{ONION}.")]
        {
            assert!(Destination::parse(&host) == expected, "{host}");
        }
        let mistyped = ONION.replacen('p', "q", 1);
        assert_eq!(Destination::parse(&mistyped).err(), Some(Failure::BadOnionAddress));
    }

    #[test]
    fn local_destinations_are_recognised_in_every_spelling() {
        for host in ["127.0.0.1", "[::1]", "::ffff:10.0.0.1", "fe80::1", "LocalHost.", "nas.local"]
        {
            assert!(Destination::parse(host).unwrap().is_internal(), "{host}");
        }
        for host in ["192.0.2.1", "2001:db8::1", "local.example"] {
            assert!(!Destination::parse(host).unwrap().is_internal(), "{host}");
        }
    }

    #[test]
    fn a_name_that_dns_cannot_carry_reaches_no_exit() {
        let label = "a".repeat(63);
        let longest = format!("{label}.{label}.{label}.{}", &label[2..]);
        assert!(Destination::parse(&longest).is_ok());
        for host in [longest + "a", label + "a.example", "a..b".into(), "a\0.b".into(), "".into()] {
            assert_eq!(Destination::parse(&host).err(), Some(Failure::BadName), "{host}");
        }
    }

    #[test]
    fn reverse_names_run_backwards() {
        assert_eq!(reverse_name([192, 0, 2, 1].into()), "1.2.0.192.in-addr.arpa");
        let name = reverse_name("2001:db8::ab".parse().unwrap());
        assert!(name.starts_with("b.a.0.0.") && name.ends_with(".8.b.d.0.1.0.0.2.ip6.arpa"));
        assert_eq!(reversed_address(&name), "2001:db8::ab".parse().ok());
        assert_eq!(reversed_address("1.2.0.192.IN-ADDR.arpa."), Some([192, 0, 2, 1].into()));
        assert_eq!(reversed_address("2.0.192.in-addr.arpa"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_onion_name_or_stray_byte_reaches_an_exit(host in "[a-cA.:\\x00 é]{0,8}(\\.[oO]nion)?\\.{0,2}") {
            if let Ok(Destination::Name(name)) = Destination::parse(&host) {
                prop_assert!(!name.contains("onion"));
                prop_assert!(name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'.'));
            }
        }
    }
}
