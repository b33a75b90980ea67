//! The generator's random bytes and words.
//!
//! They come from two queues. An empty queue takes the next block that neither has taken, and gives
//! out its most significant part first. Blocks do not depend on each other, so they are made ahead,
//! a window at a time. Words are then read straight through the window, and the byte queue cuts its
//! blocks out of their way.

use super::sip::{self, Key};
use crate::CodePath;

/// A program takes 550 to 580 blocks, so nearly always just under six windows.
const WINDOW_BLOCKS: usize = 96;
const WINDOW_WORDS: usize = 2 * WINDOW_BLOCKS;

/// Consecutive blocks, each as its high word and then its low word.
pub(super) type Window = [[u32; 2]; WINDOW_BLOCKS];

/// Makes the window that starts with block `first`.
#[inline(never)]
pub(super) fn fill(path: CodePath, key: &Key, first: u64, window: &mut Window) {
    let key = *key;
    path.run(
        #[inline(always)]
        move || {
            for (i, words) in window.iter_mut().enumerate() {
                let block = sip::block(&key, first.wrapping_add(i as u64));
                *words = [(block >> 32) as u32, block as u32];
            }
        },
    );
}

pub(super) struct Stream<'a, F> {
    fill: F,
    window: &'a mut Window,
    next_window: u64,
    next_word: usize,
    /// The byte queue, with its head in the top byte.
    bytes: u64,
    bytes_left: u32,
}

impl<'a, F: Fn(u64, &mut Window)> Stream<'a, F> {
    /// The window is borrowed so that the other fields can live in CPU registers.
    #[inline(always)]
    pub(super) fn new(fill: F, window: &'a mut Window) -> Self {
        Self { fill, window, next_window: 0, next_word: WINDOW_WORDS, bytes: 0, bytes_left: 0 }
    }

    /// The next word, which is used up only if `draw`. That spares the caller a random branch.
    #[inline(always)]
    pub(super) fn word_if(&mut self, draw: bool) -> u32 {
        self.refill_if_spent();
        let word = self.window.as_flattened()[self.next_word];
        self.next_word += usize::from(draw);
        word
    }

    #[inline(always)]
    pub(super) fn word(&mut self) -> u32 {
        self.word_if(true)
    }

    #[inline(always)]
    pub(super) fn byte(&mut self) -> u8 {
        if self.bytes_left == 0 {
            self.bytes = self.cut_out_block();
            self.bytes_left = 8;
        }
        self.bytes_left -= 1;
        self.bytes = self.bytes.rotate_left(8);
        self.bytes as u8
    }

    /// Takes the next whole block. A word left over from the block before it moves into the gap.
    #[inline(always)]
    fn cut_out_block(&mut self) -> u64 {
        let has_leftover = self.next_word % 2 == 1;
        let leftover = self.word_if(has_leftover);
        self.refill_if_spent();
        let block = &mut self.window[self.next_word / 2];
        let [high, low] = *block;
        block[1] = leftover;
        self.next_word += 2 - usize::from(has_leftover);
        u64::from(high) << 32 | u64::from(low)
    }

    #[inline(always)]
    fn refill_if_spent(&mut self) {
        if self.next_word >= WINDOW_WORDS {
            (self.fill)(self.next_window, self.window);
            self.next_window += WINDOW_BLOCKS as u64;
            self.next_word = 0;
        }
    }
}

pub(super) const EMPTY_WINDOW: Window = [[0; 2]; WINDOW_BLOCKS];
