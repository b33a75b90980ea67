//! The flags that choose what runs a private network.

use std::env;

use anyhow::Result;
use tearless_lab::{Software, StockTor};

/// With neither flag the network is all ours, and needs no tor.
#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub struct Choice {
    /// Run the authorities and relays on unmodified tor
    #[arg(long)]
    tor: bool,
    /// Put relays of ours among authorities and relays of unmodified tor
    #[arg(long)]
    mixed: bool,
}

impl Choice {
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
