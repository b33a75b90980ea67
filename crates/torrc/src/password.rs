//! `HashedControlPassword`: OpenPGP's iterated and salted SHA-1
//! (<https://spec.torproject.org/control-spec/implementation-notes.html#authentication>).

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use data_encoding::{HEXUPPER, HEXUPPER_PERMISSIVE};
use rand::Rng;
use zeroize::Zeroizing;

const SALT_BYTES: usize = 8;
const DIGEST_BYTES: usize = 20;
/// Stands for 65,536 bytes, as in every hash that tor makes.
const CODED_COUNT: u8 = 0x60;

/// The hash of a controller's password. It parses from, and displays as, `16:` and hex digits.
#[derive(Clone, PartialEq)]
pub struct HashedPassword {
    salt: [u8; SALT_BYTES],
    coded_count: u8,
    digest: Vec<u8>,
}

impl HashedPassword {
    /// Hashes `password` with a fresh salt.
    pub fn new(password: &[u8]) -> Self {
        let mut salt = [0; SALT_BYTES];
        tearless_host::key_rng().fill_bytes(&mut salt);
        Self { salt, coded_count: CODED_COUNT, digest: stretch(&salt, CODED_COUNT, password) }
    }

    /// Whether this is the hash of `password`. The comparison takes constant time.
    pub fn matches(&self, password: &[u8]) -> bool {
        let digest = stretch(&self.salt, self.coded_count, password);
        verify_slices_are_equal(&digest, &self.digest).is_ok()
    }
}

/// Hashes salt and password over and over, up to the count of bytes (RFC 4880, section 3.7.1.3).
fn stretch(salt: &[u8; SALT_BYTES], coded_count: u8, password: &[u8]) -> Vec<u8> {
    let round = Zeroizing::new([salt, password].concat());
    let count = (16 + usize::from(coded_count & 15)) << ((coded_count >> 4) + 6);
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for _ in 0..count / round.len() {
        hash.update(&round);
    }
    hash.update(&round[..count % round.len()]);
    hash.finish().as_ref().to_vec()
}

impl FromStr for HashedPassword {
    type Err = String;

    /// The error never repeats `text`, which is often the password itself.
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let bytes = HEXUPPER_PERMISSIVE.decode(text.strip_prefix("16:")?.as_bytes()).ok()?;
            let (&salt, rest) = bytes.split_first_chunk()?;
            let (&coded_count, digest) = rest.split_first()?;
            (digest.len() == DIGEST_BYTES).then(|| Self {
                salt,
                coded_count,
                digest: digest.into(),
            })
        };
        parse().ok_or_else(|| {
            "this is not 16: and 58 hex digits; make one with tearless --hash-password".into()
        })
    }
}

impl fmt::Display for HashedPassword {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let salt = HEXUPPER.encode(&self.salt);
        let digest = HEXUPPER.encode(&self.digest);
        write!(f, "16:{salt}{:02X}{digest}", self.coded_count)
    }
}

/// A hash lets its reader try guesses, so it stays out of logs.
impl fmt::Debug for HashedPassword {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HashedPassword").finish_non_exhaustive()
    }
}
