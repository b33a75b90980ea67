//! Key distribution (`docs/spec/onion-pass.md`): the keys in a descriptor, and which of them a
//! client accepts.
//!
//! A pass shows its key, so its holder hides only among those who earned under the same key. These
//! rules keep a service from making that crowd small. The wallet adds those that need a memory.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use data_encoding::BASE64_NOPAD;
use sha2::{Digest, Sha256};
use voprf::Group;

use crate::token::{Element, Suite};

/// Starts each descriptor line that lists a key.
pub const KEYWORD: &str = "onion-pass-key";
const VERSION: &str = "v2";

pub(crate) const HOUR: u64 = 3600;
pub(crate) const DAY: u64 = 24 * HOUR;
pub(crate) const MAX_KEYS: usize = 2;
/// A key with less time left gathers too few holders to hide among.
const MIN_LIFE: u64 = 12 * HOUR;
/// The holders of a key that outlives this dwindle to a few, whom it would then single out.
pub(crate) const MAX_LIFE: u64 = 62 * DAY;
/// The start of the year 10000, from which on dates cannot be printed.
const END_OF_TIME: u64 = 253_402_300_800;

/// Seconds since 1970.
pub(crate) fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().min(END_OF_TIME))
}

/// Why a client does not use a service's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadKeys {
    /// A line of a known version cannot be read, or repeats a key.
    #[error("the service lists a malformed pass key")]
    Malformed,
    /// Each further key would split its visitors further.
    #[error("the service lists more than two pass keys")]
    TooMany,
    /// There is no key of a known version.
    #[error("the service lists no pass key")]
    Missing,
    /// The current key has less than 12 hours left.
    #[error("the service's pass key expires too soon to hide among its other visitors")]
    ShortLived,
    /// The current key has more than 62 days left.
    #[error("the service's pass key expires implausibly late")]
    LongLived,
    /// The wallet has seen more than five new keys within a day.
    #[error("the service changes its pass keys so often that they could tell visitors apart")]
    Churning,
}

/// Names a key on the wire: the start of a hash of the public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyId(pub [u8; 8]);

/// A public key and the time at which its passes become worthless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublishedKey {
    pub(crate) element: Element,
    pub(crate) expires: u64,
    id: KeyId,
}

impl PublishedKey {
    /// Expiry times are whole hours, which leaves a service few with which to tell clients apart.
    pub(crate) fn new(element: Element, expires: u64) -> Option<Self> {
        let hash = Sha256::new_with_prefix("Tearless pass v1 key id").chain_update(element);
        let id = KeyId(*hash.finalize().first_chunk()?);
        (expires.is_multiple_of(HOUR) && expires < END_OF_TIME).then_some(Self {
            element,
            expires,
            id,
        })
    }

    fn parse<'a>(mut arguments: impl Iterator<Item = &'a str>) -> Option<Self> {
        let key = arguments.next()?;
        let expires = arguments.next()?;
        let element = BASE64_NOPAD.decode(key.trim_end_matches('=').as_bytes()).ok()?;
        Suite::deserialize_elem(&element).ok()?;
        Self::new(element.try_into().ok()?, expires.parse().ok()?)
    }

    /// Its name in requests and passes.
    pub fn id(&self) -> KeyId {
        self.id
    }

    /// When the service stops accepting its passes.
    pub fn expires(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.expires)
    }

    pub(crate) fn check_life(&self, now: SystemTime) -> Result<(), BadKeys> {
        match self.expires.saturating_sub(seconds(now)) {
            ..MIN_LIFE => Err(BadKeys::ShortLived),
            MIN_LIFE..=MAX_LIFE => Ok(()),
            _ => Err(BadKeys::LongLived),
        }
    }
}

/// The keys in one descriptor: none, the current one, or the current one and then the previous.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PublishedKeys(pub(crate) Vec<PublishedKey>);

impl PublishedKeys {
    /// Reads what follows [`KEYWORD`] on each such line, in order. Lines of other versions and
    /// extra arguments are skipped. After an error, treat the service as one without passes.
    pub fn parse(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, BadKeys> {
        let mut keys: Vec<PublishedKey> = Vec::new();
        for line in lines {
            let mut arguments = line.as_ref().split_ascii_whitespace();
            if arguments.next() != Some(VERSION) {
                continue;
            }
            if keys.len() == MAX_KEYS {
                return Err(BadKeys::TooMany);
            }
            let key = PublishedKey::parse(arguments);
            let key = key.filter(|key| keys.iter().all(|other| other.id != key.id));
            keys.push(key.ok_or(BadKeys::Malformed)?);
        }
        Ok(Self(keys))
    }

    /// What follows [`KEYWORD`] and a space on each line. The order matters.
    pub fn encode(&self) -> Vec<String> {
        let line = |key: &PublishedKey| {
            format!("{VERSION} {} {}", BASE64_NOPAD.encode(&key.element), key.expires)
        };
        self.0.iter().map(line).collect()
    }

    /// Whether the service offers no passes, and so must be sent nothing of this protocol.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The only key under which a client may earn passes.
    pub fn current(&self, now: SystemTime) -> Result<&PublishedKey, BadKeys> {
        let key = self.0.first().ok_or(BadKeys::Missing)?;
        key.check_life(now).map(|()| key)
    }
}
