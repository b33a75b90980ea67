//! One relay proving to another who it is.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_proto::link::{Accepted, Authentication, Credentials, Initiator, Responder};
use tearless_proto::{RelayIdentity, Violation};
use tor_llcrypto::pk::{ed25519, rsa};

use crate::peers::{rng, today};

const ADDRESS: [u8; 4] = [192, 0, 2, 1];

static RELAYS: LazyLock<[(RelayIdentity, Arc<Credentials>); 3]> = LazyLock::new(|| {
    [0, 1, 2].map(|number| {
        let rng = &mut rng(number.into());
        let rsa = rsa::KeyPair::generate(rng).unwrap();
        let ed25519 = ed25519::ExpandedKeypair::from(&ed25519::Keypair::generate(rng));
        let life = today()..today() + Duration::from_secs(3600);
        let credentials =
            Credentials::new(&rsa, &ed25519, vec![ADDRESS.into()], vec![number], life, rng);
        let rsa = rsa.to_public_key().to_rsa_identity().to_bytes();
        (
            RelayIdentity { rsa, ed25519: Some(ed25519.public().to_bytes()) },
            Arc::new(credentials.unwrap()),
        )
    })
});

/// One connection to a relay, with the secret that its TLS exports and the relay's challenge.
struct Connection {
    responder: Responder,
    greeting: Vec<u8>,
    relay: usize,
    tls_secret: u8,
}

impl Connection {
    fn to(relay: usize, tls_secret: u8, challenge: u8) -> Self {
        let responder = Responder::new(RELAYS[relay].1.clone(), ADDRESS.into(), [challenge; 32]);
        let mut connection = Self { responder, greeting: Vec::new(), relay, tls_secret };
        assert_eq!(connection.send(&Initiator::HELLO), Ok(None));
        connection
    }

    fn send(&mut self, mut bytes: &[u8]) -> Result<Option<Accepted>, Violation> {
        self.responder.receive(
            &mut bytes,
            &mut self.greeting,
            |_| Some([self.tls_secret; 32]),
            today(),
        )
    }

    /// What relay 0, or a client, answers to the greeting.
    fn answer(&self, as_relay: bool) -> Vec<u8> {
        let mut initiator =
            Initiator::new(RELAYS[self.relay].0, ADDRESS.into(), vec![self.relay as u8]);
        if as_relay {
            let credentials = RELAYS[0].1.clone();
            let tls_secret = [self.tls_secret; 32];
            initiator.authenticate(Authentication { credentials, tls_secret, nonce: [1; 24] });
        }
        initiator.receive(&mut &self.greeting[..], today()).unwrap().unwrap().reply
    }
}

#[test]
fn a_relay_is_known_by_its_proof_and_a_client_stays_anonymous() {
    for (as_relay, identity) in [(true, Some(RELAYS[0].0)), (false, None)] {
        let mut connection = Connection::to(1, 1, 1);
        assert_eq!(
            connection.send(&connection.answer(as_relay)),
            Ok(Some(Accepted { version: 5, identity }))
        );
    }
}

#[test]
fn a_proof_is_good_for_one_connection_only() {
    let recorded = Connection::to(1, 1, 1).answer(true);
    for mut other in [Connection::to(2, 1, 1), Connection::to(1, 2, 1), Connection::to(1, 1, 2)] {
        assert_eq!(other.send(&recorded), Err(Violation::BadHandshake));
    }
}

#[test]
fn certificates_without_a_valid_proof_do_not_make_a_relay() {
    let answer = Connection::to(1, 1, 1).answer(true);
    let netinfo_at = answer.len() - 514;
    let authenticate_len = 7 + 4 + 352;
    let skipped = [&answer[..netinfo_at - authenticate_len], &answer[netinfo_at..]].concat();
    assert_eq!(Connection::to(1, 1, 1).send(&skipped), Err(Violation::UnexpectedCell(8)));
    let mut badly_signed = answer;
    badly_signed[netinfo_at - 10] ^= 1;
    assert_eq!(Connection::to(1, 1, 1).send(&badly_signed), Err(Violation::BadHandshake));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_answer_proves_no_identity(at: prop::sample::Index, flip in 1..=255u8) {
        let mut connection = Connection::to(1, 1, 1);
        let mut answer = connection.answer(true);
        let before_netinfo = answer.len() - 514 - 7 - 4 - 352;
        answer[at.index(before_netinfo)] ^= flip;
        let outcome = connection.send(&answer);
        prop_assert!(!outcome.is_ok_and(|accepted| accepted.is_some_and(|accepted| accepted.identity.is_some())));
    }
}
