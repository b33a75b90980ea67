//! Decides which requests get a spare circuit, and keeps the pools filled as tor keeps its own
//! (<https://spec.torproject.org/path-spec/when-we-build.html>).

use tearless_channel::{Circuit, Error, Role};
use tearless_dir::{ExitNeed, Purpose, View};
use tokio::task::{JoinError, JoinSet};

use super::Network;
use super::pool::{Pool, SPARE_EXIT};
use crate::{AttemptTimer, Config};

/// CONFLUX_LINK and its answer pass this many relays.
const LINKING_HOPS: u32 = 3;

/// Tells the network of a service for as long as it lasts.
pub struct Hosting(Network);

impl Drop for Hosting {
    fn drop(&mut self) {
        self.0.note_hosting(false);
    }
}

impl Network {
    /// Keeps spare circuits ready for 30 to 60 minutes, though none has been asked for.
    pub fn expect_visits(&self) {
        self.0.onion_spares.expect_demand();
        self.0.conflux_spares.expect_demand();
    }

    /// Keeps spare circuits ready, and the vanguards as they are, until the result is dropped.
    pub fn host_service(&self) -> Hosting {
        self.note_hosting(true);
        Hosting(self.clone())
    }

    fn note_hosting(&self, has_started: bool) {
        self.0.onion_spares.note_hosting(has_started);
        self.0.conflux_spares.note_hosting(has_started);
    }

    /// Draws new vanguards, which could link the old identity to the new. They stay while a service
    /// is hosted, since each change gives an attacker another chance to become one of them, and so
    /// do full vanguards. Spares then stay too, as nothing else ties them to an identity.
    pub fn new_identity(&self) {
        self.retire_used_circuits();
        if !self.0.onion_spares.is_hosting() && !self.config().full_vanguards {
            self.0.paths.forget_vanguards();
            self.0.onion_spares.start_afresh();
        }
    }

    /// Keeps `circuit` from being given out as a spare, and says whether it was one.
    pub fn withdraw_spare(&self, circuit: &Circuit) -> bool {
        self.pools().into_iter().any(|pool| pool.withdraw(circuit))
    }

    pub(super) fn keeps_spares(&self) -> bool {
        wants_spares(&self.config())
    }

    pub(super) fn pools(&self) -> [&Pool; 3] {
        [&self.0.onion_spares, &self.0.exit_spares, &self.0.conflux_spares]
    }

    /// Keeps the pools filled whenever the settings ask for spares, and otherwise empty.
    pub(super) async fn keep_pools_filled(&self) {
        let mut configs = self.0.config.subscribe();
        loop {
            if !self.keeps_spares() {
                drop(configs.wait_for(|config| wants_spares(config)).await);
                self.expect_visits();
            }
            let is_unwanted = async { drop(configs.wait_for(|it| !wants_spares(it)).await) };
            tokio::select! {
                () = self.fill_pools() => return,
                () = is_unwanted => self.pools().into_iter().for_each(Pool::start_afresh),
            }
        }
    }

    /// Fills the pools from a task of its own, which goes on while this one parses a consensus or
    /// waits for the disk.
    async fn fill_pools(&self) {
        let network = self.clone();
        let mut task = JoinSet::new();
        task.spawn(async move {
            tokio::join!(network.0.onion_spares.keep_filled(&network), network.keep_exits_ready())
        });
        if let Some(Err(Ok(panic))) =
            task.join_next().await.map(|end| end.map_err(JoinError::try_into_panic))
        {
            std::panic::resume_unwind(panic);
        }
    }

    /// tor expects to need exits after each start, even if it only hosts a service.
    async fn keep_exits_ready(&self) {
        if self.config().directory_cache {
            return;
        }
        let has_exit = |view: &_| self.0.paths.has_exit(view, SPARE_EXIT);
        let mut view = self.directory().view_where(|view| has_exit(view)).await;
        self.0.exit_spares.expect_demand();
        self.0.conflux_spares.expect_demand();
        let follow_consensus = async {
            let mut changes = self.rule_changes();
            let mut earlier = None;
            loop {
                let sets = prebuilt_conflux_sets(&view, self.config().conflux);
                self.0.conflux_spares.set_usual_size(sets);
                if earlier.replace(sets) == Some(0) && sets > 0 {
                    self.0.conflux_spares.expect_demand();
                }
                tokio::select! {
                    newer = self.directory().view_after(&view) => view = newer,
                    () = changes.next() => {}
                }
            }
        };
        tokio::join!(
            follow_consensus,
            self.0.conflux_spares.keep_filled(self),
            self.0.exit_spares.keep_filled(self)
        );
    }

    /// Spares are for circuits on which someone waits. A service's other circuits come in bursts that
    /// would empty the pool just before visitors arrive.
    pub(super) fn take_spare(
        &self,
        view: &View,
        role: Role,
        purpose: Purpose<'_>,
    ) -> Result<Option<Circuit>, Error> {
        let last = match purpose {
            _ if !self.keeps_spares() => return Ok(None),
            Purpose::Exit(need) if role == Role::Exit => return Ok(self.take_exit_spare(need)),
            Purpose::Rendezvous if role.is_awaited() => None,
            Purpose::Onion(last) if role.is_awaited() => Some(last),
            _ => return Ok(None),
        };
        self.0.conflux_spares.expect_demand();
        let rules = self.0.paths.spare_rules(view, last, self.now(), &mut rand::rng())?;
        if !rules.can_allow_any() {
            return Ok(None);
        }
        let is_current = |spare: &Circuit| rules.is_current(spare.path());
        let spare = self.0.onion_spares.take(is_current, |spare| rules.allow(spare.path()));
        let Some(spare) = spare else { return Ok(None) };
        let mut path: Vec<_> = spare.path().iter().chain(last).cloned().collect();
        let allowed = self.config().apply_post_quantum(&mut path);
        allowed.inspect_err(|error| self.warn_once(purpose, error))?;
        spare.repurpose(role, path);
        Ok(Some(spare))
    }

    fn take_exit_spare(&self, need: ExitNeed) -> Option<Circuit> {
        // A spare's middle need not be Stable.
        if let ExitNeed::Ipv4(port) | ExitNeed::Ipv6(port) = need
            && self.config().rules.long_lived_ports.contains(&port)
        {
            return None;
        }
        // tor prefers a conflux set to a plain circuit.
        let fits = |spare: &Circuit| self.exit_allows(spare, need);
        self.0.exit_spares.expect_demand();
        let pair = self.0.conflux_spares.take(|_| true, fits);
        pair.or_else(|| self.0.exit_spares.take(|_| true, fits))
    }

    /// Builds two conflux legs through different guards, as tor builds a set. The one that is
    /// returned carries any streams, and holds the other open.
    pub(super) async fn try_conflux_pair(
        &self,
        need: ExitNeed,
        timer: &AttemptTimer,
    ) -> Result<Circuit, Error> {
        let purpose = Purpose::Exit(need);
        let changes = self.rule_changes();
        let complete = async |leg: &Circuit| {
            self.while_allowed(changes.clone(), leg, self.finish(leg, timer, || {})).await?;
            timer.step(LINKING_HOPS, leg.link_conflux()).await
        };
        let first = self.through_guard(Role::Exit, purpose).await?;
        let second = async {
            self.wait_for_background_rate().await;
            let used = first.path().first().map(|guard| *guard.identity());
            let second = self.through_guard_other_than(used, Role::Exit, purpose).await?;
            complete(&second).await?;
            Ok::<_, Error>(second)
        };
        let ((), second) = tokio::try_join!(complete(&first), second)?;
        first.pair_with(second);
        Ok(first)
    }
}

fn wants_spares(config: &Config) -> bool {
    config.tuning.pool && !config.single_onion
}

/// How many conflux sets tor would keep ready on this network, with `ConfluxEnabled` as `configured`.
fn prebuilt_conflux_sets(view: &View, configured: Option<bool>) -> usize {
    let is_enabled = configured.unwrap_or_else(|| view.params().get("cfx_enabled", 1, 0..=1) == 1);
    if !is_enabled || !view.relays().any(|relay| relay.capabilities.conflux) {
        return 0;
    }
    view.params().get("cfx_max_prebuilt_set", 3, 0..=255) as usize
}
