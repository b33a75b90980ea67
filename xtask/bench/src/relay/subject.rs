//! The relay under test, in a process of its own. Both programs get the same torrc.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::BASE64_NOPAD;
use tearless_lab::{Daemon, Ports, Program, Scratch, log_tail};
use tearless_proto::{Capabilities, LinkSpecifiers, RelayIdentity, Target};

use super::rig::{self, NO_FLOOD_LIMITS, Rig};

/// `secret_onion_key_ntor` is a header, the secret key and the public key, of 32 bytes each.
const ONION_PUBLIC_KEY: std::ops::Range<usize> = 64..96;

pub struct Subject {
    pub target: Target,
    name: &'static str,
    daemon: Daemon,
    home: Scratch,
    _port: Ports,
}

impl Subject {
    /// Returns once the relay has bootstrapped.
    pub fn start(rig: &Rig, program: &Program, threads: usize) -> Result<Self> {
        let home = Scratch::new()?;
        let port = Ports::anywhere(1)?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port.first()));
        let mut lines = vec![format!("ORPort {address}"), format!("NumCPUs {threads}")];
        let fixed = [
            "Address 127.0.0.1",
            "AddressDisableIPv6 1",
            "AssumeReachable 1",
            "ExitRelay 0",
            "ServerDNSDetectHijacking 0",
            // Lets a profiler attach.
            "DisableDebuggerAttachment 0",
        ];
        lines.extend(fixed.into_iter().chain(NO_FLOOD_LIMITS).map(String::from));
        let daemon = Daemon::start(program, &rig.torrc, home.path(), &lines)?;
        Ok(Self {
            target: target(address, &home.path().join("data"))?,
            name: if matches!(program, Program::Stock(_)) { "stock tor" } else { "Tearless" },
            daemon,
            home,
            _port: port,
        })
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.daemon.cpu_time()
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        self.daemon.resident_bytes()
    }

    /// A message that says which relay `failure` happened with.
    pub fn blame(&self, failure: &str) -> String {
        let log = log_tail(&self.home.path().join("log"), 10);
        format!("{failure} with {} as the middle relay, whose log ends:\n{log}", self.name)
    }
}

/// The relay is in no consensus, so its files stand in for a microdescriptor.
fn target(address: SocketAddr, data: &Path) -> Result<Target> {
    let ed25519 = rig::last_word(&data.join("fingerprint-ed25519"))?;
    let ed25519 = BASE64_NOPAD.decode(ed25519.as_bytes())?.as_slice().try_into()?;
    let identity = RelayIdentity { rsa: rig::fingerprint(data)?, ed25519: Some(ed25519) };
    let file = data.join("keys/secret_onion_key_ntor");
    let keys = fs::read(&file).with_context(|| format!("cannot read {file:?}"))?;
    let onion_key = keys.get(ONION_PUBLIC_KEY).context("the onion key file is too short")?;
    Ok(Target {
        specifiers: LinkSpecifiers::new(&[address], identity),
        onion_key: Some(onion_key.try_into()?),
        kem_key: None,
        // Both relays get the same handshake.
        capabilities: Capabilities { post_quantum: false, ..Capabilities::ALL },
    })
}
