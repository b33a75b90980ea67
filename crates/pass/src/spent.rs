//! The passes already spent under one key.
//!
//! The set holds a keyed 64-bit hash of each nonce. A collision refuses a good pass, less than once
//! in 10^12 when the set is full; nothing can make it accept a spent one. Clients choose nonces, but
//! without the key they cannot aim at one bucket or at another client's pass.
//!
//! A table slot takes 9 bytes and a table is at least 7/16 full, so a pass takes at most 21 bytes.
//! The tables double one at a time, so growth adds little to that and pauses only briefly.

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use siphasher::sip::SipHasher24;
use zeroize::Zeroizing;

use crate::Rejection;
use crate::token::Nonce;

const TABLES: usize = 256;

/// Stands for a spent pass, in memory and in storage. It means something only under its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

type Table = HashSet<u64, BuildHasherDefault<AlreadyHashed>>;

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
        self.table(pass).contains(&pass.0)
    }

    /// Succeeds at most once for each pass. A full set forgets nothing and takes nothing.
    pub(crate) fn insert(&self, pass: Fingerprint) -> Result<(), Rejection> {
        let mut table = self.table(pass);
        if table.contains(&pass.0) {
            return Err(Rejection::Spent);
        }
        let reserved = self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(1));
        reserved.map_err(|_| Rejection::DeadKey)?;
        table.insert(pass.0);
        Ok(())
    }

    pub(crate) fn is_full(&self) -> bool {
        self.room.load(Relaxed) == 0
    }

    /// The middle bits choose the table, because the table itself uses both ends.
    fn table(&self, pass: Fingerprint) -> MutexGuard<'_, Table> {
        self.tables[(pass.0 >> 32) as usize % TABLES].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash << 8 | u64::from(byte));
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn finish(&self) -> u64 {
        self.0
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

    /// The standard table has a power of two of slots, a control byte for each, and 16 more.
    fn bytes(table: &Table) -> usize {
        if table.capacity() == 0 { 0 } else { table.capacity().next_power_of_two() * 9 + 16 }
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
                assert!(set.table(pass).len() < number / 100, "one step moved too much");
            }
            total += after - before;
        }
    }

    #[test]
    fn a_full_set_refuses_new_passes_and_forgets_none() {
        let set = set(1, 50);
        assert!((0..50).all(|number| !set.is_full() && set.insert(pass(&set, number)).is_ok()));
        assert!(set.is_full());
        assert_eq!(set.insert(pass(&set, 50)), Err(Rejection::DeadKey));
        assert!((0..50).all(|number| set.insert(pass(&set, number)) == Err(Rejection::Spent)));
    }

    #[test]
    fn nonces_that_crowd_one_table_under_one_key_spread_under_another() {
        let (guessed, real) = (set(1, 0), set(2, 100));
        let crowding = (0..).filter(|&number| (pass(&guessed, number).0 >> 32) as u8 == 0);
        crowding.take(100).for_each(|number| real.insert(pass(&real, number)).unwrap());
        assert!(real.tables.iter().all(|table| table.lock().unwrap().len() < 6));
    }
}
