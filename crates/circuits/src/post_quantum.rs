//! How much of the post-quantum upgrade is wanted, and what that asks of each hop.

use tearless_channel::Error;
use tearless_proto::Target;

/// The `PostQuantum` option. Each level includes the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PostQuantum {
    /// The upgrade is neither offered nor asked for.
    Off,
    /// It runs with every relay, client and service that has it.
    #[default]
    Auto,
    /// Onion connections without it fail.
    Required,
    /// So do circuits with a relay that does not prove its ML-KEM onion key.
    Strict,
}

impl PostQuantum {
    /// Leaves in `hops` only what is to be used. It never changes which relays they are.
    pub(crate) fn apply(self, hops: &mut [Target]) -> Result<(), Error> {
        // A lone hop hides nobody. It fetches the signed directory, in which the keys are.
        let must_prove = self == Self::Strict && hops.len() > 1;
        for hop in hops {
            hop.capabilities.post_quantum &= self != Self::Off;
            hop.kem_key.take_if(|_| !must_prove);
            if must_prove && hop.kem_key.is_none() {
                return Err(Error::NotPostQuantum);
            }
        }
        Ok(())
    }
}
