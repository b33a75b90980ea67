//! What is probed, as people have it at hand: an address, one with a port, or a URL.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;

use safelog::DisplayRedacted;
use tearless_onion::HsId;
use tearless_torrc::key_text::parse_address;

const MISTYPED: &str = "an onion address is 56 letters and digits, which include a checksum, and \
                        then .onion; check for a typing mistake";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub(super) address: HsId,
    pub(super) port: u16,
}

impl Target {
    pub(super) fn hostname(&self) -> String {
        self.address.display_unredacted().to_string()
    }
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", &text));
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let authority = authority.rsplit('@').next().unwrap_or_default();
        let (host, port) = match (authority.split_once(':'), scheme) {
            (Some((host, port)), _) => {
                let port = port.parse::<NonZeroU16>();
                (host, port.map_err(|_| "the port must be from 1 to 65535")?.get())
            }
            (None, "http") => (authority, 80),
            (None, "https") => (authority, 443),
            (None, _) => return Err("give the port, as in ADDRESS:22"),
        };
        let host = host.strip_suffix('.').unwrap_or(host);
        // A service never learns of subdomains.
        let label = host.strip_suffix(".onion").and_then(|name| name.rsplit('.').next());
        let address = label.or((!host.contains('.')).then_some(host));
        Ok(Self { address: address.and_then(parse_address).ok_or(MISTYPED)?, port })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.hostname(), self.port)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The example in the address specification.
    const NAME: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";

    fn parse(pattern: &str) -> Result<String, &'static str> {
        pattern.replace('*', NAME).parse::<Target>().map(|target| target.to_string())
    }

    #[test]
    fn an_address_is_taken_in_each_form_in_which_it_is_pasted() {
        for (pattern, port) in [
            ("*", 80),
            (" *.ONION.\n", 80),
            ("*:22", 22),
            ("https://www.*.onion/a:1?b@c", 443),
            ("ssh://me:pw@*.onion:2222", 2222),
        ] {
            assert_eq!(parse(pattern), Ok(format!("{NAME}.onion:{port}")), "{pattern}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for pattern in ["", "example.com", "*.com", "*.onion.com", "a*.onion", "*.onion@example"] {
            assert_eq!(parse(pattern), Err(MISTYPED), "{pattern}");
        }
        assert_eq!(parse(&NAME.replacen('p', "q", 1)), Err(MISTYPED));
        for pattern in ["*:0", "*:65536", "*:", "ssh://*.onion"] {
            assert!(parse(pattern).unwrap_err().contains("port"), "{pattern}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn whatever_is_accepted_is_shown_as_only_its_address_and_port(
            pattern in "(http://)?[a.@é\\x1b]{0,3}\\*(\\.onion)?[:/0-9\\n]{0,4}"
        ) {
            if let Ok(shown) = parse(&pattern) {
                let port = shown.strip_prefix(&format!("{NAME}.onion:"));
                prop_assert!(port.is_some_and(|port| port.parse::<NonZeroU16>().is_ok()));
                prop_assert_eq!(parse(&shown), Ok(shown));
            }
        }
    }
}
