//! How much of the post-quantum upgrade is wanted, and what that asks of each hop.

use tearless_channel::Error;
use tearless_proto::Target;

use crate::Config;

/// The `PostQuantum` option. Each level includes the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PostQuantum {
    /// The upgrade is neither offered nor asked for.
    Off,
    /// It runs with every client and service that has it, and with relays as
    /// [`Config::post_quantum_relays`] says.
    #[default]
    Auto,
    /// Onion connections without it fail.
    Required,
    /// So do circuits with a relay that does not prove its ML-KEM onion key.
    Strict,
}

impl Config {
    /// Any relay can advertise the upgrade, and whoever takes up the offer is not tor. A guard that
    /// did so would learn which of its clients run Tearless. So the offer alone is never enough.
    /// A pinned post-quantum key shows that this is a network of Tearless nodes anyway.
    fn upgrades_relays(&self) -> bool {
        match self.post_quantum {
            PostQuantum::Off => false,
            PostQuantum::Strict => true,
            _ => self.post_quantum_relays.unwrap_or(self.authorities.pin.is_some()),
        }
    }

    /// Leaves in `hops` only what is to be used. It never changes which relays they are.
    pub(crate) fn apply_post_quantum(&self, hops: &mut [Target]) -> Result<(), Error> {
        // A lone hop hides nobody. It fetches the signed directory, in which the keys are.
        let must_prove = self.post_quantum == PostQuantum::Strict && hops.len() > 1;
        for hop in hops {
            hop.capabilities.post_quantum &= self.upgrades_relays();
            hop.kem_key.take_if(|_| !must_prove);
            if must_prove && hop.kem_key.is_none() {
                return Err(Error::NotPostQuantum);
            }
        }
        Ok(())
    }
}
