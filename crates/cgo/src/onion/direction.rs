//! The state of one direction of one hop: a key, a nonce and the previous tag.

use subtle::ConstantTimeEq;
use zeroize::ZeroizeOnDrop;

use crate::uiv::{self, BLOCK_LEN, Block, Cell, Operation, Tweak, Uiv, left};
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

    #[inline]
    pub(super) fn write_nonce(&self, cell: &mut Cell) {
        cell[..BLOCK_LEN].copy_from_slice(&self.chain.nonce);
    }

    #[inline]
    pub(super) fn transform(&mut self, command: u8, cell: &mut Cell) {
        let before = *left(cell);
        self.cipher.apply(Tweak { previous_tag: &self.chain.previous_tag, command }, cell);
        self.chain.previous_tag = match self.operation {
            Operation::Encrypt => *left(cell),
            Operation::Decrypt => before,
        };
    }

    /// Replaces the key and nonce after a cell that began or ended at this hop. In all four such
    /// steps, the value that the paper passes to the update equals the tag just recorded.
    #[inline]
    pub(super) fn update(&mut self) {
        let Chain { nonce, previous_tag } = &mut *self.chain;
        self.cipher.update(previous_tag, nonce);
    }

    #[inline]
    pub(super) fn receive(&mut self, command: u8, cell: &mut Cell) -> Option<Tag> {
        let tag = *left(cell);
        self.transform(command, cell);
        // As one integer, because `subtle` pays for an optimisation barrier on each slice element.
        let found = u128::from_ne_bytes(*left(cell));
        bool::from(found.ct_eq(&u128::from_ne_bytes(self.chain.nonce))).then(|| {
            self.update();
            tag
        })
    }
}
