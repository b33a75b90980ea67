//! What a circuit's origin can ask the relay to become: a middle hop, an introduction point
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>) or a rendezvous point
//! (<https://spec.torproject.org/rend-spec/rendezvous-protocol.html>).

use futures::FutureExt;
use tearless_channel::events::{EventKind, RelayStep};
use tearless_proto::Violation;
use tearless_proto::handshake::parse_extend;
use tearless_proto::onion::{Cookie, Sealed, verify_establish_intro};
use tearless_proto::relay::Command;

use super::{Circuit, Role, StopReason, extend};
use crate::introduction::Status;

impl Circuit {
    /// Acts on a request from the origin. A circuit takes one role, and keeps it.
    pub(super) fn answer(&mut self, command: Command, body: &[u8]) -> Result<(), StopReason> {
        if command == Command::PaddingNegotiate && matches!(self.role, Role::Forwarding(_)) {
            let padding = self.padding.get_or_insert_default();
            let reply = padding.negotiate(body, tearless_host::now(), &mut rand::rng())?;
            return reply.map_or(Ok(()), |body| {
                self.origin.queue_message(Command::PaddingNegotiated, &body)
            });
        }
        if !matches!(self.role, Role::Undecided) {
            return Err(Violation::Unsolicited(command).into());
        }
        let relay = &self.relay;
        let report = |step| relay.network.events().emit(|| EventKind::Relay(step));
        let previous = self.origin.port.link().peer().identity;
        self.role = match command {
            Command::Extend2 => {
                let (next, create) = parse_extend(body)?;
                let ourselves = &relay.keys.identity.public;
                let private = relay.config.extend_to_private_addresses;
                let address = extend::choose_address(&next, ourselves, previous.as_ref(), private)
                    .map_err(StopReason::Refused)?;
                if previous.is_none() {
                    self.origin.port.link().note_user_traffic();
                }
                Role::Extending(
                    extend::create(relay.clone(), *next.identity(), address, create).boxed(),
                )
            }
            Command::EstablishIntro => {
                let (auth_key, limit) = verify_establish_intro(body, self.origin.hop.binding())?;
                let requests = relay.introductions.establish(auth_key, limit);
                self.origin.queue_message(Command::IntroEstablished, &[0])?;
                tracing::debug!("Became an introduction point.");
                Role::Introducing(requests)
            }
            // A circuit may make one request, and not straight from a client, so that a flood has
            // to build a circuit for each.
            Command::Introduce1 if previous.is_some() && !self.introduced => {
                self.introduced = true;
                let status = relay.introductions.introduce(body);
                self.origin.queue_message(Command::IntroduceAck, &[0, status as u8, 0])?;
                if status == Status::PassedOn
                    && let Ok(request) = Sealed::parse(body)
                {
                    report(RelayStep::Introduced(request.id()));
                    tracing::debug!("Passed on an introduction.");
                }
                // After a refusal, tor extends the same circuit to another introduction point.
                Role::Undecided
            }
            // tor gives no answer, so that such a client has to wait before it tries elsewhere.
            Command::EstablishRendezvous
                if previous.is_none()
                    && relay.dos_mitigation.rules().refuses_single_hop_rendezvous =>
            {
                Role::Undecided
            }
            Command::EstablishRendezvous => {
                let cookie =
                    *body.first_chunk().ok_or(Violation::Malformed("ESTABLISH_RENDEZVOUS"))?;
                let waiting_client = relay
                    .rendezvous
                    .establish(cookie)
                    .ok_or(StopReason::Refused("the cookie is in use"))?;
                self.origin.queue_message(Command::RendezvousEstablished, &[])?;
                report(RelayStep::RendezvousEstablished(Cookie(cookie)));
                Role::Waiting(waiting_client)
            }
            Command::Rendezvous1 => {
                let (cookie, handshake) =
                    body.split_first_chunk().ok_or(Violation::Malformed("RENDEZVOUS1"))?;
                let client = relay
                    .rendezvous
                    .claim(cookie)
                    .ok_or(StopReason::Refused("no client has that cookie"))?;
                report(RelayStep::Joined(Cookie(*cookie)));
                return Err(StopReason::Handover(client, handshake.to_vec()));
            }
            _ => return Err(Violation::Unsolicited(command).into()),
        };
        Ok(())
    }
}
