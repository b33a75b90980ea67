//! One authority or relay: its name, ports, directory and keys.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Consensus;
use super::plan::{AUTHORITIES, EXITS, PORTS_PER_NODE, Plan};
use crate::process::Group;
use crate::{Endpoint, StockTor, daemon, torrc, web};

const KEY_PATIENCE: Duration = Duration::from_secs(180);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Authority,
    Relay,
    Exit,
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) nickname: String,
    pub(super) role: Role,
    /// Also its DataDirectory.
    pub(super) home: PathBuf,
    /// The advertised port. Behind a delay, the node itself listens one higher.
    pub(super) or_port: u16,
}

impl Node {
    /// The nodes of `plan`, authorities first.
    pub(super) fn all(plan: &Plan, directory: &Path, base_port: u16) -> Vec<Self> {
        let kinds = [
            (Role::Authority, "auth", AUTHORITIES),
            (Role::Relay, "relay", plan.relays - EXITS),
            (Role::Exit, "exit", EXITS),
        ];
        let named = kinds.into_iter().flat_map(|(role, prefix, count)| {
            (0..count).map(move |number| (role, format!("{prefix}{number}")))
        });
        named
            .zip(0..)
            .map(|((role, nickname), index)| Self {
                home: directory.join(&nickname),
                or_port: base_port + index * PORTS_PER_NODE,
                nickname,
                role,
            })
            .collect()
    }

    /// Only authorities listen here.
    pub(super) fn dir_port(&self) -> u16 {
        self.or_port + 2
    }

    /// Every torrc names the authorities by their keys, so those must exist before any node runs.
    pub(super) fn make_keys(&self, tor: &StockTor, group: &Group) -> Result<()> {
        let keys = self.home.join("keys");
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&keys)
            .with_context(|| format!("cannot create {}", keys.display()))?;
        let run = |command: &mut Command| {
            let mut process = group.spawn(command, &self.home.join("keys.log"))?;
            let succeeded = process.wait(KEY_PATIENCE)?.success();
            ensure!(succeeded, "cannot make keys; {}", process.last_words());
            Ok(())
        };
        if self.role == Role::Authority {
            // Standard input is empty, and so is the passphrase.
            let arguments = ["--create-identity-key", "--passphrase-fd", "0", "-m", "12"];
            run(Command::new(tor.gencert()).args(arguments).current_dir(&keys))?;
        }
        let offline = [
            "DisableNetwork 1".to_owned(),
            format!("DirAuthority 127.0.0.1:{} {}", self.dir_port(), "F".repeat(40)),
            format!("DataDirectory {}", torrc::quote(&self.home)),
            format!("ORPort 127.0.0.1:{}", self.or_port),
        ];
        torrc::write(&self.home.join("torrc"), &offline)?;
        run(daemon::command(tor.tor(), &self.home).arg("--list-fingerprint"))
    }

    /// The digest of its RSA identity key, in hexadecimal.
    pub(super) fn fingerprint(&self) -> Result<String> {
        let line = self.read("fingerprint");
        let fingerprint = line.split_whitespace().nth(1).map(str::to_owned);
        fingerprint.with_context(|| format!("tor wrote no fingerprint in {}", self.home.display()))
    }

    /// The line by which others know this authority.
    pub(super) fn authority_line(&self) -> Result<String> {
        let certificate = self.read("keys/authority_certificate");
        let voting_identity =
            certificate.lines().find_map(|line| line.strip_prefix("fingerprint ")).with_context(
                || format!("tor-gencert wrote no certificate in {}", self.home.display()),
            )?;
        Ok(format!(
            "DirAuthority {} orport={} v3ident={voting_identity} 127.0.0.1:{} {}",
            self.nickname,
            self.or_port,
            self.dir_port(),
            self.fingerprint()?
        ))
    }

    /// Asks an authority's DirPort.
    pub(super) fn fetch(&self, path: &str) -> Result<String> {
        let connection = Endpoint::Tcp(self.dir_port()).connect()?;
        connection.set_read_timeout(Some(FETCH_TIMEOUT))?;
        web::get(connection, &self.nickname, path)
    }

    /// Whether a client could bootstrap from this node alone.
    pub(super) fn has_directory(&self, nodes: usize) -> bool {
        let microdescriptors = self.read("cached-microdescs") + &self.read("cached-microdescs.new");
        Consensus::from(self.read("cached-microdesc-consensus")).is_complete(nodes)
            && microdescriptors.matches("\nntor-onion-key ").count() >= nodes
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.home.join(file)).unwrap_or_default()
    }
}
