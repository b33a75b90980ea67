//! A private service's clients by name, and the records of those who are revoked
//! (`docs/reference/files.md`).
//!
//! A deleted key comes back with any older copy of its directory, such as a backup or a delegation.
//! So a revocation is a file that is added, named by the key: copying one directory over another then
//! loses none. The daemon keeps a second record in its `DataDirectory`, which outlasts a service's
//! directory that is replaced whole, and serves where that is read-only.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Context;
use aws_lc_rs::digest::{SHA256, digest};
use data_encoding::{BASE32_NOPAD, HEXLOWER};
use tearless_host::file::PRIVATE;
use tearless_onion::HsId;
use tearless_onion::keys::ClientPublicKey;
use tearless_onion::service::marks::{
    AUTHORIZED_CLIENTS, PRIVATE_MARKER, PUBLIC_MARKER, is_clutter,
};

use crate::directories::{self, file_name};
use crate::key_text;
use crate::owned_directory::OwnedDirectory;

/// The directory of revocations, in a `HiddenServiceDir` and in the `DataDirectory`.
pub const REVOKED: &str = "tearless-revoked";
/// The longest name, which leaves room for `.auth_private` in a file's name.
pub const MAX_NAME_BYTES: usize = 200;
const REVOCATION_HEADER: &str = "tearless-revoked 1\n";
/// A client's public key may be written by root and read by the daemon's user.
const READABLE: u32 = 0o644;

/// A client of a private service.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    /// Its file's name without `.auth`. It has no control character and no slash.
    pub name: String,
    /// Its public key.
    pub key: ClientPublicKey,
}

impl Client {
    /// Takes any `name`, and makes it safe to print and to use in a file's name.
    pub fn new(name: &str, key: ClientPublicKey) -> Self {
        let mut name = name.replace(|c: char| c.is_control() || c == '/', "_");
        while name.len() > MAX_NAME_BYTES {
            name.pop();
        }
        Self { name, key }
    }

    /// Its key in base32, which is also the name of its revocation.
    pub fn key_text(&self) -> String {
        BASE32_NOPAD.encode(self.key.as_bytes())
    }

    /// The contents of its `.auth` file.
    pub fn auth_file(&self) -> Vec<u8> {
        (key_text::public_line(&self.key) + "\n").into_bytes()
    }

    /// The contents of its revocation.
    pub fn revocation_file(&self) -> Vec<u8> {
        format!("{REVOCATION_HEADER}{}\n", self.name).into_bytes()
    }

    /// Reads a revocation. Its name alone counts, so that no damage to its contents undoes it.
    pub fn from_revocation(file_name: &str, contents: &[u8]) -> Option<Self> {
        let bytes = BASE32_NOPAD.decode(file_name.to_ascii_uppercase().as_bytes()).ok()?;
        let key = ClientPublicKey::from_bytes(bytes.try_into().ok()?)?;
        let text = String::from_utf8_lossy(contents);
        let name = text.strip_prefix(REVOCATION_HEADER).and_then(|rest| rest.lines().next());
        Some(Self::new(name.unwrap_or_default(), key))
    }
}

/// Checks a name that is to be given to a client or a directory. The error follows the name.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.@".contains(c);
    if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_plain) {
        Err("cannot name a key file; use letters and digits, and after the first - _ . or @")
    } else if name.len() > MAX_NAME_BYTES {
        Err("is too long for a file's name; use at most 200 bytes")
    } else {
        Ok(())
    }
}

/// What a service's `authorized_clients` holds, whether or not it is revoked.
#[derive(Default)]
pub struct Listed {
    /// The usable keys, in the order of their names.
    pub clients: Vec<Client>,
    /// A sentence for each file that holds no key.
    pub skipped: Vec<String>,
    /// A sentence for whatever cannot be read, and so may hold one.
    pub unreadable: Vec<String>,
    /// The file of each of `clients`.
    files: Vec<PathBuf>,
}

impl Listed {
    /// Reads that of the service in `directory`.
    pub fn read(directory: &Path) -> Self {
        let mut listed = Self::default();
        let files = directories::list(&directory.join(AUTHORIZED_CLIENTS));
        let files = files.map_err(|cause| listed.unreadable.push(cause)).unwrap_or_default();
        for file in files.into_iter().filter(|file| !is_clutter(file)) {
            let name = file_name(&file);
            let Some(name) = name.strip_suffix(".auth") else {
                listed.skipped.push(format!("{file:?} is skipped: its name must end in .auth"));
                continue;
            };
            match directories::read_small_file(&file).map(|it| key_text::parse_public(&it)) {
                Ok(Ok(key)) => {
                    listed.clients.push(Client::new(name, key));
                    listed.files.push(file);
                }
                Ok(Err(cause)) => listed.skipped.push(format!("{file:?} is skipped: {cause}")),
                Err(cause) => listed.unreadable.push(cause),
            }
        }
        listed
    }
}

/// Where the daemon with this `DataDirectory` records the revocations of one service.
pub fn machine_record(data_directory: &Path, address: HsId) -> PathBuf {
    data_directory.join(REVOKED).join(record_name(address))
}

/// The record outlasts its service, and is named in the log, so it must not show the address.
fn record_name(address: HsId) -> String {
    let identity: &[u8; 32] = address.as_ref();
    let hash = digest(&SHA256, &[REVOKED.as_bytes(), identity].concat());
    HEXLOWER.encode(&hash.as_ref()[..16])
}

/// Whether there is a record at this path, or may be.
pub(crate) fn may_exist(record: &Path) -> bool {
    let is_absent =
        |it: io::Error| matches!(it.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    !record.symlink_metadata().is_err_and(is_absent)
}

/// The clients that any of these `records` revokes, each once and the latest first.
pub fn revoked(records: &[PathBuf]) -> Result<Vec<Client>, String> {
    let mut files = Vec::new();
    for record in records.iter().filter(|record| may_exist(record)) {
        files.extend(directories::list(record)?);
    }
    files.sort_by_cached_key(|file| Reverse(file.metadata().and_then(|it| it.modified()).ok()));
    let mut seen = std::collections::BTreeSet::new();
    let read = |file: &PathBuf| {
        let contents = directories::read_small_file(file).unwrap_or_default();
        Client::from_revocation(&file_name(file), &contents)
    };
    Ok(files.iter().filter_map(read).filter(|client| seen.insert(client.key)).collect())
}

/// Lists `client` in the service's `directory`, which is private from then on. No key is replaced.
pub fn add(directory: &Path, client: &Client) -> anyhow::Result<()> {
    let name = format!("{}.auth", client.name);
    let write = || {
        let service = OwnedDirectory::open(directory)?;
        let clients = service.child(AUTHORIZED_CLIENTS)?;
        clients.share_like(&service)?;
        clients.create(&name, &client.auth_file(), READABLE)?;
        mark_as_private(&service).inspect_err(|_| drop(clients.remove(&name)))
    };
    let path = directory.join(AUTHORIZED_CLIENTS).join(&name);
    write().with_context(|| format!("cannot create {path:?}"))
}

/// Deletes every file with that client's key from the service's `directory`, which stays private.
pub fn delete(directory: &Path, key: &ClientPublicKey) -> anyhow::Result<()> {
    let Listed { clients, files, .. } = Listed::read(directory);
    for (_, file) in clients.iter().zip(files).filter(|(client, _)| client.key == *key) {
        let remove = || {
            let service = OwnedDirectory::open(directory)?;
            mark_as_private(&service)?;
            service.child(AUTHORIZED_CLIENTS)?.remove(file.file_name().unwrap_or_default())
        };
        remove().with_context(|| format!("cannot delete {file:?}"))?;
    }
    Ok(())
}

/// Records in the service's `directory` that `client` is revoked, and deletes its key, since tor
/// knows nothing of the record.
pub fn revoke(directory: &Path, client: &Client) -> anyhow::Result<()> {
    let write = || {
        let service = OwnedDirectory::open(directory)?;
        mark_as_private(&service)?;
        let record = service.child(REVOKED)?;
        record.share_like(&service)?;
        write_revocation(&record, client)
    };
    let recorded =
        write().with_context(|| format!("cannot write in {:?}", directory.join(REVOKED)));
    recorded.and(delete(directory, &client.key))
}

/// Adds `clients` to the [`machine_record`], which keeps the service private even while it is empty.
pub fn revoke_on_machine(
    data_directory: &Path,
    address: HsId,
    clients: &[Client],
) -> anyhow::Result<()> {
    let write = || {
        let all = OwnedDirectory::open(data_directory)?.child(REVOKED)?;
        let record = all.child(&record_name(address))?;
        clients.iter().rev().try_for_each(|client| write_revocation(&record, client))
    };
    write().with_context(|| format!("cannot write in {:?}", data_directory.join(REVOKED)))
}

fn write_revocation(record: &OwnedDirectory, client: &Client) -> io::Result<()> {
    unless_present(record.create(&client.key_text(), &client.revocation_file(), READABLE))
}

fn mark_as_private(service: &OwnedDirectory) -> io::Result<()> {
    unless_present(service.create(PRIVATE_MARKER, b"", PRIVATE))?;
    service.remove(PUBLIC_MARKER)
}

fn unless_present(created: io::Result<()>) -> io::Result<()> {
    created
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
