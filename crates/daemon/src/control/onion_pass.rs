//! ONIONPASS_GRANT, ONIONPASS_ROTATE and the ONIONPASS event, which are Tearless's own.

use std::ops::RangeInclusive;

use tearless_service::{GrantError, PassEvent};
use tearless_torrc::key_text::{bare, parse_address};
use tokio::sync::broadcast::{self, error::RecvError};
use tor_hscrypto::pk::HsId;

use super::Events;
use super::reply::{Code, Reply};
use super::syntax::Command;
use crate::daemon::Daemon;

const COUNTS: RangeInclusive<u32> = 1..=100;

/// The daemon's onion services, as issuers of passes.
pub(crate) trait Passes: Send + Sync {
    /// Lets the visitor on `circuit`, as `HiddenServiceExportCircuitID` numbers them, have `count`
    /// passes.
    fn grant(&self, circuit: u32, count: u32) -> Result<(), Refusal>;

    /// Makes the service at `address` issue under a new key.
    fn rotate(&self, address: HsId) -> Result<(), Refusal>;
}

#[derive(Debug)]
pub(crate) enum Refusal {
    UnknownCircuit,
    UnknownService,
    /// `HiddenServiceOnionPass` is off or, for a grant, is not `application`.
    NotEnabled,
    Failed(String),
}

impl Passes for Daemon {
    fn grant(&self, circuit: u32, count: u32) -> Result<(), Refusal> {
        let issuers = self.services.issuers();
        let mut outcomes = issuers.iter().map(|issuer| issuer.grant(circuit, count));
        match outcomes.find(|outcome| *outcome != Err(GrantError::UnknownCircuit)) {
            None if issuers.is_empty() => Err(Refusal::NotEnabled),
            None => Err(Refusal::UnknownCircuit),
            Some(outcome) => {
                outcome.map_err(|error| Refusal::Failed(format!("Not granted: {error}")))
            }
        }
    }

    fn rotate(&self, address: HsId) -> Result<(), Refusal> {
        let issuers = self.services.issuers();
        match issuers.iter().find(|issuer| issuer.address() == address) {
            None if issuers.is_empty() => Err(Refusal::NotEnabled),
            None => Err(Refusal::UnknownService),
            Some(issuer) => issuer.rotate().map_err(|error| Refusal::Failed(error.to_string())),
        }
    }
}

impl Events {
    /// Reports all that one service does with passes, for as long as it exists.
    pub(crate) async fn follow_passes(
        self,
        address: HsId,
        mut events: broadcast::Receiver<PassEvent>,
    ) {
        loop {
            match events.recv().await {
                Ok(event) => self.onion_pass(address, event),
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return,
            }
        }
    }

    /// Reports what the service at `address` has done.
    pub(super) fn onion_pass(&self, address: HsId, event: PassEvent) {
        let address = bare(address);
        let text = match event {
            PassEvent::Issued { circuit, count } => {
                format!("ISSUED {address} Circuit={circuit} Count={count}")
            }
            PassEvent::Rotated => format!("ROTATED {address}"),
        };
        self.emit("ONIONPASS", &text);
    }
}

pub(super) fn grant(command: &Command<'_>, passes: &dyn Passes) -> Result<Reply, Reply> {
    let [circuit, count] = command.exactly(["a circuit", "a count"])?;
    let circuit = circuit.parse().map_err(|_| command.misused("the circuit is a 32-bit number"))?;
    let count = count.parse().ok().filter(|count| COUNTS.contains(count)).ok_or_else(|| {
        command.misused(&format!("the count is from {} to {}", COUNTS.start(), COUNTS.end()))
    })?;
    reply(passes.grant(circuit, count), "application")
}

pub(super) fn rotate(command: &Command<'_>, passes: &dyn Passes) -> Result<Reply, Reply> {
    let [address] = command.exactly(["one onion address"])?;
    let address = parse_address(address);
    let address = address.ok_or_else(|| command.misused("that is not an onion address"))?;
    reply(passes.rotate(address), "pow or application")
}

fn reply(outcome: Result<(), Refusal>, modes: &str) -> Result<Reply, Reply> {
    outcome.map(|()| Reply::ok()).map_err(|refusal| match refusal {
        Refusal::UnknownCircuit => Reply::new(Code::UnknownEntity, "No visitor has that circuit"),
        Refusal::UnknownService => {
            Reply::new(Code::UnknownEntity, "No service with passes has that address")
        }
        Refusal::NotEnabled => Reply::new(
            Code::Failed,
            format!("Passes are not enabled; set HiddenServiceOnionPass to {modes}"),
        ),
        Refusal::Failed(cause) => Reply::new(Code::Failed, cause),
    })
}
