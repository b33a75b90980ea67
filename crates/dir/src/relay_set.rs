//! A set of relays, written as in `ExcludeNodes` and the other options of tor's manual page that
//! choose relays (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use data_encoding::HEXLOWER_PERMISSIVE;
use tor_netdoc::types::policy::IpPattern;

use crate::geoip::Country;
use crate::view::is_internal;

const MAX_NICKNAME_BYTES: usize = 19;
/// Each pattern is tried for each relay.
const MAX_PATTERNS: usize = 10_000;
const MAX_QUOTED_CHARS: usize = 80;

/// Relays that are named by fingerprint, nickname, address or country, with commas between them.
///
/// | Entry | Examples |
/// |---|---|
/// | Fingerprint | 40 hexadecimal digits. A `$` before them and a `~name` after them are ignored |
/// | Nickname | `myrelay`. Any relay can take any nickname |
/// | Address | `192.0.2.7`, `198.51.100.0/24`, `[2001:db8::]/32`, `*:9001-9030` |
/// | Country | `{de}`, or `{??}` for an address whose country is unknown |
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RelaySet {
    fingerprints: BTreeSet<[u8; 20]>,
    /// In lower case.
    nicknames: BTreeSet<String>,
    patterns: Vec<Pattern>,
    countries: BTreeSet<Country>,
}

/// Why a text is no [`RelaySet`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RelaySetError {
    /// The entry that begins with this text names no relay.
    #[error(
        "{0:?} is not a fingerprint of 40 hexadecimal digits, a nickname, an address such as \
         192.0.2.0/24 or a country such as {{de}}; put commas between entries"
    )]
    Malformed(String),
    /// There are too many addresses.
    #[error("there are more than {MAX_PATTERNS} addresses; name networks or fingerprints instead")]
    TooLarge,
}

/// What a [`RelaySet`] can name a relay by.
#[derive(Clone, Copy, Debug)]
pub struct RelayFacts<'a> {
    rsa: Option<[u8; 20]>,
    nickname: Option<&'a str>,
    ipv4: Option<SocketAddr>,
    ipv6: Option<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern {
    /// `None` stands for the private networks.
    addresses: Option<IpPattern>,
    ports: RangeInclusive<u16>,
}

impl<'a> RelayFacts<'a> {
    /// Only the first address of each family counts, since only that one is ever dialled.
    pub fn new(
        rsa: Option<[u8; 20]>,
        nickname: Option<&'a str>,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        let mut facts = Self { rsa, nickname, ipv4: None, ipv6: None };
        for address in addresses {
            let family = if address.is_ipv4() { &mut facts.ipv4 } else { &mut facts.ipv6 };
            family.get_or_insert(address);
        }
        facts
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = SocketAddr> + use<> {
        self.ipv4.into_iter().chain(self.ipv6)
    }

    /// The address that decides its country. As in tor, that is the IPv4 one if it has one.
    pub(crate) fn main_address(&self) -> Option<IpAddr> {
        self.addresses().next().map(|address| address.ip())
    }
}

impl RelaySet {
    /// Whether it has no entry.
    pub fn is_empty(&self) -> bool {
        self.listed_len() == Some(0)
    }

    /// How many entries it has, if all of them are fingerprints or nicknames.
    pub fn listed_len(&self) -> Option<usize> {
        let is_list = self.patterns.is_empty() && self.countries.is_empty();
        is_list.then(|| self.fingerprints.len() + self.nicknames.len())
    }

    /// Whether it has a country, and so needs GeoIP data.
    pub fn names_countries(&self) -> bool {
        !self.countries.is_empty()
    }

    /// Adds the entries of `text`. After an error, only some of them have been added.
    pub fn add(&mut self, text: &str) -> Result<(), RelaySetError> {
        for entry in text.split(',').map(str::trim_ascii).filter(|entry| !entry.is_empty()) {
            if let Some(fingerprint) = fingerprint(entry) {
                self.fingerprints.insert(fingerprint);
            } else if is_nickname(entry) {
                self.nicknames.insert(entry.to_ascii_lowercase());
            } else if let Some(country) = country(entry) {
                self.countries.insert(country);
            } else if let Some(pattern) = Pattern::parse(entry) {
                if self.patterns.len() == MAX_PATTERNS {
                    return Err(RelaySetError::TooLarge);
                }
                self.patterns.push(pattern);
            } else {
                let start = entry.chars().take(MAX_QUOTED_CHARS).collect();
                return Err(RelaySetError::Malformed(start));
            }
        }
        Ok(())
    }

    /// Its fingerprints, if it has nothing else.
    pub(crate) fn only_fingerprints(&self) -> Option<&BTreeSet<[u8; 20]>> {
        (self.listed_len() == Some(self.fingerprints.len())).then_some(&self.fingerprints)
    }

    pub(crate) fn countries(&self) -> impl Iterator<Item = Country> {
        self.countries.iter().copied()
    }

    /// Whether it names `relay` other than by its country.
    pub(crate) fn names(&self, relay: &RelayFacts<'_>) -> bool {
        let has_nickname = |nickname: &str| {
            !self.nicknames.is_empty() && self.nicknames.contains(&nickname.to_ascii_lowercase())
        };
        let matches = |pattern: &Pattern| relay.addresses().any(|address| pattern.matches(address));
        relay.rsa.is_some_and(|rsa| self.fingerprints.contains(&rsa))
            || relay.nickname.is_some_and(has_nickname)
            || self.patterns.iter().any(matches)
    }

    pub(crate) fn has_country(&self, country: Country) -> bool {
        self.countries.contains(&country)
    }
}

impl FromStr for RelaySet {
    type Err = RelaySetError;

    fn from_str(text: &str) -> Result<Self, RelaySetError> {
        let mut set = Self::default();
        set.add(text)?;
        Ok(set)
    }
}

fn fingerprint(entry: &str) -> Option<[u8; 20]> {
    let entry = entry.strip_prefix('$').unwrap_or(entry);
    let digits = match entry.split_once(['~', '=']) {
        Some((digits, nickname)) => is_nickname(nickname).then_some(digits)?,
        None => entry,
    };
    HEXLOWER_PERMISSIVE.decode(digits.as_bytes()).ok()?.try_into().ok()
}

fn is_nickname(entry: &str) -> bool {
    (1..=MAX_NICKNAME_BYTES).contains(&entry.len())
        && entry.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

fn country(entry: &str) -> Option<Country> {
    Country::new(entry.strip_prefix('{')?.strip_suffix('}')?)
}

impl Pattern {
    /// Reads `ADDRESS[/MASK][:PORTS]`, as in an exit policy.
    fn parse(entry: &str) -> Option<Self> {
        let after_brackets = entry.rfind(']').unwrap_or(0);
        let colon = entry.rfind(':').filter(|&colon| colon >= after_brackets);
        let (addresses, ports) = match colon {
            Some(colon) => (&entry[..colon], &entry[colon + 1..]),
            None => (entry, "*"),
        };
        let ports = match ports.split_once('-') {
            _ if ports == "*" => 0..=u16::MAX,
            Some((low, high)) => low.parse().ok()?..=high.parse().ok()?,
            None => ports.parse().ok()?..=ports.parse().ok()?,
        };
        let addresses = match addresses {
            "private" => None,
            "*4" => Some("0.0.0.0/0".parse().ok()?),
            "*6" => Some("[::]/0".parse().ok()?),
            _ => Some(network(addresses)?),
        };
        (!ports.is_empty()).then_some(Self { addresses, ports })
    }

    fn matches(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        self.ports.contains(&address.port())
            && self.addresses.map_or_else(|| is_internal(ip), |addresses| addresses.matches(&ip))
    }
}

/// The mask is a number of bits, or for IPv4 an address such as 255.255.0.0.
fn network(text: &str) -> Option<IpPattern> {
    let Some((address, mask)) = text.split_once('/').filter(|(_, mask)| mask.contains('.')) else {
        return text.parse().ok();
    };
    let address: Ipv4Addr = address.parse().ok()?;
    let mask = mask.parse::<Ipv4Addr>().ok()?.to_bits();
    let bits = (mask.leading_ones() == mask.count_ones()).then_some(mask.count_ones())?;
    IpPattern::from_addr_and_prefix_len(address.into(), bits as u8).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn relay() -> RelayFacts<'static> {
        let addresses = ["192.0.2.7:9001", "[2001:db8::7]:443"].map(|it| it.parse().unwrap());
        RelayFacts::new(Some([0xab; 20]), Some("MyRelay"), addresses)
    }

    fn names_it(text: &str) -> bool {
        text.parse::<RelaySet>().unwrap().names(&relay())
    }

    #[test]
    fn every_form_of_entry_names_the_relays_that_it_should() {
        let digits = "aB".repeat(20);
        for form in ["@", "$@", "$@~other", "@=other", " other , ,@,"] {
            assert!(names_it(&form.replace('@', &digits)), "{form}");
            assert!(!names_it(&form.replace('@', &"ac".repeat(20))), "{form}");
        }
        let naming = "myrelay MYRELAY 192.0.2.7 192.0.2.0/24 192.0.9.9/255.255.0.0 192.0.2.7:9001 \
                      192.0.0.0/8:* *:9000-9002 * *4 *6:443 [2001:db8::7] [2001:db8::]/32:443";
        let others = "myrela 192.0.2.8 192.0.3.0/24 192.0.2.7:443 *:1-442 *4:443 *6:9001 \
                      [2001:db9::]/32 private:* {de}";
        naming.split(' ').for_each(|entry| assert!(names_it(entry), "{entry}"));
        others.split(' ').for_each(|entry| assert!(!names_it(entry), "{entry}"));
    }

    #[test]
    fn an_entry_that_names_nothing_spoils_the_set() {
        let short = "a".repeat(39);
        let long = "a".repeat(41);
        let nameless = format!("{}~", "a".repeat(40));
        let entries = [
            &*short,
            &*long,
            &*nameless,
            "$relay",
            "two words",
            "{deu}",
            "{de}{fr}",
            "{d }",
            "{é}",
            "192.0.2",
            "192.0.2.0/33",
            "192.0.2.0/255.0.255.0",
            "192.0.2.7:",
            "*:9-1",
            "*/8",
            "2001:db8::7",
        ];
        for entry in entries {
            let error = format!("good,{entry}").parse::<RelaySet>().unwrap_err();
            assert_eq!(error, RelaySetError::Malformed(entry.into()));
        }
        let many = "*,".repeat(MAX_PATTERNS + 1);
        assert_eq!(many.parse::<RelaySet>(), Err(RelaySetError::TooLarge));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn an_error_stays_one_short_line(text in r"[\]\[{}$~=*:/,.0-9a-fé\n -]{0,200}") {
            if let Err(error) = text.parse::<RelaySet>() {
                let message = error.to_string();
                prop_assert!(message.len() < 400 && !message.contains('\n'));
            }
        }

        #[test]
        fn a_network_holds_the_addresses_that_share_its_bits(
            network: u32,
            flipped in 0..32u32,
            bits in 0..=32u32,
        ) {
            let set: RelaySet = format!("{}/{bits}", Ipv4Addr::from(network)).parse().unwrap();
            let address = Ipv4Addr::from(network ^ (1 << (31 - flipped)));
            let relay = RelayFacts::new(None, None, [SocketAddr::from((address, 443))]);
            prop_assert_eq!(set.names(&relay), flipped >= bits);
        }
    }
}
