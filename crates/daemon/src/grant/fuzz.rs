//! The fuzzing harness for both ends of a granting socket.

use futures::FutureExt;
use tearless_fuzz::Harness;
use tearless_service::GrantError;

use super::{Grant, MAX_LINE_BYTES, answer, read_reply};

pub(crate) const REQUEST: Harness = Harness {
    check: |input| check(input.0),
    seeds: || {
        tearless_fuzz::texts(["GRANT 211 30\n", "GRANT fc00:dead:beef:4dad::0:d3 100\r\n", "OK\n"])
    },
};

/// What is granted for `input` by a service whose verdict is `outcome`, and the reply.
pub(super) fn exchange(input: &[u8], outcome: Result<(), GrantError>) -> (Option<Grant>, Vec<u8>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _entered = runtime.enter();
    let mut stream = tokio::io::join(input, Vec::new());
    let mut granted = None;
    let grant = |grant| {
        granted = Some(grant);
        outcome
    };
    answer(&mut stream, grant).now_or_never().expect("memory never blocks");
    (granted, stream.into_inner().1)
}

pub(super) fn check(input: &[u8]) {
    for (outcome, expected) in [
        (Ok(()), Some(true)),
        (Err(GrantError::UnknownCircuit), Some(false)),
        (Err(GrantError::OverCap(u32::MAX)), None),
        (Err(GrantError::EarnedByWork), None),
    ] {
        let (grant, reply) = exchange(input, outcome);
        assert!(reply.len() as u64 <= MAX_LINE_BYTES);
        assert_eq!(reply.iter().position(u8::is_ascii_control), Some(reply.len() - 1));
        assert_eq!(read_reply(&reply).ok(), grant.and(expected));
        if let Some(grant) = grant {
            assert!(input.starts_with(b"GRANT ") && (1..=100).contains(&grant.count));
            assert_eq!(Grant::parse(grant.to_string().as_bytes()), Ok(grant));
        }
    }
    if let Err(error) = read_reply(input) {
        assert!(!error.to_string().contains(['\n', '\x1b']));
    }
}
