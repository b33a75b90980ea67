//! Tor's original relay cipher: AES-CTR with a running digest
//! (<https://spec.torproject.org/tor-spec/routing-relay-cells.html>).
//!
//! It is malleable, so it is used only with peers that do not offer Counter Galois Onion.

use aes::{Aes128, Aes256};
use ctr::Ctr128BE;
use ctr::cipher::{KeyIvInit, StreamCipher};
use sha1::Sha1;
use sha3::{Digest, Sha3_256};
use subtle::ConstantTimeEq;

use crate::cell::Payload;

/// The running digest after a cell, as a SENDME quotes it.
pub type Tag = [u8; 20];

const RECOGNISED: std::ops::Range<usize> = 1..3;
const DIGEST: std::ops::Range<usize> = 5..9;

/// One direction of one hop. Both ends of the hop hold the same state.
pub struct Layer(Algorithms);

enum Algorithms {
    Relay(Box<State<Ctr128BE<Aes128>, Sha1>>),
    Onion(Box<State<Ctr128BE<Aes256>, Sha3_256>>),
}

struct State<C, D> {
    cipher: C,
    digest: D,
}

impl Layer {
    /// A layer shared with a relay: AES-128 and SHA-1.
    pub fn relay(digest_seed: &[u8; 20], key: &[u8; 16]) -> Self {
        let cipher = Ctr128BE::new(key.into(), &[0; 16].into());
        Self(Algorithms::Relay(Box::new(State {
            cipher,
            digest: Sha1::new_with_prefix(digest_seed),
        })))
    }

    /// A layer between a client and a service: AES-256 and SHA3-256.
    pub fn onion(digest_seed: &[u8; 32], key: &[u8; 32]) -> Self {
        let cipher = Ctr128BE::new(key.into(), &[0; 16].into());
        let digest = Sha3_256::new_with_prefix(digest_seed);
        Self(Algorithms::Onion(Box::new(State { cipher, digest })))
    }

    /// Seals a message for the other end of this hop.
    pub fn originate(&mut self, cell: &mut Payload) -> Tag {
        match &mut self.0 {
            Algorithms::Relay(state) => state.originate(cell),
            Algorithms::Onion(state) => state.originate(cell),
        }
    }

    /// Adds or removes this layer on a cell that belongs to another hop.
    pub fn pass(&mut self, cell: &mut Payload) {
        match &mut self.0 {
            Algorithms::Relay(state) => state.cipher.apply_keystream(cell),
            Algorithms::Onion(state) => state.cipher.apply_keystream(cell),
        }
    }

    /// Removes this layer, and returns the tag if the other end of this hop sealed the cell.
    pub fn receive(&mut self, cell: &mut Payload) -> Option<Tag> {
        match &mut self.0 {
            Algorithms::Relay(state) => state.receive(cell),
            Algorithms::Onion(state) => state.receive(cell),
        }
    }
}

impl<C: StreamCipher, D: Digest + Clone> State<C, D> {
    fn originate(&mut self, cell: &mut Payload) -> Tag {
        cell[RECOGNISED].fill(0);
        let tag = absorb(&mut self.digest, cell);
        cell[DIGEST].copy_from_slice(&tag[..4]);
        self.cipher.apply_keystream(cell);
        tag
    }

    fn receive(&mut self, cell: &mut Payload) -> Option<Tag> {
        self.cipher.apply_keystream(cell);
        if cell[RECOGNISED] != [0, 0] {
            return None;
        }
        // One passing cell in 65,536 gets this far, and must leave the digest as it was.
        let mut digest = self.digest.clone();
        let tag = absorb(&mut digest, cell);
        bool::from(cell[DIGEST].ct_eq(&tag[..4])).then(|| {
            self.digest = digest;
            tag
        })
    }
}

/// Hashes the cell as if its digest field were zero.
fn absorb<D: Digest + Clone>(digest: &mut D, cell: &Payload) -> Tag {
    digest.update(&cell[..DIGEST.start]);
    digest.update([0; 4]);
    digest.update(&cell[DIGEST.end..]);
    let mut tag = [0; 20];
    tag.copy_from_slice(&digest.clone().finalize()[..20]);
    tag
}
