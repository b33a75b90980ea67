//! Names what each circuit is for. The roles match tor's circuit purposes
//! (<https://spec.torproject.org/control-spec/replies.html>).

/// What a circuit is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It has one hop, and fetches the consensus and the microdescriptors.
    Directory,
    /// It ends at an exit.
    Exit,
    /// It is built ahead of need, for an onion connection on either side.
    Spare,
    /// A client fetches a service's descriptor over it.
    ClientDirectory,
    /// A client sends INTRODUCE1 over it.
    ClientIntroduction,
    /// A client meets a service over it.
    ClientRendezvous,
    /// A service uploads its descriptor over it.
    ServiceDirectory,
    /// A service receives INTRODUCE2 over it.
    ServiceIntroduction,
    /// A service meets a client over it.
    ServiceRendezvous,
    /// It is built only to see that circuits work, or how well.
    Test,
}

impl Role {
    /// Whether an application's request makes us build it.
    pub fn is_a_clients(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | Exit)
    }

    /// Whether a visitor to an onion service waits for it.
    pub fn is_awaited(self) -> bool {
        use Role::*;
        matches!(self, ClientDirectory | ClientIntroduction | ClientRendezvous | ServiceRendezvous)
    }
}
