//! Runs the tasks of a service, and starts again those whose part a new configuration has replaced.

use std::pin::Pin;
use std::sync::Arc;

use futures::future::join;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::running::Running;
use crate::setup::Setup;
use crate::{admission, introduction, membership, publish, rendezvous, term};

/// Hosts `service` until this is dropped.
pub(crate) async fn run(service: &Arc<Running>) {
    let _hosted = Hosted::begin(service);
    let listings = introduction::Listings::default();
    let pooled = introduction::Listings::default();
    let member = service.setup().member.clone();
    let take_part = async {
        if let Some(member) = &member {
            Box::pin(membership::keep_up(service, member, &listings, &pooled)).await;
        }
    };
    let published = if member.is_some() { &pooled } else { &listings };
    // Unlike a join, this polls only the part that was woken, and each visit wakes admission.
    let parts = FuturesUnordered::from_iter([
        take_part.boxed(),
        keep_admitting(service).boxed(),
        keep_resolving(service).boxed(),
        term::keep_watching(service).boxed(),
        service.kem_keys.keep_erasing().boxed(),
        introduction::keep_open(service, &listings).boxed(),
        publish::keep_published(service, published).boxed(),
    ]);
    parts.collect::<()>().await;
}

/// Marks a service as hosted until it is dropped.
struct Hosted<'a>(&'a Running);

impl<'a> Hosted<'a> {
    fn begin(service: &'a Running) -> Self {
        service.is_hosted.send_replace(true);
        Self(service)
    }
}

impl Drop for Hosted<'_> {
    fn drop(&mut self) {
        self.0.is_hosted.send_replace(false);
        self.0.health.go_down();
        self.0.accept_queue.clear();
        self.0.kem_keys.erase_all();
    }
}

async fn keep_admitting(service: &Arc<Running>) {
    loop {
        let setup = service.setup();
        let is_replaced = |new: &Arc<Setup>| !Arc::ptr_eq(&new.admission, &setup.admission);
        run_until(service, is_replaced, Box::pin(admit(service, &setup))).await;
    }
}

async fn keep_resolving(service: &Running) {
    loop {
        let ports = service.setup().ports.clone();
        let is_replaced = |new: &Arc<Setup>| !Arc::ptr_eq(&new.ports, &ports);
        run_until(service, is_replaced, Box::pin(ports.keep_resolved())).await;
    }
}

/// Runs `task` until the service gets a setup for which `is_replaced` holds. It is boxed because
/// this function's future has room for its arguments twice.
async fn run_until(
    service: &Running,
    is_replaced: impl FnMut(&Arc<Setup>) -> bool,
    task: Pin<Box<impl Future>>,
) {
    let mut setups = service.setup.subscribe();
    tokio::select! {
        _ = task => {}
        _ = setups.wait_for(is_replaced) => {}
    }
}

/// Launches a rendezvous for each admitted request, and keeps the published defences current.
async fn admit(service: &Arc<Running>, setup: &Setup) {
    service.defences.send_if_modified(|defences| {
        let before = defences.clone();
        if setup.config.proof_of_work.is_none() {
            defences.pow = None;
        }
        if setup.passes().is_none() {
            defences.pass_keys = Default::default();
        }
        *defences != before
    });
    let meet = |request, launch, displaced| {
        let visit = rendezvous::meet(service.clone(), Box::new(request), launch, displaced);
        service.network.tasks().spawn(visit);
    };
    let rotate = async {
        if let Some(passes) = setup.passes() {
            let store = passes.store();
            let avoids_disk_writes = || service.network.avoids_disk_writes();
            Box::pin(join(passes.keep_rotating(), store.keep_covered(avoids_disk_writes))).await;
        }
    };
    let is_held_up = || service.network.link_state().is_held_up();
    tokio::join!(
        admission::keep_launching(&setup.admission, &service.defences, service, is_held_up, meet),
        rotate
    );
}
