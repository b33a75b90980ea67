//! What a service with a full inbox does with one more request that has no pass.

use anyhow::{Result, ensure};
use tearless_proto::onion::Sealed;
use tearless_service::{Inbox, Lane};

use crate::samples::Samples;

const REQUESTS: usize = 5000;

/// Times copying the request out of its cell, parsing it, and dropping one at random to make room.
pub(super) fn sample(samples: &mut Samples) -> Result<()> {
    let request = [&[0; 20][..], &[2, 0, 32], &[7; 32], &[0], &[9; 434]].concat();
    let mut inbox = Inbox::default();
    let rng = &mut rand::rng();
    let mut sheds = || {
        let body = request.clone();
        let lacks_pass = Sealed::parse(&body).is_ok_and(|sealed| sealed.pass().is_none());
        lacks_pass && inbox.push(Lane::Work, body, rng).is_some()
    };
    ensure!((0..REQUESTS).any(|_| sheds()), "the inbox never filled");
    ensure!(samples.time(REQUESTS, || (0..REQUESTS).all(|_| sheds())));
    Ok(())
}
