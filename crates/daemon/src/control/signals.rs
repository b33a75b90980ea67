//! SIGNAL (<https://spec.torproject.org/control-spec/commands.html#signal>).

use super::events::{Event, Signal};
use super::reply::{Code, Reply, unrecognized};
use super::session::{Context, Session, Then};
use super::syntax::Command;

/// What a controller can ask for.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Obey(Signal),
    /// Exit after `ShutdownWaitLength` at the latest.
    ShutDown,
    /// Exit at once.
    Halt,
}

pub(super) const SIGNALS: [(&str, Order); 15] = [
    ("RELOAD", Order::Obey(Signal::Reload)),
    ("HUP", Order::Obey(Signal::Reload)),
    ("SHUTDOWN", Order::ShutDown),
    ("DUMP", Order::Obey(Signal::Dump)),
    ("USR1", Order::Obey(Signal::Dump)),
    ("DEBUG", Order::Obey(Signal::Debug)),
    ("USR2", Order::Obey(Signal::Debug)),
    ("HALT", Order::Halt),
    ("TERM", Order::Halt),
    ("INT", Order::ShutDown),
    ("NEWNYM", Order::Obey(Signal::NewNym)),
    ("CLEARDNSCACHE", Order::Obey(Signal::ClearDnsCache)),
    ("HEARTBEAT", Order::Obey(Signal::Heartbeat)),
    ("ACTIVE", Order::Obey(Signal::Active)),
    ("DORMANT", Order::Obey(Signal::Dormant)),
];

pub(super) fn send(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let [word] = command.exactly(["one signal"])?;
    let context = session.context;
    let order = order(word)?;
    let Order::Obey(signal) = order else {
        session.then = if matches!(order, Order::Halt) { Then::Halt } else { Then::ShutDown };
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
        Signal::Debug => context.config.log_everything(),
        Signal::Active => context.tor.inspect().note_activity(),
        Signal::Dormant => become_dormant(context),
        Signal::NewNym => context.tor.new_identity(),
        // No names are cached.
        Signal::ClearDnsCache => {}
    }
    context.subscribers.emit(Event::Signal(signal));
    Ok(Reply::ok())
}

fn become_dormant(context: &Context) {
    if context.tor.inspect().become_dormant() {
        tracing::info!("Going dormant because of controller request.");
    } else {
        tracing::info!("Staying awake, since an onion service or a relay needs the network.");
    }
}

fn order(word: &str) -> Result<Order, Reply> {
    let known = SIGNALS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    let unknown = || Reply::new(Code::UnknownEntity, unrecognized("signal code", word));
    known.map(|(_, order)| order).ok_or_else(unknown)
}
