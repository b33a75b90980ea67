//! One time period's descriptor, signed once for all of its directories
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>).
//!
//! A directory takes only a higher revision than it holds. Revisions count seconds, as tor's do,
//! but run ahead of the clock when they must: for a second change within a second, after a quick
//! restart, and when the clock has been set back.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_channel::events::EventKind;
use tearless_dir::View;
use tearless_host::{file, lock};
use tearless_proto::onion::{BlindedSecret, Defences, Descriptor, DescriptorError};
use tokio::sync::Notify;
use tokio::time::Instant;
use tor_hscrypto::time::TimePeriod;

use crate::cluster::{Role, pool};
use crate::draft::Draft;
use crate::introduction::IntroPointList;
use crate::replay::point_file;
use crate::running::Running;

const FILE: &str = "revisions";
const FIRST_LINE: &str = "tearless-revisions 1";
const MAX_FILE_BYTES: usize = 4096;
/// Both current periods, and the one before.
const PERIODS_KEPT: usize = 3;
/// We follow another daemon's counter up to this many seconds, which are twelve days. That leaves
/// as many again for our own descriptors.
const MAX_FOLLOWED_SECONDS: u64 = 1 << 20;
/// After this long a descriptor is signed anew, so that its certificates are fresh.
const MAX_REUSE: Duration = Duration::from_secs(60);

/// The keys of one time period, and the descriptor that was last signed with them.
pub(super) struct PeriodState {
    pub(super) period: TimePeriod,
    pub(super) keys: Arc<BlindedSecret>,
    /// Whether the log has said that the descriptor is published.
    pub(super) announced: AtomicBool,
    /// Wakes the schedule when one of its directories asks for an upload.
    pub(super) needs_upload: Notify,
    latest: Mutex<Option<Arc<SignedDescriptor>>>,
    /// The highest revision counter that we have seen in another daemon's descriptor.
    highest_foreign_revision: Mutex<Option<u64>>,
    revisions: Arc<Mutex<Revisions>>,
}

pub(super) struct SignedDescriptor {
    pub(super) text: String,
    /// The count of seconds that its revision counter encrypts.
    pub(super) seconds: u64,
    pub(super) revision: u64,
    /// In a cluster, this is the whole pool from which its points were selected.
    pub(super) listing: IntroPointList,
    defences: Defences,
    made: Instant,
}

/// For each period by its number, the seconds of the last descriptor.
pub(super) struct Revisions {
    path: Option<PathBuf>,
    last: BTreeMap<u64, u64>,
}

impl PeriodState {
    pub(super) fn new(
        service: &Running,
        period: TimePeriod,
        revisions: Arc<Mutex<Revisions>>,
    ) -> Option<Self> {
        let keys = service.identity.period_keys(period)?.into();
        Some(Self {
            period,
            keys,
            announced: false.into(),
            needs_upload: Notify::new(),
            latest: Mutex::default(),
            highest_foreign_revision: Mutex::default(),
            revisions,
        })
    }

    /// Notes the counter of another daemon's descriptor. Only a higher one than before is news,
    /// since a directory can show an old one again and again.
    pub(super) fn is_new_foreign_revision(&self, revision: u64) -> bool {
        let mut highest = lock(&self.highest_foreign_revision);
        let is_new = Some(revision) > *highest;
        *highest = highest.max(Some(revision));
        is_new
    }

    /// No descriptor that we have signed for this period has a higher revision counter.
    pub(super) fn last_revision(&self) -> Option<u64> {
        let seconds = *lock(&self.revisions).last.get(&self.period.interval_num())?;
        Some(self.keys.revision(Duration::from_secs(seconds)))
    }

    /// The fewest seconds whose counter is above `revision`, unless they are too many to follow.
    pub(super) fn seconds_above(&self, revision: u64) -> Option<u64> {
        let is_above = |seconds| self.keys.revision(Duration::from_secs(seconds)) > revision;
        let mut low = 0;
        let mut high = MAX_FOLLOWED_SECONDS;
        while low < high {
            let middle = low.midpoint(high);
            if is_above(middle) { high = middle } else { low = middle + 1 }
        }
        is_above(low).then_some(low)
    }

    /// Frees the last descriptor, once no upload is under way that could share it.
    pub(super) fn forget_text(&self) {
        *lock(&self.latest) = None;
    }

    /// Makes the next descriptor a new one, of more than `seconds`.
    pub(super) fn count_from(&self, seconds: u64) {
        let mut latest = lock(&self.latest);
        *latest = None;
        let mut revisions = lock(&self.revisions);
        let last = revisions.last.entry(self.period.interval_num()).or_default();
        *last = seconds.max(*last);
    }

    /// A descriptor with these contents, later than the one of `after` seconds. In a cluster it is
    /// only for the directory at `place`, and shares its revision with those for the others.
    pub(super) fn descriptor(
        &self,
        service: &Running,
        view: &View,
        (listing, defences): (IntroPointList, Defences),
        after: Option<u64>,
        place: usize,
    ) -> Result<Arc<SignedDescriptor>, DescriptorError> {
        let mut latest = lock(&self.latest);
        let member = service.setup().member.clone();
        let reusable = latest.clone().filter(|descriptor| {
            (&descriptor.listing, &descriptor.defences) == (&listing, &defences)
                && Some(descriptor.seconds) > after
                && descriptor.made.elapsed() < MAX_REUSE
        });
        if let (Some(descriptor), None) = (&reusable, &member) {
            return Ok(descriptor.clone());
        }
        let now = service.network.now();
        let number = self.period.interval_num();
        let by_clock = view.shared_random_age(self.period, now).as_secs();
        let least = member.as_ref().map_or(by_clock, |it| it.least_seconds(number, by_clock));
        let seconds = match &reusable {
            Some(descriptor) => descriptor.seconds,
            None => lock(&self.revisions).next(number, least),
        };
        let introduction_points = match &member {
            Some(member) => {
                member.note_signed(number, seconds);
                let clients = listing.authorized_clients.as_ref().map_or(0, |all| all.len());
                pool::select(&listing.shares, place, clients, member.role() == Role::CutOff)
            }
            None => listing.points.clone(),
        };
        // An ML-KEM key never leaves its machine, so a cluster's visitors make the fresh exchange.
        let has_kem_key = listing.offer.post_quantum && member.is_none();
        let descriptor = Descriptor {
            revision: self.keys.revision(Duration::from_secs(seconds)),
            offer: listing.offer,
            kem_key: has_kem_key.then(|| service.kem_keys.current()),
            defences: defences.clone(),
            introduction_points,
        };
        let draft = Draft {
            descriptor,
            clients: listing.authorized_clients.clone(),
            single_onion: service.network.config().single_onion,
            keys: self.keys.clone(),
        };
        let text = draft.encode(now)?;
        let signed = Arc::new(SignedDescriptor {
            text,
            seconds,
            revision: draft.descriptor.revision,
            listing,
            defences,
            made: Instant::now(),
        });
        if reusable.is_none() {
            self.announce(service, view, draft);
            *latest = Some(signed.clone());
        }
        Ok(signed)
    }

    /// Shows controllers that `draft` is this period's descriptor now.
    fn announce(&self, service: &Running, view: &View, draft: Draft) {
        let current = view.publication_periods();
        let mut descriptors = lock(&service.descriptors);
        descriptors.retain(|(period, _)| *period != self.period && current.contains(period));
        descriptors.push((self.period, draft.into()));
        let id = self.keys.public().id;
        service
            .network
            .events()
            .emit(|| EventKind::DescriptorCreated(service.identity.address, id));
    }
}

impl Revisions {
    /// The file is only an aid. If it is missing or damaged, the clock decides.
    pub(super) fn open(service_directory: Option<&std::path::Path>) -> Self {
        let path = service_directory.and_then(point_file::directory).map(|found| found.join(FILE));
        let text = path.as_ref().and_then(|path| file::read(path, MAX_FILE_BYTES).ok());
        let text = text.and_then(|bytes| String::from_utf8(bytes).ok());
        Self { last: text.as_deref().and_then(parse).unwrap_or_default(), path }
    }

    fn next(&mut self, period: u64, by_clock: u64) -> u64 {
        let seconds = self.last.get(&period).map_or(0, |last| last + 1).max(by_clock);
        self.last.retain(|other, _| other.abs_diff(period) < PERIODS_KEPT as u64);
        self.last.insert(period, seconds);
        if let Some(path) = &self.path {
            let lines = self.last.iter().map(|(period, seconds)| format!("{period} {seconds}\n"));
            let text = format!("{FIRST_LINE}\n{}", lines.collect::<String>());
            // Not synced, since an upload must not wait for the disk.
            let _only_an_aid = file::replace_hastily(path, text.as_bytes());
        }
        seconds
    }
}

fn parse(text: &str) -> Option<BTreeMap<u64, u64>> {
    let entry = |line: &str| {
        let (period, seconds) = line.split_once(' ')?;
        // No period lasts that long, and revisions stop rising not far beyond it.
        let seconds = seconds.parse().ok().filter(|&seconds: &u64| seconds < 1 << 21)?;
        Some((period.parse().ok()?, seconds))
    };
    let mut lines = text.strip_suffix('\n')?.lines();
    (lines.next()? == FIRST_LINE).then(|| lines.map(entry).collect())?
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn revisions_rise_within_a_second_across_a_restart_and_when_the_clock_goes_back() {
        let home = tempfile::tempdir().unwrap();
        let mut revisions = Revisions::open(Some(home.path()));
        assert_eq!([100, 100, 500].map(|clock| revisions.next(7, clock)), [100, 101, 500]);
        assert_eq!(revisions.next(8, 20), 20);
        let mut restarted = Revisions::open(Some(home.path()));
        assert_eq!([restarted.next(7, 40), restarted.next(8, 20)], [501, 21]);
    }

    #[test]
    fn another_daemons_counter_is_followed_once_and_not_to_the_end_of_the_range() {
        let identity = crate::keys::Identity::from_secret(&[64; 64]).unwrap();
        let number = TimePeriod::from_parts(1440, 7, 0);
        let period = PeriodState {
            period: number,
            keys: identity.period_keys(number).unwrap().into(),
            announced: false.into(),
            needs_upload: Notify::new(),
            latest: Mutex::default(),
            highest_foreign_revision: Mutex::default(),
            revisions: Arc::new(Revisions::open(None).into()),
        };
        assert_eq!(
            [5, 5, 4, 6].map(|it| period.is_new_foreign_revision(it)),
            [true, false, false, true]
        );
        let at = |seconds| period.keys.revision(Duration::from_secs(seconds));
        let followed =
            [at(90_000), at(MAX_FOLLOWED_SECONDS), u64::MAX].map(|it| period.seconds_above(it));
        assert_eq!(followed, [Some(90_001), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_file_can_stop_revisions_from_rising(rest in "([0-9]{1,21}[ \n]|é){0,6}") {
            let last = parse(&format!("{FIRST_LINE}\n{rest}")).unwrap_or_default();
            prop_assert!(last.values().all(|&seconds| seconds < 1 << 21));
        }
    }
}
