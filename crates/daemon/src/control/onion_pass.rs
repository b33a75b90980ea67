//! ONIONPASS_GRANT, ONIONPASS_ROTATE and the ONIONPASS event, which are Tearless's own.

use std::ops::RangeInclusive;
use std::pin::Pin;

use safelog::DisplayRedacted;
use tor_hscrypto::pk::HsId;

use super::Events;
use super::reply::{Code, Reply};
use super::syntax::Command;

const COUNTS: RangeInclusive<u32> = 1..=100;

/// Ends once the new key is in use.
pub(crate) type Rotation<'a> = Pin<Box<dyn Future<Output = Result<(), Refusal>> + Send + 'a>>;

/// The daemon's onion services, as issuers of passes.
pub(crate) trait Passes: Send + Sync {
    /// Lets the visitor on `circuit`, as `HiddenServiceExportCircuitID` numbers them, have `count`
    /// passes.
    fn grant(&self, circuit: u32, count: u32) -> Result<(), Refusal>;

    /// Makes the service at `address` issue under a new key.
    fn rotate(&self, address: HsId) -> Rotation<'_>;
}

#[derive(Debug)]
#[cfg_attr(not(test), allow(dead_code, reason = "no service issues passes"))]
pub(crate) enum Refusal {
    UnknownCircuit,
    UnknownService,
    /// `HiddenServiceOnionPass` is off or, for a grant, is not `application`.
    NotEnabled,
    Failed(String),
}

#[cfg_attr(not(test), allow(dead_code, reason = "no service issues passes"))]
pub(crate) enum PassEvent {
    Issued { circuit: u32, count: u32 },
    Rotated,
}

/// A daemon none of whose services issues passes.
pub(crate) struct PassesOff;

impl Passes for PassesOff {
    fn grant(&self, _: u32, _: u32) -> Result<(), Refusal> {
        Err(Refusal::NotEnabled)
    }

    fn rotate(&self, _: HsId) -> Rotation<'_> {
        Box::pin(async { Err(Refusal::NotEnabled) })
    }
}

impl Events {
    /// Reports what the service at `address` has done.
    #[cfg_attr(not(test), allow(dead_code, reason = "no service issues passes"))]
    pub(crate) fn onion_pass(&self, address: HsId, event: PassEvent) {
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

pub(super) async fn rotate(command: &Command<'_>, passes: &dyn Passes) -> Result<Reply, Reply> {
    let [address] = command.exactly(["one onion address"])?;
    let address = parse_address(address);
    let address = address.ok_or_else(|| command.misused("that is not an onion address"))?;
    reply(passes.rotate(address).await, "pow or application")
}

fn reply(outcome: Result<(), Refusal>, modes: &str) -> Result<Reply, Reply> {
    outcome.map(|()| Reply::ok()).map_err(|refusal| match refusal {
        Refusal::UnknownCircuit => Reply::new(Code::UnknownEntity, "No visitor has that circuit"),
        Refusal::UnknownService => Reply::new(Code::UnknownEntity, "No service has that address"),
        Refusal::NotEnabled => Reply::new(
            Code::Failed,
            format!("Passes are not enabled; set HiddenServiceOnionPass to {modes}"),
        ),
        Refusal::Failed(cause) => Reply::new(Code::Failed, cause),
    })
}

/// With or without `.onion`, in any letter case.
pub(super) fn parse_address(text: &str) -> Option<HsId> {
    let text = text.to_ascii_lowercase();
    format!("{}.onion", text.strip_suffix(".onion").unwrap_or(&text)).parse().ok()
}

/// Without `.onion`, as in all of tor's commands and events.
pub(super) fn bare(address: HsId) -> String {
    address.display_unredacted().to_string().trim_end_matches(".onion").to_owned()
}
