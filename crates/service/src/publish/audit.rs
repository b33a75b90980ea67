//! Fetches the service's own descriptor back, and has a lost or overwritten one published again.
//!
//! A fetch is a visitor's: the same request over the same kind of circuit, to a random one of the
//! directories that visitors ask, and to the next only if that one fails
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>). Only the signed outer layer is read, so a
//! private service needs no client key.
//!
//! A directory chooses what it answers, but not when it is asked. One that lies costs a further
//! fetch and one upload, to itself. All directories get an upload only if several have nothing, or
//! for a descriptor that the service's key signed and that is later than any seen before.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use tearless_channel::Error;
use tearless_circuits::{HedgedAttempts, HsDirRequest};
use tearless_dir::View;
use tearless_host::lock;
use tearless_proto::RelayIdentity;
use tearless_proto::onion::{BlindedSecret, DescriptorEnvelope};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::descriptor::PeriodState;
use super::uploader::HsDirState;
use crate::cluster::{Member, Role};
use crate::running::Running;

/// The pause between two audits. It is as long as a repair within ten minutes allows: each fetch
/// draws a path, and two daemons with one key overwrite each other this often.
const PAUSE: Range<Duration> = Duration::from_secs(3 * 60)..Duration::from_secs(8 * 60);
const TIMEOUT: Duration = Duration::from_secs(60);
/// The most directories that one audit asks. If none of them has the descriptor, the rest are taken
/// to have lost it too.
const MAX_ASKED: usize = 3;
/// A member that is cut off from its cluster leaves another's descriptor alone for this many seconds.
const CUT_OFF_PATIENCE: u64 = 10 * 60;

/// What a directory turned out to hold.
#[derive(Debug, PartialEq)]
enum Finding {
    /// What it accepted from us, or a later one of ours.
    Current,
    /// Nothing that leads a visitor to us.
    Lost,
    /// Another program's descriptor with this revision counter, which outranks ours.
    Overwritten(u64),
}

/// Directories, each with the revision counter that it last accepted.
type Uploads = HashSet<(RelayIdentity, Option<u64>)>;

fn last_upload(state: &HsDirState) -> (RelayIdentity, Option<u64>) {
    (*state.directory.identity(), state.accepted())
}

/// Audits the directories of `states` for ever.
pub(super) async fn keep_auditing(
    service: &Running,
    states: watch::Receiver<Vec<Arc<HsDirState>>>,
) {
    let mut earlier = Uploads::new();
    loop {
        sleep(rand::random_range(PAUSE)).await;
        let states = states.borrow().clone();
        // Without an introduction point there is nothing to publish, and most likely no network.
        let has_points = service.health.points_listed.load(Relaxed) > 0;
        let follows = service.setup().member.as_ref().is_some_and(|it| it.role() == Role::Follower);
        if has_points && !follows && service.network.config().publishes_descriptors {
            let _next_time = timeout(TIMEOUT, Box::pin(audit(service, &states, &earlier))).await;
        }
        earlier = states.iter().map(|state| last_upload(state)).collect();
    }
}

/// Fetches the descriptor from one directory or a few, and asks for any repair that is needed.
/// `earlier` is how things stood after the last audit.
async fn audit(service: &Running, states: &[Arc<HsDirState>], earlier: &Uploads) {
    let network = &service.network;
    let view = service.network.directory().view().await;
    let current = || states.iter().filter(|it| it.period.period == view.time_period());
    let Some(period) = current().next().map(|state| &state.period) else { return };
    let blinded_id = period.keys.public().id;
    let directories = view.directories_to_ask(blinded_id, &mut rand::rng());
    let mut to_ask: Vec<_> = directories
        .iter()
        .filter_map(|directory| {
            Some((directory, current().find(|it| it.directory.identity() == directory.identity())?))
        })
        .collect();
    // One that has had its renewal since would hide a fault at all the others.
    to_ask.sort_by_key(|(_, state)| !earlier.contains(&last_upload(state)));
    let mut to_ask = to_ask.into_iter().take(MAX_ASKED);
    let mut attempts = HedgedAttempts::new(network);
    let mut lost = 0;
    let mut ask = |timer| {
        let (directory, state) = to_ask.next()?;
        Some(async move {
            let hs_dir = HsDirRequest { network, address: None, blinded_id, directory };
            (state, state.accepted(), hs_dir.fetch_unreported(&timer).await)
        })
    };
    while let Some((state, accepted, answer)) = attempts.next(&mut ask).await {
        let body = match answer {
            Ok(body) => body,
            Err(Error::Status(404)) => Vec::new(),
            Err(_) => continue,
        };
        // A directory that takes nothing from us may still have the descriptor of our last run.
        let least = accepted.or_else(|| current().filter_map(|it| it.accepted()).min());
        let finding = judge(&body, &period.keys, least, period.last_revision(), network.now());
        if let Some(member) = service.setup().member.as_ref().filter(|_| finding != Finding::Lost) {
            return audit_for_cluster(service, member, &view, states, period, &body);
        }
        match finding {
            Finding::Current => return,
            Finding::Overwritten(revision) if period.is_new_foreign_revision(revision) => {
                return outrank(service, &view, states, period, revision);
            }
            // Its uploader is still trying, or has been there since we asked.
            _ if accepted.is_none() || state.accepted() != accepted => {}
            _ => {
                tracing::debug!("{service} found that a directory has lost its descriptor.");
                service.health.descriptor_repairs.fetch_add(1, Relaxed);
                state.repair(service);
                lost += 1;
            }
        }
    }
    if lost == MAX_ASKED {
        tracing::info!(
            "{service} found that directories have lost its descriptor. Publishing again."
        );
        states.iter().filter(|it| it.accepted().is_some()).for_each(|state| state.repair(service));
    }
}

/// Deals with an authentic descriptor in `body`, which another member may have published.
///
/// The holder of the lease replaces it. A member that is cut off does so only once it is old, in
/// case its author has died, so members that cannot see each other do not fight.
fn audit_for_cluster(
    service: &Running,
    member: &Member,
    view: &View,
    states: &[Arc<HsDirState>],
    period: &PeriodState,
    body: &[u8],
) {
    let now = service.network.now();
    let Some(DescriptorEnvelope { revision, .. }) = envelope(body, now) else { return };
    if period.last_revision().is_none_or(|ours| revision <= ours) {
        return;
    }
    let Some(seconds) = period.seconds_above(revision) else {
        return outrank(service, view, states, period, revision);
    };
    let by_clock = view.shared_random_age(period.period, now).as_secs();
    let ours = member.least_seconds(period.period.interval_num(), by_clock);
    if member.role() == Role::Publisher || seconds + CUT_OFF_PATIENCE <= ours {
        tracing::info!("{service} found another machine's descriptor. Publishing again.");
        publish_above(service, view, states, period, seconds);
    }
}

fn envelope(body: &[u8], now: SystemTime) -> Option<DescriptorEnvelope> {
    DescriptorEnvelope::verify(str::from_utf8(body).ok()?, now).ok()
}

/// Says what a directory holds, given the `body` of its reply. `least` is the lowest revision
/// counter that is not out of date, and `last` the highest that we have used. Every copy of a
/// delegation has the same signing key, so only a higher counter gives another one away.
fn judge(
    body: &[u8],
    keys: &BlindedSecret,
    least: Option<u64>,
    last: Option<u64>,
    now: SystemTime,
) -> Finding {
    match envelope(body, now).filter(|envelope| envelope.blinded_id == *keys.public().id.as_ref()) {
        None => Finding::Lost,
        Some(envelope) if Some(envelope.revision) < least => Finding::Lost,
        Some(envelope) if envelope.is_signed_by(keys) && Some(envelope.revision) <= last => {
            Finding::Current
        }
        Some(envelope) => Finding::Overwritten(envelope.revision),
    }
}

/// Publishes everywhere, with counters above those of the program that made `revision` for
/// `period`.
fn outrank(
    service: &Running,
    view: &View,
    states: &[Arc<HsDirState>],
    period: &PeriodState,
    revision: u64,
) {
    let Some(seconds) = period.seconds_above(revision) else {
        tracing::warn!(
            "{service} found another program's descriptor under its key, with a revision counter too \
             high to follow. Stop that program. Visitors cannot come until its descriptor expires."
        );
        let outranked = states.iter().filter(|it| it.period.period == period.period);
        outranked.for_each(|state| lock(&state.held_points).clear());
        return service.health.changed.notify_one();
    };
    tracing::warn!(
        "{service} found that another daemon has published under its key. Publishing again. If that \
         daemon still runs, stop it; if it is not yours, the key is stolen."
    );
    publish_above(service, view, states, period, seconds);
}

/// Publishes everywhere, with more than `seconds` for `period`.
fn publish_above(
    service: &Running,
    view: &View,
    states: &[Arc<HsDirState>],
    period: &PeriodState,
    seconds: u64,
) {
    service.health.descriptor_repairs.fetch_add(1, Relaxed);
    // The other daemon's clock is as far ahead of ours in both periods.
    let by_clock = |period: &PeriodState| {
        view.shared_random_age(period.period, service.network.now()).as_secs()
    };
    let lead = seconds.saturating_sub(by_clock(period));
    for state in states {
        state.period.count_from(by_clock(&state.period) + lead);
    }
    states.iter().for_each(|state| state.repair(service));
}

#[cfg(test)]
mod tests {
    use tearless_proto::onion::{ClientKey, Descriptor, Publication};
    use tor_hscrypto::time::TimePeriod;

    use super::*;
    use crate::keys::Identity;

    fn keys(secret: u8) -> BlindedSecret {
        let identity = Identity::from_secret(&[secret; 64]);
        let period = TimePeriod::from_parts(1440, 1, 0);
        identity.unwrap().period_keys(period).unwrap()
    }

    #[test]
    fn only_a_later_descriptor_under_our_identity_counts_as_another_daemons() {
        let ours = keys(64);
        let twin = keys(64);
        let stranger = keys(72);
        let now = SystemTime::now();
        let clients = [ClientKey::generate(&mut rand::rng()).public()];
        let signed = |keys: &BlindedSecret, revision| {
            let (offer, defences, introduction_points) = Default::default();
            let private = Publication { clients: Some(&clients), single_onion: false };
            let descriptor =
                Descriptor { revision, offer, kem_key: None, defences, introduction_points };
            descriptor.encode_as(private, keys, now, &mut rand::rng()).unwrap()
        };
        let inflated = signed(&twin, 50).replace("revision-counter 50", "revision-counter 5000");
        for (text, expected) in [
            (signed(&ours, 50), Finding::Current),
            (signed(&ours, 51), Finding::Current),
            (signed(&ours, 52), Finding::Overwritten(52)),
            (signed(&ours, 49), Finding::Lost),
            (signed(&twin, 49), Finding::Lost),
            (signed(&twin, 50), Finding::Overwritten(50)),
            (signed(&stranger, 5000), Finding::Lost),
            (inflated, Finding::Lost),
            (String::new(), Finding::Lost),
        ] {
            assert_eq!(judge(text.as_bytes(), &ours, Some(50), Some(51), now), expected);
        }
    }
}
