//! The fuzzing harness for a kept introduction point.

use tearless_fuzz::{Harness, scratch};

use super::*;

/// The count of requests, and what follows the birthmark in a file whose state and checksum are
/// right. Then a mask for the file's start.
pub(crate) const POINT: Harness = Harness {
    check: |mut input| {
        let requests = u32::from_be_bytes(input.array());
        let contents = input.chunk();
        let home = scratch();
        let mut kept = Kept::create(home.path(), &tests::terms()).unwrap();
        kept.len = (FIRST_LINE.len() + STATE_LEN) as u64;
        kept.checksum = Default::default();
        let file = open_locked(&kept.path).unwrap();
        file.set_len(kept.len).unwrap();
        let mark = birthmark(&file.metadata().unwrap());
        kept.append(&file, &[&mark[..], contents].concat(), requests).unwrap();
        kept.write_state(&file, kept.journal.name()).unwrap();
        let masked = fs::read(&kept.path).unwrap().into_iter().zip(input.0);
        let masked: Vec<_> = masked.map(|(byte, mask)| byte ^ mask).collect();
        file.write_all_at(&masked, 0).unwrap();
        drop(file);
        match restore(home.path()).pop() {
            Some((_, served, _)) => assert_eq!(served.len(), requests as usize),
            None => {
                assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0, "keys are left behind")
            }
        }
    },
    seeds: || {
        let contents = [&tests::terms().encode([0; 16])[16..], &[1; REQUEST_LEN]].concat();
        vec![[vec![0, 0, 0, 1], tearless_fuzz::chunk(contents), vec![0; 90]].concat()]
    },
};
