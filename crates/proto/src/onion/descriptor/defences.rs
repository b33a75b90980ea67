//! The lines of the inner layer that say how to get in during a flood: `pow-params`
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>) and `onion-pass-key`
//! (`docs/spec/onion-pass.md`).

use data_encoding::BASE64;
use tearless_pass::PublishedKeys;

use super::DescriptorError;
use crate::document::{self, Item};
use crate::onion::{PowParams, Seed};

const POW: &str = "pow-params";

/// A service's defences against floods of introductions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defences {
    /// Set if it gives priority to proofs of work.
    pub pow: Option<PowParams>,
    /// The keys whose Onion Passes it accepts.
    pub pass_keys: PublishedKeys,
}

impl Defences {
    pub(super) fn encode(&self) -> impl Iterator<Item = String> {
        let pow = self.pow.map(|PowParams { seed, suggested_effort, expires }| {
            let seed = BASE64.encode(&seed.0);
            let expires = document::time(expires);
            format!("{POW} v1 {seed} {suggested_effort} {}", expires.replace(' ', "T"))
        });
        let keys = self.pass_keys.encode().into_iter();
        pow.into_iter().chain(keys.map(|key| format!("{} {key}", tearless_pass::KEYWORD)))
    }

    /// As in tor, a bad `pow-params` line of version 1 voids the descriptor. Keys that are unsafe
    /// to use cost only the passes.
    pub(super) fn decode(header: &[Item<'_>]) -> Result<Self, DescriptorError> {
        let of_v1 = header.iter().filter(|item| item.arguments().next() == Some("v1"));
        let read = |item: &Item<'_>| {
            Some(PowParams {
                seed: Seed(item.decoded(1)?),
                suggested_effort: item.parsed(2)?,
                expires: humantime::parse_rfc3339_weak(item.arguments().nth(3)?).ok()?,
            })
        };
        let pow = document::optional(of_v1, POW)?;
        let pow = pow.map(|item| read(item).ok_or(DescriptorError::Malformed(POW))).transpose()?;
        let keys = header.iter().filter(|item| item.keyword == tearless_pass::KEYWORD);
        let keys = keys.map(|item| item.arguments().collect::<Vec<_>>().join(" "));
        Ok(Self { pow, pass_keys: PublishedKeys::parse(keys).unwrap_or_default() })
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LINE: &str =
        "pow-params v1 BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc= 42 2001-09-09T01:46:40\n";

    fn decode(text: &str) -> Result<Option<PowParams>, DescriptorError> {
        Defences::decode(&document::split(text)?).map(|defences| defences.pow)
    }

    #[test]
    fn other_schemes_are_skipped_but_a_second_or_broken_v1_line_is_not() {
        let expires = UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        let params = Ok(Some(PowParams { seed: Seed([7; 32]), suggested_effort: 42, expires }));
        assert_eq!(decode(LINE), params);
        assert_eq!(decode(&LINE.replace('=', "")), params);
        assert_eq!(decode(&format!("pow-params v2 x\n{LINE}onion-pass-key v1 broken\n")), params);
        assert_eq!(decode("pow-params v2 x\n"), Ok(None));
        let broken = [("Bwc=", ""), (" 42", " -1"), (" 42", " 4294967296"), ("T01", " 01")];
        for text in broken.map(|(from, to)| LINE.replace(from, to)).iter().chain([&LINE.repeat(2)])
        {
            assert_eq!(decode(text), Err(DescriptorError::Malformed(POW)), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn parameters_read_back(seed: [u8; 32], suggested_effort: u32, seconds: u32) {
            let expires = UNIX_EPOCH + Duration::from_secs(seconds.into());
            let pow = Some(PowParams { seed: Seed(seed), suggested_effort, expires });
            let text: String = Defences { pow, ..Defences::default() }.encode().collect();
            prop_assert_eq!(decode(&text), Ok(pow));
        }

        #[test]
        fn an_edited_line_never_gives_a_time_that_cannot_be_written(at: prop::sample::Index, insert in "[0-9T:Zé. +-]{1,4}") {
            let mut text = LINE.to_owned();
            text.insert_str(at.index(LINE.len()), &insert);
            if let Ok(pow) = decode(&text) {
                let lines = Defences { pow, ..Defences::default() }.encode().count();
                prop_assert_eq!(lines, usize::from(pow.is_some()));
            }
        }
    }
}
