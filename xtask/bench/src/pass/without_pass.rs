//! What a request without a pass costs a service: a rendezvous circuit if it is served, which is the
//! other side of the paper's Table I, and next to nothing if it is shed.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tearless_proto::handshake::ntor_v3;
use tearless_proto::onion::{
    Blinded, Cookie, Credential, IntroductionPoint, PendingRendezvous, RendezvousPoint, Sealed,
    ServiceCapabilities,
};
use tearless_proto::{LinkSpecifiers, RelayIdentity, X25519Secret};
use tearless_service::{Inbox, Lane};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::Keypair;

use crate::report::Samples;

/// A guard, a vanguard, a middle relay and the rendezvous point.
const HOPS: usize = 4;
const SHED_REQUESTS: usize = 5000;
const OFFER: ServiceCapabilities =
    ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false };

/// Times the service's half of hs-ntor, and of ntor-v3 with each hop. Choosing the path, TLS and
/// moving the cells would come on top.
pub(super) fn time_rendezvous(samples: &mut Samples) -> Result<()> {
    let rng = &mut rand::rng();
    let identity = Keypair::generate(rng).verifying_key().to_bytes();
    let secret = X25519Secret::generate(rng);
    let key = *secret.public();
    let period =
        TimePeriod::new(Duration::from_secs(86_400), std::time::UNIX_EPOCH, Duration::ZERO);
    let blinded = Blinded::new(identity.into(), period?).context("no key")?;
    let relay = RelayIdentity { rsa: [1; 20], ed25519: Some(identity) };
    let specifiers = LinkSpecifiers::new(&[([127, 0, 0, 1], 1).into()], relay);
    let rendezvous_point =
        RendezvousPoint { specifiers, onion_key: key, cookie: Cookie::random(rng) };
    let specifiers = rendezvous_point.specifiers.clone();
    let point =
        IntroductionPoint { specifiers, onion_key: key, auth_key: identity, encryption_key: key };
    let (_, request) = PendingRendezvous::new(
        &point,
        &blinded.subcredential,
        OFFER,
        &rendezvous_point,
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

/// Times copying the request out of its cell, parsing it, and dropping one at random to make room.
pub(super) fn time_shedding(samples: &mut Samples) -> Result<()> {
    // An INTRODUCE2: the legacy key id, the authentication key, no extensions, the encrypted part.
    let request = [&[0; 20][..], &[2, 0, 32], &[7; 32], &[0], &[9; 434]].concat();
    let mut inbox = Inbox::default();
    let rng = &mut rand::rng();
    let mut sheds = || {
        let body = request.clone();
        let lacks_pass = Sealed::parse(&body).is_ok_and(|sealed| sealed.pass().is_none());
        lacks_pass && inbox.push(Lane::Work, body, rng).is_some()
    };
    ensure!((0..SHED_REQUESTS).any(|_| sheds()), "the inbox never filled");
    ensure!(samples.time(SHED_REQUESTS, || (0..SHED_REQUESTS).all(|_| sheds())));
    Ok(())
}
