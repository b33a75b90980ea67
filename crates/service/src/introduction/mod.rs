//! Keeps the right number of introduction points, and says which to list (rend-spec-v3, 3.1).
//!
//! Both time periods' descriptors list the same points, so a change of period needs no new circuit.

mod point;

use std::sync::Arc;
use std::time::Duration;

use tearless_dir::View;
use tearless_net::{Backoff, PostQuantum};
use tearless_proto::onion::{IntroductionPoint, Offer};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use crate::Running;
use point::{News, Point};

/// How long to wait for a full set of points before listing those that there are.
const SETTLE: Duration = Duration::from_secs(5);

/// What the descriptors should say. It always has an introduction point.
#[derive(Clone, PartialEq)]
pub(crate) struct Listing {
    pub(crate) offer: Offer,
    pub(crate) points: Vec<IntroductionPoint>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Opening,
    Listed,
    /// Open only for clients who hold an older descriptor.
    Retired,
}

struct Member {
    entry: IntroductionPoint,
    offer: Offer,
    stage: Stage,
    task: AbortHandle,
}

struct Keeper<'a> {
    service: &'a Arc<Running>,
    view: Arc<View>,
    /// Oldest first.
    members: Vec<Member>,
    tasks: JoinSet<()>,
    news: mpsc::Sender<([u8; 32], News)>,
}

pub(crate) async fn keep_open(service: &Arc<Running>, listing: watch::Sender<Option<Listing>>) {
    let (news, mut inbox) = mpsc::channel(16);
    let view = service.network.view().await;
    let mut keeper = Keeper { service, view, members: Vec::new(), tasks: JoinSet::new(), news };
    let new_backoff = || Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
    let mut backoff = new_backoff();
    let (mut launch_at, mut list_at) = (None, None);
    loop {
        keeper.retire_unfit();
        if launch_at.is_none() {
            keeper.launch_missing();
        }
        let wanted = keeper.listing().filter(|wanted| listing.borrow().as_ref() != Some(wanted));
        match wanted {
            Some(wanted)
                if wanted.points.len() < service.config.introduction_points
                    && Instant::now() < *list_at.get_or_insert(Instant::now() + SETTLE) => {}
            Some(wanted) => {
                tracing::debug!("{service} lists {} introduction points.", wanted.points.len());
                listing.send_replace(Some(wanted));
                list_at = None;
            }
            None => list_at = None,
        }

        tokio::select! {
            view = service.network.view_after(&keeper.view) => keeper.view = view,
            Some((auth_key, news)) = inbox.recv() => {
                keeper.hear(&auth_key, news);
                backoff = new_backoff();
            }
            Some(ended) = keeper.tasks.join_next_with_id() => {
                let task = ended.map_or_else(|error| error.id(), |(id, ())| id);
                keeper.members.retain(|member| member.task.id() != task);
                launch_at.get_or_insert_with(|| Instant::now() + backoff.pause());
            }
            () = until(launch_at) => launch_at = None,
            () = until(list_at) => {}
        }
    }
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

impl Keeper<'_> {
    fn offer(&self) -> Offer {
        let sendme_increment = self.view.flow().increment();
        let cgo = sendme_increment.is_some();
        let post_quantum = cgo && self.service.network.config().post_quantum != PostQuantum::Off;
        Offer { sendme_increment, cgo, post_quantum }
    }

    fn hear(&mut self, auth_key: &[u8; 32], news: News) {
        for member in self.members.iter_mut().filter(|member| member.entry.auth_key == *auth_key) {
            member.stage = match (member.stage, news) {
                (Stage::Opening, News::Established) => Stage::Listed,
                _ => Stage::Retired,
            };
        }
    }

    /// Retires points that the consensus has dropped or outdated, and closes the oldest of too many.
    fn retire_unfit(&mut self) {
        let offer = self.offer();
        for member in &mut self.members {
            if member.offer != offer || self.view.has_dropped(member.entry.specifiers.identity()) {
                member.stage = Stage::Retired;
            }
        }
        let retired = self.members.iter().rev().filter(|member| member.stage == Stage::Retired);
        retired
            .skip(self.service.config.introduction_points)
            .for_each(|member| member.task.abort());
    }

    fn launch_missing(&mut self) {
        let current = |member: &&Member| member.stage != Stage::Retired;
        while self.members.iter().filter(current).count() < self.service.config.introduction_points
        {
            let taken = self
                .members
                .iter()
                .filter(current)
                .map(|member| *member.entry.specifiers.identity());
            let offer = self.offer();
            let relay = self.view.pick_introduction_point(taken, &mut rand::rng());
            let new = |relay| {
                Point::new(self.service.clone(), &self.view, relay, offer, self.news.clone())
            };
            let Some((point, entry)) = relay.and_then(new) else { return };
            let task = self.tasks.spawn(point.run());
            self.members.push(Member { entry, offer, stage: Stage::Opening, task });
        }
    }

    fn listing(&self) -> Option<Listing> {
        let listed = self.members.iter().filter(|member| member.stage == Stage::Listed);
        let points: Vec<_> = listed.map(|member| member.entry.clone()).collect();
        (!points.is_empty()).then(|| Listing { offer: self.offer(), points })
    }
}
