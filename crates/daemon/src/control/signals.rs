//! SIGNAL (<https://spec.torproject.org/control-spec/commands.html#signal>).

use super::events::{Event, Signal};
use super::reply::{Code, Reply, unrecognized};
use super::session::{Session, Then};
use super::syntax::Command;

/// What a controller can ask for.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Obey(Signal),
    ShutDown,
}

pub(super) const SIGNALS: [(&str, Order); 12] = [
    ("RELOAD", Order::Obey(Signal::Reload)),
    ("HUP", Order::Obey(Signal::Reload)),
    ("SHUTDOWN", Order::ShutDown),
    ("HALT", Order::ShutDown),
    ("TERM", Order::ShutDown),
    ("INT", Order::ShutDown),
    ("DUMP", Order::Obey(Signal::Dump)),
    ("USR1", Order::Obey(Signal::Dump)),
    ("HEARTBEAT", Order::Obey(Signal::Heartbeat)),
    ("NEWNYM", Order::Obey(Signal::NewNym)),
    ("ACTIVE", Order::Obey(Signal::Active)),
    ("CLEARDNSCACHE", Order::Obey(Signal::ClearDnsCache)),
];
const UNIMPLEMENTED: [&str; 3] = ["DEBUG", "USR2", "DORMANT"];

pub(super) fn send(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let [word] = command.exactly(["one signal"])?;
    let context = session.context;
    let Order::Obey(signal) = order(word)? else {
        session.then = Then::ShutDown;
        return Ok(Reply::ok());
    };
    match signal {
        // A reload sends its own event, since SIGHUP causes one too.
        Signal::Reload => {
            return context.reconfigurer()?.reload().map(|()| Reply::ok()).map_err(|cause| {
                Reply::new(Code::Impossible, format!("Keeping the old configuration: {cause}"))
            });
        }
        Signal::Dump | Signal::Heartbeat => context.reporter.log(),
        Signal::NewNym => context.tor.new_identity(),
        // The daemon is never dormant and caches no names, so there is nothing left to do.
        Signal::Active | Signal::ClearDnsCache => {}
    }
    context.subscribers.emit(Event::Signal(signal));
    Ok(Reply::ok())
}

fn order(word: &str) -> Result<Order, Reply> {
    let name = word.to_ascii_uppercase();
    let cause = match SIGNALS.into_iter().find(|(known, _)| *known == name) {
        Some((_, order)) => return Ok(order),
        None if UNIMPLEMENTED.contains(&name.as_str()) => {
            format!("Tearless does not implement the signal {name}")
        }
        None => unrecognized("signal code", word),
    };
    Err(Reply::new(Code::UnknownEntity, cause))
}
