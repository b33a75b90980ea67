//! The parts of a service that follow from its configuration. A new configuration keeps those that
//! it does not change, so a reload during a flood loses neither the queue nor the suggested effort.

use std::sync::Arc;
use std::time::SystemTime;

use tearless_circuits::Network;
use tearless_proto::onion::{ClientPublicKey, Defences};
use tokio::sync::watch;

use crate::admission::Admission;
use crate::backend::VirtualPorts;
use crate::cluster::Member;
use crate::cluster::ledger::{SharedPasses, SharedSeeds};
use crate::config::{Config, OpenError};
use crate::keys::Identity;
use crate::passes::{KeyHome, Passes};
use crate::replay::{CredentialStores, LocalSeeds};

pub(crate) struct Setup {
    pub(crate) config: Config,
    /// Its authorised clients, in order and each once.
    pub(crate) authorized_clients: Option<Arc<[ClientPublicKey]>>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) ports: Arc<VirtualPorts>,
    /// Set if it is in a cluster. No new configuration changes this.
    pub(crate) member: Option<Arc<Member>>,
    /// This is kept while passes are off, so that their files are never open twice.
    passes: Option<Passes>,
}

impl Setup {
    pub(crate) fn new(
        config: Config,
        old: Option<&Self>,
        identity: &Identity,
        network: &Network,
        defences: &watch::Sender<Defences>,
    ) -> Result<Self, OpenError> {
        let authorized_clients = config.authorized_clients.clone().map(|mut clients| {
            clients.sort_unstable();
            clients.dedup();
            Arc::<[_]>::from(clients)
        });
        config.check_room_for_clients()?;
        let clock = network.config().host.clock;
        let join = |cluster| Member::new(cluster, &identity.cluster_secret(), network.now()).into();
        let member: Option<Arc<Member>> = match old {
            Some(old) => old.member.clone(),
            None => config.cluster.as_ref().map(join),
        };
        let mut passes = old.and_then(|old| old.passes.clone());
        match (&passes, config.passes.clone()) {
            (Some(passes), Some(pass_config)) => passes.reconfigure(pass_config),
            (None, Some(pass_config)) => {
                if member.is_none() && config.leaves_pass_keys_behind() {
                    tracing::warn!(
                        "The pass keys in {:?} cannot be written to, so they are left as they are. \
                         Making a new pass key; visitors will have to earn new passes.",
                        config.directory.clone().unwrap_or_default()
                    );
                }
                let home = match (&member, config.home_of_passes()) {
                    (Some(_), _) => KeyHome::Cluster,
                    (None, Some(directory)) => KeyHome::Directory(directory),
                    (None, None) => KeyHome::Memory,
                };
                let address = identity.address;
                passes = Some(Passes::open(home, address, pass_config, defences.clone(), network)?);
            }
            (_, None) => {}
        }
        let admits = |config: &Config| (config.proof_of_work, config.passes.is_some());
        let admission = match old.filter(|old| admits(&old.config) == admits(&config)) {
            Some(old) => old.admission.clone(),
            None => Admission::new(
                config.proof_of_work,
                credential_stores(&config, passes.as_ref(), member.as_deref(), network.now()),
                network.config().post_quantum,
                config.threads.max(1),
                clock,
            ),
        };
        admission.set_max_threads(config.threads);
        let ports = match old.filter(|old| old.config.ports == config.ports) {
            Some(old) => old.ports.clone(),
            None => VirtualPorts::new(&config.ports).into(),
        };
        Ok(Self { config, authorized_clients, admission, ports, member, passes })
    }

    /// Its passes, if it has ever had them on. Clients with an older descriptor still ask for some,
    /// and are refused without losing their circuits.
    pub(crate) fn issuer(&self) -> Option<&Passes> {
        self.passes.as_ref()
    }

    /// Its passes, if it has them on.
    pub(crate) fn passes(&self) -> Option<&Passes> {
        self.config.passes.as_ref().and(self.passes.as_ref())
    }
}

/// Chooses where the proofs and passes that `config` accepts are recorded.
fn credential_stores(
    config: &Config,
    passes: Option<&Passes>,
    member: Option<&Member>,
    now: SystemTime,
) -> CredentialStores {
    let mut stores = CredentialStores { seeds: None, passes: None };
    if config.proof_of_work.is_some() {
        stores.seeds = match member {
            Some(member) => Some(Box::new(SharedSeeds(member.ledger.clone()))),
            None => Some(Box::new(LocalSeeds::new(now))),
        };
    }
    if let Some(passes) = passes.filter(|_| config.passes.is_some()) {
        let keys = passes.store();
        stores.passes = match member {
            Some(member) => Some(Box::new(SharedPasses { ledger: member.ledger.clone(), keys })),
            None => Some(Box::new(keys)),
        };
    }
    stores
}
