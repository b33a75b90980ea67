//! The state of one direction of one hop: a key, a nonce and the previous tag.

#[cfg(test)]
mod forward_secrecy;
#[cfg(test)]
mod tor_vectors;

use std::hint::black_box;

use zeroize::{Zeroize, ZeroizeOnDrop};

use crate::uiv::{self, BLOCK_LEN, Block, Cell, Key, Operation, Right, Tweak, Uiv, split};
use crate::{CodePath, KeyLengthError, KeySize, Tag};

/// Secrets stay on the heap, so moving a role leaves no copy of them behind.
pub(super) struct Direction {
    /// The expanded keys. This is `None` between a call of `rest` and the next cell.
    cipher: Option<Box<dyn Uiv>>,
    path: CodePath,
    size: KeySize,
    operation: Operation,
    chain: Box<Chain>,
}

#[derive(Default, ZeroizeOnDrop)]
struct Chain {
    nonce: Block,
    /// The left part of the last cell as the relay's cipher put it out. It tweaks the next cell,
    /// which is why one altered cell garbles all that follow.
    previous_tag: Block,
    /// The bare key while `cipher` is `None`, and zeros otherwise.
    resting_key: Key,
}

impl Direction {
    pub(super) fn new(
        path: CodePath,
        size: KeySize,
        operation: Operation,
        state: &[u8],
    ) -> Result<Self, KeyLengthError> {
        if state.len() != size.state_len() {
            return Err(KeyLengthError { expected: size.state_len(), found: state.len() });
        }
        let (key, nonce) = state.split_at(state.len() - BLOCK_LEN);
        let mut chain = Box::<Chain>::default();
        chain.nonce.copy_from_slice(nonce);
        let cipher = Some(uiv::new(path, size, operation, key));
        Ok(Self { cipher, path, size, operation, chain })
    }

    pub(super) fn rest(&mut self) {
        self.cipher.take_if(|cipher| cipher.export(&mut self.chain.resting_key));
    }

    /// The cipher and the chain, after expanding the keys again if they were freed.
    #[inline(always)]
    fn awake(&mut self) -> (&mut dyn Uiv, &mut Chain) {
        #[cold]
        fn wake(
            path: CodePath,
            size: KeySize,
            operation: Operation,
            key: &mut Key,
        ) -> Box<dyn Uiv> {
            let cipher = uiv::new(
                path,
                size,
                operation,
                &key.as_flattened()[..size.state_len() - BLOCK_LEN],
            );
            key.zeroize();
            cipher
        }
        let Self { cipher, path, size, operation, chain } = self;
        let wake = || wake(*path, *size, *operation, &mut chain.resting_key);
        (&mut **cipher.get_or_insert_with(wake), chain)
    }

    pub(super) fn originate(&mut self, command: u8, cell: &mut Cell) -> Tag {
        let (left, right) = split(cell);
        let operation = self.operation;
        // The nonce is transformed where it lies, since a copy first would delay the whole cell.
        let (cipher, Chain { nonce, previous_tag, .. }) = self.awake();
        transform(cipher, operation, previous_tag, command, nonce, right);
        *left = *nonce;
        cipher.update(nonce);
        cipher.wipe_traces();
        *left
    }

    pub(super) fn pass(&mut self, command: u8, cell: &mut Cell) {
        let (left, right) = split(cell);
        let operation = self.operation;
        let (cipher, chain) = self.awake();
        transform(cipher, operation, &mut chain.previous_tag, command, left, right);
        cipher.wipe_traces();
    }

    pub(super) fn receive(&mut self, command: u8, cell: &mut Cell) -> Option<Tag> {
        let (left, right) = split(cell);
        let operation = self.operation;
        let tag = *left;
        let (cipher, chain) = self.awake();
        transform(cipher, operation, &mut chain.previous_tag, command, left, right);
        let recognised = equal(left, &chain.nonce);
        if recognised {
            cipher.update(&mut chain.nonce);
        }
        cipher.wipe_traces();
        recognised.then_some(tag)
    }

    pub(super) fn pass_batch(&mut self, cells: &mut [(u8, &mut Cell)]) {
        self.batch(cells, false);
    }

    pub(super) fn receive_batch(&mut self, cells: &mut [(u8, &mut Cell)]) -> Option<(usize, Tag)> {
        self.batch(cells, true)
    }

    /// Takes the cells in turn, overlapped where the cipher can, and wipes once. If it `receives`,
    /// it stops after the first cell that it recognises.
    fn batch(&mut self, cells: &mut [(u8, &mut Cell)], receives: bool) -> Option<(usize, Tag)> {
        if cells.is_empty() {
            return None;
        }
        let operation = self.operation;
        let (cipher, Chain { nonce, previous_tag, .. }) = self.awake();
        let mut index = 0;
        let recognised = loop {
            if operation == Operation::Encrypt && cells.len() - index > 1 {
                index +=
                    cipher.pipeline(previous_tag, receives.then_some(nonce), &mut cells[index..]);
            }
            let Some((command, cell)) = cells.get_mut(index) else { break None };
            let (left, right) = split(cell);
            let tag = *left;
            transform(cipher, operation, previous_tag, *command, left, right);
            if receives && equal(left, nonce) {
                cipher.update(nonce);
                break Some((index, tag));
            }
            index += 1;
        };
        cipher.wipe_traces();
        recognised
    }
}

/// Applies the cipher under the present tweak, and takes the next tweak from this cell.
#[inline(always)]
fn transform(
    cipher: &mut dyn Uiv,
    operation: Operation,
    previous_tag: &mut Block,
    command: u8,
    left: &mut Block,
    right: &mut Right,
) {
    let before = *left;
    cipher.apply(Tweak { previous_tag, command }, left, right);
    *previous_tag = match operation {
        Operation::Encrypt => *left,
        Operation::Decrypt => before,
    };
}

/// Compares in constant time. All the bits are folded into one, and a barrier keeps the caller's
/// branch from being merged into the folding. `subtle` does the same, but its barrier is a call.
#[inline(always)]
fn equal(a: &Block, b: &Block) -> bool {
    let difference = u128::from_ne_bytes(*a) ^ u128::from_ne_bytes(*b);
    black_box((difference | difference.wrapping_neg()) >> 127 == 0)
}
