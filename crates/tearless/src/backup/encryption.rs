//! Seals and opens a backup in the age format (<https://age-encryption.org/v1>).

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use age::secrecy::SecretString;
use age::{DecryptError, Decryptor, Encryptor, IdentityFile, Recipient, pq, scrypt, x25519};
use anyhow::{Context, Result, anyhow, bail, ensure};
use tearless_host::file;
use zeroize::Zeroizing;

/// scrypt's cost, as in the `age` program: 256 MiB for about a second. The library would choose by
/// how fast this machine is just now.
const WORK_FACTOR: u8 = 18;
/// A hostile file must not claim more than 1 GiB.
const MAX_WORK_FACTOR: u8 = 20;
const MAX_SECRET_BYTES: usize = 64 << 10;

/// How a backup is encrypted.
#[derive(clap::Args)]
pub(super) struct Lock {
    /// Encrypt to this public key, as age-keygen prints it. Repeat it for several
    #[arg(short, long, value_name = "AGE1...")]
    recipient: Vec<String>,
    /// Take the passphrase from the first line of this file, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "recipient")]
    passphrase_file: Option<PathBuf>,
}

/// What opens a backup.
#[derive(clap::Args)]
pub(super) struct Unlock {
    /// The file with a recipient's secret key, as age-keygen writes it
    #[arg(short, long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Take the passphrase from the first line of this file, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "identity")]
    passphrase_file: Option<PathBuf>,
}

impl Lock {
    pub(super) fn encrypt(&self, plain: &[u8]) -> Result<Vec<u8>> {
        let recipients = self.recipient.iter().map(String::as_str).map(parse_recipient);
        let mut recipients = recipients.collect::<Result<Vec<_>>>()?;
        if recipients.is_empty() {
            let mut recipient = scrypt::Recipient::new(self.passphrase()?);
            recipient.set_work_factor(WORK_FACTOR);
            recipients.push(Box::new(recipient));
        }
        let encryptor = Encryptor::with_recipients(recipients.iter().map(|it| &**it));
        let mut writer = encryptor.map_err(|error| anyhow!("{error}"))?.wrap_output(Vec::new())?;
        writer.write_all(plain)?;
        Ok(writer.finish()?)
    }

    fn passphrase(&self) -> Result<SecretString> {
        let passphrase = match &self.passphrase_file {
            Some(path) => first_line(path)?,
            None => {
                let typed = prompt("Passphrase: ", "--passphrase-file or --recipient")?;
                let again = prompt("The same again: ", "--passphrase-file or --recipient")?;
                ensure!(typed == again, "the two passphrases differ; try again");
                typed
            }
        };
        ensure!(!passphrase.is_empty(), "the passphrase is empty; use several random words");
        Ok(passphrase.as_str().into())
    }
}

impl Unlock {
    pub(super) fn decrypt(&self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let decryptor = Decryptor::new_buffered(sealed).map_err(|error| match error {
            DecryptError::UnknownFormat => anyhow!("it is in a later version of the age format"),
            _ => anyhow!("it is not in the age format, or is damaged"),
        })?;
        let has_passphrase = decryptor.is_scrypt();
        let identities: Vec<Box<dyn age::Identity + Send + Sync>> = match &self.identity {
            Some(_) if has_passphrase => bail!("it has a passphrase; leave out --identity"),
            Some(path) => {
                let parsed = IdentityFile::from_buffer(&read_secret(path)?[..]).ok();
                let identities = parsed.and_then(|it| it.into_identities().ok());
                identities.with_context(|| format!("{path:?} is not as age-keygen writes it"))?
            }
            None if has_passphrase => {
                let passphrase = match &self.passphrase_file {
                    Some(path) => first_line(path)?,
                    None => prompt("Passphrase: ", "--passphrase-file")?,
                };
                let mut identity = scrypt::Identity::new(passphrase.as_str().into());
                identity.set_max_work_factor(MAX_WORK_FACTOR);
                vec![Box::new(identity)]
            }
            None => bail!("it is encrypted to a recipient; name that one's key with --identity"),
        };
        let reader = decryptor.decrypt(identities.iter().map(|it| &**it as &dyn age::Identity));
        let mut reader = reader.map_err(|error| match error {
            DecryptError::ExcessiveWork { .. } => {
                anyhow!("its passphrase would take over 1 GiB to try")
            }
            DecryptError::DecryptionFailed | DecryptError::KeyDecryptionFailed
                if has_passphrase =>
            {
                anyhow!("the passphrase is wrong")
            }
            DecryptError::NoMatchingKeys => anyhow!("it is not encrypted to that identity"),
            _ => anyhow!("it is damaged"),
        })?;
        // The contents are shorter than the file, so this never grows and leaves a copy behind.
        let mut plain = Zeroizing::new(Vec::with_capacity(sealed.len()));
        reader.read_to_end(&mut plain).ok().context("it is damaged, or is cut short")?;
        Ok(plain)
    }
}

/// The error does not repeat `text`, which may be the secret key by mistake.
#[expect(deprecated, reason = "the age-keygen in Debian makes only X25519 keys")]
fn parse_recipient(text: &str) -> Result<Box<dyn Recipient>> {
    if let Ok(recipient) = text.parse::<x25519::Recipient>() {
        return Ok(Box::new(recipient));
    }
    let recipient = text.parse::<pq::Recipient>().ok();
    Ok(Box::new(
        recipient.context("a recipient is the public key that age-keygen prints: age1...")?,
    ))
}

fn prompt(question: &str, flags: &str) -> Result<Zeroizing<String>> {
    let typed = rpassword::prompt_password(question).map(Zeroizing::new);
    typed.with_context(|| format!("cannot ask for a passphrase on a terminal; give {flags}"))
}

fn first_line(path: &Path) -> Result<Zeroizing<String>> {
    let bytes = read_secret(path)?;
    let text = str::from_utf8(&bytes).ok().with_context(|| format!("{path:?} is not UTF-8"))?;
    Ok(text.lines().next().unwrap_or_default().to_owned().into())
}

fn read_secret(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_SECRET_BYTES + 1));
    read_whole(path, MAX_SECRET_BYTES, &mut bytes)?;
    Ok(bytes)
}

/// Reads a file, a pipe, or for `-` standard input, unless it has more than `limit` bytes.
pub(super) fn read_whole(path: &Path, limit: usize, bytes: &mut Vec<u8>) -> Result<()> {
    let mut fill = |source: &mut dyn Read| source.take(limit as u64 + 1).read_to_end(bytes);
    let count = if path == Path::new("-") {
        fill(&mut io::stdin())
    } else {
        file::open_file_or_pipe(path, File::options().read(true)).and_then(|mut it| fill(&mut it))
    };
    let count = count.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(count <= limit, "{path:?} is too long, at over {limit} bytes; check the name");
    Ok(())
}
