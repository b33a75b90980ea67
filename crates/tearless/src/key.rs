//! `tearless key`: makes and converts keys. No daemon needs to run, and no key is ever replaced.

mod delegate;
pub mod forms;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use safelog::DisplayRedacted;
use serde_json::{Value, json};
use tearless_host::file::{self, PRIVATE};
use tearless_onion::HsId;
use tearless_onion::keys::{ClientKey, Delegation, IdentityKey};
use tearless_onion::service::marks::{
    AUTHORIZED_CLIENTS, PRIVATE_MARKER, PUBLIC_MARKER, SECRET_KEY, SINGLE_ONION_MARKER,
    holds_a_stray_key,
};
use tearless_torrc::clients::check_name;
use tearless_torrc::key_text::{self, parse_address};
use zeroize::Zeroizing;

use forms::Key;

pub const PUBLIC: &str = "hs_ed25519_public_key";
/// The files beside a key that restrict how its service may be run.
const RESTRICTIONS: [&str; 3] = [AUTHORIZED_CLIENTS, PRIVATE_MARKER, SINGLE_ONION_MARKER];
/// A client's public key may be written by root and read by the daemon's user.
const READABLE: u32 = 0o644;
const MAX_KEY_BYTES: usize = 4096;

/// Make, convert and identify keys
#[derive(clap::Args)]
#[command(after_help = "A KEY is a HiddenServiceDir, one of its key files, a file that holds \
    ED25519-V3:BASE64 as ADD_ONION takes it, or - for standard input.")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the onion address of a key
    Address {
        key: PathBuf,
    },
    /// Make NAME.auth for a private service, and NAME.auth_private for its visitor
    Client {
        /// The service's onion address, or its KEY
        service: PathBuf,
        /// Who the visitor is
        name: String,
        /// Where the two files go
        #[arg(long, value_name = "DIR", default_value = ".")]
        out: PathBuf,
    },
    Delegate(delegate::Args),
    /// Print a service's secret key as ADD_ONION takes it
    Export {
        key: PathBuf,
        /// Print it although it is that of a private or single onion service
        #[arg(long)]
        key_only: bool,
    },
    /// Make a HiddenServiceDir from a secret key
    Import {
        key: PathBuf,
        directory: PathBuf,
        /// Everyone may visit the service
        #[arg(long)]
        public: bool,
        /// Nobody may visit it but those whose keys you put in its authorized_clients
        #[arg(long, conflicts_with = "public")]
        private: bool,
    },
    /// Make a HiddenServiceDir with a new address
    New {
        directory: PathBuf,
    },
}

pub fn run(Args { action, json }: Args) -> Result<()> {
    let print_address = |address| {
        let name = name_of(address);
        print(json, &json!({ "address": name }), &name)
    };
    match action {
        Action::Address { key } => print_address(read(&key)?.address()),
        Action::Client { service, name, out } => make_client(&service, &name, &out, json),
        Action::Delegate(args) => delegate::run(&args, json),
        Action::Export { key: path, key_only } => {
            let key = read_secret(&path)?;
            if !key_only {
                check_is_unrestricted(&path, ", or give --key-only")?;
            }
            // The JSON is written by hand, so that the secret is not copied. Neither value needs an
            // escape.
            let address = name_of(key.address());
            let text = forms::for_add_onion(&key);
            let mut out = io::stdout();
            if json {
                return Ok(writeln!(out, r#"{{"address":"{address}","key":"{}"}}"#, *text)?);
            }
            Ok(writeln!(out, "{}", *text)?)
        }
        Action::Import { key, directory, public, private } => {
            let secret = read_secret(&key)?;
            check_is_unrestricted(&key, "")?;
            ensure!(
                public || private || home_of(&key).is_some_and(|home| !holds_a_stray_key(&home)),
                "a key does not say who may visit its service; give --public or --private"
            );
            print_address(install(&secret, &directory, private)?)
        }
        Action::New { directory } => {
            print_address(install(&IdentityKey::generate(), &directory, false)?)
        }
    }
}

fn print(as_json: bool, value: &Value, text: &str) -> Result<()> {
    let shown: &dyn std::fmt::Display = if as_json { value } else { &text };
    Ok(writeln!(io::stdout(), "{shown}")?)
}

pub fn name_of(address: HsId) -> String {
    address.display_unredacted().to_string()
}

fn read(path: &Path) -> Result<Key> {
    ensure!(
        !path.to_string_lossy().contains(forms::ADD_ONION_PREFIX),
        "other users can see a key on the command line; put it in a file, or pipe it in with -"
    );
    ensure!(
        !path.ends_with(Delegation::FILE),
        "{path:?} is a delegation, and no key; for its address, name its directory"
    );
    // A shell's `<(...)` is a pipe, but one among a service's files is a mistake.
    let open = if path.is_dir() { file::open } else { file::open_file_or_pipe };
    let path = match [SECRET_KEY, PUBLIC].map(|name| path.join(name)) {
        _ if !path.is_dir() => path.to_owned(),
        [secret, public] if public.exists() && !secret.exists() => public,
        [secret, _] => secret,
    };
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_KEY_BYTES + 1));
    let mut fill =
        |source: &mut dyn Read| source.take(MAX_KEY_BYTES as u64).read_to_end(&mut bytes);
    let filled = if path == Path::new("-") {
        fill(&mut io::stdin())
    } else {
        open(&path, File::options().read(true)).and_then(|mut file| fill(&mut file))
    };
    filled.with_context(|| format!("cannot read {path:?}"))?;
    Key::parse(bytes).map_err(|cause| anyhow!("{path:?} {cause}"))
}

fn read_secret(path: &Path) -> Result<IdentityKey> {
    match read(path)? {
        Key::Secret(key) => Ok(key),
        Key::Public(_) if path.join(Delegation::FILE).exists() => Err(anyhow!(
            "{path:?} holds a delegation, from which no secret key follows; use the key that made it"
        )),
        Key::Public(_) => {
            Err(anyhow!("{path:?} has no secret key of a service; use its {SECRET_KEY}"))
        }
    }
}

/// The `HiddenServiceDir` that `key` is, or of which it is the secret key.
fn home_of(key: &Path) -> Option<PathBuf> {
    let key = key.canonicalize().ok().filter(|_| key != Path::new("-"))?;
    let home = if key.ends_with(SECRET_KEY) { key.parent()? } else { &key };
    home.is_dir().then(|| home.to_owned())
}

/// Without the files beside it, a private service's key would serve everyone, and a key whose
/// location is known would pass for anonymous.
fn check_is_unrestricted(key: &Path, other_way: &str) -> Result<()> {
    let Some(home) = home_of(key) else { return Ok(()) };
    let is_empty = |path: &Path| fs::read_dir(path).is_ok_and(|mut all| all.next().is_none());
    let mut restrictions = RESTRICTIONS.into_iter().map(|name| home.join(name));
    match restrictions.find(|path| path.symlink_metadata().is_ok() && !is_empty(path)) {
        Some(restriction) => Err(anyhow!(
            "{restriction:?} would be left behind; copy the whole directory with cp -a{other_way}"
        )),
        None => Ok(()),
    }
}

fn install(key: &IdentityKey, directory: &Path, is_private: bool) -> Result<HsId> {
    ensure!(
        directory.join(Delegation::FILE).symlink_metadata().is_err(),
        "{directory:?} holds a delegation, and no key is ever replaced; choose another place"
    );
    let hostname = name_of(key.address()) + "\n";
    let secret_file = key.to_file();
    let public_file = key.public_file();
    let mut files = vec![
        (SECRET_KEY, &secret_file[..], PRIVATE),
        (PUBLIC, &public_file[..], PRIVATE),
        ("hostname", hostname.as_bytes(), PRIVATE),
    ];
    if is_private && !directory.join(PRIVATE_MARKER).exists() {
        files.insert(0, (PRIVATE_MARKER, &[], PRIVATE));
    }
    if !is_private && !directory.join(PUBLIC_MARKER).exists() {
        files.push((PUBLIC_MARKER, hostname.as_bytes(), PRIVATE));
    }
    create_all(directory, &files)?;
    // This comes last, since it shows the daemon that the directory is complete.
    let clients = directory.join(AUTHORIZED_CLIENTS);
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&clients);
    created.with_context(|| format!("cannot create {clients:?}"))?;
    Ok(key.address())
}

/// `service` is an onion address, or a KEY.
pub fn address_of(service: &Path) -> Result<HsId> {
    let text = service.to_string_lossy();
    match parse_address(&text) {
        Some(address) => Ok(address),
        None if text.ends_with(".onion") && !service.exists() => {
            Err(anyhow!("{text:?} is not an onion address; check it for a slip"))
        }
        None => Ok(read(service)?.address()),
    }
}

fn make_client(service: &Path, name: &str, out: &Path, json: bool) -> Result<()> {
    check_name(name).map_err(|cause| anyhow!("{name:?} {cause}"))?;
    let address = address_of(service)?;
    let key = ClientKey::generate(&mut tearless_host::key_rng());
    let line = key_text::public_line(&key.public());
    let secret = Zeroizing::new([&key_text::private_line(address, key.as_bytes()), "\n"].concat());
    let public = format!("{name}.auth");
    let private = format!("{name}.auth_private");
    let files = [
        (&*private, secret.as_bytes(), PRIVATE),
        (&*public, &(line.clone() + "\n").into_bytes(), READABLE),
    ];
    create_all(out, &files)?;

    let public = out.join(public);
    let private = out.join(private);
    let report = json!({
        "address": name_of(address),
        "public_key": line.rsplit(':').next(),
        "auth_file": public.to_string_lossy(),
        "auth_private_file": private.to_string_lossy(),
    });
    let steps = format!(
        "Move {public:?} into the service's authorized_clients, and reload the service.\n\
         Give {private:?} to the visitor alone, for their ClientOnionAuthDir."
    );
    print(json, &report, &steps)
}

/// Creates every file, each with a name, contents and mode, or else none.
pub fn create_all(directory: &Path, files: &[(&str, &[u8], u32)]) -> Result<()> {
    if !directory.is_dir() {
        let created = DirBuilder::new().mode(0o700).create(directory);
        created.with_context(|| format!("cannot create {directory:?}"))?;
    }
    let mut created = Vec::new();
    let outcome = files.iter().try_for_each(|&(name, contents, mode)| {
        let path = directory.join(name);
        let mut write = || {
            let mut file = File::options().write(true).create_new(true).mode(mode).open(&path)?;
            created.push(path.clone());
            file.write_all(contents).and_then(|()| file.sync_all())
        };
        write().map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                anyhow!("{path:?} exists, and no key is ever replaced; choose another place")
            }
            _ => anyhow!("cannot write {path:?}: {error}"),
        })
    });
    if outcome.is_err() {
        created.iter().for_each(|path| drop(fs::remove_file(path)));
    }
    outcome
}
