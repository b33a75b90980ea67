//! The middle relay under test, in a process of its own, and circuits through it. Both programs get
//! the same torrc.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64_NOPAD;
use futures::{StreamExt, TryStreamExt, stream};
use tearless_channel::Circuit;
use tearless_lab::{Daemon, Ports, Program, Scratch, log_tail};
use tearless_proto::{Capabilities, LinkSpecifiers, RelayIdentity, Target};

use super::testbed::{self, NO_FLOOD_LIMITS, Testbed};

/// `secret_onion_key_ntor` is a header, the secret key and the public key, of 32 bytes each.
const ONION_PUBLIC_KEY: std::ops::Range<usize> = 64..96;

/// Few enough that no relay's queue of handshakes overflows.
const AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub enum Length {
    /// A guard, and the relay under test.
    ToMiddle,
    /// A guard, the relay and an exit.
    ToExit,
}

pub struct MiddleRelay {
    pub target: Target,
    name: &'static str,
    daemon: Daemon,
    home: Scratch,
    _port: Ports,
}

impl MiddleRelay {
    /// Returns once the relay has bootstrapped.
    pub fn start(testbed: &Testbed, program: &Program, threads: usize) -> Result<Self> {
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
        let daemon = Daemon::start(program, &testbed.torrc, home.path(), &lines)?;
        Ok(Self {
            target: target(address, &home.path().join("data"))?,
            name: if matches!(program, Program::Stock(_)) { "stock tor" } else { "Tearless" },
            daemon,
            home,
            _port: port,
        })
    }

    /// `count` circuits, spread evenly over the pairs of guard and exit.
    pub async fn open_circuits(
        &self,
        testbed: &Testbed,
        length: Length,
        count: usize,
    ) -> Result<Vec<Circuit>> {
        let one = async |index: usize| {
            let mut hops = vec![testbed.guards[index % 2].clone(), self.target.clone()];
            if let Length::ToExit = length {
                hops.push(testbed.exits[index / 2 % 2].clone());
            }
            let circuit = testbed.client.circuit_through(hops).await?;
            let all_cgo = circuit.hops().iter().all(|hop| hop.to_string() == "ntor-v3/CGO");
            ensure!(all_cgo, "its hops are {}, and not all CGO", circuit.describe());
            Ok(circuit)
        };
        let circuits =
            stream::iter(0..count).map(one).buffer_unordered(AT_ONCE).try_collect().await;
        circuits.with_context(|| self.describe_failure("a circuit failed"))
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.daemon.cpu_time()
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        self.daemon.resident_bytes()
    }

    /// A message that says which relay `failure` happened with.
    pub fn describe_failure(&self, failure: &str) -> String {
        let log = log_tail(&self.home.path().join("log"), 10);
        format!("{failure} with {} as the middle relay, whose log ends:\n{log}", self.name)
    }
}

/// The relay is in no consensus, so its files stand in for a microdescriptor.
fn target(address: SocketAddr, data: &Path) -> Result<Target> {
    let ed25519 = testbed::last_word(&data.join("fingerprint-ed25519"))?;
    let ed25519 = BASE64_NOPAD.decode(ed25519.as_bytes())?.as_slice().try_into()?;
    let identity = RelayIdentity { rsa: testbed::fingerprint(data)?, ed25519: Some(ed25519) };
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
