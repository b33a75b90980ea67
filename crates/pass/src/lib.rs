//! Onion Pass: anonymous, single-use tokens with which a visitor gets past an introduction flood.
//!
//! The scheme is that of Döpmann, Franck and Tschorsch, "Onion Pass: Token-Based Denial-of-Service
//! Protection for Tor Onion Services" (IFIP, 2021), on the VOPRF of RFC 9497. The wire formats are
//! in `docs/spec/onion-pass.md`. Nothing here does I/O: time and randomness are arguments.
//!
//! | Section III-D | Module | Service | Client |
//! |---|---|---|---|
//! | Key distribution | `published` | [`KeyRing::published`] | [`PublishedKeys::parse`] |
//! | Issuance | `issue` | [`KeyRing::issue`] | [`Batch`], [`Wallet::deposit`] |
//! | Redemption | `redeem`, `spent` | [`KeyRing::screen`] | [`Wallet::take`], [`Pass::present`] |
//! | Key rotation | `rotate` | [`KeyRing::maintain`] | [`Wallet::wanted`] |
//!
//! ```
//! use tearless_pass::{Batch, KeyRing, Policy, Rejection, ServiceId, Wallet};
//!
//! let service = ServiceId([7; 32]);
//! let now = std::time::SystemTime::now();
//! let rng = &mut rand::rng();
//! let mut ring = KeyRing::new(service, Policy::default());
//! ring.maintain(now, rng);
//! let keys = ring.published(now);
//!
//! let batch = Batch::new(service, &keys, 30, now, rng)?;
//! let evaluations = ring.issue(&batch.request(), now, rng)?;
//! let mut wallet = Wallet::default();
//! wallet.deposit(batch.finish(&evaluations)?, now);
//!
//! let request: &[&[u8]] = &[b"header", b"client key", b"ciphertext"];
//! let extension = wallet.take(service, &keys, now).expect("30 are left").present(request);
//! ring.record(ring.screen(&extension, now)?.verify(request)?)?;
//! assert_eq!(ring.screen(&extension, now).err(), Some(Rejection::Spent));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod codec;
mod issue;
mod key;
mod published;
mod redeem;
mod rotate;
mod spent;
mod token;
mod wallet;

pub use codec::Unreadable;
pub use issue::{
    BadBatch, Batch, Earned, Evaluations, MAX_ANSWER_LEN, MAX_BODY_LEN, Malformed, Reassembly,
    Refusal, Reply, Request,
};
pub use key::{Key, Policy};
pub use published::{BadKeys, KEYWORD, KeyId, PublishedKey, PublishedKeys};
pub use redeem::{Claim, EXTENSION_LEN, Pass, Rejection, Verified};
pub use rotate::KeyRing;
pub use spent::Fingerprint;
pub use token::{DEFAULT_BATCH, MAX_BATCH, ServiceId};
pub use wallet::{Balance, Reason, Wallet};
