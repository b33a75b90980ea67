//! The fuzzing target for the record of links.

use std::time::{Duration, SystemTime};

use tearless_fuzz::Harness;
use tokio::time::Instant;

use super::{GUARDS_TIMEOUT, parse};

const RECORD: Harness = Harness {
    check: |input| {
        let history = parse(input.0, SystemTime::now(), Duration::ZERO);
        assert!(history.counted_until <= Some(Instant::now() + GUARDS_TIMEOUT));
    },
    seeds: || {
        tearless_fuzz::texts([
            r#"{"version":1,"open_in_boot":"another","counted_until":null,"busy":false}"#,
            r#"{"version":1,"open_in_boot":null,"counted_until":18446744073709551615,"busy":true}"#,
        ])
    },
};

#[test]
fn record_withstands_the_kept_inputs() {
    tearless_fuzz::run("record", &[RECORD]);
}
