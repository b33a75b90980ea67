//! The tar file inside a backup (`docs/reference/files.md`).
//!
//! Anyone who knows a recipient's public key can make a backup for it, so an archive is not trusted. It
//! is read in memory and never extracted: what is restored is written anew from what was understood.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Builder, EntryType, Header};
use tearless_onion::service::marks::AUTHORIZED_CLIENTS;
use zeroize::Zeroizing;

use super::saved::{Files, Saved};

/// This has room for 500 services with a year's delegation each.
pub(super) const MAX_BYTES: usize = 64 << 20;
/// The longest delegation is the largest file.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The first file of an archive, and its contents.
const VERSION_FILE: &str = "tearless-backup";
const VERSION: &[u8] = b"tearless-backup 1\n";
/// The most that tar adds to a file: its header, a long name with its own, and padding.
const OVERHEAD_BYTES: usize = 5 * 512;
const NOT_A_BACKUP: &str = "it is no backup of Tearless's";

pub(super) fn pack(services: &[Saved]) -> Result<Zeroizing<Vec<u8>>> {
    let mut entries = vec![(VERSION_FILE.to_owned(), Some(VERSION.to_vec().into()))];
    for service in services {
        let name = &service.name;
        // These give whoever extracts it by hand a whole directory, with the right mode.
        entries.extend([(name.clone(), None), (format!("{name}/{AUTHORIZED_CLIENTS}"), None)]);
        let files = service.files().into_iter();
        entries.extend(files.map(|(path, contents)| (format!("{name}/{path}"), Some(contents))));
    }
    write(&entries)
}

/// Writes each path as a file with its contents, or else as a directory.
fn write(entries: &[(String, Option<Zeroizing<Vec<u8>>>)]) -> Result<Zeroizing<Vec<u8>>> {
    let sizes =
        entries.iter().map(|(_, file)| OVERHEAD_BYTES + file.as_ref().map_or(0, |it| it.len()));
    // A buffer that grew would leave copies of the keys behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(sizes.sum::<usize>() + OVERHEAD_BYTES));
    let mut builder = Builder::new(&mut *bytes);
    for (path, file) in entries {
        let contents = file.as_ref().map_or(&[][..], |it| &it[..]);
        let mut header = Header::new_gnu();
        header.set_entry_type(if file.is_some() {
            EntryType::Regular
        } else {
            EntryType::Directory
        });
        header.set_mode(if file.is_some() { 0o600 } else { 0o700 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(contents.len() as u64);
        builder.append_data(&mut header, path, contents)?;
    }
    builder.into_inner()?;
    Ok(bytes)
}

/// The services in an archive, in the order of their names.
pub(super) fn unpack(bytes: &[u8]) -> Result<Vec<Saved>> {
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    let mut archive = Archive::new(bytes);
    let mut services = BTreeMap::<String, Files>::new();
    let mut has_version = false;
    for entry in archive.entries()? {
        // The library's message may quote the archive's bytes.
        let mut entry =
            entry.ok().context(if has_version { "it is damaged" } else { NOT_A_BACKUP })?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        ensure!(has_version || path == VERSION_FILE, NOT_A_BACKUP);
        let shown: String = path.chars().take(100).collect();
        match entry.header().entry_type() {
            EntryType::Regular => {}
            EntryType::Directory if has_version => continue,
            _ => bail!("{shown:?} is a link or the like, and a backup has only files"),
        }
        let size = entry.size();
        ensure!(size <= MAX_FILE_BYTES, "{shown:?} is larger than any file of a backup");
        let mut contents = Zeroizing::new(vec![0; size as usize]);
        entry.read_exact(&mut contents).ok().context("it is cut short")?;
        if !std::mem::replace(&mut has_version, true) {
            ensure!(
                *contents == VERSION,
                "it is of a later version; restore it with that Tearless"
            );
            continue;
        }
        let inside = path.split_once('/').filter(|_| path.len() <= 1024);
        let (name, file) = inside.with_context(|| format!("{shown:?} belongs to no service"))?;
        let earlier =
            services.entry(name.to_owned()).or_default().insert(file.to_owned(), contents);
        ensure!(earlier.is_none(), "it has {shown:?} twice");
    }
    ensure!(!services.is_empty(), NOT_A_BACKUP);
    let read = |(name, files): (String, Files)| {
        let context = format!("its service {name:?} is unusable");
        Saved::from_files(name, &files).context(context)
    };
    services.into_iter().map(read).collect()
}
