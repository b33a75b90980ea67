//! `tearless client`: lists, adds and revokes the clients of a private service
//! (`docs/guide/private-services.md`). It changes the service's directory, and then tells the daemon.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use tearless_host::file::{self, PRIVATE};
use tearless_onion::keys::{ClientKey, ClientPublicKey};
use tearless_onion::service::marks::is_read_only;
use tearless_onion::service::room_for_clients;
use tearless_torrc::clients::{self, Client, Listed};
use tearless_torrc::key_text;
use zeroize::Zeroizing;

use crate::find::service::Service;
use crate::find::{WhichDaemon, resolve};
use crate::key;

const MAX_KEY_BYTES: u64 = 4096;
/// The default of `HiddenServiceNumIntroductionPoints`.
const INTRODUCTION_POINTS: usize = 3;
const UNREACHED: &str = "a daemon is serving that directory, but does not answer or was not found. \
    Send it SIGHUP";
const NO_DAEMON: &str = "No running daemon was found to host it, so this takes effect at the next \
    start or reload.";

/// List, add and revoke the clients of a private service
#[derive(clap::Args)]
#[command(after_help = "A SERVICE is an onion address or a HiddenServiceDir. A change reaches a \
    running daemon at once. Run it as the daemon's user, or as root.")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    daemon: WhichDaemon,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show who may visit a service, and who has been revoked
    List {
        service: PathBuf,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Let a client visit a service, which is private from then on
    Add {
        service: PathBuf,
        /// Who the visitor is
        name: String,
        /// The .auth file that the visitor has made, or - for standard input [default: make a key]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
        /// Where NAME.auth_private goes
        #[arg(long, value_name = "DIR", default_value = ".", conflicts_with = "key")]
        out: PathBuf,
    },
    /// Shut a client out for good, and end the service's open circuits
    Revoke { service: PathBuf, name: String },
}

pub fn run(Args { action, daemon }: Args) -> Result<()> {
    let text = match action {
        Action::List { service, json } => list(&Service::find(&daemon, &service)?, json)?,
        Action::Add { service, name, key, out } => {
            clients::check_name(&name).map_err(|cause| anyhow!("{name:?} {cause}"))?;
            let key = key.as_deref().map(read_public_key).transpose()?;
            add(&Service::find(&daemon, &service)?, &name, key, &out)?
        }
        Action::Revoke { service, name } => revoke(&Service::find(&daemon, &service)?, &name)?,
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn list(service: &Service, as_json: bool) -> Result<String> {
    let Listed { clients, skipped, unreadable, .. } = Listed::read(&service.directory);
    for fault in skipped.iter().chain(&unreadable) {
        writeln!(io::stderr(), "tearless: {fault}")?;
    }
    let revoked = service.revoked()?;
    let has = |all: &[Client], key: &ClientPublicKey| all.iter().any(|it| it.key == *key);
    let running = service.host().map(|host| host.hosted.clients.clone().unwrap_or_default());
    let mut rows = Vec::new();
    for client in clients.iter().filter(|client| !has(&revoked, &client.key)) {
        let is_pending = running.as_ref().is_some_and(|all| !all.contains(client.key.as_bytes()));
        rows.push((client.clone(), if is_pending { "pending" } else { "admitted" }));
    }
    // The daemon goes on admitting a client whose file was deleted, until it is told.
    for key in running.into_iter().flatten().filter_map(ClientPublicKey::from_bytes) {
        if !has(&clients, &key) || has(&revoked, &key) {
            rows.push((Client::new("", key), "leaving"));
        }
    }
    rows.extend(revoked.iter().map(|client| (client.clone(), "revoked")));

    let is_private = service.is_private();
    if as_json {
        let row = |(client, state): &(Client, &str)| json!({ "name": client.name, "state": state, "public_key": client.key_text() });
        let rows: Value = rows.iter().map(row).collect();
        return Ok(json!({ "private": is_private, "clients": rows }).to_string());
    }
    if !is_private {
        return Ok("The service is public: everyone may visit.".into());
    }
    let width = rows.iter().map(|(client, _)| client.name.chars().count()).fold(4, usize::max);
    let mut lines = vec![format!("{:width$}  STATE     PUBLIC KEY", "NAME")];
    for (client, state) in &rows {
        let name = if client.name.is_empty() { "-" } else { &client.name };
        lines.push(format!("{name:width$}  {state:8}  {}", client.key_text()));
    }
    if rows.iter().any(|(_, state)| ["pending", "leaving"].contains(state)) {
        lines.push("The daemon has yet to read some of these changes. Reload it.".into());
    } else if rows.iter().all(|(_, state)| *state == "revoked") {
        lines.push("The service is private, and nobody can visit.".into());
    }
    Ok(lines.join("\n"))
}

fn read_public_key(path: &Path) -> Result<ClientPublicKey> {
    // A visitor may have sent the secret half by mistake.
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_KEY_BYTES as usize + 1));
    let read = if path == Path::new("-") {
        io::stdin().take(MAX_KEY_BYTES).read_to_end(&mut bytes)
    } else {
        let opened = file::open_file_or_pipe(path, File::options().read(true));
        opened.and_then(|file| file.take(MAX_KEY_BYTES).read_to_end(&mut bytes))
    };
    read.with_context(|| format!("cannot read {path:?}"))?;
    key_text::parse_public(&bytes).map_err(|cause| anyhow!("{path:?} is no .auth file: {cause}"))
}

fn add(service: &Service, name: &str, key: Option<ClientPublicKey>, out: &Path) -> Result<String> {
    let secret = ClientKey::generate(&mut tearless_host::key_rng());
    let client = Client::new(name, key.unwrap_or_else(|| secret.public()));
    ensure!(
        !is_read_only(&service.directory),
        "{:?} is read-only; add the client where it is mounted from, and reload the daemon",
        service.directory
    );
    check_has_place_for(service, &client)?;
    let was_private = service.is_private();
    let mut lines = vec![format!("Added {name}.")];
    let mut secret_file = None;
    if key.is_none() {
        let place = resolve(std::path::absolute(out)?);
        ensure!(
            !place.starts_with(&service.directory),
            "the visitor's secret key must not stay among the service's files; give --out DIR"
        );
        let file_name = format!("{name}.auth_private");
        let line = key_text::private_line(service.address, secret.as_bytes());
        let contents = Zeroizing::new([&line, "\n"].concat());
        key::create_all(out, &[(&file_name, contents.as_bytes(), PRIVATE)])?;
        let path = secret_file.insert(out.join(file_name));
        lines.push(format!("Give {path:?} to the visitor alone, and keep no copy."));
    }
    if let Err(error) = clients::add(&service.directory, &client) {
        let _of_no_use = secret_file.map(fs::remove_file);
        return Err(error);
    }
    if !was_private {
        lines.push("The service was public. From now on only its clients can visit.".into());
    }
    let told = match service.host() {
        Some(host) => host.daemon.follow_clients(service.address).and_then(|()| {
            if host.hosted.clients.is_none() {
                host.daemon.disconnect_visitors(service.address)?;
            }
            Ok("The daemon has taken that up.")
        }),
        None if service.is_in_use() => Err(anyhow!("{UNREACHED}")),
        None => Ok(NO_DAEMON),
    };
    match told {
        Ok(outcome) => lines.push(outcome.into()),
        Err(error) => {
            writeln!(io::stdout(), "{}", lines.join("\n"))?;
            return Err(error.context(format!("{name} cannot visit yet")));
        }
    }
    if service.is_clustered() {
        lines.push(format!(
            "Now run this on each other machine of the cluster:\n    echo {} | tearless client add \
             {} {name} --key -",
            key_text::public_line(&client.key),
            key::name_of(service.address)
        ));
    }
    Ok(lines.join("\n"))
}

fn check_has_place_for(service: &Service, client: &Client) -> Result<()> {
    let revoked = service.revoked()?;
    ensure!(
        revoked.iter().all(|other| other.key != client.key),
        "that key has been revoked, which is for good; have the visitor make a new one"
    );
    let mut others = Listed::read(&service.directory).clients;
    let is_revoked = |other: &Client| revoked.iter().any(|it| it.key == other.key);
    // An older copy of the directory may have brought back a revoked client's file.
    for stale in others.extract_if(.., |other| is_revoked(other)) {
        clients::delete(&service.directory, &stale.key)?;
    }
    for Client { name, key } in &others {
        ensure!(*key != client.key, "that key is listed already, as {name}");
        ensure!(
            *name != client.name,
            "{name} is a client already; revoke that one, or use another name"
        );
    }
    let points =
        service.option("HiddenServiceNumIntroductionPoints").and_then(|it| it.parse().ok());
    let room = room_for_clients(points.unwrap_or(INTRODUCTION_POINTS));
    ensure!(
        others.len() < room,
        "its descriptor has room for only {room} clients; revoke one first"
    );
    Ok(())
}

/// A revocation that is on the disk already is told to the daemon again, so that one which failed
/// half-way can be repeated.
fn revoke(service: &Service, name: &str) -> Result<String> {
    let listed = Listed::read(&service.directory).clients;
    let mut meant: Vec<_> = listed.into_iter().filter(|client| client.name == name).collect();
    if meant.is_empty() && !name.is_empty() {
        meant.extend(service.revoked()?.into_iter().filter(|client| client.name == name));
    }
    ensure!(!meant.is_empty(), "it has no client {name:?}; tearless client list shows them");
    let mut ended = 0;
    let mut lines = vec![format!("Revoked {name}.")];
    for client in &meant {
        let in_directory = clients::revoke(&service.directory, client);
        for host in &service.hosts {
            let told = host.daemon.revoke_client(service.address, client);
            ended += told.with_context(|| format!("{name} may still have access"))?;
        }
        if let Err(error) = in_directory {
            if service.hosts.is_empty() {
                let Some(data) = service.data_directories.first() else { return Err(error) };
                clients::revoke_on_machine(data, service.address, std::slice::from_ref(client))?;
            }
            lines.push(format!(
                "That is recorded in the daemon's DataDirectory alone ({error:#}). Delete the key \
                 where that directory comes from."
            ));
        }
    }
    if service.host().is_none() && service.is_in_use() {
        bail!(
            "{name} is revoked on the disk, but still has access: a daemon is serving that \
             directory, and does not answer or was not found. Run this again with its -f or \
             --data-directory"
        );
    }
    lines.push(match ended {
        _ if service.hosts.is_empty() => NO_DAEMON.into(),
        0 => "The daemon has taken that up.".into(),
        1 => "Ended 1 circuit. The other clients can come back at once.".into(),
        _ => format!("Ended {ended} circuits. The other clients can come back at once."),
    });
    if service.is_clustered() && !service.hosts.is_empty() {
        lines.push(
            "The other machines of the cluster follow as soon as they hear from this one.".into(),
        );
    }
    let revoked = service.revoked()?;
    let is_revoked = |client: &Client| revoked.iter().any(|other| other.key == client.key);
    if Listed::read(&service.directory).clients.iter().all(is_revoked) {
        lines.push("No client is left. The service stays private, so nobody can visit.".into());
    }
    Ok(lines.join("\n"))
}
