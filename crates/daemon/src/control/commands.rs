//! Finds what answers each command (control-spec, section 3).

use super::authentication::Authentication;
use super::events::Subscription;
use super::reply::{Code, Reply, unrecognized};
use super::syntax::Command;
use super::{Server, info, onion_pass};

/// Both are always on, in tor too.
pub(super) const FEATURES: [&str; 2] = ["VERBOSE_NAMES", "EXTENDED_EVENTS"];

/// The daemon is never dormant and caches no names, so the last two find nothing left to do.
pub(super) const SIGNALS: [(&str, Then); 6] = [
    ("SHUTDOWN", Then::ShutDown),
    ("HALT", Then::ShutDown),
    ("TERM", Then::ShutDown),
    ("INT", Then::ShutDown),
    ("ACTIVE", Then::Continue),
    ("CLEARDNSCACHE", Then::Continue),
];
const UNIMPLEMENTED_SIGNALS: [&str; 9] =
    ["RELOAD", "HUP", "DUMP", "USR1", "DEBUG", "USR2", "NEWNYM", "HEARTBEAT", "DORMANT"];

/// What follows a reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Then {
    Continue,
    Close,
    ShutDown,
}

/// What one controller has established.
pub(super) struct Session<'a> {
    pub server: &'a Server,
    subscription: &'a Subscription,
    authentication: Authentication,
}

impl<'a> Session<'a> {
    pub(super) fn new(server: &'a Server, subscription: &'a Subscription) -> Self {
        Self { server, subscription, authentication: Authentication::default() }
    }

    pub(super) fn is_authenticated(&self) -> bool {
        self.authentication.is_done
    }

    /// Any refusal before authentication is the last word: each guess costs a connection.
    pub(super) async fn answer(&mut self, command: &Command<'_>) -> (Reply, Then) {
        self.run(command).await.unwrap_or_else(|refusal| {
            (refusal, if self.is_authenticated() { Then::Continue } else { Then::Close })
        })
    }

    async fn run(&mut self, command: &Command<'_>) -> Result<(Reply, Then), Reply> {
        let Server { daemon, credentials, .. } = self.server;
        if !self.authentication.permits(&command.keyword) {
            return Err(Reply::new(Code::AuthenticationRequired, "Authentication required."));
        }
        let reply = match command.keyword.as_str() {
            "PROTOCOLINFO" => self.authentication.protocol_info(command, credentials)?,
            "AUTHCHALLENGE" => self.authentication.challenge(command, credentials)?,
            "AUTHENTICATE" => self.authentication.authenticate(command, credentials)?,
            "QUIT" => return Ok((Reply::new(Code::Ok, "closing connection"), Then::Close)),
            "USEFEATURE" => use_features(&command.words()?)?,
            "GETINFO" => info::get(&command.words()?, self.server)?,
            "SETEVENTS" => self.subscription.choose(&command.words()?)?,
            "SIGNAL" => return Ok((Reply::ok(), self.signal(command)?)),
            "ONIONPASS_GRANT" => onion_pass::grant(command, &*daemon.passes)?,
            "ONIONPASS_ROTATE" => onion_pass::rotate(command, &*daemon.passes)?,
            other => return Err(Reply::new(Code::UnknownCommand, unrecognized("command", other))),
        };
        Ok((reply, Then::Continue))
    }

    fn signal(&self, command: &Command<'_>) -> Result<Then, Reply> {
        let [word] = command.exactly(["one signal"])?;
        let name = word.to_ascii_uppercase();
        let Some((_, then)) = SIGNALS.into_iter().find(|(known, _)| *known == name) else {
            let cause = if UNIMPLEMENTED_SIGNALS.contains(&name.as_str()) {
                format!("Tearless does not implement the signal {name}")
            } else {
                unrecognized("signal code", word)
            };
            return Err(Reply::new(Code::UnknownEntity, cause));
        };
        if then == Then::Continue {
            self.server.daemon.events.emit("SIGNAL", &name);
        }
        Ok(then)
    }
}

fn use_features(words: &[&str]) -> Result<Reply, Reply> {
    match words.iter().find(|word| !FEATURES.iter().any(|name| name.eq_ignore_ascii_case(word))) {
        Some(word) => Err(Reply::new(Code::UnknownEntity, unrecognized("feature", word))),
        None => Ok(Reply::ok()),
    }
}
