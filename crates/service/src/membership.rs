//! The task of a cluster's member (`docs/spec/cluster.md`): it exchanges records with the store,
//! and acts on them.
//!
//! `report` says how this machine is doing. Whoever publishes gives its uploaders the points of all
//! members, and the others give theirs nothing. It also closes the points that the dead have
//! `abandoned`.

mod abandoned;
mod report;

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use tearless_dir::View;
use tearless_host::lock;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tor_hscrypto::time::TimePeriod;

use crate::cluster::record::{PeriodReport, Record, short_name};
use crate::cluster::roster::{Abandoned, BEAT, Interruption, Roster};
use crate::cluster::seal::RecordKey;
use crate::cluster::status::{ClusterStatus, MemberHealth, MemberStatus};
use crate::cluster::store::{MAX_MEMBERS, StoreFailure};
use crate::cluster::{Member, Role, pool};
use crate::introduction::{IntroPointList, Listings};
use crate::passes::Passes;
use crate::running::Running;

/// The least time between two records, however much happens.
const REST: Duration = Duration::from_millis(250);
/// After this long without the store, a member publishes by itself.
const CUT_OFF_AFTER: Duration = Duration::from_secs(15);
/// After this long, it no longer goes by the load that the others last reported.
const LOAD_MEMORY: Duration = Duration::from_secs(120);
/// How long into a time period the key of the one before still opens records. No live consensus is
/// older, and the thief of a delegation that has just ended has that key too.
const OLD_KEY_OVERLAP: Duration = Duration::from_secs(3 * 3600);

struct Membership<'a> {
    service: &'a Running,
    member: &'a Member,
    /// This machine's own points.
    own: &'a Listings,
    /// What the uploaders publish.
    pooled: &'a Listings,
    failed_ports: &'a AtomicU32,
    /// The points that this machine should close.
    abandoned: watch::Sender<Vec<Abandoned>>,
    roster: Roster,
    /// The time periods that it publishes for and has keys to, the current one first.
    periods: Vec<(TimePeriod, RecordKey)>,
    failure: Option<StoreFailure>,
    /// Set once it has met a private member while it was not private itself. It stays set when that
    /// member stops, or a restart of the others would open the site to everyone.
    is_barred: bool,
}

/// Takes part in the cluster, and keeps `pooled` up to date. Never returns.
pub(crate) async fn keep_up(service: &Running, member: &Member, own: &Listings, pooled: &Listings) {
    let failed_ports = &AtomicU32::new(0);
    let (abandoned, to_close) = watch::channel(Vec::new());
    let take_part = async {
        service.network.directory().view().await;
        let roster = Roster::new(rand::random(), Instant::now());
        let periods = Vec::new();
        Membership {
            service,
            member,
            own,
            pooled,
            failed_ports,
            abandoned,
            roster,
            periods,
            failure: None,
            is_barred: false,
        }
        .keep_exchanging()
        .await;
    };
    tokio::join!(
        take_part,
        report::keep_probing(service, failed_ports),
        abandoned::keep_closing(service, to_close)
    );
}

impl Membership<'_> {
    async fn keep_exchanging(mut self) {
        let Self { service, member, .. } = self;
        let mut withdrawals = service.withdrawal.changes();
        let mut hold = None;
        loop {
            // A drain waits for the others to be told, but not for a store or a directory that is
            // away.
            let view = match timeout(BEAT, service.network.directory().view()).await {
                Ok(view) => view,
                Err(_) => {
                    hold = None;
                    continue;
                }
            };
            let is_draining = service.withdrawal.is_draining();
            if !is_draining {
                hold = Some(service.withdrawal.hold());
            }
            self.follow_periods(&view);
            self.roster.next_beat();
            let record = self.record(&view);
            let current = self.periods.first().filter(|(it, _)| *it == view.time_period());
            let sealed = current.map(|(_, key)| key.seal(&record.encode()));
            let id = record.presence.id;
            let asked = Instant::now();
            let mut exchange = pin!(async move {
                let ended = || StoreFailure("this machine's delegation has ended".into());
                member.ledger.exchange(id, sealed.ok_or_else(ended)?).await
            });
            let answer = loop {
                let answer = timeout(BEAT, &mut exchange).await;
                if is_draining || answer.is_err() {
                    drop(hold.take());
                }
                match answer {
                    Ok(answer) => break answer,
                    Err(_) => self.act(&view),
                }
            };
            let has_news = match answer {
                Ok((records, has_restarted)) => self.read(&view, &records, has_restarted).await,
                Err(failure) => {
                    self.failure = Some(failure);
                    false
                }
            };
            self.act(&view);
            let closes = member.role() == Role::Publisher && self.failure.is_none();
            let abandoned = closes.then(|| self.roster.abandoned_points(&record, asked));
            self.abandoned.send_replace(abandoned.unwrap_or_default());
            sleep(REST).await;
            if !has_news {
                let _time_is_up = timeout(BEAT - REST, withdrawals.changed()).await;
            }
        }
    }

    fn follow_periods(&mut self, view: &View) {
        let identity = &self.service.identity;
        let with_key = |period| Some((period, RecordKey::new(&*identity.period_secret(period)?)));
        self.periods = view.publication_periods().into_iter().filter_map(with_key).collect();
        self.periods.sort_by_key(|(period, _)| *period != view.time_period());
    }

    fn record(&self, view: &View) -> Record {
        let (epoch, voided) = self.member.ledger.epochs();
        Record { presence: self.roster.presence(), report: self.report(view), epoch, voided }
    }

    /// Takes in the store's `sealed` records. Returns whether the others should hear from us soon.
    async fn read(&mut self, view: &View, sealed: &[Vec<u8>], has_restarted: bool) -> bool {
        let counts = |period: &TimePeriod| {
            period.range().is_ok_and(|times| view.valid_after() < times.end + OLD_KEY_OVERLAP)
        };
        let keys: Vec<_> = self.periods.iter().filter(|(period, _)| counts(period)).collect();
        let open =
            |sealed: &Vec<u8>| Record::decode(&keys.iter().find_map(|(_, key)| key.open(sealed))?);
        let records = sealed.iter().take(MAX_MEMBERS).filter_map(open);
        let was_unreachable = self.failure.take().is_some();
        let interruption = Interruption { was_unreachable, has_restarted };
        let news = self.roster.read(records, interruption, Instant::now());

        self.keep_private();
        let own = self.record(view);
        let holder = self.roster.lease_holder(&own).map(|holder| holder.presence.id);
        let holds_lease = holder == Some(own.presence.id);
        let setup = self.service.setup();
        let keys = setup.passes().map(Passes::store);
        let ledger = &self.member.ledger;
        let now = self.service.network.now();
        if let Some(passes) = setup.passes() {
            passes.count_issued_elsewhere(news.passes_issued);
        }
        ledger.agree(self.roster.alive(), holds_lease, keys.as_ref(), now);
        if let Some(keys) = &keys {
            ledger.rotate(keys, holds_lease, now).await;
        }
        news.has_newcomer || !ledger.epochs().0.has_keys_of(&own.epoch)
    }

    /// Keeps a machine that lacks the authorised clients from publishing a private site to all.
    fn keep_private(&mut self) {
        if self.service.setup().authorized_clients.is_some() {
            self.is_barred = false;
        } else if !self.is_barred && self.roster.alive().any(|other| other.report.is_private) {
            self.is_barred = true;
            tracing::warn!(
                "{} has no authorised clients, but another machine of its cluster has. This one \
                 serves nobody until it has them too. To make the site public, remove them \
                 everywhere, and then restart each machine.",
                self.service
            );
        }
    }

    /// Does all that follows from the latest records.
    fn act(&self, view: &View) {
        let Self { service, member, roster, .. } = self;
        let own = self.record(view);
        let holder = roster.lease_holder(&own);
        let silence = roster.last_read().elapsed();
        let role = match holder {
            _ if silence >= CUT_OFF_AFTER => Role::CutOff,
            Some(holder) if holder.presence.id == own.presence.id => Role::Publisher,
            _ => Role::Follower,
        };
        let earlier_role = std::mem::replace(&mut *lock(&member.role), role);
        if role == Role::Publisher && earlier_role != role {
            tracing::info!("{service} now publishes for its cluster.");
        }

        let others = || roster.alive().map(|other| &other.report);
        let loaded = others().filter(|it| it.health != MemberHealth::Draining);
        let effort = loaded.map(|other| other.effort).max().filter(|_| silence < LOAD_MEMORY);
        member.ledger.set_others_effort(effort.unwrap_or(0));
        service.setup().admission.review_soon();
        // If all machines had lost a backend and withdrew, the ports that work would go too.
        let failed_ports = own.report.failed_ports;
        let has_better = others().any(|it| it.point_count() > 0 && it.failed_ports < failed_ports);
        // Without the store, the others may have lost the same backend unknown to us.
        let ports: HashSet<_> =
            service.setup().config.ports.iter().map(|(port, _)| *port).collect();
        let is_sure = role != Role::CutOff && self.failure.is_none();
        let gives_way = has_better && (is_sure || failed_ports as usize >= ports.len());
        service.withdrawal.set_unfit(gives_way || self.is_barred);

        let mut members = roster.members(&own);
        if role == Role::CutOff {
            // Only our own points are known to work, so one of them is in every selection.
            members.sort_by_key(|it| it.presence.id != own.presence.id);
        }
        for (index, ((period, _), ours)) in self.periods.iter().zip(&own.report.periods).enumerate()
        {
            let theirs = others().filter_map(|other| other.period(ours.number));
            let later = theirs.filter(|theirs| member.follow(theirs, ours.by_clock)).count();
            let pool = self.pool(&members, &own, ours);
            if role == Role::Follower
                && let Some(publisher) = holder.filter(|holder| holder.report.is_publishing)
                && let Some(published) = publisher.report.period(ours.number)
            {
                self.note_published(index, pool.as_ref(), published);
            }
            let listing = pool.filter(|_| role != Role::Follower && !self.is_barred);
            // Another machine has published meanwhile, perhaps with points that are gone.
            let is_overwritten = role == Role::Publisher && later > 0 && listing.is_some();
            self.pooled.of(*period).send_if_modified(|listed| {
                let has_changed = *listed != listing;
                *listed = listing;
                has_changed || is_overwritten
            });
        }
        self.show(&own, holder, role);
    }

    /// The points of all `members` that can share a descriptor with `ours`. A point that was opened
    /// for other authorised clients must not be shown to ours.
    fn pool(
        &self,
        members: &[&Record],
        own: &Record,
        ours: &PeriodReport,
    ) -> Option<IntroPointList> {
        let alike = members.iter().filter(|member| member.report.terms == own.report.terms);
        let offering = alike
            .filter_map(|member| member.report.period(ours.number))
            .filter(|period| !period.points.is_empty());
        let offer =
            if ours.points.is_empty() { offering.clone().next()?.offer } else { ours.offer };
        let points: Vec<_> =
            offering.filter(|it| it.offer == offer).map(|it| &it.points[..]).collect();
        let shares = pool::shares(&points);
        let setup = self.service.setup();
        // A reload may have come since our record was made.
        (self.terms(&setup) == own.report.terms).then(|| IntroPointList {
            offer,
            points: shares.concat(),
            shares,
            authorized_clients: setup.authorized_clients.clone(),
        })
    }

    /// Notes what the directories of the period at `index` hold, on the publisher's word.
    fn note_published(&self, index: usize, pool: Option<&IntroPointList>, by: &PeriodReport) {
        let health = &self.service.health;
        let counts: HashMap<_, _> = by.held.iter().copied().collect();
        let mut points = health.points_up();
        points.extend(pool.iter().flat_map(|pool| &pool.points).map(|point| point.auth_key));
        points.sort_unstable();
        points.dedup();
        let directories = lock(&health.held_points).get(index).cloned().unwrap_or_default();
        for (place, directory) in directories.iter().enumerate() {
            let is_held = |point: &&[u8; 32]| {
                counts.get(&short_name(point)).is_some_and(|&it| place < usize::from(it))
            };
            let held: Vec<_> = points.iter().filter(is_held).copied().collect();
            let mut known = lock(directory);
            if *known != held {
                *known = held;
                health.changed.notify_one();
            }
        }
    }

    /// Brings the status up to date.
    fn show(&self, own: &Record, holder: Option<&Record>, role: Role) {
        let is_late = role == Role::CutOff;
        let store_error = self.failure.as_ref().map(StoreFailure::to_string);
        let store_error = store_error.or_else(|| is_late.then(|| "it does not answer".into()));
        let describe = |Record { presence, report, .. }: &Record| {
            let is_self = presence.id == own.presence.id;
            let is_left_out = holder.is_some_and(|holder| holder.report.terms != report.terms);
            MemberStatus {
                id: format!("{:016x}", u64::from_be_bytes(presence.id)),
                is_self,
                is_publisher: match is_self {
                    true => role != Role::Follower,
                    false => holder.is_some_and(|holder| holder.presence.id == presence.id),
                },
                health: match report.health {
                    _ if !is_self && store_error.is_some() => MemberHealth::Unknown,
                    MemberHealth::Serving | MemberHealth::NoPoints if is_left_out && !is_late => {
                        MemberHealth::Mismatched
                    }
                    health => health,
                },
                introduction_points: report.point_count(),
                open_circuits: report.open_circuits as usize,
                queued: report.queued as usize,
                launched: report.launched,
                suggested_effort: report.effort,
                limit: report.limit,
            }
        };
        let members = self.roster.members(own).into_iter().map(describe).collect();
        let status = ClusterStatus {
            store_error,
            members,
            store_losses: self.member.ledger.losses(),
            revoked_elsewhere: self.revoked_elsewhere(),
        };
        let earlier = std::mem::replace(&mut *lock(&self.member.status), status.clone());
        if earlier.store_losses < status.store_losses {
            tracing::warn!(
                "{} found that its cluster's store has lost data, as in a restart. The cluster takes \
                 a new seed and pass key, and visitors have to earn new passes.",
                self.service
            );
        }
        if earlier != status {
            self.service.health.changed.notify_one();
        }
    }
}
