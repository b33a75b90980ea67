//! `ClientOnionAuthDir`: the keys with which this client visits private services
//! (<https://spec.torproject.org/rend-spec/restricted-discovery.html>).

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tearless_host::file;
use tearless_onion::HsId;
use tearless_onion::service::marks::is_read_only;
use zeroize::Zeroizing;

use crate::directories::{self, PRIVATE_MODE, check_exposure, file_name, make_private, shell_word};
use crate::key_text;
use crate::report::Report;
use crate::settings::Settings;
use crate::table::Options;

const ENDING: &str = ".auth_private";
/// The length of an onion address without `.onion`.
const ADDRESS_CHARS: usize = 56;

/// A client's directory of keys, and what it held when it was read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientKeys {
    /// The `ClientOnionAuthDir`.
    pub directory: Option<PathBuf>,
    /// The keys, at most one for each address.
    pub keys: Vec<StoredKey>,
}

/// A client's key to one private service.
#[derive(Clone)]
pub struct StoredKey {
    /// The service.
    pub address: HsId,
    /// The X25519 secret key.
    pub secret: Zeroizing<[u8; 32]>,
}

impl PartialEq for StoredKey {
    fn eq(&self, other: &Self) -> bool {
        let same = aws_lc_rs::constant_time::verify_slices_are_equal(&*self.secret, &*other.secret);
        same.is_ok() && self.address == other.address
    }
}

impl fmt::Debug for StoredKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredKey").finish_non_exhaustive()
    }
}

impl ClientKeys {
    pub(super) fn read(settings: &Settings, options: &Options, report: &mut Report) -> Self {
        let Some(line) = settings.last("ClientOnionAuthDir") else { return Self::default() };
        let Some(directory) = options.client_onion_auth_directory.clone() else {
            return Self::default();
        };
        let is_mounted = is_read_only(&directory);
        match fs::metadata(&directory) {
            // A platform chooses the mode of such a directory, so each file is judged below.
            Ok(_) if is_mounted => {}
            Ok(found) if found.mode() & 0o077 != 0 => {
                let fix = format!("chmod 700 {}", shell_word(&directory));
                report.warn(line, format!("its mode lets others see these keys; run: {fix}"));
            }
            Ok(_) => {}
            Err(_) => report.warn(line, format!("{directory:?} is not there, so there is no key")),
        }
        let files = directories::list(&directory).map_err(|cause| report.refuse(line, cause));
        let mut keys: Vec<StoredKey> = Vec::new();
        for file in files.unwrap_or_default() {
            let key = read(&file).and_then(|key| {
                let is_first = keys.iter().all(|earlier| earlier.address != key.address);
                is_first.then_some(key).ok_or("an earlier file has a key for its address".into())
            });
            match key {
                Ok(key) => {
                    if is_mounted && let Err(text) | Ok(Some(text)) = check_exposure(&file) {
                        report.warn(line, format!("{}: {text}", shortened(&file)));
                    }
                    keys.push(key);
                }
                Err(_) if file_name(&file).starts_with('.') => {}
                // tor names these files for the address, which the log must not show.
                Err(cause) => {
                    let cause = cause.replace(&file_name(&file), &shortened(&file));
                    report.warn(line, format!("skipping {}: {cause}", shortened(&file)));
                }
            }
        }
        Self { directory: Some(directory), keys }
    }

    /// Keeps the key on disk, in place of any other for `address`.
    pub fn store(&self, address: HsId, secret: &[u8; 32]) -> anyhow::Result<()> {
        let directory = self.directory.as_ref().context("There is no ClientOnionAuthDir")?;
        make_private(directory, PRIVATE_MODE)?;
        let path = directory.join(key_text::bare(address) + ENDING);
        file::replace(&path, key_text::private_line(address, secret).as_bytes(), file::PRIVATE)
            .with_context(|| format!("Cannot write a key in {directory:?}"))?;
        self.delete(address, Some(&path)).map(drop)
    }

    /// Deletes every file with a key for `address`, and returns whether there was one.
    pub fn remove(&self, address: HsId) -> anyhow::Result<bool> {
        self.delete(address, None)
    }

    fn delete(&self, address: HsId, except: Option<&Path>) -> anyhow::Result<bool> {
        let Some(directory) = &self.directory else { return Ok(false) };
        let mut files = directories::list(directory).map_err(anyhow::Error::msg)?;
        files.retain(|file| {
            Some(&**file) != except && read(file).is_ok_and(|key| key.address == address)
        });
        let removed = files.iter().try_for_each(fs::remove_file);
        removed.with_context(|| format!("Cannot remove a key from {directory:?}"))?;
        Ok(!files.is_empty())
    }
}

fn read(file: &Path) -> Result<StoredKey, String> {
    if !file_name(file).ends_with(ENDING) {
        return Err(format!("a key's name must end in {ENDING}"));
    }
    let (address, key) = key_text::parse_private(&directories::read_small_file(file)?)?;
    Ok(StoredKey { address, secret: Zeroizing::new(*key.as_bytes()) })
}

/// The file's name, cut short if it is long enough to hold an address.
fn shortened(file: &Path) -> String {
    let name = file_name(file);
    if name.len() < ADDRESS_CHARS { name } else { name.chars().take(3).chain(['*']).collect() }
}
