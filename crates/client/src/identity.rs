//! All that a client has learnt from onion services since the last NEWNYM
//! (<https://spec.torproject.org/control-spec/commands.html#signal>).
//!
//! NEWNYM does not clear this, but puts a new one in its place. A request holds on to the identity
//! under which it was made, so whatever it learns later cannot reach the new one.

pub(crate) mod descriptors;
pub(crate) mod purses;
pub(crate) mod suspects;
pub(crate) mod tally;

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tearless_host::lock;
use tokio::sync::watch;
use tor_hscrypto::pk::HsId;

use crate::isolation::{IsolationToken, Party};
use crate::solver::{BackgroundSolvers, Solver};
use crate::wallet::Wallet;
use descriptors::{Descriptors, SharedRecord};
use purses::{Purse, Purses};
use tally::Tally;

pub(crate) struct Identity {
    /// How many came before it.
    pub(crate) number: u64,
    pub(crate) descriptors: Descriptors,
    pub(crate) purses: Purses,
    pub(crate) tally: Tally,
    /// A budget that a site has used up would show through NEWNYM, so the solvers are replaced too.
    solver: Mutex<Arc<Solver>>,
    background: BackgroundSolvers,
    has_ended: watch::Sender<bool>,
}

impl Identity {
    /// `threads` is the most that solve the proof of work for one connection.
    pub(crate) fn first(wallet: Arc<Wallet>, threads: usize) -> Self {
        Self::new(0, Descriptors::default(), wallet, threads)
    }

    fn new(number: u64, descriptors: Descriptors, wallet: Arc<Wallet>, threads: usize) -> Self {
        Self {
            number,
            descriptors,
            purses: Purses::new(wallet),
            tally: Tally::default(),
            solver: Mutex::new(Solver::for_connecting(threads).into()),
            background: BackgroundSolvers::new(),
            has_ended: watch::Sender::new(false),
        }
    }

    /// Ends its earning, and returns the next identity, which has only its keys to private services.
    pub(crate) fn end(&self, wallet: Arc<Wallet>, threads: usize) -> Self {
        self.has_ended.send_replace(true);
        Self::new(self.number + 1, self.descriptors.successor(), wallet, threads)
    }

    /// A puzzle that is being solved keeps the threads that it has.
    pub(crate) fn set_threads(&self, threads: usize) {
        *lock(&self.solver) = Solver::for_connecting(threads).into();
    }

    pub(crate) async fn ended(&self) {
        drop(self.has_ended.subscribe().wait_for(|&ended| ended).await);
    }
}

/// Who asks for a service. It decides which state the request may use.
#[derive(Clone)]
pub(crate) struct Requester {
    pub(crate) identity: Arc<Identity>,
    pub(crate) token: IsolationToken,
    pub(crate) party: Party,
}

impl Requester {
    pub(crate) fn new(identity: Arc<Identity>, token: IsolationToken, party: Party) -> Self {
        Self { token: token.under_identity(identity.number), identity, party }
    }

    pub(crate) fn descriptor_record(&self, address: HsId) -> SharedRecord {
        let embedder = (self.party == Party::Third).then_some(self.token);
        self.identity.descriptors.record(address, embedder)
    }

    /// What a page embeds must not use up the budget of the sites that the user asks for.
    pub(crate) fn solver_for_connecting(&self) -> Arc<Solver> {
        match self.party {
            Party::First => lock(&self.identity.solver).clone(),
            Party::Third => self.background_solver(),
        }
    }

    pub(crate) fn background_solver(&self) -> Arc<Solver> {
        self.identity.background.of(self.token)
    }

    /// Its passes for the service. There are none once the identity has ended.
    pub(crate) async fn purse(&self, address: HsId, now: SystemTime) -> Option<Arc<Purse>> {
        let identity = self.identity.clone();
        let token = self.token;
        let found = tokio::task::spawn_blocking(move || identity.purses.find(token, address, now));
        found.await.ok().filter(|_| !*self.identity.has_ended.borrow())
    }
}
