//! The state of one direction of one hop: a key, a nonce and the previous tag.

#[cfg(test)]
mod forward_secrecy;
#[cfg(test)]
mod known_answers;

use subtle::ConstantTimeEq;
use zeroize::ZeroizeOnDrop;

use crate::uiv::{self, BLOCK_LEN, Block, Cell, Operation, Right, Tweak, Uiv, split};
use crate::{CodePath, KeyLengthError, KeySize, Tag};

/// Secrets stay on the heap, so moving a role leaves no copy of them behind.
pub(super) struct Direction {
    cipher: Box<dyn Uiv>,
    operation: Operation,
    chain: Box<Chain>,
}

#[derive(Default, ZeroizeOnDrop)]
struct Chain {
    nonce: Block,
    /// The left part of the last cell as the relay's cipher put it out. It tweaks the next cell,
    /// which is why one altered cell garbles all that follow.
    previous_tag: Block,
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
        Ok(Self { cipher: uiv::new(path, size, operation, key), operation, chain })
    }

    pub(super) fn originate(&mut self, command: u8, cell: &mut Cell) -> Tag {
        let (left, right) = split(cell);
        *left = self.chain.nonce;
        self.transform(command, left, right);
        self.cipher.update(&mut self.chain.nonce);
        self.cipher.wipe_traces();
        *left
    }

    pub(super) fn pass(&mut self, command: u8, cell: &mut Cell) {
        let (left, right) = split(cell);
        self.transform(command, left, right);
        self.cipher.wipe_traces();
    }

    pub(super) fn receive(&mut self, command: u8, cell: &mut Cell) -> Option<Tag> {
        let (left, right) = split(cell);
        let tag = *left;
        self.transform(command, left, right);
        // As one integer, because `subtle` pays for an optimisation barrier on each slice element.
        let nonce = u128::from_ne_bytes(self.chain.nonce);
        let recognised = bool::from(u128::from_ne_bytes(*left).ct_eq(&nonce));
        if recognised {
            self.cipher.update(&mut self.chain.nonce);
        }
        self.cipher.wipe_traces();
        recognised.then_some(tag)
    }

    pub(super) fn pass_batch(&mut self, mut cells: &mut [(u8, &mut Cell)]) {
        loop {
            let done = self.cipher.pipeline(&mut self.chain.previous_tag, None, cells);
            let Some(((command, cell), rest)) = cells[done..].split_first_mut() else { return };
            self.pass(*command, cell);
            cells = rest;
        }
    }

    pub(super) fn receive_batch(&mut self, cells: &mut [(u8, &mut Cell)]) -> Option<(usize, Tag)> {
        let mut index = 0;
        loop {
            let Chain { nonce, previous_tag } = &mut *self.chain;
            index += self.cipher.pipeline(previous_tag, Some(nonce), &mut cells[index..]);
            let (command, cell) = cells.get_mut(index)?;
            if let Some(tag) = self.receive(*command, cell) {
                return Some((index, tag));
            }
            index += 1;
        }
    }

    #[inline(always)]
    fn transform(&mut self, command: u8, left: &mut Block, right: &mut Right) {
        let before = *left;
        self.cipher.apply(Tweak { previous_tag: &self.chain.previous_tag, command }, left, right);
        self.chain.previous_tag = match self.operation {
            Operation::Encrypt => *left,
            Operation::Decrypt => before,
        };
    }
}
