//! Finds the pairs in a list whose low 15 bits, their keys, sum to zero.
//!
//! A counting sort by key puts all the partners of an entry in one run. Runs are short and of
//! random length, so a loop over each would be mispredicted every time. Instead a fixed number of
//! partners is always copied to a queue, whose end then advances by the true number.

use crate::solution::PAIR_BITS;

/// The most entries in a list, and the most matches reported from one. The expected number is 2^16,
/// but a few functions collide heavily, and without a cap would take quadratic time and space.
pub(super) const CAPACITY: usize = (1 << 16) + (1 << 13);
/// Enough for a position in a list.
pub(super) const POSITION_BITS: u32 = u32::BITS - PAIR_BITS;

const KEYS: usize = 1 << PAIR_BITS;
/// How many partners are copied at once. An entry has two on average.
const STRIDE: usize = 8;
const QUEUE_LEN: usize = 512;

pub(super) struct Matcher {
    /// Each entry's key, above its position in the list, in order of key.
    sorted: Vec<u32>,
    /// Where each key's run starts in `sorted`, and then where the last one ends.
    starts: Vec<u32>,
}

impl Matcher {
    pub(super) fn new() -> Self {
        Self { sorted: vec![0; CAPACITY + STRIDE], starts: vec![0; KEYS + 1] }
    }

    /// Calls `found` with the number of each match and its two positions, and returns how many
    /// there were. Each is reported one way round only. An entry may match itself.
    pub(super) fn for_each_match(
        &mut self,
        list: &[u64],
        mut found: impl FnMut(usize, usize, usize),
    ) -> usize {
        self.sort(list);
        let sorted = &self.sorted[..];
        let starts = &self.starts[..=KEYS];
        let mut lefts = [0; QUEUE_LEN + STRIDE];
        let mut rights = [0; QUEUE_LEN + STRIDE];
        let mut queued = 0;
        let mut reported = 0;
        let mut report = |lefts: &[u32], rights: &[u32]| {
            for (number, (&left, &right)) in (reported..CAPACITY).zip(lefts.iter().zip(rights)) {
                found(number, position(left), position(right));
            }
            reported = CAPACITY.min(reported + lefts.len());
            reported
        };

        // The upper half of the keys are the partners of the lower.
        for (rank, &entry) in sorted[..starts[KEYS / 2 + 1] as usize].iter().enumerate() {
            let key = (entry >> POSITION_BITS) as usize;
            let opposite = key.wrapping_neg() % KEYS;
            let mut next = starts[opposite] as usize;
            let end = if opposite == key { rank + 1 } else { starts[opposite + 1] as usize };
            loop {
                if queued >= QUEUE_LEN {
                    if report(&lefts[..queued], &rights[..queued]) == CAPACITY {
                        return CAPACITY;
                    }
                    queued = 0;
                }
                lefts[queued..queued + STRIDE].fill(entry);
                rights[queued..queued + STRIDE].copy_from_slice(&sorted[next..next + STRIDE]);
                queued += STRIDE.min(end - next);
                next += STRIDE;
                if next >= end {
                    break;
                }
            }
        }
        report(&lefts[..queued], &rights[..queued])
    }

    fn sort(&mut self, list: &[u64]) {
        let sorted = &mut self.sorted[..];
        let starts = &mut self.starts[..=KEYS];
        starts.fill(0);
        for &value in list {
            starts[value as usize % KEYS] += 1;
        }
        let mut end = 0;
        for start in &mut *starts {
            end += *start;
            *start = end;
        }
        // Each run fills from its end, so afterwards `starts` holds where each one starts.
        for (position, &value) in list.iter().enumerate() {
            let start = &mut starts[value as usize % KEYS];
            *start -= 1;
            sorted[*start as usize] = (value as u32) << POSITION_BITS | position as u32;
        }
    }
}

fn position(entry: u32) -> usize {
    entry as usize % (1 << POSITION_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_each_pair_that_trying_them_all_finds_once() {
        // Long runs, short runs, keys without a partner, and both keys that are their own opposite.
        let keys = [0, 1, 1, 1, 32767, 32767, 16384, 16383, 16385, 5];
        let mut list: Vec<u64> =
            (0..200).map(|i| i << 40 | keys[i as usize % keys.len()]).collect();
        list.extend([9, 32768 - 9]);

        let mut found = Vec::new();
        let count = Matcher::new().for_each_match(&list, |number, left, right| {
            assert_eq!(number, found.len());
            found.push((left.min(right), left.max(right)));
        });
        found.sort_unstable();

        let all =
            (0..list.len()).flat_map(|left| (left..list.len()).map(move |right| (left, right)));
        let expected: Vec<_> =
            all.filter(|&(l, r)| (list[l] + list[r]).is_multiple_of(32768)).collect();
        assert_eq!((count, found), (expected.len(), expected));
    }
}
