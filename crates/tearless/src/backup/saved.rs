//! What a backup holds of one service (`docs/reference/files.md`).
//!
//! Only what is named here is saved, and nothing else is restored. So a backup never holds pass keys,
//! introduction points, replay logs, revision counters or guards. An old copy of those would let spent
//! passes and recorded requests count again, or tie the new machine to the old one.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tearless_host::file;
use tearless_onion::HsId;
use tearless_onion::keys::{Delegation, IdentityKey, read_key_file};
use tearless_onion::service::marks::{
    AUTHORIZED_CLIENTS, PRIVATE_MARKER, PUBLIC_MARKER, SECRET_KEY, SINGLE_ONION_MARKER, holds,
    holds_a_stray_key,
};
use tearless_torrc::clients::{self, Client, Listed, REVOKED};
use tearless_torrc::{key_text, locate};
use zeroize::Zeroizing;

use crate::find::service::Service;
use crate::key::{PUBLIC, name_of};

/// The service's torrc lines. This file is printed, and not restored.
pub(super) const LINES: &str = "torrc";
const HOSTNAME: &str = "hostname";
const FRONTENDS: &str = "ob_config";
const FRONTEND_KEY: &str = "MasterOnionAddress";
const PUBLIC_HEADER: &[u8] = b"== ed25519v1-public: type0 ==\0\0\0";
const MAX_FRONTENDS_BYTES: usize = 64 << 10;
/// The daemon's own files in a `DataDirectory` start with this.
const RESERVED: &str = "tearless-";

/// The files of one service, by their paths within its directory.
pub(super) type Files = BTreeMap<String, Zeroizing<Vec<u8>>>;

pub(super) enum Keys {
    Identity(IdentityKey),
    Delegation(Box<Delegation>),
}

pub(super) struct Saved {
    /// The name of its directory.
    pub(super) name: String,
    pub(super) keys: Keys,
    pub(super) is_private: bool,
    pub(super) is_single_onion: bool,
    pub(super) clients: Vec<Client>,
    pub(super) revoked: Vec<Client>,
    pub(super) frontends: Vec<HsId>,
    /// The torrc lines below its `HiddenServiceDir`.
    pub(super) lines: Vec<String>,
}

impl Saved {
    /// Reads a service from this machine, and adds what is worth telling to `notes`.
    pub(super) fn gather(name: String, service: &Service, notes: &mut Vec<String>) -> Result<Self> {
        let directory = &service.directory;
        let secret = read_key_file(&directory.join(SECRET_KEY))?.filter(|it| !it.is_empty());
        let keys = match secret {
            Some(file) => {
                Keys::Identity(IdentityKey::from_file(&file).context("its key is damaged")?)
            }
            None => Keys::Delegation(Delegation::read(directory)?.context("it has no key")?.into()),
        };
        let is_private = service.is_private();
        ensure!(
            is_private || !holds_a_stray_key(directory),
            "nothing there says who may visit. Add its clients, or confirm that everyone may by \
             leaving an empty file {PUBLIC_MARKER} there"
        );
        let listed = Listed::read(directory);
        if let Some(cause) = listed.unreadable.first() {
            bail!("{cause}");
        }
        notes.extend(listed.skipped.iter().map(|cause| format!("{cause}.")));
        if service.lines.is_empty() {
            notes.push(format!(
                "No torrc was found to have {directory:?}, so its ports and options are not saved. \
                 Name the torrc with -f."
            ));
        }
        let frontends = match file::read(&directory.join(FRONTENDS), MAX_FRONTENDS_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => frontends(&read.with_context(|| format!("cannot read its {FRONTENDS}"))?),
        };
        let mut saved = Self {
            name,
            keys,
            is_private,
            is_single_onion: holds(directory, SINGLE_ONION_MARKER),
            clients: listed.clients,
            revoked: Vec::new(),
            frontends,
            lines: service.lines.clone(),
        };
        saved.revoke(service.revoked()?);
        Ok(saved)
    }

    pub(super) fn address(&self) -> HsId {
        match &self.keys {
            Keys::Identity(key) => key.address(),
            Keys::Delegation(delegation) => delegation.address(),
        }
    }

    /// Takes in more revocations, and returns the clients whom they shut out.
    pub(super) fn revoke(&mut self, revoked: Vec<Client>) -> Vec<Client> {
        self.revoked.extend(revoked);
        self.revoked.sort_by_key(|client| client.key);
        self.revoked.dedup_by_key(|client| client.key);
        self.is_private |= !self.revoked.is_empty();
        let revoked = &self.revoked;
        let is_revoked = |key| revoked.binary_search_by_key(&key, |client| client.key).is_ok();
        self.clients.extract_if(.., |client| is_revoked(client.key)).collect()
    }

    /// Its `HiddenServiceDir`, as tor can use it too, and its [`LINES`].
    pub(super) fn files(&self) -> Files {
        let mut files = Files::new();
        let mut put = |name: &str, contents: &[u8]| {
            files.insert(name.to_owned(), contents.to_vec().into());
        };
        match &self.keys {
            Keys::Identity(key) => put(SECRET_KEY, &key.to_file()),
            Keys::Delegation(delegation) => put(Delegation::FILE, &delegation.to_file()),
        }
        let address = self.address();
        let identity: &[u8; 32] = address.as_ref();
        let hostname = name_of(address) + "\n";
        put(PUBLIC, &[PUBLIC_HEADER, identity].concat());
        put(HOSTNAME, hostname.as_bytes());
        match self.is_private {
            true => put(PRIVATE_MARKER, b""),
            false => put(PUBLIC_MARKER, hostname.as_bytes()),
        }
        if self.is_single_onion {
            put(SINGLE_ONION_MARKER, b"");
        }
        if !self.frontends.is_empty() {
            let line = |address: &HsId| format!("{FRONTEND_KEY} {}\n", name_of(*address));
            put(FRONTENDS, self.frontends.iter().map(line).collect::<String>().as_bytes());
        }
        put(
            LINES,
            self.lines.iter().flat_map(|it| [it.as_str(), "\n"]).collect::<String>().as_bytes(),
        );
        for client in &self.revoked {
            put(&format!("{REVOKED}/{}", client.key_text()), &client.revocation_file());
        }
        for client in &self.clients {
            // Two names that had to be made safe may have become one.
            let mut path = format!("{AUTHORIZED_CLIENTS}/{}.auth", client.name);
            if files.contains_key(&path) {
                let name = Client::new(&(client.key_text() + &client.name), client.key).name;
                path = format!("{AUTHORIZED_CLIENTS}/{name}.auth");
            }
            files.insert(path, client.auth_file().into());
        }
        files
    }

    /// Reads what [`Self::files`] gives, and refuses anything else.
    pub(super) fn from_files(name: String, files: &Files) -> Result<Self> {
        ensure!(is_usable_name(&name), "that is no name for a service's directory");
        let keys = match (files.get(SECRET_KEY), files.get(Delegation::FILE)) {
            (Some(file), None) => IdentityKey::from_file(file).map(Keys::Identity),
            (None, Some(file)) => Delegation::parse(file).map(|it| Keys::Delegation(it.into())),
            _ => None,
        };
        let lines = files.get(LINES).context("it has no torrc lines")?;
        let mut saved = Self {
            name,
            keys: keys.context("its key is missing or damaged")?,
            is_private: files.contains_key(PRIVATE_MARKER),
            is_single_onion: files.contains_key(SINGLE_ONION_MARKER),
            clients: Vec::new(),
            revoked: Vec::new(),
            frontends: files.get(FRONTENDS).map(|file| frontends(file)).unwrap_or_default(),
            lines: locate::read_service_lines(lines)?,
        };
        let mut revoked = Vec::new();
        for (path, contents) in files {
            match path.split_once('/') {
                Some((AUTHORIZED_CLIENTS, file)) => {
                    let client =
                        file.strip_suffix(".auth").zip(key_text::parse_public(contents).ok());
                    saved.clients.extend(client.map(|(name, key)| Client::new(name, key)));
                }
                Some((REVOKED, file)) => revoked.extend(Client::from_revocation(file, contents)),
                _ => {}
            }
        }
        saved.is_private |= !saved.clients.is_empty();
        saved.revoke(revoked);
        // This one comparison refuses every file, path and content that no backup would have.
        let expected = saved.files();
        let is_odd = |path: &&String| files.get(*path) != expected.get(*path);
        if let Some(path) = files.keys().chain(expected.keys()).find(is_odd) {
            bail!("its file {path:?} is missing, damaged, or no part of a backup");
        }
        Ok(saved)
    }
}

/// Its name, its address and who may visit it.
impl fmt::Display for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}, ", self.name, name_of(self.address()))?;
        match self.clients.len() {
            _ if !self.is_private => f.write_str("public")?,
            1 => f.write_str("private, with 1 client")?,
            count => write!(f, "private, with {count} clients")?,
        }
        match &self.keys {
            Keys::Identity(_) => Ok(()),
            Keys::Delegation(delegation) => {
                let ends = delegation.ends();
                write!(f, ", delegated until {}", humantime::format_rfc3339_seconds(ends))
            }
        }
    }
}

fn is_usable_name(name: &str) -> bool {
    clients::check_name(name).is_ok() && !name.starts_with(RESERVED)
}

/// A name like that of `directory`, which none of the `others` has.
pub(super) fn free_name(directory: &Path, others: &[Saved]) -> String {
    let own = directory.file_name().and_then(|name| name.to_str());
    let own = own.filter(|name| is_usable_name(&format!("{name}-00000"))).unwrap_or("site");
    let mut name = own.to_owned();
    let mut number = 1;
    while others.iter().any(|other| other.name == name) {
        number += 1;
        name = format!("{own}-{number}");
    }
    name
}

/// The addresses in an `ob_config`, without whatever else a link of that name may lead to.
fn frontends(file: &[u8]) -> Vec<HsId> {
    let address = |line: &str| {
        let mut words =
            line.split('#').next()?.split(|c: char| c.is_whitespace() || "\"\u{feff}".contains(c));
        words.find(|word| !word.is_empty()).filter(|it| it.eq_ignore_ascii_case(FRONTEND_KEY))?;
        key_text::parse_address(words.find(|word| !word.is_empty())?)
    };
    String::from_utf8_lossy(file).lines().filter_map(address).collect()
}
