//! Finds what answers each command (<https://spec.torproject.org/control-spec/commands.html>).

use super::events::EventType;
use super::info::FEATURES;
use super::reply::{Code, Reply, unrecognized};
use super::session::{Session, Then};
use super::syntax::Command;
use super::{
    add_onion, addresses, client_keys, configuration, info, onion_pass, paths, signals, streams,
};

/// Gives the reply to a command, or the refusal.
type Handler = fn(&mut Session<'_>, &Command<'_>) -> Result<Reply, Reply>;

pub(super) const COMMANDS: &[(&str, Handler)] = &[
    ("PROTOCOLINFO", |session, command| {
        session.authentication.protocol_info(command, session.credentials)
    }),
    ("AUTHCHALLENGE", |session, command| {
        session.authentication.challenge(command, session.credentials)
    }),
    ("AUTHENTICATE", |session, command| {
        session.authentication.authenticate(command, session.credentials)
    }),
    ("QUIT", quit),
    ("USEFEATURE", |_, command| use_features(command)),
    ("GETINFO", |session, command| info::get(command, session.context, session.owner)),
    ("SETEVENTS", set_events),
    ("SIGNAL", signals::send),
    ("GETCONF", |session, command| configuration::get(command, &session.context.config)),
    ("SETCONF", |session, command| configuration::set(command, session.context)),
    ("RESETCONF", |session, command| configuration::set(command, session.context)),
    ("+LOADCONF", |session, command| configuration::load(command, session.context)),
    ("SAVECONF", |session, command| {
        let config = &session.context.config;
        config.exclusively(|| configuration::save(command, config))
    }),
    ("TAKEOWNERSHIP", |session, command| set_ownership(session, command, true)),
    ("DROPOWNERSHIP", |session, command| set_ownership(session, command, false)),
    ("ADD_ONION", |session, command| add_onion::add(command, session.context, session.owner)),
    ("DEL_ONION", |session, command| add_onion::delete(command, session.context, session.owner)),
    ("ONION_CLIENT_AUTH_ADD", |session, command| client_keys::add(command, session.context)),
    ("ONION_CLIENT_AUTH_REMOVE", |session, command| client_keys::remove(command, session.context)),
    ("ONION_CLIENT_AUTH_VIEW", |session, command| client_keys::view(command, session.context)),
    ("EXTENDCIRCUIT", |session, command| paths::extend(command, &session.context.tor.inspect())),
    ("SETCIRCUITPURPOSE", |session, command| {
        paths::set_purpose(command, &session.context.tor.inspect())
    }),
    ("CLOSECIRCUIT", |session, command| paths::close(command, &session.context.tor.inspect())),
    ("DROPGUARDS", |session, command| paths::drop_guards(command, &session.context.tor.inspect())),
    ("DROPTIMEOUTS", |session, command| {
        paths::drop_timeouts(command, &session.context.tor.inspect())
    }),
    ("+POSTDESCRIPTOR", |_, command| paths::post_descriptor(command)),
    ("ATTACHSTREAM", |session, command| streams::attach(command, &session.context.tor.inspect())),
    ("REDIRECTSTREAM", |session, command| {
        streams::redirect(command, &session.context.tor.inspect())
    }),
    ("CLOSESTREAM", |session, command| streams::close(command, &session.context.tor.inspect())),
    ("MAPADDRESS", |session, command| addresses::map(command, &session.context.tor.inspect())),
    ("RESOLVE", |session, command| addresses::resolve(command, &session.context.tor.inspect())),
    ("HSFETCH", |session, command| {
        session.transfers.fetch(command, &session.context.tor.inspect())
    }),
    ("+HSPOST", |session, command| session.transfers.post(command, &session.context.tor.inspect())),
    ("ONIONPASS_GRANT", |session, command| onion_pass::grant(command, session.issuers)),
    ("ONIONPASS_ROTATE", |session, command| onion_pass::rotate(command, session.issuers)),
];

/// Any refusal before authentication ends the connection, so that each guess costs a new one.
pub(super) fn answer(session: &mut Session<'_>, command: &Command<'_>) -> (Reply, Then) {
    match run(session, command) {
        Ok(reply) => (reply, std::mem::replace(&mut session.then, Then::Continue)),
        Err(refusal) if session.is_authenticated() => (refusal, Then::Continue),
        Err(refusal) => (refusal, Then::Close),
    }
}

fn run(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    if !session.authentication.permits(&command.keyword) {
        return Err(Reply::new(Code::AuthenticationRequired, "Authentication required."));
    }
    match COMMANDS.iter().find(|(keyword, _)| *keyword == command.keyword) {
        Some((_, handler)) => handler(session, command),
        None => Err(Reply::new(Code::UnknownCommand, unrecognized("command", &command.as_sent()))),
    }
}

fn quit(session: &mut Session<'_>, _: &Command<'_>) -> Result<Reply, Reply> {
    session.then = Then::Close;
    Ok(Reply::new(Code::Ok, "closing connection"))
}

fn use_features(command: &Command<'_>) -> Result<Reply, Reply> {
    for word in command.words()? {
        if !FEATURES.iter().any(|name| name.eq_ignore_ascii_case(word)) {
            return Err(Reply::new(Code::UnknownEntity, unrecognized("feature", word)));
        }
    }
    Ok(Reply::ok())
}

/// An unknown name changes nothing.
fn set_events(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let mut types = Vec::new();
    for word in command.words()? {
        if !word.eq_ignore_ascii_case("EXTENDED") {
            let unknown = || Reply::new(Code::UnknownEntity, unrecognized("event", word));
            types.push(EventType::named(word).ok_or_else(unknown)?);
        }
    }
    session.context.subscribers.set(session.subscription, types);
    Ok(Reply::ok())
}

fn set_ownership(
    session: &mut Session<'_>,
    command: &Command<'_>,
    owns_daemon: bool,
) -> Result<Reply, Reply> {
    command.with_options::<0>(&[])?;
    session.owns_daemon = owns_daemon;
    Ok(Reply::ok())
}
