//! Replay protection: whatever earns a rendezvous circuit earns only one.
//!
//! Whoever could replay a request could make the service build circuits at will, and watch where
//! the traffic shows up. Whoever could reuse a proof of work or a pass could flood it for nothing.
//!
//! | What counts once | Remembered for | By |
//! |---|---|---|
//! | An INTRODUCE2 message | The life of its introduction point | [`ReplayCache`], and [`point_file`] across a restart |
//! | A rendezvous cookie | Five to ten minutes | [`RecentCookies`] |
//! | A proof of work | The life of its seed | A [`SeedStore`] |
//! | A pass | The life of its key | [`SpentPasses`], and [`spent_log`] across a restart |
//!
//! A message is encrypted to one introduction point, so only this process can be sent it again. A
//! proof or a pass is good wherever the address is served, so those two records are behind traits,
//! and can be kept in a store that several machines share.
//!
//! <https://spec.torproject.org/rend-spec/introduction-protocol.html#PROCESS_INTRO2>

pub(crate) mod point_file;
mod requests;
pub(crate) mod seeds;
pub(crate) mod spent_log;

use std::time::SystemTime;

use futures::future::BoxFuture;
use tearless_pass::{Claim, Rejection, Verified};
use tearless_proto::onion::{Proof, Seed};

pub(crate) use requests::{RecentCookies, ReplayCache};
pub(crate) use seeds::{LocalSeeds, MIN_EFFORT};

/// The seeds of a service's puzzles, and the proofs that have been used under each.
///
/// A flood can have these methods called for each of its requests, so they answer from memory.
/// Whatever takes longer belongs in the [`Confirmation`].
pub(crate) trait SeedStore: Send + Sync {
    /// The seed to publish. One that is due to be replaced is replaced first.
    fn current(&self, now: SystemTime) -> CurrentSeed;

    /// The effort to publish, given the one that this machine's load calls for.
    fn suggest(&self, own_effort: u32) -> u32 {
        own_effort
    }

    /// The seed against which to verify `proof`, if the proof could still count.
    fn screen(&self, proof: &Proof) -> Result<Seed, ProofRejection>;

    /// Records a proof that has been verified. Of all who record the same proof, one succeeds.
    fn spend(&self, proof: &Proof) -> Result<Confirmation, ProofRejection>;
}

/// The passes that have been used under a service's keys. Like a [`SeedStore`], it answers from
/// memory.
pub(crate) trait SpentPasses: Send + Sync {
    /// Whether a pass could be recorded now. If not, a request is treated as if it had none.
    fn is_available(&self) -> bool {
        true
    }

    /// Parses the pass in an INTRODUCE2 `extension`, and refuses dead keys and spent passes.
    fn screen(&self, extension: &[u8], now: SystemTime) -> Result<Claim, Rejection>;

    /// Records a pass that has been verified. Of all who record the same pass, one succeeds.
    fn spend(&self, pass: Verified, now: SystemTime) -> Result<Confirmation, Rejection>;
}

/// The credentials that a service accepts, each with the record of those that have been used.
pub(crate) struct CredentialStores {
    /// Set if proofs of work count.
    pub(crate) seeds: Option<Box<dyn SeedStore>>,
    /// Set if passes count.
    pub(crate) passes: Option<Box<dyn SpentPasses>>,
}

/// The seed that descriptors should carry.
#[derive(Clone, Copy)]
pub(crate) struct CurrentSeed {
    pub(crate) seed: Seed,
    pub(crate) expires: SystemTime,
}

/// Why a proof of work does not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProofRejection {
    /// It has been used before.
    Replayed,
    /// Its seed is unknown or too old, or has no room left for so little effort.
    Worthless,
}

/// The slow half of spending a proof or a pass, such as a write to the disk.
///
/// It is awaited only for a request that is launched, so junk never causes that work. The visitor
/// hears nothing until it has succeeded.
#[must_use = "after a crash the credential could be used again"]
pub(crate) struct Confirmation(Option<BoxFuture<'static, bool>>);

impl Confirmation {
    /// For a request whose record is complete already.
    pub(crate) fn immediate() -> Self {
        Self(None)
    }

    /// For a record that is complete if `storing` returns true.
    pub(crate) fn after(storing: impl Future<Output = bool> + Send + 'static) -> Self {
        Self(Some(Box::pin(storing)))
    }

    /// Returns whether the visitor may be answered. The work starts at the first poll.
    pub(crate) async fn wait(self) -> bool {
        match self.0 {
            Some(storing) => storing.await,
            None => true,
        }
    }
}
