//! Chooses the relays of a circuit
//! (<https://spec.torproject.org/path-spec/path-selection-constraints.html>).

mod exit;
mod onion;
mod selector;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use rand::Rng;
use tearless_host::lock;
use tearless_proto::{RelayIdentity, Target};

use crate::guards::{FirstHop, GuardAttempt, Guards};
use crate::rules::{PathRules, RelayRules};
use crate::state_file::GuardsError;
use crate::vanguards::{NamedGroups, VanguardChange, Vanguards};
use crate::view::View;
pub use onion::SpareRules;
use selector::Selector;

/// Under narrow rules one hop can leave no relay for the next. The hops behind the guard are then
/// drawn again, up to this many times.
const TRIES: usize = 32;

const NO_COUNTRIES: &str = "relays are chosen by country, and GeoIPFile cannot be read";
const NO_VANGUARDS: &str = "FullVanguards is set, and their file cannot be read";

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
    /// The options that choose relays leave no path, for the reason given.
    #[error("{0}")]
    RuledOut(&'static str),
}

/// Says whether a guard will do.
type GuardTest<'a> = &'a dyn Fn(&RelayIdentity) -> bool;

/// The state that path selection keeps.
pub struct Paths {
    rules: Mutex<Arc<RelayRules>>,
    guards: Guards,
    lite_vanguards: Vanguards,
    /// They are loaded when they are first wanted.
    full_vanguards: OnceLock<Vanguards>,
    wants_full_vanguards: AtomicBool,
    named_groups: NamedGroups,
}

impl Paths {
    /// Chooses paths that start at `guards`. This reads the GeoIP file if `rules` need it.
    pub fn new(rules: PathRules, guards: Guards) -> Self {
        Self {
            rules: Arc::new(RelayRules::new(rules, None)).into(),
            guards,
            lite_vanguards: Vanguards::lite(),
            full_vanguards: OnceLock::new(),
            wants_full_vanguards: false.into(),
            named_groups: NamedGroups::default(),
        }
    }

    /// Gives onion circuits two layers of vanguards, which are kept in `directory`.
    pub fn with_full_vanguards(self, directory: &std::path::Path) -> Result<Self, GuardsError> {
        self.set_vanguards(true, directory)?;
        Ok(self)
    }

    /// The rules that are in force.
    pub fn rules(&self) -> Arc<RelayRules> {
        lock(&self.rules).clone()
    }

    /// Puts `options` into force, and says whether they are new. A GeoIP file that
    /// could not be read is tried again.
    pub fn set_rules(&self, options: &PathRules) -> bool {
        let earlier = self.rules();
        let has_changed = earlier.options() != options;
        if has_changed || earlier.has_failed_to_read() {
            let rules = RelayRules::new(options.clone(), Some(&earlier));
            *lock(&self.rules) = Arc::new(rules);
        }
        has_changed
    }

    /// Says whether vanguards are to be full ones, and loads from `directory` what they and the
    /// rules need. If full vanguards cannot be loaded, onion circuits fail until they can.
    pub fn set_vanguards(
        &self,
        are_full: bool,
        directory: &std::path::Path,
    ) -> Result<(), GuardsError> {
        let mut loaded = Ok(());
        if are_full && self.full_vanguards.get().is_none() {
            loaded = Vanguards::full(directory).map(|full| drop(self.full_vanguards.set(full)));
        }
        self.wants_full_vanguards.store(are_full, Relaxed);
        let rules = self.rules();
        if !rules.options().layer2_nodes.is_empty() || !rules.options().layer3_nodes.is_empty() {
            self.named_groups.keep_in(directory)?;
        }
        loaded
    }

    /// Fails if [`Self::set_vanguards`] could not read what these settings need from `directory`,
    /// and changes nothing.
    pub fn check_vanguards(
        rules: &PathRules,
        are_full: bool,
        directory: &std::path::Path,
    ) -> Result<(), GuardsError> {
        if are_full {
            Vanguards::check(directory)?;
        }
        if !rules.layer2_nodes.is_empty() || !rules.layer3_nodes.is_empty() {
            NamedGroups::check(directory)?;
        }
        Ok(())
    }

    fn vanguards(&self) -> Result<&Vanguards, PathError> {
        if !self.wants_full_vanguards.load(Relaxed) {
            return Ok(&self.lite_vanguards);
        }
        self.full_vanguards.get().ok_or(PathError::RuledOut(NO_VANGUARDS))
    }

    /// Why no onion circuit can be built, if that is known without trying.
    pub fn obstacle(&self) -> Option<&'static str> {
        let countries = self.rules().lacks_countries().then_some(NO_COUNTRIES);
        let vanguards = self.vanguards().is_err().then_some(NO_VANGUARDS);
        countries.or(vanguards).or_else(|| self.guards.ruled_out())
    }

    /// Has `observer` told of each lite vanguard that is drawn or dropped.
    pub fn watch_vanguards(
        &mut self,
        observer: impl Fn(RelayIdentity, VanguardChange) + Send + Sync + 'static,
    ) {
        self.lite_vanguards.observer = Box::new(observer);
    }

    /// Writes the guards, their counts of circuits and any full vanguards to disk. The files show
    /// when that was done, so no visit may be the cause of a call.
    pub fn save(&self) -> Result<(), GuardsError> {
        let guards = self.guards.save().and(self.guards.save_circuit_counts());
        let vanguards = self.full_vanguards.get().map_or(Ok(()), Vanguards::save);
        guards.and(vanguards)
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
        let rules = self.rules();
        let selector = Selector::new(view, &rules)?;
        match purpose {
            Purpose::Exit(need) => self.pick_exit(selector, need, is_ready, rng),
            _ => self.pick_onion(selector, purpose, is_ready, now, rng),
        }
    }

    /// Whether the rules in force could have given a circuit for `purpose` the hops that `path` has
    /// behind its guard. A last hop that `purpose` names is not judged.
    pub fn allow(
        &self,
        view: &View,
        purpose: Purpose<'_>,
        path: &[Target],
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> bool {
        let rules = self.rules();
        Selector::new(view, &rules).is_ok_and(|selector| match purpose {
            Purpose::Exit(_) => selector.allows_exit_path(path),
            _ => self.allow_onion_path(selector, purpose, path, now, rng),
        })
    }

    /// Picks a guard that is in use, and one that `fits` if there is such a one.
    fn pick_guard<'a>(
        &self,
        view: &'a View,
        is_ready: Option<GuardTest<'_>>,
        fits: impl Fn(&FirstHop<'a>) -> bool,
    ) -> Result<(FirstHop<'a>, GuardAttempt), PathError> {
        let Some(is_ready) = is_ready else {
            let none = || self.guards.ruled_out().map_or(PathError::NoGuard, PathError::RuledOut);
            return self.guards.pick(view, fits).ok_or_else(none);
        };
        let picked = self.guards.pick_ready(view, |it| fits(it) && is_ready(it.identity()));
        let picked = picked.or_else(|| self.guards.pick_ready(view, |it| is_ready(it.identity())));
        picked.ok_or(PathError::NoGuard)
    }

    /// Picks a guard that `fits`, even one that is not in use. This is only for a guard behind
    /// which the network or the rules leave no path at all, since no peer has a say in those.
    fn pick_other_guard<'a>(
        &self,
        view: &'a View,
        fits: impl Fn(&FirstHop<'a>) -> bool,
    ) -> Option<(FirstHop<'a>, GuardAttempt)> {
        let in_use = self.guards.pick(view, &fits).filter(|(guard, _)| fits(guard));
        let picked = in_use.or_else(|| self.guards.pick_beyond_those_in_use(view, &fits));
        picked.filter(|(guard, _)| fits(guard))
    }

    /// Makes the next path draw new vanguards, unless they are full ones.
    pub fn forget_vanguards(&self) {
        self.lite_vanguards.forget();
    }
}

#[cfg(test)]
mod tests;
