//! What became of requests. A flood must not be able to write to the log, so they are only counted.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::inbox::Lane;
use crate::LaneCounts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// Dropped unchecked, for want of time.
    Shed,
    /// It does not parse or decrypt.
    Invalid,
    /// Its proof or pass does not verify.
    Forged,
    /// It, its proof or its pass has been used before.
    Replayed,
    /// Its pass is under a key that is gone.
    Expired,
    /// It does not ask for the post-quantum upgrade, which is required.
    Classical,
    /// It passed every check.
    Queued,
    /// It was queued, and then pushed out or left to grow too old.
    Dropped,
    /// It was queued, but the same visit had come by another way and was served.
    Duplicate,
    /// It was queued, and then got a circuit.
    Launched,
    /// That circuit did not reach the rendezvous point.
    Failed,
    /// It did, but no visitor used it.
    Abandoned,
}

const FATES: usize = Fate::Abandoned as usize + 1;

#[derive(Default)]
pub(super) struct Counts([[AtomicU64; FATES]; 2]);

/// The counts over some time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Tally([[u64; FATES]; 2]);

impl Counts {
    pub(super) fn add(&self, lane: Lane, fate: Fate) {
        self.add_many(lane, fate, 1);
    }

    pub(super) fn add_many(&self, lane: Lane, fate: Fate, count: u64) {
        self.0[lane as usize][fate as usize].fetch_add(count, Relaxed);
    }

    /// Since the start.
    pub(super) fn tally(&self) -> Tally {
        Tally(self.0.each_ref().map(|lane| lane.each_ref().map(|count| count.load(Relaxed))))
    }
}

impl Tally {
    pub(super) fn since(self, earlier: Self) -> Self {
        let lane =
            |lane: usize| std::array::from_fn(|fate| self.0[lane][fate] - earlier.0[lane][fate]);
        Self(std::array::from_fn(lane))
    }

    pub(super) fn of(&self, lane: Lane, fate: Fate) -> u64 {
        self.0[lane as usize][fate as usize]
    }

    pub(super) fn lane(&self, lane: Lane) -> LaneCounts {
        let count = |fate| self.of(lane, fate);
        LaneCounts {
            shed: count(Fate::Shed),
            invalid: count(Fate::Invalid),
            forged: count(Fate::Forged),
            replayed: count(Fate::Replayed),
            expired: count(Fate::Expired),
            classical: count(Fate::Classical),
            queued: count(Fate::Queued),
            dropped: count(Fate::Dropped),
            duplicate: count(Fate::Duplicate),
            launched: count(Fate::Launched),
            failed: count(Fate::Failed),
            abandoned: count(Fate::Abandoned),
        }
    }

    /// The lane's requests that never reached the queue.
    pub(super) fn junk(&self, lane: Lane) -> u64 {
        self.0[lane as usize][..Fate::Queued as usize].iter().sum()
    }

    /// The same for both lanes.
    pub(super) fn all_junk(&self) -> u64 {
        self.junk(Lane::Pass) + self.junk(Lane::Work)
    }

    pub(super) fn both(&self, fate: Fate) -> u64 {
        self.of(Lane::Pass, fate) + self.of(Lane::Work, fate)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by_pass = self.of(Lane::Pass, Fate::Launched);
        write!(f, "{} launched ({by_pass} by pass)", self.both(Fate::Launched))?;
        for (fate, words) in [
            (Fate::Failed, "failed to reach the rendezvous point"),
            (Fate::Abandoned, "found nobody there"),
            (Fate::Dropped, "dropped after waiting"),
            (Fate::Shed, "shed unchecked"),
            (Fate::Invalid, "invalid"),
            (Fate::Forged, "forged"),
            (Fate::Replayed, "replayed"),
            (Fate::Expired, "expired"),
        ] {
            write!(f, ", {} {words}", self.both(fate))?;
        }
        Ok(())
    }
}
