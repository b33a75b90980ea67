//! The paths of onion circuits
//! (<https://spec.torproject.org/vanguards-spec/path-construction.html>).
//!
//! A peer picks the last hop of many of them, and may run that relay and see the hop before.
//! Neither may show it a guard or a vanguard. So families and subnets are ignored, the guard may be
//! the last hop, and naming a vanguard has the same effect as naming any other relay.
//!
//! A relay will not extend a circuit to itself or to the hop before it, so two hops must lie between
//! a vanguard and itself. If a layer is so small that it has only the member that the last hop rules
//! out, the path gets more middles. Refusing would show the peer who that member is.

use std::time::SystemTime;

use rand::Rng;
use rand::seq::IndexedRandom;
use tearless_proto::{RelayIdentity, Target};
use tor_llcrypto::pk::ed25519::Ed25519Identity;
use tor_llcrypto::pk::rsa::RsaIdentity;
use tor_netdir::Relay;
use tor_relay_selection::RelayUsage;

use super::{GuardTest, Path, PathError, Paths, Purpose, Selector, TRIES};
use crate::guards::FirstHop;
use crate::relay_set::{RelayFacts, RelaySet};
use crate::view::{View, identity};
use crate::weights::Position;

/// As in tor, the members of a larger layer are drawn by weight. Whoever names fewer is taken to
/// have weighed them already.
const MOST_UNWEIGHTED: usize = 20;
/// The hops that must lie between a relay and itself.
const DISTANCE: usize = 2;

const NO_GUARD: &str = "the only guard that may be used is also the only relay of HSLayer2Nodes, \
                        HSLayer3Nodes or MiddleNodes";
const NO_VANGUARD: &str = "ExcludeNodes leaves no relay for a vanguard";
const NO_NAMED_VANGUARD: [&str; 2] = [
    "HSLayer2Nodes names no listed relay that the rest of the path and ExcludeNodes allow",
    "HSLayer3Nodes names no listed relay that the rest of the path and ExcludeNodes allow",
];

/// Says which circuits that were built for [`Purpose::Rendezvous`] may serve one request.
pub struct SpareRules {
    /// The RSA identities in each layer of vanguards. `None` stands for any relay.
    layers: Vec<Option<Vec<[u8; 20]>>>,
    /// The vanguard of the last layer that the request rules out.
    ruled_out: Option<[u8; 20]>,
    last: Option<[u8; 20]>,
    can_allow_any: bool,
}

impl SpareRules {
    /// Whether the vanguards of `path` have not retired. That is the same for every request.
    pub fn is_current(&self, path: &[Target]) -> bool {
        let is_member = |(hop, layer): (&Target, &Option<Vec<[u8; 20]>>)| {
            layer.as_ref().is_none_or(|members| members.contains(&hop.identity().rsa))
        };
        path.len() == self.layers.len() + 2 && path.iter().skip(1).zip(&self.layers).all(is_member)
    }

    /// Whether [`Self::allow`] can say yes. That is the same for every last hop.
    pub fn can_allow_any(&self) -> bool {
        self.can_allow_any
    }

    /// Whether `path` may be extended to the request's last hop.
    pub fn allow(&self, path: &[Target]) -> bool {
        let [.., vanguard, middle] = path else { return false };
        self.can_allow_any
            && Some(vanguard.identity().rsa) != self.ruled_out
            && Some(middle.identity().rsa) != self.last
    }
}

/// One layer of vanguards, as it is for one request.
struct Layer<'a> {
    /// `None` stands for any middle relay.
    members: Option<Vec<Relay<'a>>>,
    ruled_out: Option<RsaIdentity>,
    /// Why the options leave no member.
    cause: &'static str,
}

/// What the hops behind the guard are drawn from.
struct Plan<'a> {
    selector: Selector<'a>,
    layers: Vec<Layer<'a>>,
    /// The middle or the rendezvous point, if the path has one.
    random: Option<Relay<'a>>,
    last: Option<RelayIdentity>,
    /// Whether a peer has named the last hop, and can time the circuit.
    is_watched: bool,
}

impl Paths {
    /// The rules for a spare that is to be extended to `last`, or else used as it is.
    pub fn spare_rules(
        &self,
        view: &View,
        last: Option<&Target>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<SpareRules, PathError> {
        let rules = self.rules();
        let last = last.map(|last| one_relay(view, last)).transpose()?;
        let layers = self.layers(Selector::new(view, &rules)?, last, now, rng)?;
        let ruled_out = layers.last().and_then(|layer| layer.ruled_out);
        let identities = |layer: &Layer<'_>| {
            Some(layer.members.as_ref()?.iter().map(|it| it.rsa_id().to_bytes()).collect())
        };
        // A spare ends at a rendezvous point, which `MiddleNodes` has had no say in.
        let can_be_extended = rules.options().middle_nodes.is_empty()
            && layers.last().is_some_and(|layer| layer.sole_member().is_none());
        Ok(SpareRules {
            layers: layers.iter().map(identities).collect(),
            ruled_out: ruled_out.map(|rsa| rsa.to_bytes()),
            last: last.map(|last| last.rsa),
            can_allow_any: last.is_none() || can_be_extended,
        })
    }

    fn has_third_layer(&self, selector: Selector<'_>) -> Result<bool, PathError> {
        Ok(self.vanguards()?.are_full() || !selector.rules.options().layer3_nodes.is_empty())
    }

    /// The layers, nearest first. One that an option names takes the place of our own.
    fn layers<'a>(
        &self,
        selector: Selector<'a>,
        last: Option<&RelayIdentity>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Vec<Layer<'a>>, PathError> {
        let Selector { view, rules } = selector;
        let options = rules.options();
        let vanguards = self.vanguards()?;
        let needs_own = vanguards.are_full()
            || (options.layer2_nodes.is_empty() && !options.disable_vanguards_lite);
        let own = if needs_own { vanguards.current(view, rules, now, rng) } else { Vec::new() };
        let layer = |(index, set): (usize, &RelaySet)| match own.get(index) {
            _ if !set.is_empty() => {
                let members = rules.members(view, set);
                Layer {
                    ruled_out: last
                        .and_then(|it| self.named_groups.member_ruled_out_by(&members, it)),
                    members: Some(members),
                    cause: NO_NAMED_VANGUARD[index],
                }
            }
            Some(own) => Layer {
                members: Some(own.members(view)),
                ruled_out: last.and_then(|last| own.member_ruled_out_by(last)),
                cause: NO_VANGUARD,
            },
            None => {
                let ruled_out = last.map(|last| RsaIdentity::from(last.rsa));
                Layer { members: None, ruled_out, cause: NO_VANGUARD }
            }
        };
        let count = 1 + usize::from(self.has_third_layer(selector)?);
        let sets = [&options.layer2_nodes, &options.layer3_nodes];
        Ok(sets.into_iter().take(count).enumerate().map(layer).collect())
    }

    pub(super) fn pick_onion<'a>(
        &self,
        selector: Selector<'a>,
        purpose: Purpose<'_>,
        is_ready: Option<GuardTest<'_>>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Path, PathError> {
        let view = selector.view;
        let has_third_layer = self.has_third_layer(selector)?;
        let (target, has_random_hop) = match purpose {
            Purpose::Onion(target) => (Some(target), true),
            Purpose::Hosting(target) => (Some(target), !has_third_layer),
            _ => (None, true),
        };
        let last = target.map(|target| one_relay(view, target)).transpose()?;

        // The random hop is drawn first, and the others make room for it. Otherwise a peer who sees
        // it often enough would find the guards and vanguards by their rarity.
        let random = has_random_hop.then(|| selector.random_hop(last, &[], rng)).transpose()?;
        let plan = Plan {
            selector,
            layers: self.layers(selector, last, now, rng)?,
            random,
            last: last.copied(),
            is_watched: matches!(purpose, Purpose::Onion(_)),
        };

        let needed = plan.relays_needed_behind_the_guard();
        let leaves_room = |guard: &FirstHop<'a>| !needed.contains(&guard.identity().rsa);
        let fits = |guard: &FirstHop<'a>| {
            leaves_room(guard) && (has_third_layer || !plan.is_random(guard.identity().rsa))
        };
        let (mut guard, mut attempt) = self.pick_guard(view, is_ready, fits)?;
        if !leaves_room(&guard) {
            let other = is_ready.is_none().then(|| self.pick_other_guard(view, leaves_room));
            (guard, attempt) = other.flatten().ok_or(PathError::RuledOut(NO_GUARD))?;
        }

        let mut tries = 1..TRIES;
        let relays = loop {
            match plan.draw_behind(guard.identity().rsa, rng) {
                Err(PathError::RuledOut(_)) if tries.next().is_some() => {}
                relays => break relays?,
            }
        };
        let mut hops = vec![guard.target];
        hops.extend(relays.iter().map(|relay| view.target(relay)).chain(target.cloned()));
        Ok(Path { hops, guard: attempt })
    }

    /// Whether `path` has a present member of each layer, and then hops that the options allow.
    pub(super) fn allow_onion_path(
        &self,
        selector: Selector<'_>,
        purpose: Purpose<'_>,
        path: &[Target],
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> bool {
        let Selector { view, rules } = selector;
        let [_guard, between @ .., last] = path else { return false };
        let Ok(layers) = self.layers(selector, None, now, rng) else { return false };
        let needs_middle = match purpose {
            Purpose::Onion(_) => true,
            Purpose::Hosting(_) => layers.len() == 1,
            _ => false,
        };
        let is_allowed = |(index, hop): (usize, &Target)| {
            let is_it = |member: &Relay<'_>| member.rsa_id().to_bytes() == hop.identity().rsa;
            match layers.get(index).and_then(|layer| layer.members.as_ref()) {
                Some(members) => members.iter().any(is_it),
                None => {
                    let facts = RelayFacts::of_target(Some(view), hop);
                    rules.allows_in(&rules.options().middle_nodes, facts)
                }
            }
        };
        between.len() >= layers.len() + usize::from(needs_middle)
            && between.iter().enumerate().all(is_allowed)
            && !(matches!(purpose, Purpose::Rendezvous)
                && rules.excludes_named(view, &last.specifiers))
    }
}

impl<'a> Layer<'a> {
    fn sole_member(&self) -> Option<[u8; 20]> {
        let [member] = self.members.as_deref()? else { return None };
        Some(member.rsa_id().to_bytes())
    }

    fn pick(
        &self,
        selector: Selector<'a>,
        fits: impl Fn(&Relay<'a>) -> bool,
        rng: &mut impl Rng,
    ) -> Result<Relay<'a>, PathError> {
        let Some(members) = &self.members else {
            return selector.middle(&RelayUsage::middle_relay(None), fits, rng);
        };
        let fitting: Vec<_> = members.iter().filter(|member| fits(member)).cloned().collect();
        let picked = match members.len() > MOST_UNWEIGHTED {
            true => Position::Middle.choose(&selector.view.netdir, &fitting, rng),
            false => fitting.choose(rng).cloned(),
        };
        picked.ok_or_else(|| selector.no_relay("a vanguard", self.cause))
    }
}

impl<'a> Plan<'a> {
    fn is_random(&self, rsa: [u8; 20]) -> bool {
        self.random.as_ref().is_some_and(|random| random.rsa_id().to_bytes() == rsa)
    }

    /// The relays that the options leave as the only ones for a hop too near the guard to be the
    /// guard. They are the same for every request.
    fn relays_needed_behind_the_guard(&self) -> Vec<[u8; 20]> {
        let Selector { view, rules } = self.selector;
        if !rules.are_narrowed() {
            return Vec::new();
        }
        let mut needed: Vec<_> = self.layers.iter().filter_map(Layer::sole_member).collect();
        let middles = &rules.options().middle_nodes;
        if !middles.is_empty()
            && self.layers.len() < DISTANCE
            && let [middle] = &rules.members(view, middles)[..]
        {
            needed.push(middle.rsa_id().to_bytes());
        }
        needed
    }

    /// Draws the vanguards, and the random hops after them.
    fn draw_behind(
        &self,
        guard: [u8; 20],
        rng: &mut impl Rng,
    ) -> Result<Vec<Relay<'a>>, PathError> {
        let mut relays = Vec::new();
        let mut taken = vec![guard];
        let mut random_hops = usize::from(self.random.is_some());
        for (index, layer) in self.layers.iter().enumerate() {
            let later_layers = self.layers.len() - index - 1;
            let ruled_out = layer.ruled_out.filter(|_| later_layers + random_hops < DISTANCE);
            let is_free = |relay: &Relay<'a>| !taken.contains(&relay.rsa_id().to_bytes());
            let is_left = |relay: &Relay<'a>| is_free(relay) && Some(*relay.rsa_id()) != ruled_out;
            let is_best =
                |relay: &Relay<'a>| is_left(relay) && !self.is_random(relay.rsa_id().to_bytes());
            let vanguard = layer
                .pick(self.selector, is_best, rng)
                .or_else(|_| layer.pick(self.selector, is_left, rng))
                .or_else(|_| layer.pick(self.selector, is_free, rng))?;
            let rsa = vanguard.rsa_id().to_bytes();
            let is_last = self.last.is_some_and(|last| last.rsa == rsa);
            if !is_left(&vanguard) && (self.is_watched || is_last) {
                random_hops = DISTANCE - later_layers;
            }
            taken.push(rsa);
            relays.push(vanguard);
        }

        let mut random = self.random.clone();
        for _ in 0..random_hops {
            let before = &taken[taken.len() - DISTANCE..];
            let relay = match random.take() {
                Some(relay) if !before.contains(&relay.rsa_id().to_bytes()) => relay,
                _ => self.selector.random_hop(self.last.as_ref(), before, rng)?,
            };
            taken.push(relay.rsa_id().to_bytes());
            relays.push(relay);
        }
        Ok(relays)
    }
}

impl<'a> Selector<'a> {
    /// Draws the middle relay before `last`, or a rendezvous point if there is no `last`.
    fn random_hop(
        self,
        last: Option<&RelayIdentity>,
        others: &[[u8; 20]],
        rng: &mut impl Rng,
    ) -> Result<Relay<'a>, PathError> {
        let fits = |relay: &Relay<'a>| {
            let rsa = relay.rsa_id().to_bytes();
            !others.contains(&rsa) && last.is_none_or(|last| last.rsa != rsa)
        };
        if last.is_some() {
            return self.middle(&RelayUsage::middle_relay(None), fits, rng);
        }
        let usage = RelayUsage::new_rend_point();
        let cause = "ExcludeNodes leaves no relay for a rendezvous point";
        let point = self.draw(Position::Rendezvous, &RelaySet::default(), &usage, fits, rng);
        point.ok_or_else(|| self.no_relay("a rendezvous point", cause))
    }
}

/// The identity of `target`, unless its Ed25519 key is that of another listed relay. No circuit to
/// such a target can work. But a middle refuses to dial it only if that key is of the hop before,
/// so a peer who listens at its address would learn whether the key is a vanguard's.
fn one_relay<'a>(view: &View, target: &'a Target) -> Result<&'a RelayIdentity, PathError> {
    let named = target.identity();
    let owner = named.ed25519.and_then(|key| view.netdir.by_id(&Ed25519Identity::from(key)));
    match owner {
        Some(owner) if identity(&owner).rsa != named.rsa => Err(PathError::NoRelay("the last hop")),
        _ => Ok(named),
    }
}
