//! The fuzzing harness and the property test for what a daemon asks of its deputy.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tearless_fuzz::Harness;

use super::messages::{Action, Request};
use super::{Files, Office};

/// A request has one encoding, and a deputy without a list refuses every one.
pub(crate) const REQUEST: Harness = Harness {
    check: |input| {
        let mut bytes = input.0;
        let Ok(request) = Request::read(&mut bytes) else { return };
        assert!(input.0.starts_with(&request.encode().unwrap()));
        let mut office = Office { files: &Files(Vec::new()), included: HashSet::new() };
        assert!(office.carry_out(&request).is_none());
    },
    seeds: || {
        let replace = Action::Replace { mode: 0o600, contents: vec![1, 2].into() };
        let encode = |action| Request { path: "/a".into(), action }.encode().unwrap().to_vec();
        [Action::Open, replace, Action::Remove].map(encode).into()
    },
};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_request_is_read_whole_or_not_at_all(path: Vec<u8>, mode: u32, contents: Vec<u8>, cut: Index) {
        let action = Action::Replace { mode, contents: contents.into() };
        let request = Request { path: OsString::from_vec(path).into(), action };
        let encoded = request.encode().unwrap();
        prop_assert!(Request::read(&mut &encoded[..]).unwrap() == request);
        prop_assert!(Request::read(&mut &encoded[..cut.index(encoded.len())]).is_err());
    }
}
