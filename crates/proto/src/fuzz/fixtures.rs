//! What all the fuzzing harnesses share: a fixed time, fixed randomness, and one relay with its keys.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use rand::SeedableRng;
use rand::rngs::StdRng;
use tearless_fuzz::Input;

use crate::cell::Cell;
use crate::cipher::Suite;
use crate::flow::FlowParams;
use crate::handshake::{Agreement, OnionKeys, answer_create};
use crate::{
    Capabilities, KemSecret, LinkSpecifiers, RelayIdentity, Target, Violation, X25519Secret,
};

pub(crate) const IDENTITY: RelayIdentity = RelayIdentity { rsa: [1; 20], ed25519: Some([2; 32]) };
pub(crate) static NTOR_KEY: LazyLock<X25519Secret> =
    LazyLock::new(|| X25519Secret::from_bytes(&[3; 32]));
pub(crate) static KEM_KEY: LazyLock<Arc<KemSecret>> =
    LazyLock::new(|| KemSecret::generate().into());

pub(crate) fn rng() -> StdRng {
    StdRng::seed_from_u64(0)
}

pub(crate) fn today() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

pub(crate) fn specifiers() -> LinkSpecifiers {
    LinkSpecifiers::new(&[([192, 0, 2, 1], 443).into(), ([1; 16], 443).into()], IDENTITY)
}

/// The one relay, as a client might know it.
pub(crate) fn target(input: &mut Input<'_>) -> Target {
    let [has_key, ntor_v3, congestion_control, cgo, post_quantum, has_kem_key] = input.flags();
    Target {
        specifiers: specifiers(),
        onion_key: has_key.then(|| *NTOR_KEY.public()),
        kem_key: has_kem_key.then(|| KEM_KEY.public().clone()),
        capabilities: Capabilities {
            ntor_v3,
            congestion_control,
            cgo,
            post_quantum,
            padding: true,
            conflux: false,
        },
    }
}

/// A byte for [`target`] that leads to each kind of hop.
pub(crate) const TARGETS: [u8; 7] = [0, 1, 3, 7, 15, 31, 63];

/// The relay's answer to `create`.
pub(crate) fn answer(create: &Cell, params: &FlowParams) -> Result<(Agreement, Cell), Violation> {
    let keys =
        OnionKeys { ntor: std::slice::from_ref(&NTOR_KEY), kem: std::slice::from_ref(&KEM_KEY) };
    answer_create(create, &IDENTITY, keys, params, &mut rng())
}

/// The upgrade needs CGO, and CGO needs congestion control. The SENDME increment is used as a
/// divisor, so it must not be zero.
pub(crate) fn assert_is_coherent(agreement: &Agreement) {
    assert!(agreement.upgrade.is_none() || agreement.suite == Suite::Cgo);
    assert!(agreement.suite != Suite::Cgo || agreement.sendme_increment.is_some());
    assert_ne!(agreement.sendme_increment, Some(0));
}
