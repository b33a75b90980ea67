//! The numbers that say what a cell is
//! (<https://spec.torproject.org/tor-spec/cell-packet-format.html>) and what a relay message is
//! (<https://spec.torproject.org/tor-spec/relay-cells.html>).
//!
//! Relay commands from 224 on are ours. `docs/spec/post-quantum-upgrade.md` and
//! `docs/spec/onion-pass.md` specify them.

/// The command byte of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkCommand(pub u8);

#[allow(missing_docs)]
impl LinkCommand {
    pub const PADDING: Self = Self(0);
    pub const RELAY: Self = Self(3);
    pub const DESTROY: Self = Self(4);
    pub const CREATE_FAST: Self = Self(5);
    pub const CREATED_FAST: Self = Self(6);
    pub(crate) const VERSIONS: Self = Self(7);
    pub const NETINFO: Self = Self(8);
    pub const RELAY_EARLY: Self = Self(9);
    pub const CREATE2: Self = Self(10);
    pub const CREATED2: Self = Self(11);
    pub const PADDING_NEGOTIATE: Self = Self(12);
    pub const VPADDING: Self = Self(128);
    pub const CERTS: Self = Self(129);
    pub const AUTH_CHALLENGE: Self = Self(130);
    pub const AUTHENTICATE: Self = Self(131);

    pub(crate) fn has_variable_length(self) -> bool {
        self == Self::VERSIONS || self.0 >= 128
    }
}

/// The relay commands that we know. Any other ends the circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Command {
    Begin = 1,
    Data = 2,
    End = 3,
    Connected = 4,
    Sendme = 5,
    Truncated = 9,
    Drop = 10,
    Resolve = 11,
    Resolved = 12,
    BeginDir = 13,
    Extend2 = 14,
    Extended2 = 15,
    ConfluxLink = 19,
    ConfluxLinked = 20,
    ConfluxLinkedAck = 21,
    EstablishIntro = 32,
    EstablishRendezvous = 33,
    Introduce1 = 34,
    Introduce2 = 35,
    Rendezvous1 = 36,
    Rendezvous2 = 37,
    IntroEstablished = 38,
    RendezvousEstablished = 39,
    IntroduceAck = 40,
    PaddingNegotiate = 41,
    PaddingNegotiated = 42,
    Xoff = 43,
    Xon = 44,
    KemKey = 224,
    KemCiphertext = 225,
    Token1 = 226,
    Token2 = 227,
    Upgrade = 228,
}

impl Command {
    pub(crate) fn from_byte(byte: u8) -> Option<Self> {
        use Command::*;
        #[rustfmt::skip]
        const ALL: [Command; 33] = [
            Data, Sendme, Begin, End, Connected, Truncated, Drop, Resolve, Resolved, BeginDir,
            Extend2, Extended2, EstablishIntro, EstablishRendezvous, Introduce1, Introduce2,
            Rendezvous1, Rendezvous2, IntroEstablished, RendezvousEstablished, IntroduceAck,
            PaddingNegotiate, PaddingNegotiated, Xoff, Xon, KemKey, KemCiphertext, Token1, Token2,
            Upgrade, ConfluxLink, ConfluxLinked, ConfluxLinkedAck,
        ];
        ALL.into_iter().find(|&command| command as u8 == byte)
    }

    /// Whether the command always concerns a stream. SENDME does only sometimes, in version 0.
    pub(crate) const fn names_a_stream(self) -> bool {
        use Command::*;
        matches!(self, Begin | Data | End | Connected | Resolve | Resolved | BeginDir | Xoff | Xon)
    }
}
