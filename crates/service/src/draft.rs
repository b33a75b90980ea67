//! All that is needed to write a descriptor, which takes a tenth of the room of its text
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>).

use std::sync::Arc;
use std::time::SystemTime;

use tearless_proto::onion::{
    BlindedSecret, ClientPublicKey, Descriptor, DescriptorError, Publication,
};

pub(crate) struct Draft {
    pub(crate) descriptor: Descriptor,
    pub(crate) clients: Option<Arc<[ClientPublicKey]>>,
    pub(crate) single_onion: bool,
    pub(crate) keys: Arc<BlindedSecret>,
}

impl Draft {
    /// Encrypts and signs it, with a new salt each time, as tor does.
    pub(crate) fn encode(&self, now: SystemTime) -> Result<String, DescriptorError> {
        let publication =
            Publication { clients: self.clients.as_deref(), single_onion: self.single_onion };
        self.descriptor.encode_as(publication, &self.keys, now, &mut rand::rng())
    }
}
