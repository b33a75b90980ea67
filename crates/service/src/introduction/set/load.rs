//! What a flood changes about the set of introduction points: more of them when the link is the
//! limit, and new ones when descriptors that suggest no effort no longer get anyone in. Such
//! descriptors, and the introduction points in them, are called outbid.
//!
//! A stock client keeps its descriptor for hours, and fetches another only when all of the
//! introduction points in it have refused. So closing those is the one way to tell it of the raised
//! effort.

use std::ops::RangeInclusive;
use std::time::Duration;

use tearless_host::lock;
use tearless_proto::onion::Descriptor;
use tokio::time::Instant;

use super::{IntroPointList, IntroPointSet, Member, Stage};
use crate::admission::{EXPIRY_UNDER_LOAD, MAX_AGE};
use crate::setup::Setup;
use crate::status::count_holding_any;

/// Stock clients refuse a descriptor with more.
const MAX_POINTS: usize = 20;
/// How long outbid introduction points stay open once most directories list a new one, for the
/// other uploads to end.
const HANDOVER: Duration = Duration::from_secs(3);
/// How often we look whether most directories do.
const HANDOVER_CHECK: Duration = Duration::from_secs(1);
/// Introduction points are replaced for being outbid at most this often, since each new one draws a
/// path.
const BETWEEN_REPLACEMENTS: Duration = Duration::from_secs(120);

impl IntroPointSet<'_> {
    /// How many introduction points there should be.
    pub(in crate::introduction) fn wanted(&self) -> usize {
        let possible = self.possible_points();
        let for_limit = lock(&self.rate_limiter).points(self.period.interval_num());
        for_limit.unwrap_or(0).clamp(*possible.start(), *possible.end())
    }

    /// From the configured number to as many as fit in the descriptor beside the authorised
    /// clients. An Onionbalance frontend would list no more of them.
    pub(super) fn possible_points(&self) -> RangeInclusive<usize> {
        let Setup { config, authorized_clients, .. } = &*self.setup;
        let clients = authorized_clients.as_ref().map_or(0, |clients| clients.len());
        let fits = |&points: &usize| {
            config.frontends.is_empty() && clients < Descriptor::room_for_clients(points)
        };
        let more = (config.introduction_points + 1..=MAX_POINTS).take_while(fits);
        config.introduction_points..=more.last().unwrap_or(config.introduction_points)
    }

    /// How many outbid introduction points are still up. Visitors come through them until their
    /// replacements are published.
    pub(super) fn outbid_but_up(&self) -> usize {
        let is_outbid = |member: &&Member| matches!(member.stage, Stage::Outbid { .. });
        self.all.iter().filter(is_outbid).filter(|member| member.is_up()).count().min(self.wanted())
    }

    /// Tells the introduction points what the link can drain from each.
    pub(super) fn pass_on_rate_limit(&self) {
        let limit = lock(&self.rate_limiter).limit(self.period.interval_num());
        self.link_limit.send_if_modified(|known| std::mem::replace(known, limit) != limit);
    }

    /// Takes the introduction points of descriptors whose effort is not enough through their last
    /// stages. Returns when the next step is due.
    pub(super) fn replace_outbid(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let suggested = self.service.defences.borrow().pow.map_or(0, |pow| pow.suggested_effort);
        // An Onionbalance frontend would go on listing the old introduction points, for up to an
        // hour.
        let is_instance = !self.setup.config.frontends.is_empty();
        let is_outbid = *self.setup.admission.calm_is_outbid.borrow() && !is_instance;
        // Until the descriptors from the last load have expired, their holders bring proofs, and a
        // refusal would leave them hanging.
        if std::mem::replace(&mut self.suggested, suggested) > 0 && suggested == 0 {
            self.next_replacement = now + BETWEEN_REPLACEMENTS.max(EXPIRY_UNDER_LOAD);
        }
        let may_replace = self.next_replacement <= now;
        for member in &mut self.all {
            match member.stage {
                Stage::Listed => member.was_listed_calm |= suggested == 0,
                Stage::Retired => {}
                _ => continue,
            }
            if may_replace && is_outbid && member.was_listed_calm {
                member.stage = Stage::Outbid { closes: None };
                self.next_replacement = now + BETWEEN_REPLACEMENTS;
            }
        }
        let has_successor = self.all.iter().any(|it| it.stage == Stage::Outbid { closes: None })
            && self.are_listed_points_published();
        for member in &mut self.all {
            match member.stage {
                Stage::Outbid { closes: None } if has_successor => {
                    member.stage = Stage::Outbid { closes: Some(now + HANDOVER) };
                }
                Stage::Outbid { closes: Some(closes) } if closes <= now => {
                    member.task.abort();
                    member.down_since = Some(now);
                    member.stage = Stage::Refusing { until: now + MAX_AGE };
                }
                _ => {}
            }
        }
        self.close(|member| matches!(member.stage, Stage::Refusing { until } if until <= now));
        let steps = self.all.iter().filter_map(|member| match member.stage {
            Stage::Outbid { closes } => closes.or(Some(now + HANDOVER_CHECK)),
            Stage::Refusing { until } => Some(until),
            _ => None,
        });
        steps.chain(Some(self.next_replacement).filter(|&at| is_outbid && now < at)).min()
    }

    /// Whether `listing` has an introduction point that is about to close for being outbid.
    pub(in crate::introduction) fn has_outbid_point(&self, listing: &IntroPointList) -> bool {
        let mut outbid = self.all.iter().filter(|it| matches!(it.stage, Stage::Outbid { .. }));
        outbid.any(|member| listing.points.contains(&member.entry))
    }

    /// Whether most directories of its period can lead a visitor to a listed introduction point.
    fn are_listed_points_published(&self) -> bool {
        let listed = self.all.iter().filter(|it| it.stage == Stage::Listed && it.is_up());
        let listed: Vec<_> = listed.map(|member| member.entry.auth_key).collect();
        let held_points = lock(&self.service.health.held_points);
        let mut counts = held_points.iter().map(|period| count_holding_any(period, &listed));
        // No other period's directories hold any of these introduction points.
        counts.any(|count| 2 * count.have > count.want)
    }
}
