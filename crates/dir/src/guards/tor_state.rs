//! Reads the guards in tor's `state` file
//! (<https://spec.torproject.org/guard-spec/appendices.html#persistent-state>).
//!
//! Every new guard is a new chance to pick a hostile one, so an operator who comes from tor keeps
//! the old. The file is never written, and tor finds it as it left it.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_host::file;

use super::GuardsError;
use super::path_bias::{Counts, SuccessCount};

const NAME: &str = "state";
const MAX_BYTES: usize = 16 << 20;
/// tor samples at most 60 unless the consensus says otherwise.
const MAX_GUARDS: usize = 1000;

/// One `Guard` line. tor keeps neither a guard's addresses nor its Ed25519 identity.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TorGuard {
    pub(super) rsa: [u8; 20],
    pub(super) sampled_on: Option<SystemTime>,
    pub(super) is_confirmed: bool,
    pub(super) confirmed_on: Option<SystemTime>,
    pub(super) unlisted_since: Option<SystemTime>,
    pub(super) counts: Counts,
}

/// The guards that tor has left in `directory`, if any.
pub(super) fn read(directory: &Path) -> Result<Vec<TorGuard>, GuardsError> {
    let path = directory.join(NAME);
    match file::read(&path, MAX_BYTES) {
        Ok(bytes) => Ok(parse(&String::from_utf8_lossy(&bytes))),
        Err(error) if error.kind() == ErrorKind::NotFound || path.is_dir() => Ok(Vec::new()),
        Err(error) => Err(GuardsError(format!(
            "Cannot read tor's guards in {path:?}: {error}. Check the file and its owner, or move \
             it away to have new guards chosen."
        ))),
    }
}

/// The default sample, in the order in which it was drawn. tor prefers its confirmed guards in that
/// order too, and not in the order of their confirmation. Bridges, and the guards that tor chose
/// under `EntryNodes` and the like, are other samples.
pub(super) fn parse(text: &str) -> Vec<TorGuard> {
    let mut guards: Vec<_> = text.lines().filter_map(parse_line).collect();
    guards.sort_by_key(|(position, _)| *position);
    let mut seen = HashSet::new();
    let distinct = guards.into_iter().map(|(_, guard)| guard).filter(|it| seen.insert(it.rsa));
    distinct.take(MAX_GUARDS).collect()
}

/// A guard and its position in the sample. As in tor, a field that is malformed counts as missing.
fn parse_line(line: &str) -> Option<(u32, TorGuard)> {
    let mut words = line.split_ascii_whitespace();
    words.next().filter(|keyword| keyword.eq_ignore_ascii_case("Guard"))?;
    let field = |name: &str| words.clone().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    let index = |name| field(name)?.parse::<u32>().ok();
    let date = |name| {
        let text = field(name).filter(|text| text.len() == "1970-01-01T00:00:00".len())?;
        humantime::parse_rfc3339_weak(text).ok()
    };
    let count = |name| field(name).and_then(|text| text.parse().ok()).unwrap_or(0.0);

    field("in").filter(|sample| *sample == "default")?;
    let rsa = HEXUPPER_PERMISSIVE.decode(field("rsa_id")?.as_bytes()).ok()?.try_into().ok()?;
    let is_listed = field("listed").is_some_and(|value| value != "0");
    let guard = TorGuard {
        rsa,
        sampled_on: date("sampled_on"),
        is_confirmed: index("confirmed_idx").is_some(),
        confirmed_on: date("confirmed_on"),
        unlisted_since: date("unlisted_since").filter(|_| !is_listed),
        counts: Counts {
            built: SuccessCount::new(
                count("pb_circ_attempts"),
                count("pb_successful_circuits_closed"),
            ),
            used: SuccessCount::new(count("pb_use_attempts"), count("pb_use_successes")),
        },
    };
    Some((index("sampled_idx").or_else(|| index("confirmed_idx")).unwrap_or(u32::MAX), guard))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn at(seconds: u32) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
    }

    fn line(guard: &TorGuard, position: usize) -> String {
        let date = |name: &str, time: Option<SystemTime>| {
            let text = time.map(|time| format!(" {name}={}", humantime::format_rfc3339(time)));
            text.unwrap_or_default().trim_end_matches('Z').to_owned()
        };
        format!(
            "Guard in=default rsa_id={} nickname=a{} sampled_idx={position}{} listed={}{}{}",
            HEXUPPER_PERMISSIVE.encode(&guard.rsa),
            date("sampled_on", guard.sampled_on),
            date("unlisted_since", guard.unlisted_since),
            u8::from(guard.unlisted_since.is_none()),
            date("confirmed_on", guard.confirmed_on),
            if guard.is_confirmed {
                format!(" confirmed_idx={}", 99 - position)
            } else {
                "".into()
            },
        )
    }

    fn sample() -> impl Strategy<Value = Vec<TorGuard>> {
        let dates = prop::collection::vec(any::<(u32, Option<u32>, Option<u32>)>(), 0..20);
        dates.prop_map(|dates| {
            let guard =
                |((sampled, confirmed, unlisted), number): ((_, Option<_>, Option<_>), _)| {
                    TorGuard {
                        rsa: [number; 20],
                        sampled_on: Some(at(sampled)),
                        is_confirmed: confirmed.is_some(),
                        confirmed_on: confirmed.map(at),
                        unlisted_since: unlisted.map(at),
                        counts: Counts::default(),
                    }
                };
            dates.into_iter().zip(0u8..).map(guard).collect()
        })
    }

    fn lines(guards: &[TorGuard]) -> Vec<String> {
        guards.iter().enumerate().map(|(position, guard)| line(guard, position)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_sample_reads_back_in_its_order_whatever_the_order_of_the_lines(
            (guards, lines) in sample().prop_flat_map(|guards| {
                let shuffled = Just(lines(&guards)).prop_shuffle();
                (Just(guards), shuffled)
            })
        ) {
            prop_assert_eq!(parse(&lines.join("\r\n")), guards);
        }

        #[test]
        fn damage_to_one_line_costs_no_other_guard(
            guards in sample().prop_filter("one is damaged", |guards| !guards.is_empty()),
            which: prop::sample::Index,
            at: prop::sample::Index,
            insert in "[ =0-9T:é\n-]{1,4}",
        ) {
            let mut lines = lines(&guards);
            let mut others = guards.clone();
            others.remove(which.index(guards.len()));
            let line = &mut lines[which.index(guards.len())];
            line.insert_str(at.index(line.len()), &insert);
            let mut found = parse(&lines.join("\n"));
            found.retain(|guard| others.iter().any(|other| other.rsa == guard.rsa));
            prop_assert_eq!(found, others);
        }
    }

    #[test]
    fn bridges_comments_and_repeats_are_left_out_and_counts_are_kept() {
        let [one, two, three] = ["01", "02", "03"].map(|byte| byte.repeat(20));
        let guards = parse(&format!(
            "# Guard in=default rsa_id={two}\n\
             Guard in=bridges rsa_id={two} bridge_addr=192.0.2.1:1 sampled_idx=0\n\
             Guard in=restricted rsa_id={three} sampled_idx=0\n\
             Guard in=default rsa_id={one} sampled_idx=1 pb_circ_attempts=8.500000 \
             pb_successful_circuits_closed=7.000000 pb_use_attempts=NaN pb_use_successes=3\n\
             Guard in=default rsa_id={one} sampled_idx=2\n"
        ));
        let counts = Counts { built: SuccessCount::new(8.5, 7.0), used: SuccessCount::default() };
        let found: Vec<_> = guards.iter().map(|guard| (guard.rsa, guard.counts)).collect();
        assert_eq!(found, [([1; 20], counts)]);
    }
}
