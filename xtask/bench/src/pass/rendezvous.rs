//! What a request costs a service that cannot tell it from a visitor's: the other side of Table I.
//!
//! Only the handshakes are counted. Choosing the path, TLS and moving the cells come on top.

use std::time::Duration;

use anyhow::{Context, Result};
use tearless_proto::handshake::ntor_v3;
use tearless_proto::onion::{
    Blinded, Cookie, Credential, IntroductionPoint, PendingRendezvous, RendezvousPoint, Sealed,
    ServiceCapabilities,
};
use tearless_proto::{LinkSpecifiers, RelayIdentity, X25519Secret};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::Keypair;

use crate::samples::Samples;

/// A guard, a vanguard, a middle relay and the rendezvous point.
const HOPS: usize = 4;
const OFFER: ServiceCapabilities =
    ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false };

/// Times the service's half of hs-ntor, and of ntor-v3 with each hop.
pub(super) fn sample(samples: &mut Samples) -> Result<()> {
    let rng = &mut rand::rng();
    let identity = Keypair::generate(rng).verifying_key();
    let secret = X25519Secret::generate(rng);
    let identity = identity.to_bytes();
    let key = *secret.public();
    let period =
        TimePeriod::new(Duration::from_secs(86_400), std::time::UNIX_EPOCH, Duration::ZERO);
    let blinded = Blinded::new(identity.into(), period?).context("no key")?;
    let relay = RelayIdentity { rsa: [1; 20], ed25519: Some(identity) };
    let specifiers = LinkSpecifiers::new(&[([127, 0, 0, 1], 1).into()], relay);
    let place = RendezvousPoint { specifiers, onion_key: key, cookie: Cookie::random(rng) };
    let specifiers = place.specifiers.clone();
    let point =
        IntroductionPoint { specifiers, onion_key: key, auth_key: identity, encryption_key: key };
    let (_, request) = PendingRendezvous::new(
        &point,
        &blinded.subcredential,
        OFFER,
        &place,
        Credential::None,
        rng,
    )?;

    // The relays' halves come in between, and are not the service's cost.
    let mut service = Samples::default();
    service.time(1, || {
        Sealed::parse(&request)?.open(&identity, &secret, &[blinded])?.answer(OFFER, &[], rng)
    })?;
    for _ in 0..HOPS {
        let (client, create) =
            service.time(1, || ntor_v3::Client::new(&identity, &key, &[], rng))?;
        let (_, created) = ntor_v3::respond(&identity, &secret, &create, |_| Ok(Vec::new()), rng)?;
        service.time(1, || client.finish(&created))?;
    }
    samples.add_sum(&service);
    Ok(())
}
