//! Keeps a current descriptor at every responsible directory, for both time periods
//! (rend-spec-v3, section 2.2).
//!
//! Each pair of period and directory has a task of its own, so that a slow or hostile directory
//! delays no other.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tearless_dir::Purpose;
use tearless_net::{Backoff, Error, http};
use tearless_proto::Target;
use tearless_proto::onion::{Blinded, BlindedSecret, Defences, Descriptor, DescriptorError};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tor_hscrypto::time::TimePeriod;

use crate::Running;
use crate::introduction::Listing;

/// Descriptors last three hours, and are renewed after a random number of these minutes.
const RENEWAL_MINUTES: std::ops::RangeInclusive<u64> = 60..=120;
/// Revision counters count seconds, so a directory would refuse a quicker second upload.
const TICK: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Network(#[from] Error),
    #[error(transparent)]
    Descriptor(#[from] DescriptorError),
}

struct Period {
    period: TimePeriod,
    keys: BlindedSecret,
    announced: AtomicBool,
}

pub(crate) async fn keep_published(
    service: &Arc<Running>,
    listing: watch::Receiver<Option<Listing>>,
) {
    let mut periods: Vec<Arc<Period>> = Vec::new();
    let mut tasks = JoinSet::new();
    let mut uploaders = HashMap::new();
    let mut view = service.network.view().await;
    loop {
        let now = view.time_period();
        let nearby = [Some(now), now.prev(), now.next()].into_iter().flatten();
        let blinded = nearby.filter_map(|period| Blinded::new(service.identity.address, period));
        service.admission.accept_periods(blinded.collect());

        let known_or_new = |period| {
            periods.iter().find(|known| known.period == period).cloned().or_else(|| {
                let keys = BlindedSecret::new(
                    &service.identity.keypair,
                    period,
                    &mut tearless_net::key_rng(),
                )?;
                Some(Arc::new(Period { period, keys, announced: false.into() }))
            })
        };
        periods = view.publication_periods().into_iter().filter_map(known_or_new).collect();

        let mut responsible = HashSet::new();
        for period in &periods {
            let id = period.keys.public().id;
            for directory in view.directories_to_fill(id, period.period) {
                let key = (id, *directory.identity());
                responsible.insert(key);
                uploaders.entry(key).or_insert_with(|| {
                    tasks.spawn(keep_filled(
                        service.clone(),
                        period.clone(),
                        directory,
                        listing.clone(),
                    ))
                });
            }
        }
        uploaders
            .extract_if(|key, _| !responsible.contains(key))
            .for_each(|(_, task)| task.abort());
        while tasks.try_join_next().is_some() {}
        view = service.network.view_after(&view).await;
    }
}

async fn keep_filled(
    service: Arc<Running>,
    period: Arc<Period>,
    directory: Target,
    mut listing: watch::Receiver<Option<Listing>>,
) {
    let mut defences = service.defences.subscribe();
    while listing.wait_for(Option::is_some).await.is_ok() {
        let mut backoff = Backoff::new(2 * TICK, Duration::from_secs(5 * 60));
        while let Err(failure) =
            upload(&service, &period, &directory, &mut listing, &mut defences).await
        {
            tracing::debug!("{service} failed to upload a descriptor: {failure}.");
            backoff.wait().await;
        }
        if !period.announced.swap(true, Ordering::Relaxed) {
            let number = period.period.interval_num();
            tracing::info!("{service} has published its descriptor for time period {number}.");
        }
        sleep(TICK).await;
        let renewal = Duration::from_secs(60 * rand::random_range(RENEWAL_MINUTES));
        tokio::select! {
            _ = listing.changed() => {}
            _ = defences.changed() => {}
            () = sleep(renewal) => {}
        }
    }
}

async fn upload(
    service: &Running,
    period: &Period,
    directory: &Target,
    listing: &mut watch::Receiver<Option<Listing>>,
    defences: &mut watch::Receiver<Defences>,
) -> Result<(), Failure> {
    let network = &service.network;
    // The directory's onion key may have changed since this task began.
    let view = network.view().await;
    let directory = view.relay(directory.identity()).unwrap_or_else(|| directory.clone());
    let circuit = network.circuit(Purpose::Onion(&directory)).await?;

    let Some(Listing { offer, points }) = listing.borrow_and_update().clone() else {
        return Ok(());
    };
    let now = network.now();
    let revision = period.keys.revision(view.shared_random_age(period.period, now));
    let defences = defences.borrow_and_update().clone();
    let descriptor = Descriptor { revision, offer, defences, introduction_points: points };
    let text = descriptor.encode(&period.keys, now, &mut rand::rng())?;
    let posted = timeout(network.build_timeout(), http::post(&circuit, "/tor/hs/3/publish", &text));
    Ok(posted.await.map_err(Error::from)??)
}
