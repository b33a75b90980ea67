//! The passes already spent under one key.
//!
//! The set holds a keyed 64-bit hash of each nonce. A collision refuses a good pass, less than once
//! in 10^12 when the set is full; nothing can make it accept a spent one. Clients choose nonces, but
//! without the key they cannot aim at one bucket or at another client's pass.
//!
//! A table slot takes 8 bytes and a table is at least 3/8 full, so a pass takes under 22 bytes.
//! The tables double one at a time, so growth adds little to that and pauses only briefly.

use std::mem;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use siphasher::sip::SipHasher24;
use zeroize::Zeroizing;

use crate::token::Nonce;

const TABLES: usize = 256;

/// Stands for a spent pass, in memory and in storage. It means something only under its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

/// Why a pass was not added to a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InsertError {
    AlreadySpent,
    Full,
}

pub(crate) struct SpentSet {
    key: Zeroizing<[u8; 16]>,
    tables: Box<[Mutex<Table>]>,
    room: AtomicUsize,
}

impl SpentSet {
    pub(crate) fn new(key: Zeroizing<[u8; 16]>, capacity: usize) -> Self {
        let tables = (0..TABLES).map(|_| Mutex::default()).collect();
        Self { key, tables, room: capacity.into() }
    }

    pub(crate) fn fingerprint(&self, nonce: &Nonce) -> Fingerprint {
        Fingerprint(SipHasher24::new_with_key(&self.key).hash(nonce))
    }

    pub(crate) fn contains(&self, pass: Fingerprint) -> bool {
        self.table(pass).contains(pass)
    }

    /// Succeeds at most once for each pass. A full set forgets nothing and takes nothing.
    pub(crate) fn insert(&self, pass: Fingerprint) -> Result<(), InsertError> {
        let mut table = self.table(pass);
        if table.contains(pass) {
            return Err(InsertError::AlreadySpent);
        }
        let reserved = self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(1));
        reserved.map_err(|_| InsertError::Full)?;
        table.insert(pass);
        Ok(())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.room.load(Relaxed) == 0
    }

    /// The top bits choose the table, and the bottom bits the slot.
    fn table(&self, pass: Fingerprint) -> MutexGuard<'_, Table> {
        self.tables[(pass.0 >> 56) as usize % TABLES].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Open addressing with linear probing. Refusing a replayed pass is nearly all waiting for memory,
/// and this misses the cache once where the standard table, with its control bytes, misses twice.
#[derive(Default)]
struct Table {
    /// There are no slots, or a power of two of them, of which at most 3/4 are taken.
    slots: Box<[Option<NonZeroU64>]>,
    len: usize,
}

impl Table {
    fn contains(&self, pass: Fingerprint) -> bool {
        self.len > 0 && self.slots[self.find(Self::entry(pass))].is_some()
    }

    /// The pass must be new.
    fn insert(&mut self, pass: Fingerprint) {
        self.len += 1;
        if 4 * self.len > 3 * self.slots.len() {
            let larger = vec![None; (2 * self.slots.len()).max(4)].into();
            let old = mem::replace(&mut self.slots, larger);
            old.into_iter().flatten().for_each(|entry| self.place(entry));
        }
        self.place(Self::entry(pass));
    }

    fn place(&mut self, entry: NonZeroU64) {
        self.slots[self.find(entry)] = Some(entry);
    }

    /// The slot that holds `entry`, or the free one where it belongs.
    fn find(&self, entry: NonZeroU64) -> usize {
        let mask = self.slots.len() - 1;
        let mut index = entry.get() as usize & mask;
        while self.slots[index].is_some_and(|other| other != entry) {
            index = (index + 1) & mask;
        }
        index
    }

    /// Zero marks a free slot, so the fingerprint 0 is stored as 1 and collides with that.
    fn entry(pass: Fingerprint) -> NonZeroU64 {
        NonZeroU64::new(pass.0).unwrap_or(NonZeroU64::MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(key: u8, capacity: usize) -> SpentSet {
        SpentSet::new([key; 16].into(), capacity)
    }

    fn pass(set: &SpentSet, number: usize) -> Fingerprint {
        let mut nonce = [0; 32];
        nonce[..8].copy_from_slice(&(number as u64).to_le_bytes());
        set.fingerprint(&nonce)
    }

    fn bytes(table: &Table) -> usize {
        size_of_val(&*table.slots)
    }

    #[test]
    fn a_pass_takes_under_32_bytes_even_while_a_table_doubles() {
        let set = set(1, usize::MAX);
        let mut total = size_of_val(&*set.tables);
        assert!(total < 16 << 10);
        for number in 1..300_000 {
            let pass = pass(&set, number);
            let before = bytes(&set.table(pass));
            set.insert(pass).unwrap();
            let after = bytes(&set.table(pass));
            if after != before && number > 5000 {
                assert!(total + after <= 32 * number, "{} bytes for {number}", total + after);
                assert!(set.table(pass).len < number / 100, "one step moved too much");
            }
            total += after - before;
        }
        assert!((1..400_000).all(|number| set.contains(pass(&set, number)) == (number < 300_000)));
    }

    #[test]
    fn zero_and_fingerprints_that_share_the_last_slot_are_remembered() {
        let set = set(1, 100);
        let passes = (0..50).map(|number| number << 16 | 0xffff).chain([0]).map(Fingerprint);
        assert!(passes.clone().all(|pass| set.insert(pass).is_ok()));
        assert!(passes.clone().all(|pass| set.insert(pass) == Err(InsertError::AlreadySpent)));
    }

    #[test]
    fn a_full_set_refuses_new_passes_and_forgets_none() {
        let set = set(1, 50);
        assert!((0..50).all(|number| !set.is_full() && set.insert(pass(&set, number)).is_ok()));
        assert!(set.is_full());
        assert_eq!(set.insert(pass(&set, 50)), Err(InsertError::Full));
        assert!(
            (0..50).all(|number| set.insert(pass(&set, number)) == Err(InsertError::AlreadySpent))
        );
    }

    #[test]
    fn nonces_that_crowd_one_table_under_one_key_spread_under_another() {
        let guessed = set(1, 0);
        let real = set(2, 100);
        let crowding = (0..).filter(|&number| pass(&guessed, number).0 >> 56 == 0);
        crowding.take(100).for_each(|number| real.insert(pass(&real, number)).unwrap());
        assert!(real.tables.iter().all(|table| table.lock().unwrap().len < 6));
    }
}
