//! Our older cipher, behind the same interface as CGO.

use tearless_cgo::CELL_LEN;
use tearless_ciphers::hop::{Hop, KeyStream};
use tearless_proto::cipher::tor1::Layer;

/// Our tor1 for relay hops: AES-128 and SHA-1.
pub fn our_tor1(keys: &KeyStream) -> impl Hop + use<> {
    // The layout is two digest seeds, then two keys, forward first.
    let seeds = keys.as_chunks().0;
    let keys = keys[40..].as_chunks().0;
    let layer = |direction: usize| Layer::relay(&seeds[direction], &keys[direction]);
    OurTor1 {
        client_forward: layer(0),
        client_backward: layer(1),
        relay_forward: layer(0),
        relay_backward: layer(1),
    }
}

struct OurTor1 {
    client_forward: Layer,
    client_backward: Layer,
    relay_forward: Layer,
    relay_backward: Layer,
}

impl Hop for OurTor1 {
    type Cell = Box<[u8; CELL_LEN]>;
    type Tag = tearless_proto::cipher::tor1::Tag;

    fn bytes(cell: &mut Self::Cell) -> &mut [u8] {
        cell.as_mut_slice()
    }

    fn client_originate(&mut self, _: u8, cell: &mut Self::Cell) -> Self::Tag {
        self.client_forward.originate(cell)
    }

    fn client_pass(&mut self, _: u8, cell: &mut Self::Cell) {
        self.client_forward.pass(cell);
    }

    fn client_receive(&mut self, _: u8, cell: &mut Self::Cell) -> Option<Self::Tag> {
        self.client_backward.receive(cell)
    }

    fn relay_originate(&mut self, _: u8, cell: &mut Self::Cell) -> Self::Tag {
        self.relay_backward.originate(cell)
    }

    fn relay_pass(&mut self, _: u8, cell: &mut Self::Cell) {
        self.relay_backward.pass(cell);
    }

    fn relay_receive(&mut self, _: u8, cell: &mut Self::Cell) -> Option<Self::Tag> {
        self.relay_forward.receive(cell)
    }
}
