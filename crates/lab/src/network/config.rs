//! What kind of network to start.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{LinkShape, Ports, StockTor, public_rules};

pub(super) const AUTHORITIES: u16 = 3;
pub(super) const EXITS: u16 = 2;
pub(super) const PORTS_PER_NODE: u16 = 3;
/// On a test network tor makes a time period this many voting intervals long.
const VOTES_PER_PERIOD: u32 = 24;
/// With fewer, the guards, vanguards and far ends of onion circuits cannot all differ.
const FEWEST_RELAYS: u16 = 5;
const MOST_RELAYS: u16 = 200;
/// Nodes that are processes all dial from 127.0.0.1, because tor binds no other address on loopback.
/// Under the public rules a relay bans an address that opens 40 links at once.
const MOST_RELAYS_AT_ONE_ADDRESS: u16 = 32;

/// What runs a network's nodes.
#[derive(Clone, Debug)]
pub enum Software {
    /// Our authority and our relays, all in one process. None is an exit.
    Ours,
    /// Three authorities and the relays, each a process of stock tor. Two relays are exits.
    Stock(StockTor),
    /// The same, but half of the other relays, rounded up, are daemons of ours.
    Mixed {
        /// Runs the authorities and the stock relays.
        tor: StockTor,
        /// The `tearless` executable.
        tearless: PathBuf,
    },
}

impl Software {
    /// The executables, if each node is a process.
    pub(super) fn processes(&self) -> Option<(&StockTor, Option<&Path>)> {
        match self {
            Self::Ours => None,
            Self::Stock(tor) => Some((tor, None)),
            Self::Mixed { tor, tearless } => Some((tor, Some(tearless))),
        }
    }
}

/// The settings of a network.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NetworkConfig {
    /// Relays besides the authorities.
    pub relays: u16,
    /// How many more our authority lists, though they do not exist and no path takes them.
    pub absent_relays: u16,
    /// The lowest of the ports, three for each node. `None` takes any that are free.
    pub base_port: Option<u16>,
    /// One-way latency of every link.
    pub delay: Duration,
    /// Up to this much more latency, at random.
    pub jitter: Duration,
    /// Links to the last node take this much longer than those to the first.
    pub uneven: Duration,
    /// The most bytes per second, each way on every link.
    pub bandwidth: Option<NonZeroU64>,
    /// Puts a proxy before every node even if links are plain, for
    /// [`PrivateNetwork::access_link`](crate::PrivateNetwork::access_link).
    pub proxied: bool,
    /// Votes the [public network's parameters](public_rules::PARAMS), and gives each
    /// [`Daemon`](crate::Daemon) an address of its own. `consensus_params` override them.
    pub public_rules: bool,
    /// Seconds from one consensus to the next.
    pub vote_interval: u32,
    /// The loopback DNS server that exits ask. With `None`, no lookup gets an answer.
    pub resolver: Option<SocketAddrV4>,
    /// `name=value` entries for the consensus, such as `cc_alg=0`.
    pub consensus_params: Vec<String>,
    /// More torrc lines for every stock node.
    pub node_lines: Vec<String>,
    /// More torrc lines for single nodes, each with the node's nickname.
    pub lines_by_node: Vec<(String, String)>,
    /// Whether stock authorities vote Running only for nodes that they have connected to. Shared
    /// random values then stay as they are for the first half hour.
    pub test_reachability: bool,
    /// In a mixed network that tests reachability, adds a relay of ours that must fail the test.
    /// It is called `stray0`, and advertises a port on which nothing listens.
    pub stray_relay: bool,
}

impl Default for NetworkConfig {
    fn default() -> Self {
        Self {
            relays: 9,
            absent_relays: 0,
            base_port: None,
            delay: Duration::ZERO,
            jitter: Duration::ZERO,
            uneven: Duration::ZERO,
            bandwidth: None,
            proxied: false,
            public_rules: false,
            vote_interval: 3600,
            resolver: None,
            consensus_params: Vec::new(),
            node_lines: Vec::new(),
            lines_by_node: Vec::new(),
            test_reachability: false,
            stray_relay: false,
        }
    }
}

impl NetworkConfig {
    /// The default, with these links.
    pub fn with_links(LinkShape { delay, jitter, uneven, bandwidth }: LinkShape) -> Self {
        Self { delay, jitter, uneven, bandwidth, ..Self::default() }
    }

    pub(super) fn node_count(&self, software: &Software) -> u16 {
        let authorities = if matches!(software, Software::Ours) { 1 } else { AUTHORITIES };
        authorities + self.relays + u16::from(self.stray_relay)
    }

    /// What the links' proxies are to do, if they are needed.
    pub(super) fn link(&self) -> Option<LinkShape> {
        let Self { delay, jitter, uneven, bandwidth, .. } = *self;
        let shape = LinkShape { delay, jitter, uneven, bandwidth };
        (self.proxied || shape != LinkShape::default()).then_some(shape)
    }

    /// What the torrc of a client or service has besides the authorities.
    pub(super) fn notice(&self) -> &'static str {
        if self.public_rules { public_rules::NOTICE } else { "" }
    }

    /// The parameters of the consensus (<https://spec.torproject.org/param-spec.html>).
    pub(crate) fn params(&self) -> Result<BTreeMap<String, i32>> {
        // On a test network tor works the period out from the voting interval and ignores
        // hsdir_interval. Other implementations go by the parameter, so it must say the same.
        let period_minutes = self.vote_interval * VOTES_PER_PERIOD / 60;
        let defaults = ["cc_alg=2".to_owned(), format!("hsdir_interval={period_minutes}")];
        let parse = |entry: &String| {
            (entry.split_once('='))
                .and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)))
                .with_context(|| format!("the consensus parameter {entry:?} is not NAME=INTEGER"))
        };
        let public = public_rules::PARAMS.iter().filter(|_| self.public_rules);
        let public = public.map(|&(name, value)| Ok((name.to_owned(), value)));
        public.chain(defaults.iter().chain(&self.consensus_params).map(parse)).collect()
    }

    /// Checks the settings, and then takes the ports that it needs.
    pub(super) fn claim_ports(&self, software: &Software) -> Result<Ports> {
        self.check()?;
        self.check_software(software)?;
        let count = self.node_count(software) * PORTS_PER_NODE;
        match self.base_port {
            Some(first) => Ports::starting_at(first, count).with_context(|| {
                format!("the network needs {count} free ports from {first} up; choose another base")
            }),
            None => Ports::anywhere(count),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            (FEWEST_RELAYS..=MOST_RELAYS).contains(&self.relays),
            "a network takes {FEWEST_RELAYS} to {MOST_RELAYS} relays, not {}",
            self.relays
        );
        // Multiples of 5 make the period a whole number of minutes, as the consensus must state it.
        let interval = self.vote_interval;
        ensure!(
            interval >= 20 && interval.is_multiple_of(5) && 3600_u32.is_multiple_of(interval),
            "a vote interval of {interval} s will not work: it must be at least 20, be a multiple \
             of 5 and divide 3600, as 20, 60 and 300 do"
        );
        if let Some(resolver) = self.resolver {
            ensure!(resolver.ip().is_loopback(), "the resolver {resolver} is not on loopback");
        }
        Ok(())
    }

    fn check_software(&self, software: &Software) -> Result<()> {
        if matches!(software, Software::Ours) {
            ensure!(
                self.resolver.is_none(),
                "a resolver is for exits, and only stock tor has those; add --tor or --mixed"
            );
            ensure!(
                self.node_lines.is_empty() && self.lines_by_node.is_empty(),
                "the nodes of a network of ours have no torrc to add lines to"
            );
            ensure!(!self.test_reachability, "only stock authorities can test reachability");
        } else {
            ensure!(self.absent_relays == 0, "only our authority lists absent relays");
            ensure!(
                !self.public_rules || self.relays <= MOST_RELAYS_AT_ONE_ADDRESS,
                "stock relays share an address, and under the public rules more than \
                 {MOST_RELAYS_AT_ONE_ADDRESS} would ban each other; ask for fewer"
            );
        }
        let is_tested = self.test_reachability && matches!(software, Software::Mixed { .. });
        ensure!(
            !self.stray_relay || is_tested && self.link().is_none(),
            "a stray relay needs a mixed network that tests reachability and has plain links"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_vote_intervals_that_give_whole_periods_are_taken() {
        let works = |vote_interval| {
            NetworkConfig { vote_interval, ..NetworkConfig::default() }.check().is_ok()
        };
        assert!([20, 25, 60, 3600].into_iter().all(works));
        assert!(![0, 15, 24, 35, 7200].into_iter().any(works));
    }

    #[test]
    fn a_configs_parameters_replace_the_defaults() {
        let params = |entry: &str| {
            NetworkConfig {
                vote_interval: 20,
                consensus_params: vec![entry.into()],
                ..NetworkConfig::default()
            }
            .params()
        };
        let expected = [("cc_alg".to_owned(), 0), ("hsdir_interval".to_owned(), 8)];
        assert_eq!(params("cc_alg=0").unwrap(), expected.into());
        assert!(params("cc_alg=fast").is_err());
    }

    #[test]
    fn a_resolver_off_loopback_is_refused() {
        let resolver = Some("192.0.2.1:53".parse().unwrap());
        assert!(NetworkConfig { resolver, ..NetworkConfig::default() }.check().is_err());
    }
}
