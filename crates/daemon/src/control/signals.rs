//! SIGNAL (control-spec, section 3.7).

use super::commands::{Session, Then};
use super::reply::{Code, Reply, unrecognized};
use super::syntax::Command;
use crate::status;

#[derive(Clone, Copy)]
pub(super) enum Effect {
    Reload,
    Stop,
    Dump,
    Heartbeat,
    NewIdentity,
    /// The daemon is never dormant and caches no names, so there is nothing left to do.
    Nothing,
}

pub(super) const SIGNALS: [(&str, Effect); 12] = [
    ("RELOAD", Effect::Reload),
    ("HUP", Effect::Reload),
    ("SHUTDOWN", Effect::Stop),
    ("HALT", Effect::Stop),
    ("TERM", Effect::Stop),
    ("INT", Effect::Stop),
    ("DUMP", Effect::Dump),
    ("USR1", Effect::Dump),
    ("HEARTBEAT", Effect::Heartbeat),
    ("NEWNYM", Effect::NewIdentity),
    ("ACTIVE", Effect::Nothing),
    ("CLEARDNSCACHE", Effect::Nothing),
];
pub(super) const UNIMPLEMENTED: [&str; 3] = ["DEBUG", "USR2", "DORMANT"];

pub(super) fn send(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let [word] = command.exactly(["one signal"])?;
    let name = word.to_ascii_uppercase();
    let daemon = &session.server.daemon;
    let Some((_, effect)) = SIGNALS.into_iter().find(|(known, _)| *known == name) else {
        let cause = if UNIMPLEMENTED.contains(&name.as_str()) {
            format!("Tearless does not implement the signal {name}")
        } else {
            unrecognized("signal code", word)
        };
        return Err(Reply::new(Code::UnknownEntity, cause));
    };
    match effect {
        Effect::Reload => daemon.reload().map_err(|cause| {
            Reply::new(Code::Impossible, format!("Keeping the old configuration: {cause}"))
        })?,
        Effect::Stop => session.then = Then::ShutDown,
        Effect::Dump => daemon.dump(),
        Effect::Heartbeat => status::log(daemon),
        Effect::NewIdentity => daemon.client.new_identity(),
        Effect::Nothing => {}
    }
    if matches!(effect, Effect::Heartbeat | Effect::NewIdentity | Effect::Nothing) {
        daemon.events.emit("SIGNAL", &name);
    }
    Ok(Reply::ok())
}
