//! The torrc of each node, and the files that it names.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use data_encoding::BASE64;

use super::config::{AUTHORITIES, NetworkConfig};
use super::node::{Node, Role};
use crate::torrc::{self, quote};

const BANDWIDTHS: &str = "bandwidths";
const RESOLV_CONF: &str = "resolv.conf";

/// When authorities that have no consensus try to make one.
#[derive(Clone, Copy)]
pub(super) struct FirstVote {
    every: u64,
    offset: u64,
}

impl FirstVote {
    /// The vote is as late as tor allows, which is longer than a start may take.
    pub(super) fn postponed() -> Self {
        Self::after(1790, 1800)
    }

    /// The vote leaves time to start up, and then the four seconds that voting takes.
    pub(super) fn soon() -> Self {
        Self::after(7, 10)
    }

    fn after(seconds: u64, every: u64) -> Self {
        Self { every, offset: (unix_time() + seconds) % every }
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// New relays have carried no traffic. Equal measurements make them all Fast, and equally used.
/// Authorities read the file each time that they vote.
pub(super) fn write_bandwidths(nodes: &[Node]) -> Result<()> {
    let mut lines = vec![unix_time().to_string()];
    for node in nodes {
        lines.push(format!("node_id=${} bw=10000", node.fingerprint()?));
    }
    torrc::write(&nodes[0].home.with_file_name(BANDWIDTHS), &lines)
}

pub(super) fn write_resolv_conf(config: &NetworkConfig, nodes: &[Node]) -> Result<()> {
    // One of our own ports, on which nothing answers UDP.
    let silent = SocketAddrV4::new(Ipv4Addr::LOCALHOST, nodes[0].or_port);
    let resolver = config.resolver.unwrap_or(silent);
    torrc::write(&nodes[0].home.with_file_name(RESOLV_CONF), &[format!("nameserver {resolver}")])
}

/// Makes `authorities` remember two agreed shared random values when they next start. Left to
/// themselves they would need two whole time periods.
pub(super) fn seed_shared_random<'a>(authorities: impl Iterator<Item = &'a Node>) -> Result<()> {
    let stamp = |time| {
        let text = humantime::format_rfc3339_seconds(time).to_string();
        text.trim_end_matches('Z').replace('T', " ")
    };
    let value = || format!("{AUTHORITIES} {}", BASE64.encode(&rand::random::<[u8; 32]>()));
    let now = SystemTime::now();
    let margin = Duration::from_secs(600);
    let state = [
        "Version 1".to_owned(),
        format!("ValidAfter {}", stamp(now - margin)),
        format!("ValidUntil {}", stamp(now + margin)),
        format!("SharedRandPreviousValue {}", value()),
        format!("SharedRandCurrentValue {}", value()),
    ];
    for authority in authorities {
        torrc::write(&authority.home.join("sr-state"), &state)?;
    }
    Ok(())
}

/// Writes `node`'s torrc, where `network` is what every node, client and service is told.
pub(super) fn write_torrc(
    config: &NetworkConfig,
    node: &Node,
    network: &str,
    vote: FirstVote,
) -> Result<()> {
    let shared = |file| quote(&node.home.with_file_name(file));
    let mut lines = vec![
        network.trim_end().to_owned(),
        format!("Nickname {}", node.nickname),
        format!("DataDirectory {}", quote(&node.home)),
        EVERY_NODE.to_owned(),
    ];
    if config.link().is_none() && node.role != Role::Stray {
        lines.push(format!("ORPort 127.0.0.1:{}", node.or_port));
    } else {
        lines.push(format!("ORPort 127.0.0.1:{} NoListen", node.or_port));
        lines.push(format!("ORPort 127.0.0.1:{} NoAdvertise", node.or_port + 1));
    }
    if node.is_stock() {
        lines.extend([
            STOCK_NODE.to_owned(),
            format!("ServerDNSResolvConfFile {}", shared(RESOLV_CONF)),
            if node.role == Role::Exit { EXIT } else { "ExitRelay 0" }.to_owned(),
        ]);
        lines.extend_from_slice(&config.node_lines);
    }
    if node.role == Role::Authority {
        let mut params = config.params()?;
        // tor votes this one by itself, and refuses a vote that has it twice.
        params.remove("AuthDirMaxServersPerAddr");
        let params = params.into_iter().map(|(name, value)| format!("{name}={value}"));
        lines.push(
            if config.test_reachability { TEST_REACHABILITY } else { ASSUME_REACHABLE }.to_owned(),
        );
        lines.extend([
            AUTHORITY.to_owned(),
            format!("DirPort 127.0.0.1:{}", node.dir_port()),
            format!("V3BandwidthsFile {}", shared(BANDWIDTHS)),
            format!("ConsensusParams {}", params.collect::<Vec<_>>().join(" ")),
            // tor wants the offset to be within the ordinary interval as well.
            format!("V3AuthVotingInterval {}", u64::from(config.vote_interval).max(vote.every)),
            format!("TestingV3AuthInitialVotingInterval {}", vote.every),
            format!("TestingV3AuthVotingStartOffset {}", vote.offset),
        ]);
    }
    let its_own = config.lines_by_node.iter().filter(|(nickname, _)| *nickname == node.nickname);
    lines.extend(its_own.map(|(_, line)| line.clone()));
    torrc::write(&node.home.join("torrc"), &lines)
}

const EVERY_NODE: &str = "\
Address 127.0.0.1
SocksPort 0";

const STOCK_NODE: &str = "\
AddressDisableIPv6 1
AssumeReachable 1
ContactInfo lab
NumCPUs 1
SafeLogging 0
GeoIPFile /dev/null
GeoIPv6File /dev/null
ServerDNSDetectHijacking 0";

/// A microdescriptor lists only the ports that are open to nearly every address, so the policy has
/// to accept the internet. The source address is what confines the exit: Linux routes no packet
/// from 127.0.0.1 off the machine. The rejections cover the machine's other addresses.
const EXIT: &str = "\
ExitRelay 1
IPv6Exit 0
OutboundBindAddressExit 127.0.0.1
ExitPolicyRejectLocalInterfaces 1
ExitPolicy accept 127.0.0.0/8:*, reject private:*, accept *4:*";

const ASSUME_REACHABLE: &str = "AuthDirTestReachability 0";

/// Until it votes, an authority shows whom it has reached only in its log.
const TEST_REACHABILITY: &str = "\
AuthDirTestReachability 1
Log [dirserv]info notice stdout";

/// Flags are given at once, where the public network wants days of uptime.
const AUTHORITY: &str = "\
AuthoritativeDirectory 1
V3AuthoritativeDirectory 1
AuthDirVoteStableGuaranteeMinUptime 0
AuthDirVoteStableGuaranteeMTBF 0
TestingDirAuthVoteGuard *
TestingDirAuthVoteHSDir *
TestingV3AuthInitialVoteDelay 2
TestingV3AuthInitialDistDelay 2
V3AuthVoteDelay 4
V3AuthDistDelay 4";
