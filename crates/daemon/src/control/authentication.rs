//! PROTOCOLINFO, AUTHCHALLENGE and AUTHENTICATE (control-spec, sections 3.21, 3.24 and 3.5).

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac::Tag;
use data_encoding::HEXUPPER;

use super::HashedPassword;
use super::cookie::{self, Cookie};
use super::reply::{Code, Line, Reply};
use super::syntax::{self, BadString, Command};

/// What a controller may show. With none of these, it need only ask.
pub(super) struct Credentials {
    pub cookie: Option<(Arc<Cookie>, PathBuf)>,
    pub(crate) passwords: Vec<HashedPassword>,
}

/// How far one controller has come.
#[derive(Default)]
pub(super) struct Authentication {
    pub is_done: bool,
    asked_protocol_info: bool,
    /// The one answer that AUTHENTICATE accepts after a challenge.
    expected_proof: Option<Tag>,
}

impl Credentials {
    fn is_empty(&self) -> bool {
        self.cookie.is_none() && self.passwords.is_empty()
    }

    fn accept(&self, secret: &[u8]) -> bool {
        let is_cookie = |(cookie, _): &(Arc<Cookie>, _)| {
            verify_slices_are_equal(cookie.as_bytes(), secret).is_ok()
        };
        self.is_empty()
            || self.cookie.as_ref().is_some_and(is_cookie)
            || self.passwords.iter().any(|password| password.matches(secret))
    }
}

impl Authentication {
    /// Whether the command may run now. Even with no credentials AUTHENTICATE must come first: a
    /// web page can make a browser send commands, but only after a request line, which ends here.
    pub(super) fn permits(&self, keyword: &str) -> bool {
        self.is_done
            || match keyword {
                "AUTHENTICATE" | "QUIT" => true,
                "AUTHCHALLENGE" => self.expected_proof.is_none(),
                "PROTOCOLINFO" => self.expected_proof.is_none() && !self.asked_protocol_info,
                _ => false,
            }
    }

    pub(super) fn protocol_info(
        &mut self,
        command: &Command<'_>,
        credentials: &Credentials,
    ) -> Result<Reply, Reply> {
        self.asked_protocol_info = true;
        if command.words()?.iter().any(|version| version.parse::<u32>().is_err()) {
            return Err(Reply::new(Code::BadArgument, "A version is a number"));
        }
        let methods = [
            (credentials.is_empty(), "NULL"),
            (credentials.cookie.is_some(), "COOKIE,SAFECOOKIE"),
            (!credentials.passwords.is_empty(), "HASHEDPASSWORD"),
        ];
        let methods: Vec<_> = methods.iter().filter(|(on, _)| *on).map(|(_, name)| *name).collect();
        let mut auth = format!("AUTH METHODS={}", methods.join(","));
        if let Some((_, path)) = &credentials.cookie {
            auth += &format!(" COOKIEFILE={}", syntax::quoted(path.as_os_str().as_bytes()));
        }
        let version = format!("VERSION Tor={}", syntax::quoted(crate::VERSION.as_bytes()));
        Ok(Reply::ok().after(["PROTOCOLINFO 1".into(), auth, version].map(Line::Text)))
    }

    pub(super) fn challenge(
        &mut self,
        command: &Command<'_>,
        credentials: &Credentials,
    ) -> Result<Reply, Reply> {
        let misused = || command.misused("give SAFECOOKIE and a nonce");
        let (method, nonce) = syntax::first_word(command.arguments);
        if nonce.is_empty() {
            return Err(misused());
        }
        if !method.eq_ignore_ascii_case(b"SAFECOOKIE") {
            return Err(Reply::new(Code::BadArgument, "The only challenge is SAFECOOKIE"));
        }
        let Some((cookie, _)) = &credentials.cookie else {
            return Err(Reply::new(Code::BadAuthentication, "Cookie authentication is disabled"));
        };
        let nonce = syntax::hex_or_quoted(nonce).map_err(|error| match error {
            BadString::NotHex => Reply::new(Code::BadArgument, "The nonce is not hex"),
            BadString::Malformed => misused(),
        })?;
        let server_nonce = cookie::nonce();
        let proofs = cookie.proofs(&nonce, &server_nonce);
        self.expected_proof = Some(proofs.controller);
        let [hash, nonce] = [proofs.server.as_ref(), &server_nonce].map(|b| HEXUPPER.encode(b));
        Ok(Reply::new(Code::Ok, format!("AUTHCHALLENGE SERVERHASH={hash} SERVERNONCE={nonce}")))
    }

    pub(super) fn authenticate(
        &mut self,
        command: &Command<'_>,
        credentials: &Credentials,
    ) -> Result<Reply, Reply> {
        self.is_done = false;
        let secret = syntax::hex_or_quoted(command.arguments).map_err(|error| match error {
            BadString::NotHex => {
                Reply::new(Code::Failed, "That is not hex; put a password in double quotes")
            }
            BadString::Malformed => command.misused("give one string, in hex or in double quotes"),
        })?;
        let proof = self.expected_proof.take();
        self.is_done = match proof {
            Some(proof) => verify_slices_are_equal(proof.as_ref(), &secret).is_ok(),
            None => credentials.accept(&secret),
        };
        if self.is_done {
            return Ok(Reply::ok());
        }
        tracing::warn!("A controller gave a wrong password or cookie.");
        // stem tells a wrong secret from a refused method by these words.
        let cause = match (&credentials.cookie, credentials.passwords.is_empty()) {
            _ if proof.is_some() => "Safe cookie response did not match expected value.",
            (None, _) => "Password did not match HashedControlPassword.",
            (_, true) => "Authentication cookie did not match expected value.",
            (_, false) => {
                "Password did not match HashedControlPassword *or* authentication cookie."
            }
        };
        Err(Reply::new(Code::BadAuthentication, format!("Authentication failed: {cause}")))
    }
}
