//! PROTOCOLINFO, AUTHCHALLENGE and AUTHENTICATE, and the cookie that both ends prove they know
//! (<https://spec.torproject.org/control-spec/commands.html#authchallenge>).

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac::{Context, HMAC_SHA256, Key, Tag};
use data_encoding::HEXUPPER;
use rand::Rng;
use tearless_torrc::HashedPassword;
use zeroize::Zeroizing;

use super::reply::{Code, Line, Reply};
use super::syntax::{self, BadString, Command};

const SERVER_KEY: &[u8] = b"Tor safe cookie authentication server-to-controller hash";
const CONTROLLER_KEY: &[u8] = b"Tor safe cookie authentication controller-to-server hash";

/// The secret in `CookieAuthFile`. It is boxed, so that moving it leaves no copy.
pub(super) struct Cookie(Box<Zeroizing<[u8; 32]>>);

/// The hashes by which each end shows that it knows the cookie.
pub(super) struct Proofs {
    pub(super) server: Tag,
    pub(super) controller: Tag,
}

impl Cookie {
    pub(super) fn generate() -> Self {
        let mut cookie = Self(Box::default());
        tearless_host::key_rng().fill_bytes(cookie.0.as_mut_slice());
        cookie
    }

    pub(super) fn read(path: &Path) -> io::Result<Self> {
        let mut file = tearless_host::file::open(path, File::options().read(true))?;
        let mut cookie = Self(Box::default());
        if file.metadata()?.len() != cookie.0.len() as u64 {
            return Err(io::Error::other("it is not 32 bytes long"));
        }
        file.read_exact(cookie.0.as_mut_slice())?;
        Ok(cookie)
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.0.as_slice()
    }

    pub(super) fn proofs(&self, controller_nonce: &[u8], server_nonce: &[u8]) -> Proofs {
        let prove = |key| {
            let mut mac = Context::with_key(&Key::new(HMAC_SHA256, key));
            for part in [self.as_bytes(), controller_nonce, server_nonce] {
                mac.update(part);
            }
            mac.sign()
        };
        Proofs { server: prove(SERVER_KEY), controller: prove(CONTROLLER_KEY) }
    }
}

pub(super) fn random_nonce() -> [u8; 32] {
    let mut nonce = [0; 32];
    tearless_host::key_rng().fill_bytes(&mut nonce);
    nonce
}

/// What a controller may show. With none of these, it need only ask.
pub(crate) struct Credentials {
    /// The cookie, and the file in which controllers find it.
    pub(super) cookie: Option<(Arc<Cookie>, PathBuf)>,
    pub(super) passwords: Vec<HashedPassword>,
}

/// How far one controller has come.
#[derive(Default)]
pub(super) struct Authentication {
    pub(super) is_done: bool,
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
        let mut methods = Vec::new();
        if credentials.is_empty() {
            methods.push("NULL");
        }
        if credentials.cookie.is_some() {
            methods.extend(["COOKIE", "SAFECOOKIE"]);
        }
        if !credentials.passwords.is_empty() {
            methods.push("HASHEDPASSWORD");
        }
        let mut auth = format!("AUTH METHODS={}", methods.join(","));
        if let Some((_, path)) = &credentials.cookie {
            auth += &format!(" COOKIEFILE={}", syntax::quoted(path.as_os_str().as_bytes()));
        }
        // LND and bine split this at its dots, so it is tor's release alone.
        let (release, _ours) = syntax::first_word(crate::VERSION.as_bytes());
        let version = format!("VERSION Tor={}", syntax::quoted(release));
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
        let server_nonce = random_nonce();
        let proofs = cookie.proofs(&nonce, &server_nonce);
        self.expected_proof = Some(proofs.controller);
        let hash = HEXUPPER.encode(proofs.server.as_ref());
        let nonce = HEXUPPER.encode(&server_nonce);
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
