//! Cells as they cross a link of protocol 4 or 5
//! (<https://spec.torproject.org/tor-spec/cell-packet-format.html>).

pub use crate::command::LinkCommand;

/// The payload size of a fixed-length cell.
pub const PAYLOAD_LEN: usize = 509;

/// The payload of a fixed-length cell.
pub type Payload = [u8; PAYLOAD_LEN];

/// A fixed-length cell whose circuit is known from context.
#[derive(Clone)]
pub struct Cell {
    /// What the cell is.
    pub command: LinkCommand,
    /// Its contents.
    pub payload: Payload,
}

impl Cell {
    /// A cell holding `body`, filled up with zeros. The body must fit.
    pub fn new(command: LinkCommand, body: &[u8]) -> Self {
        let mut payload = [0; PAYLOAD_LEN];
        payload[..body.len()].copy_from_slice(body);
        Self { command, payload }
    }
}

/// A cell of either kind, borrowed from a link's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// The circuit, or 0 for the link itself.
    pub circuit: u32,
    /// What the cell is.
    pub command: LinkCommand,
    /// Its contents.
    pub body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Splits the first cell off `bytes`, if all of it has arrived.
    pub fn split(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (circuit, rest) = bytes.split_first_chunk()?;
        Self::split_after_id(u32::from_be_bytes(*circuit), rest)
    }

    /// Splits off a cell that comes before the versions are agreed, whose circuit id has two bytes.
    pub(crate) fn split_first(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (circuit, rest) = bytes.split_first_chunk()?;
        Self::split_after_id(u16::from_be_bytes(*circuit).into(), rest)
    }

    fn split_after_id(circuit: u32, bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (&command, rest) = bytes.split_first()?;
        let command = LinkCommand(command);
        let (body, rest) = if command.has_variable_length() {
            let (len, rest) = rest.split_first_chunk()?;
            rest.split_at_checked(u16::from_be_bytes(*len).into())?
        } else {
            rest.split_at_checked(PAYLOAD_LEN)?
        };
        Some((Self { circuit, command, body }, rest))
    }

    /// Appends the cell to `out`. The body must fit the kind of cell.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.circuit.to_be_bytes());
        out.push(self.command.0);
        if self.command.has_variable_length() {
            out.extend_from_slice(&(self.body.len() as u16).to_be_bytes());
            out.extend_from_slice(self.body);
        } else {
            let end = out.len() + PAYLOAD_LEN;
            out.extend_from_slice(self.body);
            out.resize(end, 0);
        }
    }
}
