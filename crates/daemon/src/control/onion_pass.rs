//! ONIONPASS_GRANT and ONIONPASS_ROTATE, which are Tearless's own (`docs/reference/control.md`).

use std::ops::RangeInclusive;

use tearless_onion::service::GrantError;
use tearless_onion::wallet::MAX_BATCH;
use tearless_onion::{HsId, Service};
use tearless_torrc::key_text::parse_address;

use super::reply::{Code, Reply};
use super::syntax::Command;
use crate::services::Services;

const COUNTS: RangeInclusive<u32> = 1..=MAX_BATCH as u32;

/// The daemon's onion services, as issuers of passes.
pub(super) trait PassIssuers: Send + Sync {
    /// Lets the visitor on `circuit`, as `HiddenServiceExportCircuitID` numbers them, have `count`
    /// passes.
    fn grant(&self, circuit: u32, count: u32) -> Result<(), PassRefusal>;

    /// Makes the service at `address` issue under a new key.
    fn rotate(&self, address: HsId) -> Result<(), PassRefusal>;
}

#[derive(Debug)]
pub(super) enum PassRefusal {
    UnknownCircuit,
    UnknownService,
    /// `HiddenServiceOnionPass` is off or, for a grant, is not `application`.
    NotEnabled,
    Failed(String),
}

impl PassIssuers for Services {
    fn grant(&self, circuit: u32, count: u32) -> Result<(), PassRefusal> {
        let issuers = issuers(self);
        let mut outcomes = issuers.iter().map(|issuer| issuer.grant_passes(circuit, count));
        match outcomes.find(|outcome| *outcome != Err(GrantError::UnknownCircuit)) {
            None if issuers.is_empty() => Err(PassRefusal::NotEnabled),
            None => Err(PassRefusal::UnknownCircuit),
            Some(outcome) => {
                outcome.map_err(|error| PassRefusal::Failed(format!("Not granted: {error}")))
            }
        }
    }

    fn rotate(&self, address: HsId) -> Result<(), PassRefusal> {
        let issuers = issuers(self);
        match issuers.iter().find(|issuer| issuer.address() == address) {
            None if issuers.is_empty() => Err(PassRefusal::NotEnabled),
            None => Err(PassRefusal::UnknownService),
            Some(issuer) => {
                issuer.rotate_pass_key().map_err(|error| PassRefusal::Failed(error.to_string()))
            }
        }
    }
}

/// The services that have passes on.
fn issuers(services: &Services) -> Vec<Service> {
    let all = services.all().into_iter().map(|hosted| hosted.service);
    all.filter(|service| service.config().passes.is_some()).collect()
}

pub(super) fn grant(command: &Command<'_>, issuers: &dyn PassIssuers) -> Result<Reply, Reply> {
    let [circuit, count] = command.exactly(["a circuit", "a count"])?;
    let circuit = circuit.parse().map_err(|_| command.misused("the circuit is a 32-bit number"))?;
    let count = count.parse().ok().filter(|count| COUNTS.contains(count)).ok_or_else(|| {
        command.misused(&format!("the count is from {} to {}", COUNTS.start(), COUNTS.end()))
    })?;
    reply(issuers.grant(circuit, count), "application")
}

pub(super) fn rotate(command: &Command<'_>, issuers: &dyn PassIssuers) -> Result<Reply, Reply> {
    let [address] = command.exactly(["one onion address"])?;
    let address = parse_address(address);
    let address = address.ok_or_else(|| command.misused("that is not an onion address"))?;
    reply(issuers.rotate(address), "pow or application")
}

fn reply(outcome: Result<(), PassRefusal>, modes: &str) -> Result<Reply, Reply> {
    outcome.map(|()| Reply::ok()).map_err(|refusal| match refusal {
        PassRefusal::UnknownCircuit => {
            Reply::new(Code::UnknownEntity, "No visitor has that circuit")
        }
        PassRefusal::UnknownService => {
            Reply::new(Code::UnknownEntity, "No service with passes has that address")
        }
        PassRefusal::NotEnabled => Reply::new(
            Code::Failed,
            format!("Passes are not enabled; set HiddenServiceOnionPass to {modes}"),
        ),
        PassRefusal::Failed(cause) => Reply::new(Code::Failed, cause),
    })
}
