//! Finds what answers each command (control-spec, section 3).

use std::sync::atomic::{AtomicU64, Ordering};

use super::authentication::Authentication;
use super::descriptors::Errands;
use super::events::Subscription;
use super::reply::{Code, Reply, unrecognized};
use super::syntax::Command;
use super::{Server, add_onion, circuits, client_keys, configuration, info, onion_pass, signals};
use crate::daemon::services::Owner;

/// Both are always on, in tor too.
pub(super) const FEATURES: [&str; 2] = ["VERBOSE_NAMES", "EXTENDED_EVENTS"];

type Handler = fn(&mut Session<'_>, &Command<'_>) -> Result<Reply, Reply>;

pub(super) const COMMANDS: &[(&str, Handler)] = &[
    ("PROTOCOLINFO", |s, command| s.authentication.protocol_info(command, &s.server.credentials)),
    ("AUTHCHALLENGE", |s, command| s.authentication.challenge(command, &s.server.credentials)),
    ("AUTHENTICATE", |s, command| s.authentication.authenticate(command, &s.server.credentials)),
    ("QUIT", |session, _| {
        session.then = Then::Close;
        Ok(Reply::new(Code::Ok, "closing connection"))
    }),
    ("USEFEATURE", |_, command| use_features(&command.words()?)),
    ("GETINFO", |session, command| info::get(&command.words()?, session)),
    ("SETEVENTS", |session, command| session.subscription.choose(&command.words()?)),
    ("SIGNAL", signals::send),
    ("GETCONF", |session, command| configuration::get(command, &session.server.daemon.current)),
    ("SETCONF", reconfigure),
    ("RESETCONF", reconfigure),
    ("SAVECONF", |session, command| {
        let daemon = &session.server.daemon;
        daemon.change(|_| configuration::save(command, &daemon.current))
    }),
    ("TAKEOWNERSHIP", |session, command| session.own(command, true)),
    ("DROPOWNERSHIP", |session, command| session.own(command, false)),
    ("ADD_ONION", add_onion::add),
    ("DEL_ONION", add_onion::delete),
    ("ONION_CLIENT_AUTH_ADD", |s, command| client_keys::add(command, &s.server.daemon)),
    ("ONION_CLIENT_AUTH_REMOVE", |s, command| client_keys::remove(command, &s.server.daemon)),
    ("ONION_CLIENT_AUTH_VIEW", |s, command| client_keys::view(command, &s.server.daemon)),
    ("CLOSECIRCUIT", |session, command| circuits::close(command, &session.server.daemon)),
    ("HSFETCH", |session, command| session.errands.fetch(command, &session.server.daemon)),
    ("+HSPOST", |session, command| session.errands.post(command, &session.server.daemon)),
    ("ONIONPASS_GRANT", |session, command| onion_pass::grant(command, &*session.server.passes)),
    ("ONIONPASS_ROTATE", |session, command| onion_pass::rotate(command, &*session.server.passes)),
];

/// What follows a reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Then {
    Continue,
    Close,
    ShutDown,
}

/// What one controller has established. It ends with the connection, however that ends.
pub(super) struct Session<'a> {
    pub server: &'a Server,
    /// Of the services that it adds.
    pub owner: Owner,
    pub then: Then,
    subscription: &'a Subscription,
    authentication: Authentication,
    errands: Errands,
    owns_daemon: bool,
}

impl<'a> Session<'a> {
    pub(super) fn new(server: &'a Server, subscription: &'a Subscription) -> Self {
        static SESSIONS: AtomicU64 = AtomicU64::new(0);
        Self {
            server,
            owner: Owner::Controller(SESSIONS.fetch_add(1, Ordering::Relaxed)),
            then: Then::Continue,
            subscription,
            authentication: Authentication::default(),
            errands: Errands::default(),
            owns_daemon: false,
        }
    }

    pub(super) fn is_authenticated(&self) -> bool {
        self.authentication.is_done
    }

    /// Any refusal before authentication is the last word: each guess costs a connection.
    pub(super) fn answer(&mut self, command: &Command<'_>) -> (Reply, Then) {
        match self.run(command) {
            Ok(reply) => (reply, std::mem::replace(&mut self.then, Then::Continue)),
            Err(refusal) if self.is_authenticated() => (refusal, Then::Continue),
            Err(refusal) => (refusal, Then::Close),
        }
    }

    fn run(&mut self, command: &Command<'_>) -> Result<Reply, Reply> {
        if !self.authentication.permits(&command.keyword) {
            return Err(Reply::new(Code::AuthenticationRequired, "Authentication required."));
        }
        match COMMANDS.iter().find(|(keyword, _)| *keyword == command.keyword) {
            Some((_, handler)) => handler(self, command),
            None => {
                Err(Reply::new(Code::UnknownCommand, unrecognized("command", &command.keyword)))
            }
        }
    }

    fn own(&mut self, command: &Command<'_>, owns: bool) -> Result<Reply, Reply> {
        command.with_options::<0>(&[])?;
        self.owns_daemon = owns;
        Ok(Reply::ok())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let daemon = &self.server.daemon;
        self.subscription.replace(Vec::new());
        daemon.services.remove(|owner, _| owner == self.owner);
        if self.owns_daemon {
            daemon.tasks.finish("Owning controller connection has closed");
        }
    }
}

fn reconfigure(session: &mut Session<'_>, command: &Command<'_>) -> Result<Reply, Reply> {
    let daemon = &session.server.daemon;
    daemon.change(|change| {
        let applied = change.apply(configuration::change(command, &daemon.current)?);
        let refusal =
            |error| Reply::new(Code::Impossible, format!("Unable to set option: {error:#}"));
        applied.map(|()| Reply::ok()).map_err(refusal)
    })
}

fn use_features(words: &[&str]) -> Result<Reply, Reply> {
    match words.iter().find(|word| !FEATURES.iter().any(|name| name.eq_ignore_ascii_case(word))) {
        Some(word) => Err(Reply::new(Code::UnknownEntity, unrecognized("feature", word))),
        None => Ok(Reply::ok()),
    }
}
