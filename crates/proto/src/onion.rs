//! Onion services (rend-spec-v3): descriptors, introduction and rendezvous.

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
pub use introduce::{
    Cookie, Credential, IntroduceSealer, Introduction, PendingRendezvous, RendezvousPoint,
    RequestId, Sealed,
};
pub use period::{Blinded, BlindedSecret, Subcredential};
pub use pow::{BadWork, MAX_EFFORT, PowParams, Proof, Puzzle, Seed, Work};
