//! A service's identity, in the files that tor writes
//! (<https://spec.torproject.org/rend-spec/encoding-onion-addresses.html>).
//!
//! The key is the address. So a new one is made only in a directory that shows no sign of an old
//! one, and a key that does not match its public half or its `hostname` is never used. An empty file
//! is no such sign, and nor is what a service of version 2 has left.
//!
//! A directory may hold a `delegation` in place of the key. tor will not start on one, because it
//! finds a public key whose secret is missing.

mod delegation;

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use safelog::DisplayRedacted;
use tearless_dir::key_file::{self, KeyError, PUBLIC_HEADER, read, write};
use tearless_host::file;
use tearless_proto::onion::BlindedSecret;
use tokio::sync::watch;
use tor_hscrypto::pk::{HsId, HsIdKey, HsIdKeypair};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::d::Sha3_256;
use zeroize::Zeroizing;

pub use delegation::{DelegateError, Delegation, Term, TermStage};

const SECRET: &str = "hs_ed25519_secret_key";
const ENCRYPTED_SECRET: &str = "hs_ed25519_secret_key_encrypted";
const PUBLIC: &str = "hs_ed25519_public_key";
const HOSTNAME: &str = "hostname";
const CLIENTS: &str = "authorized_clients";
const VERSION_2_ADDRESS_CHARS: usize = 16;

pub(crate) struct Identity {
    signer: watch::Sender<Signer>,
    pub(crate) address: HsId,
}

/// Where the keys of each time period come from.
pub(crate) enum Signer {
    Key(Box<HsIdKeypair>),
    Delegation(Arc<Delegation>),
}

impl Signer {
    /// The key in `directory`, or else its delegation.
    fn read(directory: &Path) -> Result<Option<Self>, KeyError> {
        let path = directory.join(SECRET);
        match read(&path)?.filter(|secret| !secret.is_empty()) {
            Some(secret) => Self::parse_key(&secret, &path).map(Some),
            None => Ok(Delegation::read(directory)?.map(|found| Self::Delegation(found.into()))),
        }
    }

    fn parse_key(secret: &[u8], path: &Path) -> Result<Self, KeyError> {
        let keypair = key_file::parse_ed25519(secret);
        let keypair = keypair.ok_or_else(|| KeyError::Damaged(path.to_owned()))?;
        Ok(Self::Key(Box::new(keypair.into())))
    }

    fn address(&self) -> HsId {
        match self {
            Self::Key(keypair) => HsIdKey::from(&**keypair).id(),
            Self::Delegation(delegation) => delegation.address(),
        }
    }
}

impl Identity {
    fn new(signer: Signer) -> Self {
        Self { address: signer.address(), signer: watch::Sender::new(signer) }
    }

    pub(crate) fn from_secret(key: &[u8; 64]) -> Option<Self> {
        Some(Self::new(Signer::Key(Box::new(key_file::expanded_ed25519(key)?.into()))))
    }

    /// The keys that sign the descriptors of `period`, unless it is outside our delegation.
    pub(crate) fn period_keys(&self, period: TimePeriod) -> Option<BlindedSecret> {
        match &*self.signer.borrow() {
            Signer::Key(key) => BlindedSecret::new(key, period, &mut tearless_host::key_rng()),
            Signer::Delegation(delegation) => delegation.period_keys(period),
        }
    }

    /// A secret that the key and all of its delegations share, those that have ended too.
    pub(crate) fn cluster_secret(&self) -> Zeroizing<[u8; 32]> {
        match &*self.signer.borrow() {
            Signer::Key(key) => delegation::cluster_secret_of(key),
            Signer::Delegation(delegation) => delegation.cluster_secret(),
        }
    }

    /// A secret that the key shares only with the delegations that cover `period`.
    pub(crate) fn period_secret(&self, period: TimePeriod) -> Option<Zeroizing<[u8; 32]>> {
        Some(self.period_keys(period)?.shared_secret())
    }

    pub(crate) fn delegation(&self) -> Option<Arc<Delegation>> {
        match &*self.signer.borrow() {
            Signer::Key(_) => None,
            Signer::Delegation(delegation) => Some(delegation.clone()),
        }
    }

    /// Changes whenever [`Self::period_keys`] may have keys for more periods.
    pub(crate) fn renewals(&self) -> watch::Receiver<Signer> {
        self.signer.subscribe()
    }

    /// If it runs on a delegation, takes up what `directory` now holds for the same address.
    pub(crate) fn renew(&self, directory: &Path) -> Result<(), KeyError> {
        if self.delegation().is_some()
            && let Some(signer) = Signer::read(directory)?
            && signer.address() == self.address
        {
            self.signer.send_replace(signer);
        }
        Ok(())
    }

    /// The address that [`Self::load_or_create`] would find, or `None` if it would make a key. This
    /// changes nothing.
    pub(crate) fn check(directory: &Path) -> Result<Option<HsId>, KeyError> {
        Ok(Stored::read(directory)?.signer.map(|signer| signer.address()))
    }

    pub(crate) fn load_or_create(directory: &Path, group_readable: bool) -> Result<Self, KeyError> {
        let Stored { signer, public, hostname } = Stored::read(directory)?;
        let signer = match signer {
            Some(signer) if is_read_only(directory) => return Ok(Self::new(signer)),
            Some(signer) => signer,
            None => {
                let path = directory.join(SECRET);
                let secret = key_file::generate_ed25519(&mut tearless_host::key_rng());
                write(&path, &secret, file::PRIVATE)?;
                Signer::parse_key(&secret, &path)?
            }
        };
        let public_file = public_file(signer.address());
        if !public.holds(|key| key == public_file) {
            write(&public.path, &public_file, file::PRIVATE)?;
        }
        let name = signer.address().display_unredacted().to_string();
        let mode = if group_readable { 0o640 } else { file::PRIVATE };
        let has_mode = |meta: fs::Metadata| meta.permissions().mode() & 0o777 == mode;
        let write_hostname = || write(&hostname.path, format!("{name}\n").as_bytes(), mode);
        if !hostname.holds(|text| text.trim_ascii() == name.as_bytes()) {
            write_hostname()?;
        } else if !fs::metadata(&hostname.path).is_ok_and(has_mode)
            && let Err(error) = write_hostname()
            && group_readable
        {
            // The file may be mounted read-only, which does not keep tor from starting either.
            tracing::warn!("The group may be unable to read the service's address. {error}");
        }
        let clients = directory.join(CLIENTS);
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&clients);
        created.map_err(|error| KeyError::Write(clients, error))?;
        Ok(Self::new(signer))
    }
}

/// Whether a service's keys are on a read-only mount, as container platforms hand out secrets. Nothing
/// is then written in their `directory`. Docker mounts each file by itself, in a directory of root's.
pub fn is_read_only(directory: &Path) -> bool {
    let is_mounted_so = |path: &Path| {
        statvfs(path).is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY))
    };
    let holds_a_mounted_key =
        || [SECRET, Delegation::FILE].iter().any(|name| is_mounted_so(&directory.join(name)));
    is_mounted_so(directory)
        || (access(directory, Access::WRITE_OK).is_err() && holds_a_mounted_key())
}

/// A name for the directory of a service's state. It appears in the log, so it does not show the address.
pub fn state_name(address: HsId) -> String {
    let identity: &[u8; 32] = address.as_ref();
    let hash = <Sha3_256 as digest::Digest>::digest([&b"tearless-services"[..], identity].concat());
    hash.iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

/// The key files in a directory, which agree with each other.
struct Stored {
    /// `None` if the directory has never held a key, and one can be made.
    signer: Option<Signer>,
    public: Derived,
    hostname: Derived,
}

impl Stored {
    fn read(directory: &Path) -> Result<Self, KeyError> {
        let stored = Self {
            public: Derived::read(directory.join(PUBLIC))?,
            hostname: Derived::read(directory.join(HOSTNAME))?,
            signer: Signer::read(directory)?,
        };
        match &stored.signer {
            Some(signer) => stored.check_agreement(directory, signer)?,
            None => stored.check_is_unused(directory)?,
        }
        let clients = directory.join(CLIENTS);
        if clients.symlink_metadata().is_ok() && !clients.is_dir() && !is_read_only(directory) {
            return Err(KeyError::NoDirectory(clients));
        }
        Ok(stored)
    }

    fn named(&self) -> Option<&[u8]> {
        self.hostname.contents.as_deref().and_then(|text| named_address(text))
    }

    fn check_is_unused(&self, directory: &Path) -> Result<(), KeyError> {
        let Self { public, hostname, .. } = self;
        let encrypted = directory.join(ENCRYPTED_SECRET);
        let witnesses = [
            (public.is_unreadable() || public.holds(|key| !key.is_empty()), &public.path),
            (hostname.is_unreadable() || self.named().is_some(), &hostname.path),
            (encrypted.exists(), &encrypted),
        ];
        if let Some((_, witness)) = witnesses.into_iter().find(|(shows, _)| *shows) {
            return Err(KeyError::Missing(directory.join(SECRET), witness.clone()));
        }
        if is_read_only(directory) {
            return Err(KeyError::NoneMounted(directory.to_owned()));
        }
        Ok(())
    }

    fn check_agreement(&self, directory: &Path, signer: &Signer) -> Result<(), KeyError> {
        let public_file = public_file(signer.address());
        // With two keys that agree, a stale `hostname` is only what tor would rewrite.
        if self.public.holds(|key| key == public_file) {
            return Ok(());
        }
        let secret = directory.join(match signer {
            Signer::Key(_) => SECRET,
            Signer::Delegation(_) => Delegation::FILE,
        });
        let is_anothers = |key: &[u8]| {
            key.starts_with(PUBLIC_HEADER) && key.iter().zip(&public_file).any(|(a, b)| a != b)
        };
        if self.public.holds(is_anothers) {
            return Err(KeyError::Mismatch(secret, self.public.path.clone()));
        }
        let name = signer.address().display_unredacted().to_string();
        if self.named().is_some_and(|it| !name.as_bytes().starts_with(&it.to_ascii_lowercase())) {
            return Err(KeyError::Mismatch(secret, self.hostname.path.clone()));
        }
        Ok(())
    }
}

fn public_file(address: HsId) -> Vec<u8> {
    [&PUBLIC_HEADER[..], address.as_ref()].concat()
}

/// A file that follows from the secret key.
struct Derived {
    path: PathBuf,
    /// `None` if it is missing, or is another user's.
    contents: Option<Zeroizing<Vec<u8>>>,
}

impl Derived {
    fn read(path: PathBuf) -> Result<Self, KeyError> {
        let contents = match read(&path) {
            Err(KeyError::Read(_, error)) if error.kind() == ErrorKind::PermissionDenied => None,
            found => found?,
        };
        Ok(Self { path, contents })
    }

    fn is_unreadable(&self) -> bool {
        self.contents.is_none() && self.path.exists()
    }

    fn holds(&self, is_meant: impl FnOnce(&[u8]) -> bool) -> bool {
        self.contents.as_ref().is_some_and(|contents| is_meant(contents))
    }
}

/// As much of a version 3 address as a `hostname` file starts with. One of version 2 is none.
fn named_address(hostname: &[u8]) -> Option<&[u8]> {
    let first_word = hostname.split(|byte| !byte.is_ascii_alphanumeric()).find(|it| !it.is_empty());
    first_word.filter(|word| word.len() > VERSION_2_ADDRESS_CHARS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn created() -> (tempfile::TempDir, HsId) {
        let directory = tempfile::tempdir().unwrap();
        let address = Identity::load_or_create(directory.path(), false).unwrap().address;
        (directory, address)
    }

    fn contents(directory: &Path) -> [Option<Vec<u8>>; 3] {
        [SECRET, PUBLIC, HOSTNAME].map(|name| fs::read(directory.join(name)).ok())
    }

    #[test]
    fn what_follows_from_the_key_is_written_again_if_it_is_cut_short() {
        let (directory, address) = created();
        let whole = contents(directory.path());
        for length in [0, 10, 40, 61] {
            for name in [PUBLIC, HOSTNAME] {
                let file = fs::File::options().write(true).open(directory.path().join(name));
                file.unwrap().set_len(length).unwrap();
            }
            assert_eq!(Identity::load_or_create(directory.path(), false).unwrap().address, address);
            assert_eq!(contents(directory.path()), whole);
        }
    }

    #[test]
    fn a_new_key_is_made_beside_files_that_name_no_identity() {
        for (files, gets_a_key) in [
            (&[(HOSTNAME, "expyuzz4wqqyqhjn.onion\n"), ("private_key", "RSA")][..], true),
            (&[(HOSTNAME, ""), (PUBLIC, ""), (SECRET, "")], true),
            (&[(HOSTNAME, "\u{feff}pg6mmjiyjmcrsslvykfwnntlaru7p5")], false),
            (&[(ENCRYPTED_SECRET, "key")], false),
        ] {
            let directory = tempfile::tempdir().unwrap();
            for (name, text) in files {
                fs::write(directory.path().join(name), text).unwrap();
            }
            let opened = Identity::load_or_create(directory.path(), false);
            assert_eq!(opened.is_ok(), gets_a_key, "{files:?}");
        }
    }

    #[test]
    fn new_files_have_tors_sizes_and_modes() {
        let (directory, _) = created();
        let describe = |name| {
            let meta = fs::metadata(directory.path().join(name)).unwrap();
            (meta.len(), meta.permissions().mode() & 0o777)
        };
        assert_eq!(
            [SECRET, PUBLIC, HOSTNAME].map(describe),
            [(96, 0o600), (64, 0o600), (63, 0o600)]
        );
        Identity::load_or_create(directory.path(), true).unwrap();
        assert_eq!([SECRET, HOSTNAME].map(describe), [(96, 0o600), (63, 0o640)]);
    }

    #[test]
    fn the_secret_key_alone_restores_the_address() {
        let (directory, address) = created();
        let before = contents(directory.path());
        for name in [PUBLIC, HOSTNAME] {
            fs::remove_file(directory.path().join(name)).unwrap();
        }
        assert!(Identity::load_or_create(directory.path(), false).unwrap().address == address);
        assert_eq!(contents(directory.path()), before);
    }

    #[test]
    fn a_damaged_or_missing_key_is_an_error_and_changes_nothing() {
        let damages: [fn(&Path, Vec<u8>); 7] = [
            |path, _| fs::write(path, b"").unwrap(),
            |path, key| fs::write(path, &key[..95]).unwrap(),
            |path, key| fs::write(path, [&key[..32], &[0; 64]].concat()).unwrap(),
            |path, key| fs::write(path, [&key[..40], &[!key[40]], &key[41..]].concat()).unwrap(),
            |_, _| {},
            |path, _| fs::create_dir(path).unwrap(),
            |path, _| std::os::unix::fs::symlink("unmounted", path).unwrap(),
        ];
        for (index, damage) in damages.into_iter().enumerate() {
            for witness in [PUBLIC, HOSTNAME] {
                let (directory, _) = created();
                let directory = directory.path();
                let path = directory.join(SECRET);
                let key = fs::read(&path).unwrap();
                fs::remove_file(&path).unwrap();
                fs::remove_file(directory.join(witness)).unwrap();
                damage(&path, key);
                let before = contents(directory);
                let error = Identity::load_or_create(directory, false).err();
                assert!(error.is_some_and(|error| error.to_string().contains(SECRET)), "{index}");
                assert_eq!(contents(directory), before, "{index}");
            }
        }
    }
}
