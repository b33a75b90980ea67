//! What kind of network to start.

use std::net::SocketAddrV4;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::Ports;

pub(super) const AUTHORITIES: u16 = 3;
pub(super) const EXITS: u16 = 2;
pub(super) const PORTS_PER_NODE: u16 = 3;
/// On a test network tor makes a time period this many voting intervals long.
const VOTES_PER_PERIOD: u32 = 24;
/// With fewer, the guards, vanguards and far ends of onion circuits cannot all differ.
const FEWEST_RELAYS: u16 = 5;
const MOST_RELAYS: u16 = 200;

/// The settings of a network.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Relays besides the three authorities. Two of them are exits.
    pub relays: u16,
    /// The lowest of the ports, three for each node. `None` takes any that are free.
    pub base_port: Option<u16>,
    /// One-way latency of every link.
    pub delay: Duration,
    /// Seconds from one consensus to the next.
    pub vote_interval: u32,
    /// The loopback DNS server that exits ask. With `None`, no lookup gets an answer.
    pub resolver: Option<SocketAddrV4>,
    /// `name=value` entries for the consensus, such as `cc_alg=0`.
    pub consensus_params: Vec<String>,
    /// More torrc lines for every node.
    pub node_lines: Vec<String>,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            relays: 9,
            base_port: None,
            delay: Duration::ZERO,
            vote_interval: 3600,
            resolver: None,
            consensus_params: Vec::new(),
            node_lines: Vec::new(),
        }
    }
}

impl Plan {
    pub(super) fn node_count(&self) -> u16 {
        AUTHORITIES + self.relays
    }

    pub(super) fn period_minutes(&self) -> u32 {
        self.vote_interval * VOTES_PER_PERIOD / 60
    }

    /// Checks the plan, and then takes the ports that it needs.
    pub(super) fn claim_ports(&self) -> Result<Ports> {
        self.check()?;
        let count = self.node_count() * PORTS_PER_NODE;
        match self.base_port {
            Some(first) => Ports::starting_at(first, count).with_context(|| {
                format!("the network needs {count} free ports from {first} up; choose another base")
            }),
            None => Ports::anywhere(count),
        }
    }

    fn check(&self) -> Result<()> {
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_vote_intervals_that_give_whole_periods_are_taken() {
        let works = |vote_interval| Plan { vote_interval, ..Plan::default() }.check().is_ok();
        assert!([20, 25, 60, 3600].into_iter().all(works));
        assert!(![0, 15, 24, 35, 7200].into_iter().any(works));
    }

    #[test]
    fn a_resolver_off_loopback_is_refused() {
        let resolver = Some("192.0.2.1:53".parse().unwrap());
        assert!(Plan { resolver, ..Plan::default() }.check().is_err());
    }
}
