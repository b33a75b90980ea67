//! Makes an exit circuit a conflux leg, as tor makes six of its seven spare exit circuits
//! (<https://spec.torproject.org/proposals/329-traffic-splitting.html>).
//!
//! A guard sees the three cells that link a leg, and that legs come and go in pairs. It cannot see
//! the nonce that says which legs belong together. So each of our legs has a nonce of its own, and
//! is a whole set to its exit. The exit then has no other leg to switch to, and streams need no
//! reordering.

use tearless_proto::Violation;
use tearless_proto::relay::Command;

use super::Circuit;
use crate::Error;

const VERSION: u8 = 1;
/// What tor asks of the exit's scheduler by default.
const HIGH_THROUGHPUT: u8 = 3;

impl Circuit {
    /// Links the circuit into a new set. It must be built and unused. Nothing happens unless its
    /// exit offers conflux and has granted congestion control.
    pub async fn link_conflux(&self) -> Result<(), Error> {
        let is_offered = self.path().last().is_some_and(|exit| exit.capabilities.conflux);
        if !is_offered || !self.hops().last().is_some_and(|exit| exit.congestion_control) {
            return Ok(());
        }
        let nonce: [u8; 32] = rand::random();
        let set = [&[VERSION][..], &nonce].concat();
        // Both sequence numbers are zero in a new set.
        let link = [&set[..], &[0; 16], &[HIGH_THROUGHPUT]].concat();
        let linked = self.request(Command::ConfluxLink, link, Command::ConfluxLinked).await?;
        if !linked.starts_with(&set) {
            return Err(Violation::Malformed("CONFLUX_LINKED").into());
        }
        self.record().set_conflux_set(nonce.first_chunk().copied());
        self.act(|circuit| circuit.send(Command::ConfluxLinkedAck, Vec::new()))
    }

    /// Keeps `other` open for as long as this circuit is held, as the two legs of a set would be.
    pub fn pair_with(&self, other: Circuit) {
        self.0.other_leg.get_or_init(|| other);
    }

    /// The circuit that it has been paired with.
    pub fn other_leg(&self) -> Option<&Circuit> {
        self.0.other_leg.get()
    }
}
