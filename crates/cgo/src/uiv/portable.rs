//! UIV+ for any CPU, on the `aes` and `polyval` crates. Those use the CPU's instructions where
//! there are some, and constant-time software otherwise.

use aes::cipher::consts::U16;
use aes::cipher::{Array, BlockCipherDecrypt, BlockCipherEncrypt, BlockSizeUser, KeyInit};
use aes::{Aes128Dec, Aes128Enc, Aes256Dec, Aes256Enc};
use polyval::Polyval;
use polyval::universal_hash::UniversalHash;
use zeroize::{Zeroizing, zeroize_stack};

use super::{
    BLOCK_LEN, Block, COUNTER_MASK, DEBUG_STACK_LEN, Operation, RIGHT_BLOCKS, Right, Tweak, Uiv,
    key_len,
};
use crate::{CELL_LEN, KeySize};

/// Covers the deepest call below, the libraries' frames included. They build key schedules on the
/// stack and return them by value, so wiping named variables would miss copies.
const STACK_LEN: usize = if cfg!(debug_assertions) { DEBUG_STACK_LEN } else { 8192 };

pub(super) fn new(size: KeySize, operation: Operation, key: &[u8]) -> Box<dyn Uiv> {
    // The unused part of a schedule is moved to the heap with whatever the stack held there.
    zeroize_stack::<STACK_LEN>();
    let cipher = match (size, operation) {
        (KeySize::Aes128, Operation::Encrypt) => Keys::<Encrypt<Aes128Enc>, Aes128Enc>::boxed(key),
        (KeySize::Aes128, Operation::Decrypt) => Keys::<Decrypt<Aes128Dec>, Aes128Enc>::boxed(key),
        (KeySize::Aes256, Operation::Encrypt) => Keys::<Encrypt<Aes256Enc>, Aes256Enc>::boxed(key),
        (KeySize::Aes256, Operation::Decrypt) => Keys::<Decrypt<Aes256Dec>, Aes256Enc>::boxed(key),
    };
    zeroize_stack::<STACK_LEN>();
    cipher
}

trait Aes: KeyInit + BlockSizeUser<BlockSize = U16> + Send + Sync + 'static {
    fn keyed(key: &[u8]) -> Self {
        Self::new_from_slice(key).expect("the key was cut to this cipher's size")
    }
}

impl<A: KeyInit + BlockSizeUser<BlockSize = U16> + Send + Sync + 'static> Aes for A {}

/// AES under `KB`, one way.
trait LeftCipher: Send + Sync + 'static {
    const OPERATION: Operation;
    fn new(key: &[u8]) -> Self;
    fn apply(&self, block: &mut Block);
}

struct Encrypt<A>(A);
struct Decrypt<A>(A);

impl<A: Aes + BlockCipherEncrypt> LeftCipher for Encrypt<A> {
    const OPERATION: Operation = Operation::Encrypt;

    fn new(key: &[u8]) -> Self {
        Self(A::keyed(key))
    }

    fn apply(&self, block: &mut Block) {
        self.0.encrypt_block(block.into());
    }
}

impl<A: Aes + BlockCipherDecrypt> LeftCipher for Decrypt<A> {
    const OPERATION: Operation = Operation::Decrypt;

    fn new(key: &[u8]) -> Self {
        Self(A::keyed(key))
    }

    fn apply(&self, block: &mut Block) {
        self.0.decrypt_block(block.into());
    }
}

struct Keys<L, S> {
    left_cipher: L,
    tweak_hash_key: Zeroizing<Block>,
    stream_cipher: S,
    counter_hash_key: Zeroizing<Block>,
    /// The first counter block of the last cell's stream.
    stream_start: Zeroizing<u128>,
}

// The `inline(never)` methods keep their temporaries in frames that `zeroize_stack` then reuses.
impl<L: LeftCipher, S: Aes + BlockCipherEncrypt> Keys<L, S> {
    #[inline(never)]
    fn boxed(key: &[u8]) -> Box<dyn Uiv> {
        Box::new(Self::new(key))
    }

    fn new(key: &[u8]) -> Self {
        let (left_keys, stream_keys) = key.split_at(key.len() / 2);
        let (kb, ku) = left_keys.split_last_chunk().expect("each half ends in a hash key");
        let (ks, kp) = stream_keys.split_last_chunk().expect("each half ends in a hash key");
        Self {
            left_cipher: L::new(kb),
            tweak_hash_key: Zeroizing::new(*ku),
            stream_cipher: S::keyed(ks),
            counter_hash_key: Zeroizing::new(*kp),
            stream_start: Zeroizing::new(0),
        }
    }

    #[inline(never)]
    fn transform(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        match L::OPERATION {
            Operation::Encrypt => {
                self.transform_left(tweak, left, right);
                self.transform_right(left, right);
            }
            Operation::Decrypt => {
                self.transform_right(left, right);
                self.transform_left(tweak, left, right);
            }
        }
    }

    fn transform_left(&self, tweak: Tweak<'_>, left: &mut Block, right: &Right) {
        let mut hashed = [0; (CELL_LEN + 1).next_multiple_of(BLOCK_LEN)];
        hashed[..BLOCK_LEN].copy_from_slice(tweak.previous_tag);
        hashed[BLOCK_LEN] = tweak.command;
        hashed[BLOCK_LEN + 1..=CELL_LEN].copy_from_slice(right);
        let mask = polyval(&self.tweak_hash_key, &hashed);

        xor(left, &mask);
        self.left_cipher.apply(left);
        xor(left, &mask);
    }

    fn transform_right(&mut self, left: &Block, right: &mut Right) {
        let mut start = polyval(&self.counter_hash_key, left);
        start[BLOCK_LEN - 1] &= COUNTER_MASK;
        *self.stream_start = u128::from_be_bytes(start);
        let mut stream = [[0; BLOCK_LEN]; RIGHT_BLOCKS];
        self.stream(0, &mut stream);
        xor(right, stream.as_flattened());
    }

    #[inline(never)]
    fn replace(&mut self, key: &[u8]) {
        *self = Self::new(key);
    }

    #[inline(never)]
    fn stream(&self, first: u8, blocks: &mut [Block]) {
        for (block, counter) in blocks.iter_mut().zip(first..) {
            *block = (*self.stream_start | u128::from(counter)).to_be_bytes();
        }
        self.stream_cipher.encrypt_blocks(Array::cast_slice_from_core_mut(blocks));
    }
}

impl<L: LeftCipher, S: Aes + BlockCipherEncrypt> Uiv for Keys<L, S> {
    fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        self.transform(tweak, left, right);
    }

    fn update(&mut self, nonce: &mut Block) {
        let key_blocks = key_len(S::key_size()) / BLOCK_LEN;
        let mut next = Zeroizing::new([[0; BLOCK_LEN]; key_len(32) / BLOCK_LEN + 1]);
        self.stream(RIGHT_BLOCKS as u8, &mut next[..=key_blocks]);
        // As in `new`: old keys on the stack must not ride into the new schedules.
        zeroize_stack::<STACK_LEN>();
        self.replace(next[..key_blocks].as_flattened());
        *nonce = next[key_blocks];
    }

    fn wipe_traces(&self) {
        zeroize_stack::<STACK_LEN>();
    }
}

fn polyval(key: &Block, data: &[u8]) -> Block {
    let mut hash = Polyval::new(key.into());
    hash.update_padded(data);
    hash.finalize().into()
}

fn xor(target: &mut [u8], source: &[u8]) {
    for (target, source) in target.iter_mut().zip(source) {
        *target ^= source;
    }
}
