//! The fuzzing harness for a member's record.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_fuzz::Harness;
use tearless_pass::KeyId;
use tearless_proto::onion::IntroductionPoint;
use tearless_proto::{LinkSpecifiers, RelayIdentity};

use super::record::{OpenPoint, PeriodReport, PointName, Record};

/// A record as it is once it has been opened.
pub(crate) const RECORD: Harness =
    Harness { check: |input| check(input.0), seeds: || vec![record().encode().to_vec()] };

fn check(bytes: &[u8]) {
    if let Some(read) = Record::decode(bytes) {
        assert!(Record::decode(&read.encode()) == Some(read));
    }
}

/// One of a member's points, each at a relay of its own.
pub(super) fn point(member: u8, number: u8) -> IntroductionPoint {
    let mut rsa = [member; 20];
    rsa[0] = number;
    let address = ([192, 0, 2, 1], 9001).into();
    IntroductionPoint {
        specifiers: LinkSpecifiers::new(&[address], RelayIdentity { rsa, ed25519: None }),
        onion_key: [1; 32],
        auth_key: [member; 32],
        encryption_key: [2; 32],
    }
}

fn record() -> Record {
    let mut record = Record { voided: vec![[3; 8]], ..Record::default() };
    record.report.revoked.push([13; 32]);
    record.presence.echoes.push(([4; 8], 5));
    record.report.periods.push(PeriodReport {
        points: vec![point(6, 7)],
        held: vec![([8; 4], 9)],
        ..PeriodReport::default()
    });
    let name = PointName { relay: [13; 20], key: [14; 4] };
    record.report.open_points.push(OpenPoint { name, auth_seed: [15; 32].into() });
    record.epoch.incarnation = Some([10; 16]);
    record.epoch.spent.push((KeyId([11; 8]), 12));
    record
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_record_reads_back_whole_and_never_in_part(at: prop::sample::Index, byte: u8) {
        let mut bytes = record().encode();
        prop_assert!(Record::decode(&bytes) == Some(record()));
        let at = at.index(bytes.len());
        prop_assert!(Record::decode(&bytes[..at]).is_none());
        bytes[at] = byte;
        check(&bytes);
    }
}
