//! The cipher of one hop, tor1 or Counter Galois Onion, and how a handshake's output keys it
//! (<https://spec.torproject.org/tor-spec/setting-circuit-keys.html>,
//! <https://spec.torproject.org/proposals/359-cgo-redux.html>).

pub mod tor1;

use std::convert::identity;
use std::fmt;

use subtle::ConstantTimeEq;
use tearless_cgo::{ClientBackward, ClientForward, KeySize, RelayBackward, RelayForward};
use zeroize::Zeroizing;

use crate::cell::{Cell, LinkCommand, Payload};
use crate::crypto::Secret;
use crate::relay::Format;

/// Enough key material for any [`Suite`].
pub(crate) const KEY_MATERIAL_LEN: usize = 244;

/// What a handshake yields.
pub struct KeyMaterial(pub(crate) Secret<KEY_MATERIAL_LEN>);

impl From<[u8; KEY_MATERIAL_LEN]> for KeyMaterial {
    fn from(bytes: [u8; KEY_MATERIAL_LEN]) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

/// A hop's cipher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Suite {
    /// tor1 with a relay.
    Tor1,
    /// tor1 between a client and a service.
    Tor1Onion,
    /// Counter Galois Onion with AES-128.
    Cgo,
    /// Counter Galois Onion with AES-256, which follows the post-quantum upgrade.
    Cgo256,
}

impl Suite {
    /// The layout of relay messages under this cipher.
    pub fn format(self) -> Format {
        match self {
            Self::Tor1 | Self::Tor1Onion => Format::V0,
            Self::Cgo | Self::Cgo256 => Format::V1,
        }
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tor1 | Self::Tor1Onion => "tor1",
            Self::Cgo => "CGO",
            Self::Cgo256 => "CGO-256",
        })
    }
}

/// Which end of a hop we are. A service is the responder of the hop that it shares with a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that began the handshake.
    Initiator,
    /// The end that answered it.
    Responder,
}

/// What a SENDME quotes to prove that a cell arrived.
#[derive(Clone, Copy)]
pub enum SendmeTag {
    /// From a tor1 hop.
    Tor1(tor1::Tag),
    /// From a CGO hop.
    Cgo(tearless_cgo::Tag),
}

impl SendmeTag {
    /// The tag as it is sent.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Tor1(tag) => tag,
            Self::Cgo(tag) => tag,
        }
    }

    pub(crate) fn matches(&self, quoted: &[u8]) -> bool {
        self.as_bytes().ct_eq(quoted).into()
    }
}

/// One end's keys for one hop.
pub struct HopKeys {
    /// For cells that leave this end.
    pub sender: Sender,
    /// For cells that reach it.
    pub receiver: Receiver,
    /// KH, which binds ESTABLISH_INTRO to this hop.
    pub binding: Box<Zeroizing<[u8; 20]>>,
}

/// The outgoing direction of a hop.
pub struct Sender(Outgoing);

enum Outgoing {
    Tor1(tor1::Layer),
    Client(Box<ClientForward>),
    Relay(Box<RelayBackward>),
}

/// The incoming direction of a hop.
pub struct Receiver(Incoming);

enum Incoming {
    Tor1(tor1::Layer),
    Client(Box<ClientBackward>),
    Relay(Box<RelayForward>),
}

impl HopKeys {
    /// Cuts `material` into the keys of `suite`.
    pub fn new(suite: Suite, side: Side, material: &KeyMaterial) -> Self {
        let rest = &mut &material.0[..];
        let (outgoing, incoming) = match suite {
            Suite::Tor1 => tor1_layers(tor1::Layer::relay, side, rest),
            Suite::Tor1Onion => tor1_layers(tor1::Layer::onion, side, rest),
            Suite::Cgo => cgo_layers(KeySize::Aes128, side, rest),
            Suite::Cgo256 => cgo_layers(KeySize::Aes256, side, rest),
        };
        let binding = Box::new(Zeroizing::new(*cut(rest)));
        Self { sender: Sender(outgoing), receiver: Receiver(incoming), binding }
    }

    /// Frees the expanded keys of an idle hop. The next cell derives them again.
    pub(crate) fn rest(&mut self) {
        match &mut self.sender.0 {
            Outgoing::Tor1(_) => {}
            Outgoing::Client(layer) => layer.rest(),
            Outgoing::Relay(layer) => layer.rest(),
        }
        match &mut self.receiver.0 {
            Incoming::Tor1(_) => {}
            Incoming::Client(layer) => layer.rest(),
            Incoming::Relay(layer) => layer.rest(),
        }
    }
}

/// Takes the keys of tor1 off the front of `material`, in the specification's order: Df, Db, Kf, Kb.
fn tor1_layers<const SEED_LEN: usize, const KEY_LEN: usize>(
    new_layer: fn(&[u8; SEED_LEN], &[u8; KEY_LEN]) -> tor1::Layer,
    side: Side,
    material: &mut &[u8],
) -> (Outgoing, Incoming) {
    let forward_digest = cut(material);
    let backward_digest = cut(material);
    let forward = new_layer(forward_digest, cut(material));
    let backward = new_layer(backward_digest, cut(material));
    match side {
        Side::Initiator => (Outgoing::Tor1(forward), Incoming::Tor1(backward)),
        Side::Responder => (Outgoing::Tor1(backward), Incoming::Tor1(forward)),
    }
}

/// Takes the forward and then the backward state of CGO off the front of `material`.
fn cgo_layers(size: KeySize, side: Side, material: &mut &[u8]) -> (Outgoing, Incoming) {
    const FITS: &str = "the material covers both states, and each is cut to length";
    let forward = material.split_off(..size.state_len()).expect(FITS);
    let backward = material.split_off(..size.state_len()).expect(FITS);
    match side {
        Side::Initiator => (
            Outgoing::Client(ClientForward::new(size, forward).expect(FITS).into()),
            Incoming::Client(ClientBackward::new(size, backward).expect(FITS).into()),
        ),
        Side::Responder => (
            Outgoing::Relay(RelayBackward::new(size, backward).expect(FITS).into()),
            Incoming::Relay(RelayForward::new(size, forward).expect(FITS).into()),
        ),
    }
}

fn cut<'a, const N: usize>(rest: &mut &'a [u8]) -> &'a [u8; N] {
    let (key, tail) = rest.split_first_chunk().expect("the material covers every suite");
    *rest = tail;
    key
}

impl Sender {
    /// Seals a message for the other end of this hop.
    pub fn originate(&mut self, cell: &mut Cell) -> SendmeTag {
        let command = cell.command.0;
        let payload = &mut cell.payload;
        match &mut self.0 {
            Outgoing::Tor1(layer) => SendmeTag::Tor1(layer.originate(payload)),
            Outgoing::Client(layer) => SendmeTag::Cgo(layer.originate(command, payload)),
            Outgoing::Relay(layer) => SendmeTag::Cgo(layer.originate(command, payload)),
        }
    }

    /// [`Self::pass`] on each cell, as if its command were what `on_arrival` makes of it.
    pub(crate) fn pass_all(
        &mut self,
        cells: &mut [Cell],
        on_arrival: impl Fn(LinkCommand) -> LinkCommand,
    ) {
        for cells in cells.chunks_mut(BATCH) {
            match &mut self.0 {
                Outgoing::Tor1(layer) => {
                    cells.iter_mut().for_each(|cell| layer.pass(&mut cell.payload))
                }
                Outgoing::Client(layer) => as_batch(cells, &on_arrival, |it| layer.pass_batch(it)),
                Outgoing::Relay(layer) => as_batch(cells, &on_arrival, |it| layer.pass_batch(it)),
            }
        }
    }

    /// Adds this layer to a cell that was sealed for, or by, a farther hop.
    pub fn pass(&mut self, cell: &mut Cell) {
        let command = cell.command.0;
        let payload = &mut cell.payload;
        match &mut self.0 {
            Outgoing::Tor1(layer) => layer.pass(payload),
            Outgoing::Client(layer) => layer.pass(command, payload),
            Outgoing::Relay(layer) => layer.pass(command, payload),
        }
    }
}

/// The most cells that go to CGO in one call, which lets it overlap their work. A batch ends early
/// at a cell for this hop, so the limit also bounds the work that such cells can waste.
const BATCH: usize = 64;

/// Gives `cells` to one of CGO's batch calls.
fn as_batch<T>(
    cells: &mut [Cell],
    on_arrival: impl Fn(LinkCommand) -> LinkCommand,
    call: impl FnOnce(&mut [(u8, &mut Payload)]) -> T,
) -> T {
    #[cfg(test)]
    BATCH_SIZES.with_borrow_mut(|sizes| sizes.push(cells.len()));
    match cells {
        [cell] => call(&mut [(on_arrival(cell.command).0, &mut cell.payload)]),
        _ => call(&mut Vec::from_iter(
            cells.iter_mut().map(|cell| (on_arrival(cell.command).0, &mut cell.payload)),
        )),
    }
}

#[cfg(test)]
thread_local! {
    /// How many cells each of this thread's batch calls was given.
    pub(crate) static BATCH_SIZES: std::cell::RefCell<Vec<usize>> = Default::default();
}

impl Receiver {
    /// Calls [`Self::receive`] on each cell until one is recognised, and returns the index and tag
    /// of that cell. The cells after it are untouched.
    pub(crate) fn receive_until_recognised(
        &mut self,
        cells: &mut [Cell],
    ) -> Option<(usize, SendmeTag)> {
        cells.chunks_mut(BATCH).enumerate().find_map(|(batches, cells)| {
            let cgo = |(index, tag)| (index, SendmeTag::Cgo(tag));
            let (index, tag) = match &mut self.0 {
                Incoming::Tor1(layer) => cells.iter_mut().enumerate().find_map(|(index, cell)| {
                    Some((index, SendmeTag::Tor1(layer.receive(&mut cell.payload)?)))
                }),
                Incoming::Client(layer) => {
                    as_batch(cells, identity, |it| layer.receive_batch(it)).map(cgo)
                }
                Incoming::Relay(layer) => {
                    as_batch(cells, identity, |it| layer.receive_batch(it)).map(cgo)
                }
            }?;
            Some((batches * BATCH + index, tag))
        })
    }

    /// Removes this layer, and returns the tag if the other end of this hop sealed the cell.
    pub fn receive(&mut self, cell: &mut Cell) -> Option<SendmeTag> {
        let command = cell.command.0;
        let payload = &mut cell.payload;
        match &mut self.0 {
            Incoming::Tor1(layer) => layer.receive(payload).map(SendmeTag::Tor1),
            Incoming::Client(layer) => layer.receive(command, payload).map(SendmeTag::Cgo),
            Incoming::Relay(layer) => layer.receive(command, payload).map(SendmeTag::Cgo),
        }
    }
}
