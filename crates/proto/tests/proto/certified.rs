//! Relay certificates and key lists: a vector, and what damage does to each.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tearless_proto::certified::{KeyList, MlDsaSecret, RelayCertificate};
use tearless_proto::{KemKey, RelayIdentity};

const RELAY: RelayIdentity = RelayIdentity { rsa: [3; 20], ed25519: Some([4; 32]) };
const DESCRIPTOR: &str = "router example\n";
const SIGNATURES: &str = "router-sig-ed25519 ...\n";

fn key(seed: u8) -> MlDsaSecret {
    MlDsaSecret::from_seed(&[seed; 32])
}

fn at(seconds: u32) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds.into())
}

fn onion_key() -> KemKey {
    KemKey::parse(&[5; 1184]).unwrap()
}

fn certificate(made: u32, expires: u32) -> RelayCertificate {
    RelayCertificate::sign(&RELAY, &onion_key(), at(made)..at(expires), DESCRIPTOR, &key(2))
        .unwrap()
}

/// `bytes` with one changed, cut short, and lengthened.
fn damaged(bytes: &[u8], place: Index, mask: u8) -> [Vec<u8>; 3] {
    let mut changed = bytes.to_vec();
    *place.get_mut(&mut changed) ^= mask;
    [changed, bytes[..place.index(bytes.len())].to_vec(), [bytes, &[mask]].concat()]
}

/// The vector of `docs/spec/post-quantum-keys.md`.
#[test]
fn a_list_made_by_another_implementation_of_ml_dsa_verifies() {
    let bytes = hex::decode(include_str!("key-list.hex").replace('\n', "")).unwrap();
    let list = KeyList::verify(&bytes, key(1).id()).unwrap();
    assert_eq!(*list.consensus(), KeyList::digest_of("directory-signature "));
    let [found] = &list.certificates().collect::<Vec<_>>()[..] else { panic!("not one") };
    assert_eq!(
        (found.relay(), found.signer(), found.onion_key()),
        (&RELAY, key(2).id(), &onion_key())
    );
    assert_eq!(*found.life(), at(1_800_000_000)..at(1_800_604_800));
    let descriptor = format!("{DESCRIPTOR}{}\n{SIGNATURES}", found.item());
    assert_eq!(RelayCertificate::in_descriptor(&descriptor), Ok(Some(found.clone())));
}

#[test]
fn a_certificate_cannot_be_moved_to_another_descriptor() {
    let item = certificate(1, 2).item();
    for moved in [
        format!("router thief\n{item}\n{SIGNATURES}"),
        format!("{DESCRIPTOR}{item}\nor-address [::1]:1\n{SIGNATURES}"),
        format!("{DESCRIPTOR}{item}\n{item}\n{SIGNATURES}"),
    ] {
        assert!(RelayCertificate::in_descriptor(&moved).is_err());
    }
    assert_eq!(RelayCertificate::in_descriptor(&format!("{DESCRIPTOR}{SIGNATURES}")), Ok(None));
}

#[test]
fn a_list_has_a_bounded_size() {
    assert!(KeyList::sign([0; 32], &vec![certificate(1, 2); 2049], &key(1)).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn only_an_intact_certificate_is_read(made: u32, expires: u32, place: Index, mask in 1..=255u8) {
        let signed = certificate(made, expires);
        let read = RelayCertificate::verify(signed.as_bytes()).unwrap();
        prop_assert_eq!((read.relay(), read.life()), (&RELAY, &(at(made)..at(expires))));
        for bytes in damaged(signed.as_bytes(), place, mask) {
            prop_assert!(RelayCertificate::verify(&bytes).is_err());
        }
    }

    #[test]
    fn a_damaged_descriptor_has_no_certificate(place: Index, mask in 1..=255u8) {
        let covered = format!("{DESCRIPTOR}{}", certificate(1, 2).item());
        for bytes in damaged(covered.as_bytes(), place, mask) {
            let text = format!("{}\n{SIGNATURES}", String::from_utf8_lossy(&bytes));
            prop_assert!(!matches!(RelayCertificate::in_descriptor(&text), Ok(Some(_))));
        }
    }

    #[test]
    fn only_an_intact_list_under_the_pinned_key_is_read(consensus: [u8; 32], times in vec(any::<u32>(), 0..3), place: Index, mask in 1..=255u8) {
        let certificates: Vec<_> = times.iter().map(|&time| certificate(time, time)).collect();
        let signed = KeyList::sign(consensus, &certificates, &key(1)).unwrap();
        let read = KeyList::verify(signed.encoded(), key(1).id()).unwrap();
        prop_assert_eq!((read.consensus(), read.certificates().collect::<Vec<_>>()), (&consensus, certificates));
        prop_assert!(KeyList::verify(signed.encoded(), key(2).id()).is_err());
        for bytes in damaged(signed.encoded(), place, mask) {
            prop_assert!(KeyList::verify(&bytes, key(1).id()).is_err());
        }
    }
}
