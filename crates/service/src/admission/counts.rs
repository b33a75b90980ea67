//! Counts what became of requests. A flood must not be able to write to the log, so they are only
//! counted.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Notify;

use super::inbox::Lane;

/// What became of the requests with a pass, and of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    /// The requests that came with a pass.
    pub pass: LaneCounts,
    /// All others, whether or not they came with a proof of work.
    pub work: LaneCounts,
}

/// What became of one lane's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneCounts {
    /// Dropped unchecked, for want of time.
    pub shed: u64,
    /// They did not parse or decrypt.
    pub invalid: u64,
    /// Their proof or pass did not verify.
    pub forged: u64,
    /// They, their proof or their pass had been used before.
    pub replayed: u64,
    /// Their pass was under a key that is gone.
    pub expired: u64,
    /// They did not ask for the post-quantum upgrade, which is required.
    pub classical: u64,
    /// They passed every check.
    pub queued: u64,
    /// Of the queued ones, those that were pushed out by better ones or waited too long.
    pub dropped: u64,
    /// Of the queued ones, those whose visit had come by another way and was served.
    pub duplicate: u64,
    /// Of the queued ones, those that got a circuit.
    pub launched: u64,
    /// Of the launched ones, those whose circuit did not reach the rendezvous point.
    pub failed: u64,
    /// Of the launched ones, those whose circuit got there, but was never used.
    pub abandoned: u64,
}

impl Requests {
    /// One count, over both lanes.
    pub fn both(&self, count: impl Fn(&LaneCounts) -> u64) -> u64 {
        count(&self.pass) + count(&self.work)
    }
}

/// What became of one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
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
    /// That circuit reached the rendezvous point, but no visitor used it.
    Abandoned,
}

const OUTCOMES: usize = Outcome::Abandoned as usize + 1;

/// How often each outcome has occurred, by lane.
#[derive(Default)]
pub(super) struct Counts {
    lanes: [[AtomicU64; OUTCOMES]; 2],
    /// Notified of every launch, and of every request that deserved one but led to no visit.
    pub(super) changed: Notify,
}

/// The counts at one moment, or the difference between two such.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Snapshot([[u64; OUTCOMES]; 2]);

impl Counts {
    pub(super) fn add(&self, lane: Lane, outcome: Outcome) {
        self.add_many(lane, outcome, 1);
    }

    pub(super) fn add_many(&self, lane: Lane, outcome: Outcome, count: u64) {
        use Outcome::*;
        self.lanes[lane as usize][outcome as usize].fetch_add(count, Relaxed);
        if count > 0 && matches!(outcome, Shed | Dropped | Launched | Failed | Abandoned) {
            self.changed.notify_one();
        }
    }

    /// The counts since the start.
    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot(self.lanes.each_ref().map(|lane| lane.each_ref().map(|count| count.load(Relaxed))))
    }
}

impl Snapshot {
    pub(super) fn since(self, earlier: Self) -> Self {
        let lane = |lane: usize| {
            std::array::from_fn(|outcome| self.0[lane][outcome] - earlier.0[lane][outcome])
        };
        Self(std::array::from_fn(lane))
    }

    pub(super) fn of(&self, lane: Lane, outcome: Outcome) -> u64 {
        self.0[lane as usize][outcome as usize]
    }

    pub(super) fn lane(&self, lane: Lane) -> LaneCounts {
        let count = |outcome| self.of(lane, outcome);
        LaneCounts {
            shed: count(Outcome::Shed),
            invalid: count(Outcome::Invalid),
            forged: count(Outcome::Forged),
            replayed: count(Outcome::Replayed),
            expired: count(Outcome::Expired),
            classical: count(Outcome::Classical),
            queued: count(Outcome::Queued),
            dropped: count(Outcome::Dropped),
            duplicate: count(Outcome::Duplicate),
            launched: count(Outcome::Launched),
            failed: count(Outcome::Failed),
            abandoned: count(Outcome::Abandoned),
        }
    }

    /// The lane's requests that never reached the queue.
    pub(super) fn junk(&self, lane: Lane) -> u64 {
        self.0[lane as usize][..Outcome::Queued as usize].iter().sum()
    }

    /// Both lanes' requests that never reached the queue.
    pub(super) fn all_junk(&self) -> u64 {
        self.junk(Lane::Pass) + self.junk(Lane::Work)
    }

    pub(super) fn both(&self, outcome: Outcome) -> u64 {
        self.of(Lane::Pass, outcome) + self.of(Lane::Work, outcome)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by_pass = self.of(Lane::Pass, Outcome::Launched);
        write!(f, "{} launched ({by_pass} by pass)", self.both(Outcome::Launched))?;
        for (outcome, words) in [
            (Outcome::Failed, "failed to reach the rendezvous point"),
            (Outcome::Abandoned, "found nobody there"),
            (Outcome::Dropped, "dropped after waiting"),
            (Outcome::Shed, "shed unchecked"),
            (Outcome::Invalid, "invalid"),
            (Outcome::Forged, "forged"),
            (Outcome::Replayed, "replayed"),
            (Outcome::Expired, "expired"),
        ] {
            write!(f, ", {} {words}", self.both(outcome))?;
        }
        Ok(())
    }
}
