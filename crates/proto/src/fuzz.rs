//! The fuzzing targets of this crate (`docs/development/fuzzing.md`). Most harnesses are in a
//! `fuzz` module beside the code that they test.

pub(crate) mod fixtures;
mod messages;

use crate::{certified, circuit, link, onion};

#[test]
fn messages_withstand_the_kept_inputs() {
    use messages::*;
    use onion::fuzz::*;
    tearless_fuzz::run(
        "messages",
        &[
            FRAMES,
            RELAY_CELL,
            STREAM_BODY,
            EXTEND,
            CREATE,
            CREATED,
            UPGRADE,
            ESTABLISH_INTRO,
            INTRODUCE,
            SEALED_INTRODUCE,
            RENDEZVOUS,
            PROOF_OF_WORK,
        ],
    );
}

#[test]
fn documents_withstand_the_kept_inputs() {
    use certified::fuzz::*;
    use onion::fuzz::*;
    tearless_fuzz::run(
        "documents",
        &[OUTER, MIDDLE, INNER, CERTIFICATE, RELAY_CERTIFICATE, RELAY_DESCRIPTOR, KEY_LIST],
    );
}

#[test]
fn links_withstand_the_kept_inputs() {
    tearless_fuzz::run("links", &[link::fuzz::INITIATOR, link::fuzz::RESPONDER]);
}

#[test]
fn circuits_withstand_the_kept_inputs() {
    use circuit::fuzz::*;
    use circuit::padding::fuzz::*;
    tearless_fuzz::run("circuits", &[CLIENT, SERVICE, RELAY, CLIENT_PADDING, MIDDLE_PADDING]);
}
