//! Which requests get a spare circuit, and what keeps the two pools filled.

use tearless_channel::{Circuit, Error, Role};
use tearless_dir::{ExitNeed, Purpose, View};
use tokio::task::{JoinError, JoinSet};

use super::Network;
use super::pool::SPARE_EXIT;

/// Tells the network of a service for as long as it lasts.
pub struct Hosting {
    network: Network,
    points: usize,
}

impl Hosting {
    /// Says how many introduction points the service is set to have.
    pub fn set_points(&mut self, points: usize) {
        if points != self.points {
            let before = std::mem::replace(&mut self.points, points);
            self.network.0.onion_spares.change_points(before, points);
            self.network.0.exit_spares.change_points(before, points);
        }
    }
}

impl Drop for Hosting {
    fn drop(&mut self) {
        self.set_points(0);
    }
}

impl Network {
    /// Keeps spare circuits ready for 30 to 60 minutes, though none has been asked for.
    pub fn expect_visits(&self) {
        self.0.onion_spares.expect_demand();
        self.0.exit_spares.expect_demand();
    }

    /// Keeps spare circuits ready, and the vanguards as they are, until the result is dropped.
    pub fn host_service(&self, introduction_points: usize) -> Hosting {
        let mut hosting = Hosting { network: self.clone(), points: 0 };
        hosting.set_points(introduction_points);
        hosting
    }

    /// Draws new vanguards, which could link the old identity to the new. They stay while a service
    /// is hosted, since each change gives an attacker another chance to become one of them, and so
    /// do full vanguards. Spares then stay too, as nothing else ties them to an identity.
    pub fn new_identity(&self) {
        self.retire_used_circuits();
        if !self.0.onion_spares.is_hosting() && !self.0.config.full_vanguards {
            self.0.paths.forget_vanguards();
            self.0.onion_spares.start_afresh();
        }
    }

    fn keeps_spares(&self) -> bool {
        self.0.config.tuning.pool && !self.0.config.single_onion
    }

    /// In a task of its own, which goes on while this one parses a consensus or waits for the disk.
    pub(super) async fn keep_pools_filled(&self) {
        if !self.keeps_spares() {
            return;
        }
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
        if !self.0.config.directory_cache {
            self.directory().view_where(|view| self.0.paths.has_exit(view, SPARE_EXIT)).await;
            self.0.exit_spares.expect_requests();
            self.0.exit_spares.keep_filled(self).await;
        }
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
        self.0.exit_spares.expect_demand();
        let rules = self.0.paths.spare_rules(view, last, self.now(), &mut rand::rng())?;
        let is_current = |spare: &Circuit| rules.is_current(spare.path());
        let spare = self.0.onion_spares.take(is_current, |spare| rules.allow(spare.path()));
        let Some(spare) = spare else { return Ok(None) };
        let mut path: Vec<_> = spare.path().iter().chain(last).cloned().collect();
        self.0
            .config
            .apply_post_quantum(&mut path)
            .inspect_err(|error| self.warn_once(purpose, error))?;
        spare.repurpose(role, path);
        Ok(Some(spare))
    }

    fn take_exit_spare(&self, need: ExitNeed) -> Option<Circuit> {
        // A spare's middle need not be Stable.
        if let ExitNeed::Ipv4(port) | ExitNeed::Ipv6(port) = need
            && self.0.config.rules.long_lived_ports.contains(&port)
        {
            return None;
        }
        self.0.exit_spares.take(|_| true, |spare| self.exit_allows(spare, need))
    }
}
