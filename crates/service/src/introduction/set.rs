//! The set of one time period's introduction points: which to open, to list, to retire and to close
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>).

mod load;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tearless_circuits::PostQuantum;
use tearless_dir::View;
use tearless_host::{lock, off_reactor};
use tearless_proto::onion::{Descriptor, IntroductionPoint, RequestId, ServiceCapabilities};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::Instant;
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::d::Sha3_256;

use super::IntroPointList;
use super::establish::{Change, Establisher, Report};
use super::rate_limit::{PointId, RateLimiter};
use crate::admission::IntroPoint;
use crate::cluster::record::{OpenPoint, PointName, short_name};
use crate::replay::point_file::{self, IntroPointParams, PointFile, Restored};
use crate::running::Running;
use crate::setup::Setup;

/// The relays that are passed in building a circuit of four hops, and then by ESTABLISH_INTRO.
const OPENING_HOPS: u32 = 1 + 2 + 3 + 4 + 4;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Its circuit is being built, and no descriptor of this run lists it yet.
    Opening,
    /// The current descriptors list it.
    Listed,
    /// Open only for clients who hold an older descriptor.
    Retired,
    /// It is in descriptors that suggest no effort, which no longer gets anyone in. A stock client
    /// fetches another only when every introduction point has refused it, so this one closes after
    /// its handover.
    Outbid { closes: Option<Instant> },
    /// Its circuit is closed, but requests that came through it may still be in the queue.
    Refusing { until: Instant },
    /// Its circuit is closed because the service has withdrawn. It keeps its file, for a restart.
    Withdrawn,
}

/// One introduction point of the set.
struct Member {
    params: IntroPointParams,
    /// How descriptors list it.
    entry: IntroductionPoint,
    point: Arc<IntroPoint>,
    stage: Stage,
    /// Since when it has had no circuit.
    down_since: Option<Instant>,
    /// Whether it is down for a reason that another relay would not mend.
    is_cut_off: bool,
    /// Whether it has been listed, in this run or an earlier one.
    is_known: bool,
    /// Whether it may be in a descriptor that suggests no effort.
    was_listed_calm: bool,
    task: AbortHandle,
    /// Its task learns from the drop of this that it has left the set.
    _membership: watch::Sender<()>,
}

impl Member {
    fn is_up(&self) -> bool {
        self.down_since.is_none()
    }

    /// Whether it is, or is to be, in the descriptor.
    fn is_current(&self) -> bool {
        matches!(self.stage, Stage::Opening | Stage::Listed)
    }

    /// Whether we have ended its task.
    fn is_shut(&self) -> bool {
        matches!(self.stage, Stage::Refusing { .. } | Stage::Withdrawn)
    }

    fn retire(&mut self) {
        if self.is_current() {
            self.stage = Stage::Retired;
        }
    }
}

pub(super) struct IntroPointSet<'a> {
    service: &'a Arc<Running>,
    pub(super) period: TimePeriod,
    pub(super) view: Arc<View>,
    pub(super) setup: Arc<Setup>,
    /// Where introduction points are kept across restarts, if they are.
    directory: Option<PathBuf>,
    /// Oldest first.
    all: Vec<Member>,
    pub(super) tasks: JoinSet<()>,
    reports: mpsc::Sender<Report>,
    /// The sets of all periods share it.
    rate_limiter: Arc<Mutex<RateLimiter>>,
    link_limit: watch::Sender<Option<u32>>,
    /// When introduction points may next be replaced for being outbid.
    next_replacement: Instant,
    /// The effort that was suggested at the last review.
    suggested: u32,
}

/// Gives the introduction points of the last run to the `sets` that they belong to, and deletes the
/// files of the others.
pub(super) fn restore<'s, 'a: 's>(
    service: &Running,
    sets: impl Iterator<Item = &'s mut IntroPointSet<'a>>,
) {
    let mut sets = sets.peekable();
    let Some(directory) = sets.peek().and_then(|set| set.directory.clone()) else { return };
    let now = service.network.now();
    let may_be_known = |Restored { params, .. }: &Restored| {
        now < params.expires + Descriptor::LIFETIME && params.created <= now + Descriptor::LIFETIME
    };
    let stored = off_reactor(|| point_file::restore(&directory));
    let (mut points, outdated): (Vec<_>, Vec<_>) = stored.into_iter().partition(may_be_known);
    sets.for_each(|set| set.adopt(&mut points));
    for unwanted in points.into_iter().chain(outdated) {
        let _tried_again_at_the_next_start = unwanted.file.delete();
    }
}

impl<'a> IntroPointSet<'a> {
    pub(super) fn new(
        service: &'a Arc<Running>,
        view: Arc<View>,
        period: TimePeriod,
        reports: mpsc::Sender<Report>,
        rate_limiter: Arc<Mutex<RateLimiter>>,
    ) -> Self {
        let setup = service.setup();
        let directory = setup.config.home_of_introduction_points().and_then(point_file::directory);
        Self {
            service,
            period,
            view,
            setup,
            directory,
            all: Vec::new(),
            tasks: JoinSet::new(),
            reports,
            rate_limiter,
            link_limit: watch::Sender::new(None),
            next_replacement: Instant::now(),
            suggested: 0,
        }
    }

    /// Opens those of the last run's `points` that are its own, and takes them out of the list. One
    /// of them gives its place in the descriptor to a new point: a tor client that asked while we
    /// were down shuns all the old ones for minutes.
    fn adopt(&mut self, points: &mut Vec<Restored>) {
        // A file may name no period. The current period's set asks first, and so takes those.
        let purposes = [self.purpose(), self.purpose_in(None)];
        let own: Vec<_> =
            points.extract_if(.., |it| purposes.contains(&it.params.purpose)).collect();
        let now = self.service.network.now();
        let retired = own.len().saturating_sub(self.wanted().saturating_sub(1));
        for (index, Restored { params, served, file }) in own.into_iter().enumerate() {
            let is_retired = index < retired || params.expires <= now;
            let stage = if is_retired { Stage::Retired } else { Stage::Opening };
            self.launch(params, stage, Some((file, served)));
        }
    }

    fn offer(&self) -> ServiceCapabilities {
        ServiceCapabilities {
            sendme_increment: Some(self.view.flow().sendme_increment()),
            cgo: true,
            post_quantum: self.service.network.config().post_quantum != PostQuantum::Off,
        }
    }

    /// A digest of what an introduction point is for. Anyone who has learnt of one can use it, so a
    /// change of authorised clients needs new points. So does a change of the limit, which a point
    /// is told only once.
    fn purpose(&self) -> [u8; 32] {
        self.purpose_in(Some(self.period))
    }

    fn purpose_in(&self, period: Option<TimePeriod>) -> [u8; 32] {
        let Setup { config, authorized_clients, .. } = &*self.setup;
        let limit = config.introduction_limit.map(|limit| [limit.per_second, limit.burst]);
        let limit = limit.unwrap_or([u64::MAX; 2]).map(u64::to_be_bytes);
        let mut bytes = self.service.identity.address.as_ref().to_vec();
        bytes.extend(limit.as_flattened());
        bytes.push(self.service.network.config().single_onion.into());
        bytes.push(authorized_clients.is_some().into());
        for client in authorized_clients.as_deref().unwrap_or_default() {
            bytes.extend(client.as_bytes());
        }
        if let Some(period) = period {
            bytes.extend(period.interval_num().to_be_bytes());
        }
        <Sha3_256 as digest::Digest>::digest(bytes).into()
    }

    fn count(&self, stage: Stage) -> usize {
        self.all.iter().filter(|member| member.stage == stage).count()
    }

    pub(super) fn note_change(&mut self, Report { auth_key, change, heard }: Report) {
        drop(heard);
        if matches!(change, Change::Overflowed) {
            let points = self.possible_points();
            let point = PointId { period: self.period.interval_num(), auth_key };
            lock(&self.rate_limiter).note_overflow(point, points, tearless_host::now());
        }
        let is_its = |member: &&mut Member| member.entry.auth_key == auth_key && !member.is_shut();
        let Some(member) = self.all.iter_mut().find(is_its) else { return };
        match change {
            Change::Up => member.down_since = None,
            Change::Down | Change::CutOff | Change::Overflowed => {
                // Each further failure must not put off the search for another introduction point.
                if member.is_up() || member.is_cut_off {
                    member.down_since = Some(Instant::now());
                }
                member.is_cut_off = !matches!(change, Change::Down);
            }
            Change::WornOut => member.retire(),
        }
        if member.is_up() && member.stage == Stage::Opening {
            member.stage = Stage::Listed;
            if !std::mem::replace(&mut member.is_known, true)
                && !self.service.network.avoids_disk_writes()
                && let Some(directory) = &self.directory
            {
                match PointFile::create(directory, &member.params) {
                    Ok(file) => member.point.replay_cache.attach(file, Vec::new()),
                    Err(error) => tracing::warn!(
                        "Cannot write to {directory:?}: {error}. After a restart, visitors will \
                         need a new descriptor."
                    ),
                }
            }
        }
    }

    /// Drops the introduction point whose task has ended. Returns whether it was still a member.
    pub(super) fn remove(&mut self, task: Id) -> bool {
        let before = self.all.len();
        self.close(|it| it.task.id() == task && !it.is_shut());
        self.all.len() < before
    }

    /// Closes every introduction point for good, because its period is over.
    pub(super) fn close_all(&mut self) {
        self.close(|_| true);
    }

    /// Closes the circuit of every introduction point. The requests that came through them are still
    /// served.
    pub(super) fn withdraw(&mut self) {
        for member in self.all.iter_mut().filter(|member| !member.is_shut()) {
            member.task.abort();
            member.down_since = Some(Instant::now());
            member.stage = Stage::Withdrawn;
        }
    }

    /// Forgets the introduction points that were withdrawn. Visitors whom they refused shun them.
    pub(super) fn end_withdrawal(&mut self) {
        self.close(|member| member.stage == Stage::Withdrawn);
    }

    fn close(&mut self, mut unwanted: impl FnMut(&Member) -> bool) {
        for member in self.all.extract_if(.., |member| unwanted(member)) {
            member.task.abort();
            member.point.replay_cache.destroy();
        }
    }

    /// Retires the introduction points that are outdated or too many, and closes those that nobody
    /// should use. Returns when there will be more to do.
    pub(super) fn review(&mut self) -> Option<Instant> {
        self.pass_on_rate_limit();
        let next_step = self.replace_outbid();
        let offer = self.offer();
        let purpose = self.purpose();
        let wanted = self.wanted();
        let service = self.service;
        self.close(|member| {
            member.params.purpose != purpose || service.network.excludes(&member.params.relay)
        });
        for member in &mut self.all {
            if member.params.offer != offer || self.view.has_dropped(member.params.relay.identity())
            {
                member.retire();
            }
        }
        while self.count(Stage::Listed) > wanted {
            let listed = self.all.iter_mut().filter(|member| member.stage == Stage::Listed);
            if let Some(least_useful) = listed.min_by_key(|member| member.is_up()) {
                least_useful.stage = Stage::Retired;
            }
        }
        if self.listed_and_up() == wanted {
            let late = self.all.iter_mut().filter(|member| member.stage == Stage::Opening);
            late.for_each(|member| member.stage = Stage::Retired);
        }
        // The circuits of those that came too late are finished all the same, as tor's are.
        self.all.retain(|member| member.stage != Stage::Retired || member.is_known);
        let mut surplus = self.count(Stage::Retired).saturating_sub(wanted);
        self.close(|member| {
            let goes = member.stage == Stage::Retired && surplus > 0;
            surplus -= usize::from(goes);
            goes
        });
        self.all.shrink_to_fit();
        next_step
    }

    fn listed_and_up(&self) -> usize {
        self.all.iter().filter(|member| member.stage == Stage::Listed && member.is_up()).count()
    }

    /// How many introduction points a visitor with the latest descriptor can come through.
    pub(super) fn usable_count(&self) -> usize {
        self.listed_and_up().max(self.outbid_but_up())
    }

    /// The authentication keys of the introduction points whose circuits are up.
    pub(super) fn points_up(&self) -> impl Iterator<Item = [u8; 32]> {
        self.all.iter().filter(|member| member.is_up()).map(|member| member.entry.auth_key)
    }

    /// What another machine of a cluster needs to close the points that visitors may know of.
    pub(super) fn open_points(&self) -> impl Iterator<Item = OpenPoint> {
        self.all.iter().filter(|member| member.is_known && !member.is_shut()).map(|member| {
            let relay = member.params.relay.identity().rsa;
            let name = PointName { relay, key: short_name(&member.entry.auth_key) };
            OpenPoint { name, auth_seed: member.params.auth_seed.0.clone() }
        })
    }

    /// Opens new introduction points for those that are missing or overdue. Returns when the next
    /// will be overdue.
    pub(super) fn launch_missing(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let wanted = self.wanted();
        let is_current = |member: &&Member| member.is_current();
        let timeout_estimate = self.service.network.timeouts().overdue_after(OPENING_HOPS);
        let overdue_at = |member: &Member| {
            Some(member.down_since.filter(|_| !member.is_cut_off)? + timeout_estimate?)
        };
        let is_expected = |member: &&Member| overdue_at(member).is_none_or(|at| now < at);
        let expected = self.all.iter().filter(is_current).filter(is_expected).count();
        // As in tor, only a set with no working point launches more than it needs, and takes the
        // first to finish. A spare would also push out a known point that is about to be back.
        let awaits_known =
            self.all.iter().filter(is_current).filter(is_expected).any(|it| it.is_known);
        let most_spares = self.service.network.config().tuning.spare_introductions;
        let missing = wanted.saturating_sub(expected);
        let spares = if missing > 0 && !awaits_known { most_spares } else { 0 };
        let room = (2 * (wanted + most_spares)).saturating_sub(self.count(Stage::Opening));
        for _ in 0..(missing + spares).min(room) {
            let taken =
                self.all.iter().filter(is_current).map(|member| *member.params.relay.identity());
            let rules = self.service.network.relay_rules();
            let relay = rules.pick_introduction_point(&self.view, taken, &mut rand::rng());
            let new = |relay| {
                IntroPointParams::new(self.service, &self.view, relay, self.offer(), self.purpose())
            };
            let Some(params) = relay.and_then(new) else { break };
            self.launch(params, Stage::Opening, None);
        }
        self.all
            .iter()
            .filter(is_current)
            .filter_map(|it| overdue_at(it).filter(|&at| now < at))
            .min()
    }

    fn launch(
        &mut self,
        mut params: IntroPointParams,
        stage: Stage,
        past: Option<(PointFile, Vec<RequestId>)>,
    ) {
        // A stored point that names no period may be in any period's descriptor.
        let names_period = std::mem::replace(&mut params.purpose, self.purpose()) == params.purpose;
        let (point, entry) = params.open(names_period.then_some(self.period));
        let is_known = past.is_some();
        if let Some((file, served)) = past {
            point.replay_cache.attach(file, served);
        }
        let point = Arc::new(point);
        let membership = watch::Sender::new(());
        let establisher = Establisher {
            service: self.service.clone(),
            params: params.clone(),
            point: point.clone(),
            reports: self.reports.clone(),
            membership: membership.subscribe(),
            is_known,
            period: self.period,
            rate_limiter: self.rate_limiter.clone(),
            link_limit: self.link_limit.subscribe(),
            closes: None,
        };
        let down_since = Some(Instant::now());
        let task = self.tasks.spawn(Box::new(establisher).run());
        self.all.push(Member {
            params,
            entry,
            point,
            stage,
            down_since,
            is_cut_off: false,
            is_known,
            was_listed_calm: is_known,
            task,
            _membership: membership,
        });
    }

    pub(super) fn listing(&self) -> Option<IntroPointList> {
        let listed = self.all.iter().filter(|member| member.stage == Stage::Listed);
        let points: Vec<_> = listed.map(|member| member.entry.clone()).collect();
        let authorized_clients = self.setup.authorized_clients.clone();
        (!points.is_empty()).then(|| IntroPointList {
            offer: self.offer(),
            points,
            shares: Vec::new(),
            authorized_clients,
        })
    }
}

impl Drop for IntroPointSet<'_> {
    fn drop(&mut self) {
        for member in &self.all {
            member.point.replay_cache.close();
        }
    }
}
