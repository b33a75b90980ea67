//! Chooses the relays of a circuit
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).

mod onion;

use std::collections::HashSet;
use std::time::SystemTime;

use rand::Rng;
use tearless_proto::{RelayIdentity, Target};
use tor_netdir::{FamilyRules, Relay, SubnetConfig};
use tor_relay_selection::{
    LowLevelRelayPredicate, RelayExclusion, RelaySelectionConfig, RelaySelector, RelayUsage,
    TargetPort,
};

use crate::guards::{GuardAttempt, Guards};
use crate::state_file::GuardsError;
use crate::vanguards::Vanguards;
use crate::view::{View, identity};
use crate::weights::Position;
pub use onion::SpareRules;

/// The options that bear on the choice of paths.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PathRules {
    /// Lets two relays of an exit circuit be in the same IPv4 /16 or IPv6 /32.
    pub allow_shared_subnets: bool,
    /// Ports whose streams need relays with the Stable flag.
    pub long_lived_ports: HashSet<u16>,
}

/// What an exit must allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ExitNeed {
    /// Name lookups only.
    Lookup,
    Ipv4(u16),
    Ipv6(u16),
}

/// What a circuit is for.
#[derive(Clone, Copy, Debug)]
pub enum Purpose<'a> {
    /// Guard, middle, exit.
    Exit(ExitNeed),
    /// Guard, vanguards, and a rendezvous point of our choice.
    Rendezvous,
    /// Guard, vanguards, middle, and this relay, which someone else may have chosen.
    Onion(&'a Target),
    /// A service's own introduction point or directory. The path is as for [`Self::Onion`], but a
    /// third layer of vanguards takes the middle's place.
    Hosting(&'a Target),
}

/// The relays of a circuit, nearest first.
pub struct Path {
    /// The relays.
    pub hops: Vec<Target>,
    /// This must be told whether the first relay was reached.
    pub guard: GuardAttempt,
}

/// Why no path could be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PathError {
    /// Every guard is down, which usually means that our own network is.
    #[error("no guard is reachable")]
    NoGuard,
    /// The consensus lists no relay for the named position.
    #[error("no relay is suitable as {0}")]
    NoRelay(&'static str),
}

/// Says whether a guard will do.
type GuardTest<'a> = &'a dyn Fn(&RelayIdentity) -> bool;

/// The state that path selection keeps.
pub struct Paths {
    rules: PathRules,
    guards: Guards,
    vanguards: Vanguards,
}

impl Paths {
    /// Chooses paths that start at `guards`.
    pub fn new(rules: PathRules, guards: Guards) -> Self {
        Self { rules, guards, vanguards: Vanguards::lite() }
    }

    /// Gives onion circuits two layers of vanguards, which are kept in `directory`.
    pub fn with_full_vanguards(self, directory: &std::path::Path) -> Result<Self, GuardsError> {
        Ok(Self { vanguards: Vanguards::full(directory)?, ..self })
    }

    /// Writes the guards, their counts of circuits and any full vanguards to disk. The files show
    /// when that was done, so no visit may be the cause of a call.
    pub fn save(&self) -> Result<(), GuardsError> {
        self.guards.save().and(self.guards.save_circuit_counts()).and(self.vanguards.save())
    }

    /// The guards.
    pub fn guards(&self) -> &Guards {
        &self.guards
    }

    /// Chooses a path for `purpose`.
    pub fn pick(
        &self,
        view: &View,
        purpose: Purpose<'_>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Path, PathError> {
        self.pick_from(view, purpose, None, now, rng)
    }

    /// Chooses a path for `purpose`, but only through a guard that is in use and `is_ready`.
    pub fn pick_if_ready(
        &self,
        view: &View,
        purpose: Purpose<'_>,
        is_ready: GuardTest<'_>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Option<Path> {
        self.pick_from(view, purpose, Some(is_ready), now, rng).ok()
    }

    fn pick_from(
        &self,
        view: &View,
        purpose: Purpose<'_>,
        is_ready: Option<GuardTest<'_>>,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Path, PathError> {
        match purpose {
            Purpose::Exit(need) => self.pick_exit(view, need, is_ready, rng),
            _ => self.pick_onion(view, purpose, is_ready, now, rng),
        }
    }

    /// Picks a guard that is in use, and one that `fits` if there is such a one.
    fn pick_guard<'a>(
        &self,
        view: &'a View,
        is_ready: Option<GuardTest<'_>>,
        fits: impl Fn(&Relay<'a>) -> bool,
    ) -> Result<(Relay<'a>, GuardAttempt), PathError> {
        let Some(is_ready) = is_ready else {
            return self.guards.pick(view, fits).ok_or(PathError::NoGuard);
        };
        let picked = self.guards.pick_ready(view, |it| fits(it) && is_ready(&identity(it)));
        let picked = picked.or_else(|| self.guards.pick_ready(view, |it| is_ready(&identity(it))));
        picked.ok_or(PathError::NoGuard)
    }

    /// Makes the next path draw new vanguards, unless they are full ones.
    pub fn forget_vanguards(&self) {
        self.vanguards.forget();
    }

    /// Whether any exit meets `need`.
    pub fn has_exit(&self, view: &View, need: ExitNeed) -> bool {
        let usage = self.exit_usage(need);
        view.netdir.relays().any(|relay| usage.low_level_predicate_permits_relay(&relay))
    }

    /// Whether the exit of an existing circuit also meets `need`.
    pub fn exit_allows(&self, view: &View, exit: &RelayIdentity, need: ExitNeed) -> bool {
        let usage = self.exit_usage(need);
        view.find(exit).is_some_and(|relay| usage.low_level_predicate_permits_relay(&relay))
    }

    fn config(&self) -> RelaySelectionConfig<'_> {
        let subnet_config = match self.rules.allow_shared_subnets {
            true => SubnetConfig::no_addresses_match(),
            false => SubnetConfig::default(),
        };
        RelaySelectionConfig { long_lived_ports: &self.rules.long_lived_ports, subnet_config }
    }

    fn exit_usage(&self, need: ExitNeed) -> RelayUsage {
        let port = match need {
            ExitNeed::Lookup => return RelayUsage::any_exit(&self.config()),
            ExitNeed::Ipv4(port) => TargetPort::ipv4(port),
            ExitNeed::Ipv6(port) => TargetPort::ipv6(port),
        };
        RelayUsage::exit_to_all_ports(&self.config(), vec![port])
    }

    /// Chooses a path to an exit. No two of its relays may share a family or a subnet.
    fn pick_exit(
        &self,
        view: &View,
        need: ExitNeed,
        is_ready: Option<GuardTest<'_>>,
        rng: &mut impl Rng,
    ) -> Result<Path, PathError> {
        let families = FamilyRules::from(view.netdir.params());
        let kin_of = |relays| {
            RelayExclusion::exclude_relays_in_same_family(&self.config(), relays, families)
        };
        let usage = self.exit_usage(need);
        let mut exit = select(view, Position::Exit, usage.clone(), kin_of(Vec::new()), rng)?;

        let unrelated = kin_of(vec![exit.clone()]);
        let fits = |guard: &Relay<'_>| unrelated.low_level_predicate_permits_relay(guard);
        let (mut guard, mut attempt) = self.pick_guard(view, is_ready, fits)?;
        // A page picks the port, and so narrows the exits. It is therefore the exit that gives way,
        // unless the network is so small that this guard could have no exit circuit at all.
        if !fits(&guard) {
            let mut other_exit =
                |usage| select(view, Position::Exit, usage, kin_of(vec![guard.clone()]), &mut *rng);
            if is_ready.is_some() || other_exit(self.exit_usage(ExitNeed::Lookup)).is_ok() {
                exit = other_exit(usage.clone())?;
            } else {
                (guard, attempt) =
                    self.guards.pick_beyond_those_in_use(view, fits).ok_or(PathError::NoGuard)?;
            }
        }

        let usage = RelayUsage::middle_relay(Some(&usage));
        let exclusion = kin_of(vec![guard.clone(), exit.clone()]);
        let middle = select(view, Position::Middle, usage, exclusion, rng)?;
        Ok(Path {
            hops: [guard, middle, exit].map(|relay| view.target(&relay)).into(),
            guard: attempt,
        })
    }
}

fn select<'a>(
    view: &'a View,
    position: Position,
    usage: RelayUsage,
    exclusion: RelayExclusion<'a>,
    rng: &mut impl Rng,
) -> Result<Relay<'a>, PathError> {
    let selector = RelaySelector::new(usage, exclusion);
    let name = match position {
        Position::Middle => "a middle hop",
        Position::Rendezvous => "a rendezvous point",
        Position::Exit => "an exit",
    };
    view.weights.draw(&view.netdir, position, &selector, rng).ok_or(PathError::NoRelay(name))
}

#[cfg(test)]
mod tests;
