//! `HiddenServiceOnionPassSocket`: a socket through which a site can grant passes to its own
//! visitors, and do nothing else (`docs/guide/passes.md`).
//!
//! A site is the part of an onion service that is most likely to be broken into. The control port
//! would show an intruder the guards, so this takes one kind of request, one to a connection.

use std::fmt;
use std::io::{Read, Write};
use std::net::Ipv6Addr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tearless_onion::Service;
use tearless_onion::inspect::Inspector;
use tearless_onion::service::GrantError;
use tearless_onion::wallet::MAX_BATCH;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::logging::printable;
use crate::socket::Socket;

/// The first half of every source address that `HiddenServiceExportCircuitID haproxy` makes up.
const CIRCUIT_PREFIX: [u16; 4] = [0xfc00, 0xdead, 0xbeef, 0x4dad];
/// The longest request or reply, with its end of line.
const MAX_LINE_BYTES: u64 = 128;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const GRANTED: &str = "OK";
/// The second line is news for whoever wants it. A site may read only the first.
const GRANTED_UNASKED: &str = "OK\nUNASKED this visitor has not asked for passes";
const UNKNOWN: &str = "UNKNOWN this service has no visitor on that circuit";

/// Permission for the visitor on a circuit to collect passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// As `HiddenServiceExportCircuitID` numbers it.
    pub circuit: u32,
    /// How many passes.
    pub count: u32,
}

/// What has come of a grant that was not refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Granted {
    /// The visitor has asked for passes, and may collect them.
    Asked,
    /// The visitor has not asked for any, as stock tor never does. The grant stands in case it will.
    Unasked,
}

/// Reads a circuit's number, or the source address from its PROXY line.
pub fn parse_circuit(text: &str) -> Result<u32, &'static str> {
    let from_address = || {
        let address: Ipv6Addr = text.parse().ok()?;
        address.segments().starts_with(&CIRCUIT_PREFIX).then(|| address.to_bits() as u32)
    };
    let circuit = text.parse().ok().or_else(from_address);
    circuit.ok_or("the circuit is a number, or an address that starts with fc00:dead:beef:4dad:")
}

impl Grant {
    /// A line without its end may have lost digits, and is refused. No error repeats the input.
    fn parse(line: &[u8]) -> Result<Self, &'static str> {
        let line = line.strip_suffix(b"\n").ok_or("the line is too long, or has no end")?;
        let text = String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(line));
        let ["GRANT", circuit, count] = text.split(' ').collect::<Vec<_>>()[..] else {
            return Err("the only request is GRANT CIRCUIT COUNT");
        };
        let count = count.parse().ok().filter(|count| (1..=MAX_BATCH as u32).contains(count));
        let count = count.ok_or("the count is from 1 to 100")?;
        Ok(Self { circuit: parse_circuit(circuit)?, count })
    }

    pub(crate) fn make_at(self, service: &Service) -> Result<Granted, GrantError> {
        service.grant_passes(self.circuit, self.count)?;
        let has_asked = service.has_asked_for_passes(self.circuit);
        Ok(if has_asked { Granted::Asked } else { Granted::Unasked })
    }

    /// Sends it to a granting socket. Returns `None` if that socket's service has no such circuit.
    pub fn send_to(self, socket: &Path) -> anyhow::Result<Option<Granted>> {
        let mut stream = UnixStream::connect(socket).with_context(|| {
            format!(
                "cannot connect to {socket:?}; check that the daemon runs, and who may use that"
            )
        })?;
        stream.set_read_timeout(Some(CONNECTION_TIMEOUT))?;
        let mut reply = Vec::new();
        let mut exchange = || {
            stream.write_all(self.to_string().as_bytes())?;
            (&stream).take(MAX_LINE_BYTES).read_to_end(&mut reply)
        };
        exchange().with_context(|| format!("no answer from {socket:?}"))?;
        read_reply(&reply)
    }
}

/// The request, with its end of line.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "GRANT {} {}", self.circuit, self.count)
    }
}

fn read_reply(line: &[u8]) -> anyhow::Result<Option<Granted>> {
    match String::from_utf8_lossy(line).strip_suffix('\n') {
        Some(GRANTED) => Ok(Some(Granted::Asked)),
        Some(GRANTED_UNASKED) => Ok(Some(Granted::Unasked)),
        Some(UNKNOWN) => Ok(None),
        Some(refusal) => bail!("the daemon refused: {}", printable(refusal)),
        None => bail!("the daemon closed the connection; see its log"),
    }
}

/// Answers on `socket` for `service`. A reload starts this anew.
pub(crate) async fn accept(socket: Arc<Socket>, inspector: Inspector, service: Option<Service>) {
    let answer = |stream, _| {
        let service = service.clone();
        Some(answer(stream, move |grant| {
            grant.make_at(&service.ok_or(GrantError::UnknownCircuit)?)
        }))
    };
    socket.serve(&inspector, answer).await;
}

async fn answer(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    grant: impl FnOnce(Grant) -> Result<Granted, GrantError>,
) {
    let exchange = async {
        let mut input = tokio::io::BufReader::new(&mut stream);
        let mut line = Vec::new();
        (&mut input).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        let reply = match Grant::parse(&line).map(grant) {
            Ok(Ok(Granted::Asked)) => format!("{GRANTED}\n"),
            Ok(Ok(Granted::Unasked)) => format!("{GRANTED_UNASKED}\n"),
            Ok(Err(GrantError::UnknownCircuit)) => format!("{UNKNOWN}\n"),
            Ok(Err(error)) => format!("REFUSED {error}\n"),
            Err(cause) => format!("MALFORMED {cause}\n"),
        };
        stream.write_all(reply.as_bytes()).await
    };
    let _the_site_has_gone = timeout(CONNECTION_TIMEOUT, exchange).await;
}

/// The fuzzing harness for both ends of a granting socket.
#[cfg(test)]
pub(crate) mod fuzz {
    use futures::FutureExt;
    use tearless_fuzz::Harness;
    use tearless_onion::service::GrantError;

    use super::{Grant, Granted, MAX_LINE_BYTES, answer, read_reply};

    pub(crate) const REQUEST: Harness = Harness {
        check: |input| check(input.0),
        seeds: || {
            tearless_fuzz::texts([
                "GRANT 211 30\n",
                "GRANT fc00:dead:beef:4dad::0:d3 100\r\n",
                "OK\n",
            ])
        },
    };

    /// What is granted for `input` by a service whose verdict is `outcome`, and the reply.
    pub(super) fn exchange(
        input: &[u8],
        outcome: Result<Granted, GrantError>,
    ) -> (Option<Grant>, Vec<u8>) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _entered = runtime.enter();
        let mut stream = tokio::io::join(input, Vec::new());
        let mut granted = None;
        let grant = |grant| {
            granted = Some(grant);
            outcome
        };
        answer(&mut stream, grant).now_or_never().expect("memory never blocks");
        (granted, stream.into_inner().1)
    }

    pub(super) fn check(input: &[u8]) {
        for (outcome, expected) in [
            (Ok(Granted::Asked), Some(Some(Granted::Asked))),
            (Err(GrantError::UnknownCircuit), Some(None)),
            (Err(GrantError::OverCap(u32::MAX)), None),
            (Err(GrantError::EarnedByWork), None),
        ] {
            let (grant, reply) = exchange(input, outcome);
            assert!(reply.len() as u64 <= MAX_LINE_BYTES);
            assert_eq!(reply.iter().position(u8::is_ascii_control), Some(reply.len() - 1));
            assert_eq!(read_reply(&reply).ok(), grant.and(expected));
            if let Some(grant) = grant {
                assert!(input.starts_with(b"GRANT ") && (1..=100).contains(&grant.count));
                assert_eq!(Grant::parse(grant.to_string().as_bytes()), Ok(grant));
            }
        }
        if let Err(error) = read_reply(input) {
            assert!(!error.to_string().contains(['\n', '\x1b']));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::fuzz::exchange;
    use super::*;

    #[test]
    fn anything_but_one_whole_grant_is_refused() {
        let too_long = format!("GRANT {}7 3\n", "0".repeat(200));
        let circuits = ["::1", "2001:db8::d3", "127.0.0.1", "4294967296", "d3", "-1", ""];
        let others = [
            "GETINFO entry-guards\n",
            "AUTHENTICATE\r\nONIONPASS_GRANT 7 3\r\n",
            "POST / HTTP/1.1\r\nGRANT 7 3\n",
            "GRANT 7 0\n",
            "GRANT 7 101\n",
            "GRANT 7 3 3\n",
            "GRANT 7 3",
            "",
            &too_long,
        ];
        let circuits = circuits.map(|circuit| format!("GRANT {circuit} 3\n"));
        for input in circuits.iter().map(String::as_str).chain(others) {
            let (grant, reply) = exchange(input.as_bytes(), Ok(Granted::Asked));
            assert!(grant.is_none() && reply.starts_with(b"MALFORMED "), "{input}");
        }
    }

    #[test]
    fn a_grant_that_was_not_asked_for_is_told_after_the_line_that_sites_read() {
        let (_, reply) = exchange(b"GRANT 7 3\n", Ok(Granted::Unasked));
        assert!(reply.starts_with(b"OK\n"));
        assert_eq!(read_reply(&reply).unwrap(), Some(Granted::Unasked));
    }

    #[tokio::test(start_paused = true)]
    async fn a_site_that_never_ends_its_line_is_cut_off() {
        let (mut site, ours) = tokio::io::duplex(64);
        site.write_all(b"GRANT 7 3").await.unwrap();
        let served =
            timeout(2 * CONNECTION_TIMEOUT, answer(ours, |_| panic!("nothing was granted"))).await;
        assert!(served.is_ok() && site.read_u8().await.is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_number_and_its_source_address_name_the_same_circuit(circuit: u32, count in 1..=100u32) {
            let grant = Grant { circuit, count };
            let address = format!("fc00:dead:beef:4dad::{:x}:{:x}", circuit >> 16, circuit & 0xffff);
            for line in [grant.to_string(), format!("GRANT {address} {count}\r\n")] {
                prop_assert_eq!(exchange(line.as_bytes(), Ok(Granted::Asked)), (Some(grant), b"OK\n".to_vec()));
            }
        }

        #[test]
        fn any_input_gets_one_short_line(input in "(GRANT )?[0-9a-f: \\r\\n\\x00é]{0,140}") {
            fuzz::check(input.as_bytes());
        }
    }
}
