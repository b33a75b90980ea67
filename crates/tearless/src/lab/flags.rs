//! The flags that several commands share: what runs a private network, and what its links do.

use std::env;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use tearless_lab::{LinkShape, Software, StockTor};

/// The rates that a link can be given.
pub const KILOBITS: RangeInclusive<u64> = 64..=100_000_000;

pub fn bytes_per_second(kilobits: u64) -> Option<NonZeroU64> {
    NonZeroU64::new(kilobits * 1000 / 8)
}

#[derive(Debug, clap::Args)]
pub struct LinkFlags {
    /// One-way latency of every link [default: 0 for up, 25 for latency]
    #[arg(long, value_name = "MS", value_parser = value_parser!(u64).range(..=2000))]
    delay_ms: Option<u64>,
    /// Up to this much more latency, at random; bytes stay in order
    #[arg(long, value_name = "MS", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u64).range(..=2000))]
    jitter_ms: u64,
    /// Up to this much more latency, by relay: none to the first node, and all of it to the last
    #[arg(long, value_name = "MS", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u64).range(..=2000))]
    uneven_ms: u64,
    /// The most kilobits per second, each way on every link [default: no cap]
    #[arg(long, value_name = "KBIT/S", value_parser = value_parser!(u64).range(KILOBITS))]
    bandwidth_kbit: Option<u64>,
}

impl LinkFlags {
    pub fn shape(&self, default_delay: Duration) -> LinkShape {
        LinkShape {
            delay: self.delay_ms.map_or(default_delay, Duration::from_millis),
            jitter: Duration::from_millis(self.jitter_ms),
            uneven: Duration::from_millis(self.uneven_ms),
            bandwidth: self.bandwidth_kbit.and_then(bytes_per_second),
        }
    }
}

/// With neither flag the network is all ours, and needs no tor.
#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub struct SoftwareFlags {
    /// Run the authorities and relays on unmodified tor
    #[arg(long)]
    tor: bool,
    /// Put relays of ours among authorities and relays of unmodified tor
    #[arg(long)]
    mixed: bool,
}

impl SoftwareFlags {
    /// Finds the executables that the choice needs.
    pub fn find(&self) -> Result<Software> {
        Ok(if self.tor {
            Software::Stock(StockTor::find()?)
        } else if self.mixed {
            Software::Mixed { tor: StockTor::find()?, tearless: env::current_exe()? }
        } else {
            Software::Ours
        })
    }
}
