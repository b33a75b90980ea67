//! Who may visit a service: the `authorized_clients` in its directory.
//!
//! tor serves everyone when it finds no usable key, so one slip opens a private service. Here any
//! sign that it was meant to be private keeps it private. A bad file is skipped rather than refused,
//! or it would hold up the reload that revokes another key.
//!
//! <https://spec.torproject.org/rend-spec/restricted-discovery.html>

use std::path::{Path, PathBuf};

use tearless_onion::keys::ClientPublicKey;
use tearless_onion::service::marks::{
    AUTHORIZED_CLIENTS, PUBLIC_MARKER, holds_a_stray_key, is_clutter, private_markers,
};

use crate::clients::{self, Client, REVOKED};
use crate::directories::{self, advise, file_name, shell_word};
use crate::key_text;

/// A name within this many edits of [`AUTHORIZED_CLIENTS`] counts as a mistyping of it.
const MAX_EDITS: usize = 4;

/// Takes the clients whom `records` revoke out of those that are `listed`, and returns every revoked
/// key. A record that cannot be read may revoke anyone.
pub(super) fn leave_out_revoked(
    listed: &mut Option<Vec<ClientPublicKey>>,
    records: &[PathBuf],
    warn: &mut dyn FnMut(String),
) -> Vec<ClientPublicKey> {
    let Some(listed) = listed else { return Vec::new() };
    let revoked = clients::revoked(records).unwrap_or_else(|cause| {
        warn(format!("nobody can connect until the revocations can be read: {cause}"));
        listed.clear();
        Vec::new()
    });
    for client in revoked.iter().filter(|client| listed.contains(&client.key)) {
        let Client { name, .. } = client;
        warn(format!(
            "{AUTHORIZED_CLIENTS} has the key {} of {name:?}, who is revoked and stays shut out; \
             delete that file, since tor would admit it",
            client.key_text()
        ));
    }
    let revoked: Vec<_> = revoked.iter().map(|client| client.key).collect();
    listed.retain(|key| !revoked.contains(key));
    revoked
}

/// The keys that the service in this directory lists, or `None` if everyone may visit. `state` is its
/// state directory, if it has one. Any of its `records` of revocations marks it as private too.
pub(super) fn read(
    service: &Path,
    state: Option<&Path>,
    records: &[PathBuf],
    warn: &mut dyn FnMut(String),
) -> Option<Vec<ClientPublicKey>> {
    let mut keys = Vec::new();
    let mut faults = misplaced(service);
    let files = directories::list(&service.join(AUTHORIZED_CLIENTS)).unwrap_or_else(|cause| {
        faults.push(cause);
        Vec::new()
    });
    for file in files.iter().filter(|file| !is_clutter(file)) {
        match key(file, warn) {
            Ok(key) if keys.contains(&key) => {}
            Ok(key) => keys.push(key),
            Err(cause) => faults.push(cause),
        }
    }
    if keys.is_empty() && faults.is_empty() {
        let mut markers = private_markers(service, state);
        let files = markers.len();
        markers.extend(records.iter().filter(|record| clients::may_exist(record)).cloned());
        let remove = if markers.len() > files { "rm -r" } else { "rm" };
        // Only a service that has never been private is public.
        let first = markers.first()?;
        let words: Vec<_> = markers.iter().map(|marker| shell_word(marker)).collect();
        let words = words.join(" ");
        warn(format!(
            "there is no client key left, so nobody can connect; to open the service to everyone, \
             stop the daemon and remove the mark of a private service{}",
            advise(first.parent()?, &format!("{remove} {words}"), &format!("deleting {words}"))
        ));
        return Some(keys);
    }
    faults.into_iter().for_each(&mut *warn);
    if keys.is_empty() {
        warn("no client key is usable, so nobody can connect until that is put right".into());
    }
    Some(keys)
}

/// Whether anything in a service's `directory` shows that not everyone may visit.
pub fn is_private_service(directory: &Path) -> bool {
    read(directory, None, &[directory.join(REVOKED)], &mut drop).is_some()
}

/// Refuses to serve everyone from `directory` with a key that may be that of a private service.
pub(super) fn check_is_meant_to_be_public(directory: &Path) -> Result<(), String> {
    if !holds_a_stray_key(directory) {
        return Ok(());
    }
    Err(format!(
        "this key is without the rest of its directory, and may be that of a private service; put \
         its clients' keys in {AUTHORIZED_CLIENTS}, or confirm that everyone may visit{}",
        advise(
            directory,
            &format!("truncate -s 0 {}", shell_word(&directory.join(PUBLIC_MARKER))),
            &format!("leaving an empty file {PUBLIC_MARKER}"),
        )
    ))
}

fn key(file: &Path, warn: &mut dyn FnMut(String)) -> Result<ClientPublicKey, String> {
    if !file_name(file).ends_with(".auth") {
        return Err(format!("skipping {file:?}: a client key's name must end in .auth"));
    }
    let contents = directories::read_small_file(file)?;
    let key =
        key_text::parse_public(&contents).map_err(|cause| format!("skipping {file:?}: {cause}"))?;
    if !contents.trim_ascii().eq_ignore_ascii_case(key_text::public_line(&key).as_bytes()) {
        warn(format!("tor would skip {file:?}; save it as plain ASCII, with no = after the key"));
    }
    Ok(key)
}

/// Complains of keys beside the directory in which they belong, or in one with nearly its name.
fn misplaced(service: &Path) -> Vec<String> {
    let is_misplaced = |path: &Path| {
        let name = file_name(path);
        let lower = name.to_ascii_lowercase();
        let is_near = name != AUTHORIZED_CLIENTS
            && strsim::osa_distance(&lower, AUTHORIZED_CLIENTS) <= MAX_EDITS;
        lower.ends_with(".auth") || (is_near && directories::list(path) != Ok(Vec::new()))
    };
    // If this cannot be listed, the check of the directory's owner says why.
    let found = directories::list(service).unwrap_or_default();
    let fault =
        |path| format!("skipping {path:?}: client keys belong in {AUTHORIZED_CLIENTS}/NAME.auth");
    found.into_iter().filter(|path| is_misplaced(path)).map(fault).collect()
}
