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
        let mut point = PointFile::create(home.path(), &tests::params()).unwrap();
        point.len = BODY_START as u64;
        point.checksum = Default::default();
        let file = open_locked(&point.path).unwrap();
        file.set_len(point.len).unwrap();
        let mark = birthmark(&file.metadata().unwrap());
        point.append(&file, &[&mark[..], contents].concat(), requests).unwrap();
        point.write_state(&file, point.journal.name()).unwrap();
        let masked = fs::read(&point.path).unwrap().into_iter().zip(input.0);
        let masked: Vec<_> = masked.map(|(byte, mask)| byte ^ mask).collect();
        file.write_all_at(&masked, 0).unwrap();
        drop(file);
        match restore(home.path()).pop() {
            Some(restored) => assert_eq!(restored.served.len(), requests as usize),
            None => {
                assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0, "keys are left behind")
            }
        }
    },
    seeds: || {
        let contents = [&tests::params().encode([0; 16])[16..], &[1; REQUEST_LEN]].concat();
        vec![[vec![0, 0, 0, 1], tearless_fuzz::chunk(contents), vec![0; 90]].concat()]
    },
};
