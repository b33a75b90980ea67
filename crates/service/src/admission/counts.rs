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
    /// It was queued, and then got a circuit.
    Launched,
}

const FATES: usize = Fate::Launched as usize + 1;

#[derive(Default)]
pub(super) struct Counts([[AtomicU64; FATES]; 2]);

/// The counts over some time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Tally([[u64; FATES]; 2]);

impl Counts {
    pub(super) fn add(&self, lane: Lane, fate: Fate) {
        self.0[lane as usize][fate as usize].fetch_add(1, Relaxed);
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
        let [shed, invalid, forged, replayed, expired, classical, queued, launched] =
            self.0[lane as usize];
        LaneCounts { shed, invalid, forged, replayed, expired, classical, queued, launched }
    }

    /// The lane's requests that never reached the queue.
    pub(super) fn junk(&self, lane: Lane) -> u64 {
        self.0[lane as usize][..Fate::Queued as usize].iter().sum()
    }

    /// Those, and the ones that the queue did not serve, in both lanes.
    pub(super) fn unserved(&self) -> u64 {
        let waiting = self.both(Fate::Queued).saturating_sub(self.both(Fate::Launched));
        self.junk(Lane::Pass) + self.junk(Lane::Work) + waiting
    }

    pub(super) fn both(&self, fate: Fate) -> u64 {
        self.of(Lane::Pass, fate) + self.of(Lane::Work, fate)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (served, by_pass) = (self.both(Fate::Launched), self.of(Lane::Pass, Fate::Launched));
        let outbid = self.both(Fate::Queued).saturating_sub(served);
        let [shed, invalid, forged, replayed, expired] =
            [Fate::Shed, Fate::Invalid, Fate::Forged, Fate::Replayed, Fate::Expired]
                .map(|fate| self.both(fate));
        write!(
            f,
            "{served} served ({by_pass} by pass), {outbid} left waiting, {shed} shed unchecked, \
             {invalid} invalid, {forged} forged, {replayed} replayed, {expired} expired"
        )
    }
}
