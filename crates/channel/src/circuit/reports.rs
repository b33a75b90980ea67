//! What controllers are told of a circuit, and what they can do to it
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::sync::Arc;

use tearless_host::lock;
use tearless_proto::Target;
use tearless_proto::onion::parse_introduce_ack;
use tearless_proto::relay::Command;
use tor_hscrypto::pk::HsId;

use super::Circuit;
use crate::events::{CircuitChange, CircuitEnding, OnionStep, SocksLogin};

impl Circuit {
    /// Its role, the hops that it has, and all else that is known of it.
    pub fn snapshot(&self) -> CircuitChange {
        self.record().snapshot()
    }

    /// Marks it as one that serves `service`, or leads to it. Only the first call counts.
    pub fn assign_to(&self, service: HsId) {
        lock(&self.record().details).service.get_or_insert(service);
    }

    /// Marks it as one that carries the streams of this SOCKS login. Only the first call counts.
    pub fn set_socks_login(&self, username: &[u8], password: &[u8]) {
        lock(&self.record().details).login.get_or_insert_with(|| {
            let username = username.to_vec().into();
            Arc::new(SocksLogin { username, password: password.to_vec().into() })
        });
    }

    /// Gives it the role [`Controller`](crate::Role::Controller), or its own role back.
    pub fn set_reserved(&self, is_reserved: bool) {
        self.record().set_reserved(is_reserved);
    }

    /// Notes that a controller chooses a part of its path.
    pub fn note_explicit_path(&self) {
        self.record().note_explicit_path();
    }

    /// Whether a controller has reserved it or has chosen a part of its path. If so, it may carry only
    /// the streams that a controller attaches.
    pub fn is_steered(&self) -> bool {
        self.record().is_steered()
    }

    /// Adds a controller's `hops` to its path. They are not made yet.
    pub fn lengthen_path(&self, hops: Vec<Target>) {
        self.note_explicit_path();
        let path = self.path().iter().cloned().chain(hops).collect();
        self.record().repurpose(self.record().planned_role(), path);
    }

    /// Says why it is about to end. Only the first call counts.
    pub fn note_ending(&self, ending: CircuitEnding) {
        self.record().note_ending(ending);
    }

    /// Starts its counts of cells afresh, and reports them if there were any and they are wanted.
    pub fn report_traffic(&self) {
        self.record().report_traffic(&mut lock(&self.0.shared.state).circuit);
    }

    /// Starts its counts of cells afresh.
    pub fn forget_traffic(&self) {
        lock(&self.0.shared.state).circuit.take_counts();
    }

    /// Notes the step of an onion connection that the last hop's `reply` completes, if there is one.
    pub(super) fn note_reply(&self, reply: Command, body: &[u8]) {
        self.record().set_onion_step(match reply {
            Command::IntroEstablished | Command::RendezvousEstablished => OnionStep::Established,
            Command::IntroduceAck if matches!(parse_introduce_ack(body), Ok(0)) => OnionStep::Done,
            Command::IntroduceAck => OnionStep::Connecting,
            _ => return,
        });
    }
}
