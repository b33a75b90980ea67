//! A service's keys for one time period
//! (<https://spec.torproject.org/rend-spec/deriving-keys.html>).

use std::time::{Duration, UNIX_EPOCH};

use curve25519_dalek::edwards::CompressedEdwardsY;
use rand::CryptoRng;
use tor_cert::{CertType, CertifiedKey, Ed25519Cert};
use tor_checkable::{SelfSigned, TimeBound};
use tor_hscrypto::pk::{HsBlindId, HsId, HsIdKey, HsIdKeypair};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};
use zeroize::Zeroizing;

use crate::crypto::{Secret, ZERO_IV, aes256_ctr, join_secret, random_secret, sha3};
use crate::link::certify;

/// Shows that its holder knows a service's address. It changes with every period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subcredential(pub(super) [u8; 32]);

/// What anyone who knows the address can derive for a period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Blinded {
    /// The blinded key, under which directories file the descriptor.
    pub id: HsBlindId,
    /// The key to the descriptor and to introductions.
    pub subcredential: Subcredential,
}

impl Blinded {
    /// Returns `None` if the address does not hold a usable key. A torsion component would give one
    /// key several addresses, and anyone can sign for a key of small order.
    pub fn new(address: HsId, period: TimePeriod) -> Option<Self> {
        let point = CompressedEdwardsY(*address.as_ref()).decompress();
        point.filter(|point| point.is_torsion_free() && !point.is_small_order())?;
        let (key, subcredential) =
            HsIdKey::try_from(address).ok()?.compute_blinded_key(period).ok()?;
        Some(Self { id: key.id(), subcredential: Subcredential(subcredential.into()) })
    }
}

/// What only the service, or the holder of a delegation, has for a period.
pub struct BlindedSecret {
    pub(super) public: Blinded,
    pub(super) certifier: Certifier,
    /// The short-term key that signs this period's descriptors.
    pub(super) signing: Keypair,
    counter_key: Secret<32>,
}

/// What vouches for the key that signs descriptors.
pub(super) enum Certifier {
    /// The blinded secret key. The identity key follows from it, so it is never delegated.
    Key(Box<ExpandedKeypair>),
    /// A certificate that the blinded key made beforehand.
    Certificate(Vec<u8>),
}

impl BlindedSecret {
    /// The length of what [`Self::delegate`] makes: two keys and a certificate.
    pub const DELEGATED_LEN: usize = 32 + 32 + 140;

    /// Returns `None` if the key or the period is degenerate.
    pub fn new(
        identity: &HsIdKeypair,
        period: TimePeriod,
        rng: &mut impl CryptoRng,
    ) -> Option<Self> {
        let (key, blinded, subcredential) = identity.compute_blinded_key(period).ok()?;
        let blinded = ExpandedKeypair::from(blinded);
        Some(Self {
            public: Blinded { id: key.id(), subcredential: Subcredential(subcredential.into()) },
            counter_key: counter_key(&blinded),
            certifier: Certifier::Key(blinded.into()),
            signing: Keypair::generate(rng),
        })
    }

    /// All that publishing in `period` takes: the seed of a new signing key, the key for revision
    /// counters, and the signing key's certificate.
    pub fn delegate(
        identity: &HsIdKeypair,
        period: TimePeriod,
        rng: &mut impl CryptoRng,
    ) -> Option<Zeroizing<Vec<u8>>> {
        const HOUR: u64 = 3600;
        let blinded = ExpandedKeypair::from(identity.compute_blinded_key(period).ok()?.1);
        let seed = random_secret::<32>(rng);
        // A descriptor is published for two periods' time. A running tor makes its certificate just
        // after that time begins, for 54 hours, so directories see the same expiry from both.
        let length = u64::from(period.length().as_minutes()) * 60;
        let lifetime = (54 * HOUR).max(2 * length + 6 * HOUR) + 1;
        let expires = period.interval_num().checked_mul(length)?.checked_add(lifetime)?;
        let certificate = certify(
            CertType::HS_BLINDED_ID_V_SIGNING,
            CertifiedKey::Ed25519(Keypair::from_bytes(&seed).verifying_key().to_bytes().into()),
            &blinded,
            UNIX_EPOCH.checked_add(Duration::from_secs(expires))?,
        )?;
        let keys = join_secret(&[&seed[..], &counter_key(&blinded)[..], &certificate]);
        (keys.len() == Self::DELEGATED_LEN).then_some(keys)
    }

    /// Takes up what [`Self::delegate`] made. `None` if that is not for this address and period.
    pub fn from_delegated(address: HsId, period: TimePeriod, keys: &[u8]) -> Option<Self> {
        let public = Blinded::new(address, period)?;
        let (seed, rest) = keys.split_first_chunk()?;
        let (counter_key, certificate) = rest.split_first_chunk()?;
        let signing = Keypair::from_bytes(seed);
        let signer: [u8; 32] = *public.id.as_ref();
        let checked = Ed25519Cert::decode(certificate).ok()?.should_be_signed_with(&signer.into());
        // Whether it has expired is for directories and visitors to say.
        let checked = checked.ok()?.check_signature().ok()?.dangerously_assume_timely();
        let subject: [u8; 32] = (*checked.subject_key().as_ed25519()?).into();
        (subject == signing.verifying_key().to_bytes()).then(|| Self {
            public,
            certifier: Certifier::Certificate(certificate.to_vec()),
            signing,
            counter_key: Zeroizing::new(*counter_key),
        })
    }

    /// The public half.
    pub fn public(&self) -> &Blinded {
        &self.public
    }

    /// A secret that all who may publish in this period share, and that says nothing of another's.
    pub fn shared_secret(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(sha3(&[b"tearless period secret 1", &self.counter_key[..]]))
    }

    /// The revision counter at this `age` of the period's shared random value. It rises every
    /// second, without showing our clock to directories.
    ///
    /// Arti's `AesOpeKey` computes the same, but can be made only from the blinded secret key.
    pub fn revision(&self, age: Duration) -> u64 {
        // The cost is linear in the input, which a wrong clock could make huge.
        const MAX_SECONDS: u64 = 1 << 22;
        let steps = age.as_secs().min(MAX_SECONDS) + 1;
        let mut keystream = vec![0; 2 * steps as usize];
        aes256_ctr(&self.counter_key, &ZERO_IV, &mut keystream);
        let (words, _) = keystream.as_chunks::<2>();
        steps + words.iter().map(|word| u64::from(u16::from_le_bytes(*word))).sum::<u64>()
    }
}

/// tor hashes its label with the terminating NUL. Matching it makes our counters continue tor's, so
/// that directories accept our descriptor in place of the one that tor left.
fn counter_key(blinded: &ExpandedKeypair) -> Secret<32> {
    let secret = Zeroizing::new(blinded.to_secret_key_bytes());
    Zeroizing::new(sha3(&[b"rev-counter-generation\0", &secret[..]]))
}
