//! The countries of addresses, from the files that tor's manual page describes under `GeoIPFile`.
//!
//! The two files are 25 MB of text, so each is read only when something first asks about it.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tearless_host::{file, off_reactor};
use tor_geoip::GeoipDb;

const MAX_BYTES: usize = 128 << 20;

/// Where the countries of addresses are listed. A file that nothing needs may be missing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GeoIpFiles {
    /// The file for IPv4. It decides the country of every relay that has such an address.
    pub ipv4: PathBuf,
    /// The file for IPv6.
    pub ipv6: PathBuf,
}

impl Default for GeoIpFiles {
    /// The files of the `tor-geoipdb` package.
    fn default() -> Self {
        Self { ipv4: "/usr/share/tor/geoip".into(), ipv6: "/usr/share/tor/geoip6".into() }
    }
}

/// A code of two characters, in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Country([u8; 2]);

impl Country {
    pub(crate) const UNKNOWN: Self = Self(*b"??");
    /// Older files have this code for anonymous proxies, which says nothing of where they are.
    const ANONYMOUS: Self = Self(*b"a1");

    pub(crate) fn new(code: &str) -> Option<Self> {
        let code: [u8; 2] = code.as_bytes().try_into().ok()?;
        let is_code = code == Self::UNKNOWN.0 || code.iter().all(u8::is_ascii_alphanumeric);
        is_code.then(|| Self(code.map(|byte| byte.to_ascii_lowercase())))
    }

    pub(crate) fn is_unknown(self) -> bool {
        self == Self::UNKNOWN || self == Self::ANONYMOUS
    }
}

impl fmt::Display for Country {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.escape_ascii())
    }
}

/// The file of one address family.
pub(crate) struct GeoIpFile {
    path: PathBuf,
    is_ipv6: bool,
    contents: OnceLock<Result<Countries, String>>,
}

/// What such a file says.
pub(crate) struct Countries {
    ranges: GeoipDb,
    codes: BTreeSet<Country>,
}

impl GeoIpFile {
    /// The file at `path`. That is `earlier` if it is the same one, unless that could not be read.
    pub(crate) fn at(path: &Path, is_ipv6: bool, earlier: Option<&Arc<Self>>) -> Arc<Self> {
        let is_same = |it: &&Arc<Self>| it.path == path && !it.has_failed();
        earlier.filter(is_same).cloned().unwrap_or_else(|| {
            Arc::new(Self { path: path.to_owned(), is_ipv6, contents: OnceLock::new() })
        })
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.contents.get(), Some(Err(_)))
    }

    /// Its contents, or a sentence that says why it cannot be used.
    pub(crate) fn countries(&self) -> Result<&Countries, &str> {
        let read = || {
            let text = file::read(&self.path, MAX_BYTES).map_err(|error| error.to_string());
            let parse =
                |text: Vec<u8>| Countries::parse(&String::from_utf8_lossy(&text), self.is_ipv6);
            let cannot = |cause| format!("Cannot read countries from {:?}: {cause}.", self.path);
            text.and_then(parse).map_err(cannot)
        };
        let contents = match self.contents.get() {
            Some(contents) => contents,
            None if tokio::runtime::Handle::try_current().is_ok() => {
                off_reactor(|| self.contents.get_or_init(read))
            }
            None => self.contents.get_or_init(read),
        };
        contents.as_ref().map_err(String::as_str)
    }
}

impl Countries {
    /// Reads lines of `LOW,HIGH,CC`.
    pub(crate) fn parse(text: &str, is_ipv6: bool) -> Result<Self, String> {
        let parse = |text: &str| {
            let (ipv4, ipv6) = if is_ipv6 { ("", text) } else { (text, "") };
            let ranges = GeoipDb::new_from_legacy_format(ipv4, ipv6, false).ok()?;
            let code = |line: &str| Country::new(line.split(',').nth(2)?);
            let mut codes = BTreeSet::new();
            codes.extend(entries(text).filter_map(code));
            Some(Self { ranges, codes })
        };
        match parse(text).or_else(|| parse(&normalise(text))) {
            // With no ranges, a rule that excludes a country would exclude nothing.
            Some(countries) if countries.codes.is_empty() => Err("it lists no country".into()),
            Some(countries) => Ok(countries),
            None => {
                let family = if is_ipv6 { "IPv6" } else { "IPv4" };
                Err(format!("it is not a list of distinct {family} ranges in tor's format"))
            }
        }
    }

    pub(crate) fn of(&self, address: IpAddr) -> Country {
        let code = self.ranges.lookup_country_code(address);
        code.and_then(|code| Country::new(code.get())).unwrap_or(Country::UNKNOWN)
    }

    /// Whether any address is in `country`.
    pub(crate) fn know(&self, country: Country) -> bool {
        country.is_unknown() || self.codes.contains(&country)
    }
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// tor also takes ranges in any order, and fields that are quoted or followed by others.
fn normalise(text: &str) -> String {
    let plain = |line: &str| {
        let fields: Vec<_> = line.split(',').take(3).map(|it| it.trim_matches('"')).collect();
        fields.join(",") + "\n"
    };
    let start = |line: &String| {
        let low = line.split(',').next()?;
        low.parse::<u128>().ok().or_else(|| low.parse::<Ipv6Addr>().ok().map(Ipv6Addr::to_bits))
    };
    let mut lines: Vec<_> = entries(text).map(plain).collect();
    lines.sort_by_cached_key(start);
    lines.concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_file_that_would_place_no_address_is_refused() {
        for text in ["", "# Comment\n", "1,2\n", "::1,::2,DE\n", "1,5,DE\n3,9,FR\n", "9,1,DE"] {
            assert!(Countries::parse(text, false).is_err(), "{text:?}");
        }
        let countries = Countries::parse("::1,::2,DE\n", true).unwrap();
        assert_eq!(countries.of(Ipv6Addr::LOCALHOST.into()).to_string(), "de");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn ranges_may_come_in_any_order_and_in_quotes(
            order in Just(vec![0u32, 1, 2]).prop_shuffle(),
            quote in "\"?",
            address in 0..40u32,
        ) {
            let codes = ["DE", "fr", "??"];
            let line = |&index: &u32| {
                let fields = [10 * index, 10 * index + 4].map(|end| end.to_string()).join("','");
                format!("'{fields}','{}'\n", codes[index as usize]).replace('\'', &quote)
            };
            let countries = Countries::parse(&String::from_iter(order.iter().map(line)), false);
            let found = countries.unwrap().of(std::net::Ipv4Addr::from(address).into());
            let expected = codes.get(address as usize / 10).filter(|_| address % 10 < 5);
            prop_assert_eq!(found.to_string(), expected.unwrap_or(&"??").to_lowercase());
        }
    }
}
