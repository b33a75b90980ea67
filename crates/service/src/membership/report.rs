//! What this machine tells its cluster of itself (`docs/spec/cluster.md`, "Records").

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tearless_circuits::PostQuantum;
use tearless_dir::View;
use tearless_host::lock;
use tearless_proto::onion::ClientPublicKey;
use tokio::time::sleep;
use tor_hscrypto::time::TimePeriod;

use super::Membership;
use crate::cluster::Role;
use crate::cluster::record::{PeriodReport, Report, short_name};
use crate::cluster::status::MemberHealth;
use crate::cluster::store::MAX_MEMBERS;
use crate::passes::Passes;
use crate::running::Running;
use crate::setup::Setup;

const PROBE_INTERVAL: Duration = Duration::from_secs(3);
/// The most points of one period that a record reports on, which keeps it within its limit.
const MAX_HELD: usize = 20 * MAX_MEMBERS;
/// The same for its own open points: 20 listed and 20 retired, in each of two periods.
const MAX_OPEN: usize = 80;
/// The same for the clients that it has revoked.
const MAX_REVOKED: usize = 128;

/// Keeps `failed_ports` at the number of ports where no backend has answered twice in a row.
pub(super) async fn keep_probing(service: &Running, failed_ports: &AtomicU32) {
    let mut before = 0;
    loop {
        let ports = service.setup().ports.clone();
        ports.check(&service.network.config().host, false).await;
        let mut answers = BTreeMap::<u16, bool>::new();
        for (port, _, failure) in ports.report() {
            *answers.entry(port).or_default() |= failure.is_none();
        }
        let failed = answers.values().filter(|&&answers| !answers).count() as u32;
        failed_ports.store(failed.min(before), Relaxed);
        before = failed;
        sleep(PROBE_INTERVAL).await;
    }
}

impl Membership<'_> {
    pub(super) fn report(&self, view: &View) -> Report {
        let service = self.service;
        let setup = service.setup();
        let has_points = service.health.points_listed.load(Relaxed) > 0;
        let offers_points = has_points && !service.withdrawal.is_withdrawn();
        let failed_ports = self.failed_ports.load(Relaxed);
        let is_publishing = self.member.role() != Role::Follower;
        let describe = |(index, &(period, _)): (usize, &(TimePeriod, _))| {
            let listing = self.own.of(period).borrow().clone();
            let listing = listing
                .filter(|it| offers_points && it.authorized_clients == setup.authorized_clients);
            let (offer, points) = listing.map(|it| (it.offer, it.points)).unwrap_or_default();
            PeriodReport {
                number: period.interval_num(),
                by_clock: view.shared_random_age(period, service.network.now()).as_secs(),
                signed: self.member.signed(period.interval_num()),
                offer,
                points,
                held: if is_publishing { self.held(index) } else { Vec::new() },
            }
        };
        let revoked = setup.config.revoked_clients.iter().take(MAX_REVOKED);
        let requests = setup.admission.requests();
        Report {
            health: match () {
                () if service.withdrawal.is_draining() => MemberHealth::Draining,
                () if failed_ports > 0 => MemberHealth::BackendDown,
                () if offers_points => MemberHealth::Serving,
                () => MemberHealth::NoPoints,
            },
            // Points that are up show that it can reach the network.
            can_publish: offers_points
                && service.network.config().publishes_descriptors
                && self.periods.len() == view.publication_periods().len(),
            is_publishing,
            is_private: setup.authorized_clients.is_some(),
            terms: self.terms(&setup),
            failed_ports,
            effort: setup.config.proof_of_work.map_or(0, |_| self.member.ledger.own_effort()),
            open_circuits: service.health.open_circuits.load(Relaxed) as u32,
            queued: setup.admission.queued() as u32,
            launched: requests.pass.launched + requests.work.launched,
            passes_issued: setup.issuer().map_or(0, Passes::issued),
            limit: service.limit().map(|limit| limit.kind()),
            periods: self.periods.iter().enumerate().map(describe).collect(),
            revoked: revoked.map(|key| *key.as_bytes()).collect(),
            open_points: lock(&self.member.open_points).iter().take(MAX_OPEN).cloned().collect(),
        }
    }

    /// The clients that this machine admits, and that a living member has revoked.
    pub(super) fn revoked_elsewhere(&self) -> Vec<ClientPublicKey> {
        let revoked = self.roster.alive().flat_map(|other| &other.report.revoked);
        let revoked: HashSet<_> = revoked.collect();
        let setup = self.service.setup();
        let admitted = setup.authorized_clients.as_deref().unwrap_or_default().iter();
        admitted.filter(|key| revoked.contains(key.as_bytes())).copied().collect()
    }

    /// A digest of the settings that a descriptor states for all of its points.
    pub(super) fn terms(&self, setup: &Setup) -> [u8; 16] {
        let network = self.service.network.config();
        let switches = [
            network.single_onion,
            network.post_quantum != PostQuantum::Off,
            setup.config.proof_of_work.is_some(),
            setup.config.passes.is_some(),
            setup.authorized_clients.is_some(),
        ];
        let mut settings = switches.map(u8::from).to_vec();
        for client in setup.authorized_clients.as_deref().unwrap_or_default() {
            settings.extend(client.as_bytes());
        }
        self.member.ledger.digest(&settings)
    }

    /// How many directories of the period at `index` have each point.
    fn held(&self, index: usize) -> Vec<([u8; 4], u8)> {
        let directories = lock(&self.service.health.held_points).get(index).cloned();
        let mut counts = BTreeMap::<_, u8>::new();
        for directory in directories.unwrap_or_default() {
            for point in lock(&directory).iter() {
                let count = counts.entry(short_name(point)).or_default();
                *count = count.saturating_add(1);
            }
        }
        counts.into_iter().take(MAX_HELD).collect()
    }
}

#[cfg(test)]
mod tests {
    use tearless_proto::onion::IntroductionPoint;
    use tearless_proto::{LinkSpecifiers, RelayIdentity};

    use super::*;
    use crate::cluster::record::{OpenPoint, PointName, Record};
    use crate::cluster::seal::RecordKey;
    use crate::cluster::store::MAX_RECORD_LEN;

    #[test]
    fn a_record_with_every_list_at_its_limit_fits_in_the_store() {
        let addresses = ["192.0.2.1:1", "[2001:db8::1]:1"].map(|it| it.parse().unwrap());
        let relay = RelayIdentity { rsa: [1; 20], ed25519: Some([1; 32]) };
        let point = IntroductionPoint {
            specifiers: LinkSpecifiers::new(&addresses, relay),
            onion_key: [1; 32],
            auth_key: [1; 32],
            encryption_key: [1; 32],
        };
        let held = vec![([1; 4], 1); MAX_HELD];
        let period = PeriodReport { points: vec![point; 20], held, ..PeriodReport::default() };
        let name = PointName { relay: [1; 20], key: [1; 4] };
        let mut record = Record { voided: vec![[1; 8]; 8], ..Record::default() };
        record.presence.echoes = vec![([1; 8], 1); 2 * MAX_MEMBERS];
        record.report.periods = vec![period; 2];
        record.report.open_points = vec![OpenPoint { name, auth_seed: [1; 32].into() }; MAX_OPEN];
        record.report.revoked = vec![[1; 32]; MAX_REVOKED];
        // Two pass keys and their counts take less than this.
        let with_pass_keys = [&record.encode()[..], &[0; 300]].concat();
        assert!(RecordKey::new(&[1; 32]).seal(&with_pass_keys).len() <= MAX_RECORD_LEN);
    }
}
