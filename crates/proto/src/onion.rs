//! The documents and messages of onion services
//! (<https://spec.torproject.org/rend-spec/index.html>).
//!
//! A service derives a [`BlindedSecret`] for each time period, opens introduction points with
//! [`establish_intro`], and lists them in a [`Descriptor`]. A client starts a
//! [`PendingRendezvous`], which gives it an INTRODUCE1 message. The service reads that as
//! [`Sealed`], opens it into an [`Introduction`], and answers at the rendezvous point. Under a
//! flood, the client first solves a [`Puzzle`] or shows a pass.

mod descriptor;
mod establish;
#[cfg(test)]
pub(crate) mod fuzz;
mod hs_ntor;
mod introduce;
mod period;
mod pow;

pub use descriptor::{
    ClientKey, ClientPublicKey, Defences, Descriptor, DescriptorEnvelope, DescriptorError,
    IntroductionPoint, Publication, ServiceCapabilities,
};
pub use establish::{RateLimit, establish_intro, parse_introduce_ack, verify_establish_intro};
#[cfg(feature = "back-doors")]
pub use introduce::IntroduceSealer;
pub use introduce::{
    Cookie, Credential, Introduction, PendingRendezvous, RendezvousPoint, RequestId, Sealed,
};
pub use period::{Blinded, BlindedSecret, Subcredential};
pub use pow::{BadWork, MAX_EFFORT, PowParams, Proof, Puzzle, Seed, Work};
