//! The parts of a service that follow from its configuration. A new configuration keeps those that
//! it does not change, so a reload during a flood loses neither the queue nor the suggested effort.

use std::sync::Arc;

use tearless_circuits::Network;
use tearless_proto::onion::{ClientPublicKey, Defences, Descriptor};
use tokio::sync::watch;
use tor_hscrypto::pk::HsId;

use crate::admission::{self, Admission};
use crate::backend::Ports;
use crate::{Config, OpenError, Passes, Running, rendezvous};

pub(crate) struct Setup {
    pub(crate) config: Config,
    /// Its authorised clients, in order and each once.
    pub(crate) audience: Option<Arc<[ClientPublicKey]>>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) ports: Arc<Ports>,
    /// Kept while passes are off, so that their files are never open twice.
    passes: Option<Passes>,
}

impl Setup {
    pub(crate) fn new(
        config: Config,
        old: Option<&Self>,
        address: HsId,
        network: &Network,
        defences: &watch::Sender<Defences>,
    ) -> Result<Self, OpenError> {
        let audience = config.authorized_clients.clone().map(|mut clients| {
            clients.sort_unstable();
            clients.dedup();
            Arc::<[_]>::from(clients)
        });
        let room = Descriptor::room_for_clients(config.introduction_points);
        if audience.as_ref().is_some_and(|clients| clients.len() > room) {
            return Err(OpenError::TooManyClients(room));
        }
        let clock = network.config().host.clock;
        let mut passes = old.and_then(|old| old.passes.clone());
        match (&passes, config.passes.clone()) {
            (Some(passes), Some(terms)) => passes.reconfigure(terms),
            (None, Some(terms)) => {
                let directory = config.directory.as_deref();
                passes = Some(Passes::open(directory, address, terms, defences.clone(), clock)?);
            }
            (_, None) => {}
        }
        let admits =
            |config: &Config| (config.proof_of_work, config.passes.is_some(), config.threads);
        let admission = match old.filter(|old| admits(&old.config) == admits(&config)) {
            Some(old) => old.admission.clone(),
            None => Admission::new(
                config.proof_of_work,
                config.passes.as_ref().and(passes.as_ref()).map(Passes::store),
                network.config().post_quantum,
                config.threads.max(1),
                clock,
            ),
        };
        let ports = match old.filter(|old| old.config.ports == config.ports) {
            Some(old) => old.ports.clone(),
            None => Ports::new(&config.ports).into(),
        };
        Ok(Self { config, audience, admission, ports, passes })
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

impl Running {
    /// Runs the tasks of the current parts. Never returns.
    pub(crate) async fn follow_setup(self: &Arc<Self>) {
        let admit = async {
            loop {
                let setup = self.setup();
                let is_replaced = |new: &Arc<Setup>| !Arc::ptr_eq(&new.admission, &setup.admission);
                self.until_setup(is_replaced, self.admit(&setup)).await;
            }
        };
        let resolve = async {
            loop {
                let ports = self.setup().ports.clone();
                let is_replaced = |new: &Arc<Setup>| !Arc::ptr_eq(&new.ports, &ports);
                self.until_setup(is_replaced, ports.keep_resolved()).await;
            }
        };
        tokio::join!(admit, resolve);
    }

    async fn until_setup(&self, ends: impl FnMut(&Arc<Setup>) -> bool, task: impl Future) {
        let mut setups = self.setup.subscribe();
        tokio::select! {
            _ = task => {}
            _ = setups.wait_for(ends) => {}
        }
    }

    async fn admit(self: &Arc<Self>, setup: &Setup) {
        self.defences.send_if_modified(|defences| {
            let before = defences.clone();
            defences.pow.take_if(|_| setup.config.proof_of_work.is_none());
            if setup.passes().is_none() {
                defences.pass_keys = Default::default();
            }
            *defences != before
        });
        let meet = |request, launch, displaced| {
            tokio::spawn(rendezvous::meet(self.clone(), Box::new(request), launch, displaced));
        };
        let rotate = async {
            if let Some(passes) = setup.passes() {
                passes.keep_rotating().await;
            }
        };
        let is_held_up = || self.network.link_state().is_held_up();
        tokio::join!(
            admission::keep_launching(&setup.admission, &self.defences, self, is_held_up, meet),
            rotate
        );
    }
}
