//! Both ends of one hop behind one interface, for each implementation that we compare.

use aes::{Aes128Dec, Aes128Enc, Aes256Dec, Aes256Enc};
use tearless_cgo::{
    CELL_LEN, ClientBackward, ClientForward, CodePath, KeySize, RelayBackward, RelayForward,
};
use tor_cell::relaycell::msg::SendmeTag;
use tor_llcrypto::cipher::aes::Aes128Ctr;
use tor_llcrypto::d::Sha1;
use tor_proto::bench_utils::{
    ClientLayer, CryptInit, InboundClientLayer, InboundRelayLayer, OutboundClientLayer,
    OutboundRelayLayer, RelayCellBody, RelayLayer, cgo, tor1,
};

/// The link command of an ordinary relay cell.
pub const RELAY: u8 = 3;

/// How many cells a batch call gets: about those of one full TLS record.
pub const CALL_CELLS: usize = 32;

/// Enough for the longest key layout: two AES-256 states and the 20-byte circuit binding.
pub const KEY_STREAM_LEN: usize = 2 * KeySize::Aes256.state_len() + 20;

/// A handshake's output, from which each cipher takes a prefix.
pub type KeyStream = [u8; KEY_STREAM_LEN];

/// A client's and a relay's layers for the same hop. Each method is one role.
pub trait Hop {
    /// The implementation's own cell type, so that no conversion is timed.
    type Cell: From<Box<[u8; CELL_LEN]>> + 'static;
    /// The implementation's own SENDME tag.
    type Tag: AsRef<[u8]>;

    /// The cell's contents.
    fn bytes(cell: &mut Self::Cell) -> &mut [u8];
    /// The client addresses a cell to this hop.
    fn client_originate(&mut self, command: u8, cell: &mut Self::Cell) -> Self::Tag;
    /// The client wraps a cell for a farther hop.
    fn client_pass(&mut self, command: u8, cell: &mut Self::Cell);
    /// The client unwraps a backward cell.
    fn client_receive(&mut self, command: u8, cell: &mut Self::Cell) -> Option<Self::Tag>;
    /// The relay addresses a cell to the client.
    fn relay_originate(&mut self, command: u8, cell: &mut Self::Cell) -> Self::Tag;
    /// The relay wraps a cell from a farther hop.
    fn relay_pass(&mut self, command: u8, cell: &mut Self::Cell);
    /// The relay unwraps a forward cell.
    fn relay_receive(&mut self, command: u8, cell: &mut Self::Cell) -> Option<Self::Tag>;

    /// [`relay_pass`](Self::relay_pass) on several cells, in one call where there is one.
    fn relay_pass_batch(&mut self, command: u8, cells: &mut [Self::Cell; CALL_CELLS]) {
        for cell in cells {
            self.relay_pass(command, cell);
        }
    }

    /// The same for [`relay_receive`](Self::relay_receive), up to the first cell for this hop.
    fn relay_receive_batch(
        &mut self,
        command: u8,
        cells: &mut [Self::Cell; CALL_CELLS],
    ) -> Option<Self::Tag> {
        cells.iter_mut().find_map(|cell| self.relay_receive(command, cell))
    }
}

/// Our CGO.
pub fn our_cgo(path: CodePath, size: KeySize, keys: &KeyStream) -> impl Hop + use<> {
    let (forward, backward) = keys[..2 * size.state_len()].split_at(size.state_len());
    let cut = "each state was cut to length";
    OurCgo {
        client_forward: ClientForward::with_path(path, size, forward).expect(cut),
        client_backward: ClientBackward::with_path(path, size, backward).expect(cut),
        relay_forward: RelayForward::with_path(path, size, forward).expect(cut),
        relay_backward: RelayBackward::with_path(path, size, backward).expect(cut),
    }
}

/// Arti's CGO with AES-128. One-way key schedules and static dispatch are its quickest form.
pub fn arti_cgo_128(keys: &KeyStream) -> impl Hop + use<> {
    Arti::new(
        keyed::<cgo::CryptStatePair<Aes128Dec, Aes128Enc>>(keys),
        keyed::<cgo::CryptStatePair<Aes128Enc, Aes128Enc>>(keys),
    )
}

/// Arti's CGO with AES-256.
pub fn arti_cgo_256(keys: &KeyStream) -> impl Hop + use<> {
    Arti::new(
        keyed::<cgo::CryptStatePair<Aes256Dec, Aes256Enc>>(keys),
        keyed::<cgo::CryptStatePair<Aes256Enc, Aes256Enc>>(keys),
    )
}

/// Arti's tor1 for relay hops: AES-128 and SHA-1.
pub fn arti_tor1(keys: &KeyStream) -> impl Hop + use<> {
    let pair = || keyed::<tor1::CryptStatePair<Aes128Ctr, Sha1>>(keys);
    Arti::new(pair(), pair())
}

fn keyed<P: CryptInit>(keys: &KeyStream) -> P {
    P::initialize(&keys[..P::seed_len()]).expect("the seed was cut to length")
}

struct OurCgo {
    client_forward: ClientForward,
    client_backward: ClientBackward,
    relay_forward: RelayForward,
    relay_backward: RelayBackward,
}

impl Hop for OurCgo {
    type Cell = Box<[u8; CELL_LEN]>;
    type Tag = tearless_cgo::Tag;

    fn bytes(cell: &mut Self::Cell) -> &mut [u8] {
        cell.as_mut_slice()
    }

    fn client_originate(&mut self, command: u8, cell: &mut Self::Cell) -> Self::Tag {
        self.client_forward.originate(command, cell)
    }

    fn client_pass(&mut self, command: u8, cell: &mut Self::Cell) {
        self.client_forward.pass(command, cell);
    }

    fn client_receive(&mut self, command: u8, cell: &mut Self::Cell) -> Option<Self::Tag> {
        self.client_backward.receive(command, cell)
    }

    fn relay_originate(&mut self, command: u8, cell: &mut Self::Cell) -> Self::Tag {
        self.relay_backward.originate(command, cell)
    }

    fn relay_pass(&mut self, command: u8, cell: &mut Self::Cell) {
        self.relay_backward.pass(command, cell);
    }

    fn relay_receive(&mut self, command: u8, cell: &mut Self::Cell) -> Option<Self::Tag> {
        self.relay_forward.receive(command, cell)
    }

    fn relay_pass_batch(&mut self, command: u8, cells: &mut [Self::Cell; CALL_CELLS]) {
        self.relay_backward.pass_batch(&mut cells.each_mut().map(|cell| (command, &mut **cell)));
    }

    fn relay_receive_batch(
        &mut self,
        command: u8,
        cells: &mut [Self::Cell; CALL_CELLS],
    ) -> Option<Self::Tag> {
        let mut batch = cells.each_mut().map(|cell| (command, &mut **cell));
        self.relay_forward.receive_batch(&mut batch).map(|(_, tag)| tag)
    }
}

struct Arti<CF, CB, RF, RB> {
    client_forward: CF,
    client_backward: CB,
    relay_forward: RF,
    relay_backward: RB,
}

impl<CF, CB, RF, RB> Arti<CF, CB, RF, RB>
where
    CF: OutboundClientLayer,
    CB: InboundClientLayer,
    RF: OutboundRelayLayer,
    RB: InboundRelayLayer,
{
    fn new(client: impl ClientLayer<CF, CB>, relay: impl RelayLayer<RF, RB>) -> Self {
        let (client_forward, client_backward, _) = client.split_client_layer();
        let (relay_forward, relay_backward, _) = relay.split_relay_layer();
        Self { client_forward, client_backward, relay_forward, relay_backward }
    }
}

impl<CF, CB, RF, RB> Hop for Arti<CF, CB, RF, RB>
where
    CF: OutboundClientLayer,
    CB: InboundClientLayer,
    RF: OutboundRelayLayer,
    RB: InboundRelayLayer,
{
    type Cell = RelayCellBody;
    type Tag = SendmeTag;

    fn bytes(cell: &mut Self::Cell) -> &mut [u8] {
        cell.as_mut()
    }

    fn client_originate(&mut self, command: u8, cell: &mut Self::Cell) -> Self::Tag {
        self.client_forward.originate_for(command.into(), cell)
    }

    fn client_pass(&mut self, command: u8, cell: &mut Self::Cell) {
        self.client_forward.encrypt_outbound(command.into(), cell);
    }

    fn client_receive(&mut self, command: u8, cell: &mut Self::Cell) -> Option<Self::Tag> {
        self.client_backward.decrypt_inbound(command.into(), cell)
    }

    fn relay_originate(&mut self, command: u8, cell: &mut Self::Cell) -> Self::Tag {
        self.relay_backward.originate(command.into(), cell)
    }

    fn relay_pass(&mut self, command: u8, cell: &mut Self::Cell) {
        self.relay_backward.encrypt_inbound(command.into(), cell);
    }

    fn relay_receive(&mut self, command: u8, cell: &mut Self::Cell) -> Option<Self::Tag> {
        self.relay_forward.decrypt_outbound(command.into(), cell)
    }
}
