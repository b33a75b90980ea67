//! One authority or relay: its name, ports, directory and keys.

use std::fs::{self, DirBuilder};
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_dir::directory_server;
use tearless_proto::{RelayIdentity, Target};

use super::Consensus;
use super::config::{AUTHORITIES, EXITS, NetworkConfig, PORTS_PER_NODE};
use crate::process::Group;
use crate::{Endpoint, StockTor, torrc, web};

const KEY_TIMEOUT: Duration = Duration::from_secs(180);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Authority,
    Relay,
    Exit,
    /// A relay of ours.
    Ours,
    /// A relay of ours that nobody can connect to.
    Stray,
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
    /// The nodes of `config`, authorities first.
    pub(super) fn all(
        config: &NetworkConfig,
        directory: &Path,
        base_port: u16,
        mixed: bool,
    ) -> Vec<Self> {
        let ours = if mixed { (config.relays - EXITS).div_ceil(2) } else { 0 };
        let kinds = [
            (Role::Authority, "auth", AUTHORITIES),
            (Role::Relay, "relay", config.relays - EXITS - ours),
            (Role::Exit, "exit", EXITS),
            (Role::Ours, "ours", ours),
            (Role::Stray, "stray", config.stray_relay.into()),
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

    pub(super) fn is_stock(&self) -> bool {
        !matches!(self.role, Role::Ours | Role::Stray)
    }

    /// Only authorities listen here.
    pub(super) fn dir_port(&self) -> u16 {
        self.or_port + 2
    }

    /// Makes its home, and returns the directory for its keys.
    pub(super) fn make_directories(&self) -> Result<PathBuf> {
        let keys = self.home.join("keys");
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&keys);
        created.with_context(|| format!("cannot create {}", keys.display()))?;
        Ok(keys)
    }

    /// Every torrc names the authorities by their keys, so those must exist before any node runs.
    /// Our relays make theirs when they start.
    pub(super) fn make_keys(&self, tor: &StockTor, group: &Group) -> Result<()> {
        let keys = self.make_directories()?;
        if !self.is_stock() {
            return Ok(());
        }
        let run = |command: &mut Command| {
            let mut process = group.spawn(command, &self.home.join("keys.log"))?;
            let succeeded = process.wait(KEY_TIMEOUT)?.success();
            ensure!(succeeded, "cannot make keys; {}", process.log_excerpt());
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
        run(torrc::command(tor.tor(), &self.home).arg("--list-fingerprint"))
    }

    /// The digest of its RSA identity key, in hexadecimal.
    pub(super) fn fingerprint(&self) -> Result<String> {
        let line = self.read("fingerprint");
        let fingerprint = line.split_whitespace().nth(1).map(str::to_owned);
        fingerprint.with_context(|| format!("there is no fingerprint in {}", self.home.display()))
    }

    fn voting_identity(&self) -> Result<String> {
        let certificate = self.read("keys/authority_certificate");
        let identity = certificate.lines().find_map(|line| line.strip_prefix("fingerprint "));
        identity
            .map(str::to_owned)
            .with_context(|| format!("tor-gencert wrote no certificate in {}", self.home.display()))
    }

    /// The key with which this authority votes, and the way to its directory.
    pub(super) fn signer_and_server(&self) -> Result<([u8; 20], Target)> {
        let digest = |hex: String| {
            let bytes = HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok();
            (bytes.and_then(|bytes| <[u8; 20]>::try_from(bytes).ok()))
                .with_context(|| format!("{hex:?} in {} is no fingerprint", self.home.display()))
        };
        let identity = RelayIdentity { rsa: digest(self.fingerprint()?)?, ed25519: None };
        let address = (Ipv4Addr::LOCALHOST, self.or_port).into();
        Ok((digest(self.voting_identity()?)?, directory_server(&[address], identity)))
    }

    /// The line by which others know this authority.
    pub(super) fn authority_line(&self) -> Result<String> {
        Ok(format!(
            "DirAuthority {} orport={} v3ident={} 127.0.0.1:{} {}",
            self.nickname,
            self.or_port,
            self.voting_identity()?,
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
        let file = "cached-microdesc-consensus";
        Consensus::from(self.read(file)).is_complete(nodes) && self.microdescriptor_count() >= nodes
    }

    pub(super) fn microdescriptor_count(&self) -> usize {
        let microdescriptors = match self.is_stock() {
            true => self.read("cached-microdescs") + &self.read("cached-microdescs.new"),
            false => self.read("tearless-microdescs"),
        };
        microdescriptors.matches("\nntor-onion-key ").count()
    }

    /// Whether this authority has connected to each of the others with `fingerprints`.
    pub(super) fn has_reached(&self, fingerprints: &[String]) -> bool {
        let log = self.read("log");
        let own = self.fingerprint().unwrap_or_default();
        let mut others = fingerprints.iter().filter(|fingerprint| **fingerprint != own);
        others.all(|other| log.contains(&format!("Found router ${other}")))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.home.join(file)).unwrap_or_default()
    }
}
