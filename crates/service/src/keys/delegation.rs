//! The keys with which a service runs for a while without its identity key
//! (<https://spec.torproject.org/rend-spec/protocol-overview.html>).
//!
//! `docs/reference/files.md` gives the layout of the file.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tearless_dir::key_file::{self, KeyError};
use tearless_host::file;
use tearless_proto::onion::BlindedSecret;
use tor_hscrypto::pk::{HsId, HsIdKey, HsIdKeypair};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::d::Sha3_256;
use zeroize::Zeroizing;

const FIRST_LINE: &[u8] = b"tearless-delegation 1\n";
const CLUSTER_LABEL: &[u8] = b"tearless cluster secret 1";
const MAX_PERIODS: usize = 4096;
const MAX_FILE_BYTES: usize = 1024 + MAX_PERIODS * BlindedSecret::DELEGATED_LEN;
/// A consensus may set no longer time period.
const MAX_PERIOD_MINUTES: u32 = 14_400;
/// Certificates count hours in 32 bits, and dates are written with four digits.
const LATEST_END: Duration = Duration::from_secs(8000 * 365 * 86_400);
/// A delegation counts as ending for the last third of its life, but no longer than this.
const LONGEST_WARNING: Duration = Duration::from_secs(14 * 86_400);

/// Lets its holder serve an address during a run of time periods. Neither the identity key nor a
/// blinded secret follows from it. It is wiped when dropped, and `Debug` shows nothing of it.
pub struct Delegation {
    address: HsId,
    cluster_secret: Zeroizing<[u8; 32]>,
    period_minutes: u32,
    first_period: u64,
    /// The keys of each period in turn.
    keys: Zeroizing<Vec<u8>>,
}

/// Why no delegation can be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DelegateError {
    /// No network has time periods of that length.
    #[error("a time period lasts from 1 to {MAX_PERIOD_MINUTES} minutes")]
    PeriodLength,
    /// It would span too many time periods.
    #[error("a delegation holds at most {MAX_PERIODS} time periods; ask for a shorter one")]
    TooLong,
    /// It would begin before 1970, end before it begins, or end thousands of years from now.
    #[error("a delegation cannot have those dates; check the clock")]
    Dates,
    /// The identity key is degenerate.
    #[error("the identity key is unusable")]
    Key,
}

/// How long a service can go on without its identity key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    /// When its last time period ends.
    pub ends: SystemTime,
    /// Where it stands now.
    pub stage: TermStage,
}

/// Where a delegation stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TermStage {
    /// Its end is far off.
    Valid,
    /// It is time to renew it.
    Ending,
    /// Visitors can no longer find the service.
    Ended,
    /// It has no keys for the network's time period, because it was made for periods of another
    /// length or by a clock that was ahead.
    Unsuited,
}

impl Delegation {
    /// Its file's name in a service's directory.
    pub const FILE: &str = "tearless-delegation";
    /// How long the public network's time periods last.
    pub const PUBLIC_PERIOD_MINUTES: u32 = 1440;

    /// Delegates the expanded Ed25519 `key` from `from` to the end of the time period in which
    /// `until` falls.
    pub fn new(
        key: &[u8; 64],
        period_minutes: u32,
        from: SystemTime,
        until: SystemTime,
    ) -> Result<Self, DelegateError> {
        if !(1..=MAX_PERIOD_MINUTES).contains(&period_minutes) {
            return Err(DelegateError::PeriodLength);
        }
        let identity = key_file::expanded_ed25519(key).ok_or(DelegateError::Key)?;
        let identity = HsIdKeypair::from(identity);
        let length = u64::from(period_minutes) * 60;
        let number_at = |time: SystemTime| {
            let time = time.duration_since(UNIX_EPOCH).ok().filter(|it| *it < LATEST_END / 2)?;
            Some(time.as_secs().saturating_sub(length / 2) / length)
        };
        let numbers = number_at(from).zip(number_at(until)).filter(|_| from <= until);
        let (current, last) = numbers.ok_or(DelegateError::Dates)?;
        // Visitors with an older consensus still ask for the period before.
        let first_period = current.saturating_sub(1);
        if last - first_period >= MAX_PERIODS as u64 {
            return Err(DelegateError::TooLong);
        }
        let count = (last - first_period) as usize + 1;
        let mut keys = Zeroizing::new(Vec::with_capacity(count * BlindedSecret::DELEGATED_LEN));
        for number in first_period..=last {
            let period = period_of(period_minutes, number);
            let of_period =
                BlindedSecret::delegate(&identity, period, &mut tearless_host::key_rng());
            keys.extend_from_slice(&of_period.ok_or(DelegateError::Key)?);
        }
        let address = HsIdKey::from(&identity).id();
        let cluster_secret = cluster_secret_of(&identity);
        Ok(Self { address, cluster_secret, period_minutes, first_period, keys })
    }

    /// The one in a service's `directory`, if there is one.
    pub fn read(directory: &Path) -> Result<Option<Self>, KeyError> {
        let path = directory.join(Self::FILE);
        match file::read(&path, MAX_FILE_BYTES).map(Zeroizing::new) {
            Ok(contents) => Self::parse(&contents).map(Some).ok_or(KeyError::Unrecognised(path)),
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            Err(error) => Err(KeyError::Read(path, error)),
        }
    }

    /// The one in the contents of its [file](Self::FILE). `None` if that is damaged.
    pub fn parse(contents: &[u8]) -> Option<Self> {
        let (body, checksum) = contents.split_last_chunk()?;
        let body = (crc32fast::hash(body) == u32::from_be_bytes(*checksum)).then_some(body)?;
        let (address, rest) = body.strip_prefix(FIRST_LINE)?.split_first_chunk::<32>()?;
        let (cluster_secret, rest) = rest.split_first_chunk::<32>()?;
        let (period_minutes, rest) = rest.split_first_chunk()?;
        let (first_period, keys) = rest.split_first_chunk()?;
        let parsed = Self {
            address: HsId::from(*address),
            cluster_secret: Zeroizing::new(*cluster_secret),
            period_minutes: u32::from_be_bytes(*period_minutes),
            first_period: u64::from_be_bytes(*first_period),
            keys: Zeroizing::new(keys.to_vec()),
        };
        let is_whole = (1..=MAX_PERIOD_MINUTES).contains(&parsed.period_minutes)
            && keys.len().is_multiple_of(BlindedSecret::DELEGATED_LEN)
            && parsed.count() <= MAX_PERIODS as u64
            && parsed.first_period < LATEST_END.as_secs() / parsed.length() - MAX_PERIODS as u64
            && parsed.period_keys(period_of(parsed.period_minutes, parsed.first_period)).is_some();
        is_whole.then_some(parsed)
    }

    /// The contents of its [file](Self::FILE).
    pub fn to_file(&self) -> Zeroizing<Vec<u8>> {
        let parts: [&[u8]; 7] = [
            FIRST_LINE,
            self.address.as_ref(),
            &self.cluster_secret[..],
            &self.period_minutes.to_be_bytes(),
            &self.first_period.to_be_bytes(),
            &self.keys,
            &[0; 4],
        ];
        let mut contents = Zeroizing::new(parts.concat());
        let body_len = contents.len() - 4;
        let checksum = crc32fast::hash(&contents[..body_len]);
        contents[body_len..].copy_from_slice(&checksum.to_be_bytes());
        contents
    }

    /// The address that it serves.
    pub fn address(&self) -> HsId {
        self.address
    }

    /// When its last time period ends.
    pub fn ends(&self) -> SystemTime {
        let seconds = (self.first_period + self.count()) * self.length() + self.length() / 2;
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// When it is time to renew it.
    pub(crate) fn warns_from(&self) -> SystemTime {
        let life = Duration::from_secs(self.count().saturating_sub(1) * self.length());
        self.ends() - LONGEST_WARNING.min(life / 3)
    }

    /// Where it stands at `now`. `current` is the network's time period, if that is known.
    pub fn term(&self, now: SystemTime, current: Option<TimePeriod>) -> Term {
        let ends = self.ends();
        let stage = match current.filter(|period| self.keys_of(*period).is_none()) {
            _ if ends <= now => TermStage::Ended,
            Some(_) => TermStage::Unsuited,
            None if self.warns_from() <= now => TermStage::Ending,
            None => TermStage::Valid,
        };
        Term { ends, stage }
    }

    pub(crate) fn cluster_secret(&self) -> Zeroizing<[u8; 32]> {
        self.cluster_secret.clone()
    }

    pub(crate) fn period_keys(&self, period: TimePeriod) -> Option<BlindedSecret> {
        BlindedSecret::from_delegated(self.address, period, self.keys_of(period)?)
    }

    fn keys_of(&self, period: TimePeriod) -> Option<&[u8]> {
        let index = usize::try_from(period.interval_num().checked_sub(self.first_period)?).ok()?;
        let keys = self.keys.chunks_exact(BlindedSecret::DELEGATED_LEN).nth(index);
        keys.filter(|_| period.length().as_minutes() == self.period_minutes)
    }

    fn count(&self) -> u64 {
        (self.keys.len() / BlindedSecret::DELEGATED_LEN) as u64
    }

    /// The seconds in a time period.
    fn length(&self) -> u64 {
        u64::from(self.period_minutes) * 60
    }
}

impl fmt::Debug for Delegation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delegation").finish_non_exhaustive()
    }
}

/// Says what the operator needs to know, as a clause.
impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const REMEDY: &str = "make a new one with tearless key delegate, and reload";
        let ends = humantime::format_rfc3339_seconds(self.ends);
        match self.stage {
            TermStage::Valid => write!(f, "its delegation ends at {ends}"),
            TermStage::Ending => write!(f, "its delegation ends at {ends}; {REMEDY}"),
            TermStage::Ended => write!(f, "its delegation ended at {ends}; {REMEDY}"),
            TermStage::Unsuited => write!(
                f,
                "its delegation has no keys for this network's time period; check \
                 --period-minutes and the clock where it was made, {REMEDY}"
            ),
        }
    }
}

/// Periods begin twelve votes after a multiple of their length, which is 24 votes.
fn period_of(minutes: u32, number: u64) -> TimePeriod {
    TimePeriod::from_parts(minutes, number, minutes * 30)
}

/// The scalar is hashed in its reduced form, so that every encoding of one key agrees.
pub(super) fn cluster_secret_of(identity: &HsIdKeypair) -> Zeroizing<[u8; 32]> {
    let secret = Zeroizing::new(identity.as_ref().to_secret_key_bytes());
    let input = Zeroizing::new([CLUSTER_LABEL, &secret[..]].concat());
    Zeroizing::new(<Sha3_256 as digest::Digest>::digest(&input[..]).into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tearless_proto::onion::{Descriptor, DescriptorEnvelope, ServiceCapabilities};
    use tor_hscrypto::ope::AesOpeKey;
    use tor_llcrypto::pk::ed25519::ExpandedKeypair;

    use super::*;

    const KEY: [u8; 64] = [64; 64];
    const DAY: Duration = Duration::from_secs(86_400);

    /// Midnight, and so the middle of period 19,999.
    fn today() -> SystemTime {
        UNIX_EPOCH + 20_000 * DAY
    }

    fn for_days(days: u32) -> Delegation {
        let made = Delegation::new(&KEY, 1440, today(), today() + days * DAY).unwrap();
        Delegation::parse(&made.to_file()).unwrap()
    }

    #[test]
    fn it_signs_in_its_own_periods_with_tors_counters_and_holds_no_lasting_key() {
        let delegation = for_days(3);
        let file = delegation.to_file();
        let identity = HsIdKeypair::from(key_file::expanded_ed25519(&KEY).unwrap());
        assert_eq!(delegation.cluster_secret(), cluster_secret_of(&identity));
        for outside in [period_of(1440, 19_997), period_of(1440, 20_003), period_of(8, 20_000)] {
            assert!(delegation.period_keys(outside).is_none());
        }
        for number in 19_998..=20_002 {
            let period = period_of(1440, number);
            let keys = delegation.period_keys(period).unwrap();
            let undelegated = BlindedSecret::new(&identity, period, &mut rand::rng()).unwrap();
            assert_eq!(keys.shared_secret(), undelegated.shared_secret());

            let blinded = ExpandedKeypair::from(identity.compute_blinded_key(period).unwrap().1);
            let blinded = blinded.to_secret_key_bytes();
            let reduced = identity.as_ref().to_secret_key_bytes();
            for half in [KEY, reduced, blinded].as_flattened().chunks(32) {
                assert!(file.windows(32).all(|window| window != half));
            }
            let artis = AesOpeKey::from_secret(&[&[0], &blinded[..]].concat());
            for seconds in [0, 1, 8190, 8191, 8192, 100_000u32] {
                let ours = keys.revision(Duration::from_secs(seconds.into()));
                assert_eq!(ours, artis.encrypt(seconds.into()));
            }

            let descriptor = Descriptor {
                revision: 1,
                offer: ServiceCapabilities::default(),
                kem_key: None,
                defences: Default::default(),
                introduction_points: Vec::new(),
            };
            let end = period.range().unwrap().end;
            let verified_at = |now| {
                let text = descriptor.encode(&keys, now, &mut rand::rng()).unwrap();
                DescriptorEnvelope::verify(&text, now).map(|envelope| envelope.blinded_id).ok()
            };
            assert_eq!(verified_at(end + DAY / 2), Some(*undelegated.public().id.as_ref()));
            assert_eq!(verified_at(end + DAY), None);
        }
    }

    #[test]
    fn it_warns_for_a_third_of_its_life_and_knows_another_networks_periods() {
        let delegation = for_days(29);
        assert_eq!(delegation.ends(), today() + 29 * DAY + DAY / 2);
        let stage = |days: u32, period| delegation.term(today() + days * DAY, period).stage;
        use TermStage::*;
        assert_eq!([19, 20, 29, 30].map(|days| stage(days, None)), [Valid, Ending, Ending, Ended]);
        assert_eq!(stage(0, Some(period_of(1440, 19_999))), Valid);
        assert_eq!(stage(0, Some(period_of(8, 19_999))), Unsuited);
    }

    #[test]
    fn impossible_terms_are_refused() {
        let refusal = |minutes, until| Delegation::new(&KEY, minutes, today(), until).err();
        assert_eq!(refusal(0, today()), Some(DelegateError::PeriodLength));
        assert_eq!(refusal(8, today() + 30 * DAY), Some(DelegateError::TooLong));
        assert_eq!(refusal(1440, today() - DAY), Some(DelegateError::Dates));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_file_that_is_cut_short_or_altered_is_refused(place: prop::sample::Index, flip in 1..=u8::MAX) {
            let mut file = for_days(1).to_file();
            let place = place.index(file.len());
            prop_assert!(Delegation::parse(&file[..place]).is_none());
            file[place] ^= flip;
            prop_assert!(Delegation::parse(&file).is_none());
        }
    }
}
