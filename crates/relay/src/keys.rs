//! A relay's keys (<https://spec.torproject.org/tor-spec/relay-keys.html>): identities for life,
//! onion keys for weeks, and link keys for days.

#[cfg(test)]
pub(crate) mod fuzz;
mod identity;
mod onion;
mod post_quantum;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tearless_channel::link::RelayCredentials;
use tearless_dir::key_file::{KeyError, write};
use tearless_host::{key_rng, lock};
use tearless_proto::Params;
use tearless_proto::link::{Credentials, random_host};
use tor_cert::x509::TlsKeyAndCert;

use crate::{Config, RelayError};
pub(crate) use identity::Identity;
pub(crate) use onion::OnionKeys;

const DIRECTORY: &str = "keys";
/// Link keys are kept in memory only, and replaced well before their certificates' month is up.
const LINK_KEY_LIFE: Duration = Duration::from_secs(10 * 24 * 3600);

pub(crate) struct Keys {
    pub(crate) identity: Identity,
    directory: PathBuf,
    onion: Mutex<Arc<OnionKeys>>,
    link: Mutex<LinkKeys>,
}

struct LinkKeys {
    credentials: Arc<RelayCredentials>,
    made: SystemTime,
}

impl Keys {
    pub(crate) fn open(config: &Config, now: SystemTime) -> Result<Self, RelayError> {
        let directory = config.data_directory.join(DIRECTORY);
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        created.map_err(|error| KeyError::Write(directory.clone(), error))?;
        let identity = Identity::open(&config.data_directory, &directory, &config.nickname, write)?;
        let onion = Arc::new(OnionKeys::open(&directory, now)?).into();
        let credentials = link_credentials(&identity, config, now)?;
        let link = LinkKeys { credentials, made: now }.into();
        Ok(Self { identity, directory, onion, link })
    }

    /// Fails if [`Self::open`] could not use a stored key, and changes nothing.
    pub(crate) fn check(config: &Config) -> Result<(), KeyError> {
        let directory = config.data_directory.join(DIRECTORY);
        Identity::open(&config.data_directory, &directory, &config.nickname, |_, _, _| Ok(()))?;
        OnionKeys::check(&directory)
    }

    pub(crate) fn onion(&self) -> Arc<OnionKeys> {
        lock(&self.onion).clone()
    }

    pub(crate) fn credentials(&self) -> Arc<RelayCredentials> {
        lock(&self.link).credentials.clone()
    }

    /// Replaces the keys that are due.
    pub(crate) fn renew(
        &self,
        config: &Config,
        params: &Params,
        now: SystemTime,
    ) -> Result<(), RelayError> {
        let made = lock(&self.link).made;
        if now >= made + LINK_KEY_LIFE {
            let credentials = link_credentials(&self.identity, config, now)?;
            *lock(&self.link) = LinkKeys { credentials, made: now };
        }
        if let Some(keys) = self.onion().renew(&self.directory, params, now)? {
            *lock(&self.onion) = Arc::new(keys);
        }
        Ok(())
    }
}

fn link_credentials(
    identity: &Identity,
    config: &Config,
    now: SystemTime,
) -> Result<Arc<RelayCredentials>, RelayError> {
    let rng = &mut key_rng();
    let mut make = || {
        let tls = tls_certificate(now)?;
        let certificate = *tls.certificates_der().first()?;
        let addresses = config.advertise.iter().map(|address| address.ip()).collect();
        let link = Credentials::new(
            &identity.rsa,
            &identity.ed25519,
            addresses,
            certificate.to_vec(),
            now..tls.expiration(),
            rng,
        )?;
        RelayCredentials::new(link, certificate, &tls.private_key_pkcs8_der().ok()?).ok()
    };
    make().map(Arc::new).ok_or(RelayError::Config("cannot make its certificates; check the clock"))
}

/// Each certificate needs a new RSA key to sign it, which is most of what a relay's start costs. So
/// relays that start together in one process, as the lab's do, share one. They share its memory too.
fn tls_certificate(now: SystemTime) -> Option<Arc<TlsKeyAndCert>> {
    const TOGETHER: Duration = Duration::from_secs(10 * 60);
    static LATEST: Mutex<Option<(Arc<TlsKeyAndCert>, SystemTime)>> = Mutex::new(None);
    let mut latest = lock(&LATEST);
    latest.take_if(|(_, made)| now + TOGETHER < *made || *made + TOGETHER < now);
    if latest.is_none() {
        let rng = &mut key_rng();
        let issuer = random_host("com", rng);
        let subject = random_host("net", rng);
        *latest = Some((TlsKeyAndCert::create(rng, now, &issuer, &subject).ok()?.into(), now));
    }
    latest.as_ref().map(|(certificate, _)| certificate.clone())
}
