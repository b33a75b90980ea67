//! The paths of onion circuits
//! (<https://spec.torproject.org/vanguards-spec/path-construction.html>).
//!
//! A peer picks the last hop of many of them, and may run that relay and see the hop before.
//! Neither may show it a guard or a vanguard. So families and subnets are ignored, the guard may be
//! the last hop, and naming a vanguard has the same effect as naming any other relay.

use std::time::SystemTime;

use rand::Rng;
use tearless_proto::{RelayIdentity, Target};
use tor_llcrypto::pk::ed25519::Ed25519Identity;
use tor_netdir::Relay;
use tor_relay_selection::RelayUsage;

use super::{GuardTest, Path, PathError, Paths, Purpose, select};
use crate::vanguards::Layer;
use crate::view::{View, excluding, identity};
use crate::weights::Position;

/// Says which circuits that were built for [`Purpose::Rendezvous`] may serve one request.
pub struct SpareRules {
    /// The RSA identities in each layer of vanguards.
    layers: Vec<Vec<[u8; 20]>>,
    /// The vanguards of the last layer that the request does not rule out.
    allowed: Vec<[u8; 20]>,
    last: Option<[u8; 20]>,
}

impl SpareRules {
    /// Whether the vanguards of `path` have not retired. That is the same for every request.
    pub fn is_current(&self, path: &[Target]) -> bool {
        let mut vanguards = path.iter().skip(1).zip(&self.layers);
        vanguards.all(|(hop, layer)| layer.contains(&hop.identity().rsa))
    }

    /// Whether `path` may be extended to the request's last hop.
    pub fn allow(&self, path: &[Target]) -> bool {
        let [.., vanguard, middle] = path else { return false };
        self.allowed.contains(&vanguard.identity().rsa) && Some(middle.identity().rsa) != self.last
    }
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
        let last = last.map(|last| one_relay(view, last)).transpose()?;
        let members = |layer: &Layer, last| -> Vec<_> {
            layer.members(view, last).iter().map(|member| identity(member).rsa).collect()
        };
        let layers = self.vanguards.current(view, now, rng);
        Ok(SpareRules {
            allowed: layers.last().map(|layer| members(layer, last)).unwrap_or_default(),
            layers: layers.iter().map(|layer| members(layer, None)).collect(),
            last: last.map(|last| last.rsa),
        })
    }

    pub(super) fn pick_onion(
        &self,
        view: &View,
        purpose: Purpose<'_>,
        is_ready: Option<GuardTest<'_>>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Path, PathError> {
        let are_full = self.vanguards.are_full();
        let (target, has_random_hop) = match purpose {
            Purpose::Onion(target) => (Some(target), true),
            Purpose::Hosting(target) => (Some(target), !are_full),
            _ => (None, true),
        };
        let last = target.map(|target| one_relay(view, target)).transpose()?;

        // The random hop is drawn first, and the others make room for it. Otherwise a peer who sees
        // it often enough would find the guards and vanguards by their rarity.
        let random = has_random_hop.then(|| random_hop(view, last, &[], rng)).transpose()?;
        let is_random =
            |relay: &Relay<'_>| random.as_ref().is_some_and(|it| it.rsa_id() == relay.rsa_id());
        let (guard, attempt) = self.pick_guard(view, is_ready, |it| are_full || !is_random(it))?;

        let mut relays = vec![guard];
        let layers = self.vanguards.current(view, now, rng);
        for (index, layer) in layers.iter().enumerate() {
            let hops_before_last = layers.len() - index + usize::from(has_random_hop);
            let last = last.filter(|_| hops_before_last <= 2);
            let vanguard = layer.pick(view, last, relays.iter().chain(&random), rng);
            let vanguard = vanguard.or_else(|| layer.pick(view, last, relays.iter(), rng));
            relays.push(vanguard.ok_or(PathError::NoRelay("a vanguard"))?);
        }

        // A relay will not extend to itself, or to the one before it.
        let before = &relays[relays.len() - 2..];
        let random = match before.iter().any(is_random) {
            true => Some(random_hop(view, last, before, rng)?),
            false => random,
        };
        let ours = relays.iter().chain(&random).map(|relay| view.target(relay));
        Ok(Path { hops: ours.chain(target.cloned()).collect(), guard: attempt })
    }
}

/// Draws the middle relay before `last`, or a rendezvous point if there is no `last`.
fn random_hop<'a>(
    view: &'a View,
    last: Option<&RelayIdentity>,
    others: &[Relay<'_>],
    rng: &mut impl Rng,
) -> Result<Relay<'a>, PathError> {
    let (position, usage) = match last {
        Some(_) => (Position::Middle, RelayUsage::middle_relay(None)),
        None => (Position::Rendezvous, RelayUsage::new_rend_point()),
    };
    select(view, position, usage, excluding(others.iter().map(identity).chain(last.copied())), rng)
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
