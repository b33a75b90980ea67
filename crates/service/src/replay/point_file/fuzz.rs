//! The fuzzing harnesses for an introduction point's file and its journal.

use tearless_fuzz::{Harness, Input, scratch};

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

/// The contents of a journal that a killed daemon has left.
pub(crate) const JOURNAL: Harness = Harness {
    check: |Input(contents)| {
        let home = scratch();
        let point = PointFile::create(home.path(), &tests::params()).unwrap();
        let journal = journal::directory_of(&point.journal.name()).unwrap();
        fs::write(journal.join(journal::REQUESTS), contents).unwrap();
        // A file is not believed if the machine stalled while it was being written.
        let is_timely = || {
            let bytes = fs::read(&point.path).unwrap();
            let state = State::take(&mut &bytes[FIRST_LINE.len()..]).unwrap();
            state.is_last_write(&point.path.metadata().unwrap())
        };
        let is_whole = contents.len().is_multiple_of(REQUEST_LEN) && is_timely();
        let served = restore(home.path()).pop().map(|restored| {
            restored.served.iter().flat_map(|request| request.0).collect::<Vec<_>>()
        });
        assert_eq!(served.as_deref(), is_whole.then_some(contents));
        assert!(!journal.exists(), "the journal is left behind");
    },
    seeds: || vec![Vec::new(), vec![1; 2 * REQUEST_LEN], vec![1; REQUEST_LEN + 1]],
};
