//! Draws one relay within the rules
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).

use rand::Rng;
use tor_netdir::Relay;
use tor_relay_selection::{LowLevelRelayPredicate, RelayUsage};

use super::{NO_COUNTRIES, PathError};
use crate::relay_set::RelaySet;
use crate::rules::RelayRules;
use crate::view::View;
use crate::weights::Position;

/// The view and the rules from which one path is chosen.
#[derive(Clone, Copy)]
pub(super) struct Selector<'a> {
    pub(super) view: &'a View,
    pub(super) rules: &'a RelayRules,
}

impl<'a> Selector<'a> {
    pub(super) fn new(view: &'a View, rules: &'a RelayRules) -> Result<Self, PathError> {
        if rules.lacks_countries() {
            return Err(PathError::RuledOut(NO_COUNTRIES));
        }
        Ok(Self { view, rules })
    }

    /// A relay that `fits` and is not excluded, from `set` unless that is empty. As in tor, a relay
    /// of `set` may lack the flags of `usage` if no other will do.
    pub(super) fn draw(
        self,
        position: Position,
        set: &RelaySet,
        usage: &RelayUsage,
        fits: impl Fn(&Relay<'a>) -> bool,
        rng: &mut impl Rng,
    ) -> Option<Relay<'a>> {
        let Self { view, rules } = self;
        let has_flags = |relay: &Relay<'a>| usage.low_level_predicate_permits_relay(relay);
        if set.is_empty() {
            let is_suitable = |relay: &Relay<'a>| {
                has_flags(relay) && fits(relay) && !rules.excludes_listed(view, relay)
            };
            return view.weights.draw(&view.netdir, position, is_suitable, rng);
        }
        let members = rules.members(view, set).into_iter().filter(fits);
        let (flagged, others): (Vec<_>, Vec<_>) = members.partition(has_flags);
        position.choose(&view.netdir, if flagged.is_empty() { &others } else { &flagged }, rng)
    }

    /// A middle hop that `fits`.
    pub(super) fn middle(
        self,
        usage: &RelayUsage,
        fits: impl Fn(&Relay<'a>) -> bool,
        rng: &mut impl Rng,
    ) -> Result<Relay<'a>, PathError> {
        let set = &self.rules.options().middle_nodes;
        let cause = match set.is_empty() {
            true => "the options that choose relays leave none for a middle hop",
            false => {
                "MiddleNodes names no listed relay that the rest of the path and ExcludeNodes allow"
            }
        };
        let middle = self.draw(Position::Middle, set, usage, fits, rng);
        middle.ok_or_else(|| self.no_relay("a middle hop", cause))
    }

    /// The error for a `position` without a relay. If any option chooses relays, that is the `cause`.
    pub(super) fn no_relay(self, position: &'static str, cause: &'static str) -> PathError {
        match self.rules.are_narrowed() {
            true => PathError::RuledOut(cause),
            false => PathError::NoRelay(position),
        }
    }
}
