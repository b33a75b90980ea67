//! The cookie, and the proofs by which both ends show that they know it (control-spec, 3.24).

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use aws_lc_rs::hmac::{Context, HMAC_SHA256, Key, Tag};
use rand::Rng;
use zeroize::Zeroizing;

const SERVER_KEY: &[u8] = b"Tor safe cookie authentication server-to-controller hash";
const CONTROLLER_KEY: &[u8] = b"Tor safe cookie authentication controller-to-server hash";

/// Boxed, so that moving it leaves no copy.
pub(super) struct Cookie(Box<Zeroizing<[u8; 32]>>);

pub(super) struct Proofs {
    pub server: Tag,
    pub controller: Tag,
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

pub(super) fn nonce() -> [u8; 32] {
    let mut nonce = [0; 32];
    tearless_host::key_rng().fill_bytes(&mut nonce);
    nonce
}
