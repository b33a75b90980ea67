//! Which members are alive, and which of them holds the lease (`docs/spec/cluster.md`, "Members").
//!
//! No two clocks are compared. A member is alive while its records keep coming and echo our own
//! recent ones, which no recording can do. The lease follows from the same records, so the store
//! can neither hold it nor give it to the dead.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::record::{MemberId, OpenPoint, Presence, Record};
use super::store::MAX_MEMBERS;

/// The time between two records of a member.
pub(crate) const BEAT: Duration = Duration::from_secs(2);
/// A member that is silent for this long is dead.
const SILENCE: Duration = Duration::from_secs(10);
/// The further time that members get to find a store which has restarted.
const RECONNECTION: Duration = Duration::from_secs(5);
/// How long a newcomer waits to learn whether the records that it found are of the living.
const SETTLE: Duration = Duration::from_secs(8);
/// A member is remembered until the echoes in its last record are too old to bring it back.
const MEMORY: Duration = Duration::from_secs(120);
/// An echo of an earlier beat than this many ago proves nothing.
const RECENT_BEATS: u64 = 32;
/// The seniority of a member that has not yet read the store.
const NEWEST: u32 = u32::MAX;

pub(crate) struct Roster {
    id: MemberId,
    beat: u64,
    seniority: u32,
    peers: BTreeMap<MemberId, Peer>,
    first_read: Option<Instant>,
    /// Members are judged as of this time, so none dies while we cannot read the store.
    last_read: Instant,
    is_settled: bool,
}

struct Peer {
    record: Record,
    changed: Instant,
    /// `None` until it has echoed us.
    alive_until: Option<Instant>,
    /// Whether it has had time to reconnect since it last echoed us. A store that claimed to restart
    /// again and again could otherwise keep the lease with the dead.
    was_excused: bool,
}

/// What has happened to the store since it was last read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Interruption {
    pub(crate) was_unreachable: bool,
    pub(crate) has_restarted: bool,
}

/// What a reading of the store has shown.
#[derive(Default)]
pub(crate) struct News {
    /// Whether a member waits for our echo.
    pub(crate) has_newcomer: bool,
    /// The passes that the others have issued since the last reading.
    pub(crate) passes_issued: u64,
}

/// The introduction points that a member left open when it died.
#[derive(Clone)]
pub(crate) struct Abandoned {
    pub(crate) member: MemberId,
    pub(crate) points: Vec<OpenPoint>,
}

impl Roster {
    pub(crate) fn new(id: MemberId, now: Instant) -> Self {
        Self {
            id,
            beat: 0,
            seniority: NEWEST,
            peers: BTreeMap::new(),
            first_read: None,
            last_read: now,
            is_settled: false,
        }
    }

    /// When the store was last read, or else when we began.
    pub(crate) fn last_read(&self) -> Instant {
        self.last_read
    }

    /// Counts one more record of ours.
    pub(crate) fn next_beat(&mut self) {
        self.beat += 1;
    }

    pub(crate) fn presence(&self) -> Presence {
        let echoes = self.peers.iter().map(|(id, peer)| (*id, peer.record.presence.beat)).collect();
        Presence { id: self.id, beat: self.beat, seniority: self.seniority, echoes }
    }

    /// Takes in the authentic `records` of one reading.
    pub(crate) fn read(
        &mut self,
        records: impl Iterator<Item = Record>,
        interruption: Interruption,
        now: Instant,
    ) -> News {
        self.allow_for(interruption, now);
        self.last_read = now;
        self.peers.retain(|_, peer| now < peer.changed + MEMORY || peer.alive_until > Some(now));
        let mut news = News::default();
        for record in records {
            self.note(record, &mut news);
        }
        if self.seniority == NEWEST {
            let taken = self.peers.values().map(|peer| peer.record.presence.seniority);
            self.seniority = taken.filter(|&it| it != NEWEST).max().map_or(0, |last| last + 1);
        }
        self.is_settled |= *self.first_read.get_or_insert(now) + SETTLE <= now
            || self.peers.values().all(|peer| peer.alive_until.is_some());
        news
    }

    /// Silence does not count against a member while the store was away.
    fn allow_for(&mut self, interruption: Interruption, now: Instant) {
        let absence = match interruption.was_unreachable {
            true => (now - self.last_read).saturating_sub(BEAT),
            false => Duration::ZERO,
        };
        for peer in self.peers.values_mut() {
            let Some(until) = peer.alive_until.as_mut().filter(|it| self.last_read < **it) else {
                continue;
            };
            *until += absence;
            if interruption.has_restarted && !std::mem::replace(&mut peer.was_excused, true) {
                *until += RECONNECTION;
            }
        }
    }

    fn note(&mut self, record: Record, news: &mut News) {
        let now = self.last_read;
        let Presence { id, beat, echoes, .. } = &record.presence;
        let id = *id;
        let is_recent_echo = |&(echoed, beat): &(MemberId, u64)| {
            echoed == self.id && self.beat.checked_sub(beat).is_some_and(|age| age <= RECENT_BEATS)
        };
        let proven_until = echoes.iter().any(is_recent_echo).then_some(now + SILENCE);
        let known = self.peers.get(&id);
        let is_full = known.is_none() && self.peers.len() >= 2 * MAX_MEMBERS;
        if id == self.id || is_full || known.is_some_and(|it| it.record.presence.beat >= *beat) {
            return;
        }
        let earlier = known.and_then(|known| known.alive_until);
        news.has_newcomer |= known.is_none() || (earlier.is_none() && proven_until.is_some());
        if let Some(known) = known.filter(|_| proven_until.is_some()) {
            let before = known.record.report.passes_issued;
            news.passes_issued += record.report.passes_issued.saturating_sub(before);
        }
        let was_excused = proven_until.is_none() && known.is_some_and(|known| known.was_excused);
        let alive_until = proven_until.or(earlier);
        self.peers.insert(id, Peer { record, changed: now, alive_until, was_excused });
    }

    /// The latest records of the other members that are alive.
    pub(crate) fn alive(&self) -> impl Iterator<Item = &Record> + Clone {
        let peers = self.peers.values();
        peers.filter(|peer| peer.alive_until > Some(self.last_read)).map(|peer| &peer.record)
    }

    /// The points of the members that have died, but for those that a living member has taken up
    /// in a restart. The last reading was `asked` for at that time. If we were stalled ourselves
    /// since then, it is old, and must not count against the others.
    pub(crate) fn abandoned_points(&self, own: &Record, asked: Instant) -> Vec<Abandoned> {
        let has_died = |peer: &&Peer| {
            peer.alive_until.is_some_and(|until| until <= self.last_read)
                && peer.changed + SILENCE <= asked
        };
        let mut abandoned = Vec::new();
        for Peer { record, .. } in self.peers.values().filter(has_died) {
            let kept = self.members(own).into_iter().flat_map(|it| &it.report.open_points);
            let kept: HashSet<_> = kept.map(|point| point.name).collect();
            let mut points = record.report.open_points.clone();
            points.retain(|point| !kept.contains(&point.name));
            if !points.is_empty() {
                abandoned.push(Abandoned { member: record.presence.id, points });
            }
        }
        abandoned
    }

    /// The living members with our `own`, in the order of joining.
    pub(crate) fn members<'a>(&'a self, own: &'a Record) -> Vec<&'a Record> {
        let mut members: Vec<_> = self.alive().chain([own]).collect();
        members.sort_by_key(|member| (member.presence.seniority, member.presence.id));
        members
    }

    /// The holder of the lease: the most senior member that can publish, or else the most senior.
    pub(crate) fn lease_holder<'a>(&'a self, own: &'a Record) -> Option<&'a Record> {
        let holder = self.members(own).into_iter().min_by_key(|member| !member.report.can_publish);
        holder.filter(|_| self.is_settled)
    }
}
