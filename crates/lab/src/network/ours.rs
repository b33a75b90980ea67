//! Our authority and relays on loopback, as tasks of this process.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tearless_host::Host;
use tokio::runtime::Runtime;

use super::launch::nodes_directory;
use super::plan::{PORTS_PER_NODE, Plan};
use crate::DelayedLinks;
use crate::embedded::{Embedded, Layout, Place};

/// A running network and the threads that it runs on. They end on drop.
pub(super) struct InProcess {
    embedded: Embedded,
    torrc: String,
    pub(super) links: Option<DelayedLinks>,
    _runtime: Runtime,
}

impl InProcess {
    pub(super) fn start(plan: &Plan, root: &Path, base_port: u16) -> Result<Self> {
        let or_port =
            |index| SocketAddrV4::new(Ipv4Addr::LOCALHOST, base_port + index * PORTS_PER_NODE);
        let ports: Vec<_> = (0..=plan.relays).map(or_port).collect();
        let links = plan.link().map(|link| DelayedLinks::start(link, &ports)).transpose()?;
        let place = |&or_port: &SocketAddrV4| Place {
            advertise: or_port.into(),
            listen: SocketAddr::from((*or_port.ip(), or_port.port() + u16::from(links.is_some()))),
        };
        let layout = Layout {
            directory: nodes_directory(root),
            authority: place(&ports[0]),
            relays: ports.iter().skip(1).map(place).collect(),
            absent_relays: plan.absent_relays,
            vote_interval: Duration::from_secs(plan.vote_interval.into()),
            params: plan.params()?.into_iter().collect(),
        };
        let runtime = Runtime::new()?;
        let embedded = runtime.block_on(Embedded::start(Host::default(), &layout))?;
        let torrc = format!("{}{}", plan.notice(), embedded.torrc());
        Ok(Self { embedded, torrc, links, _runtime: runtime })
    }

    pub(super) fn torrc(&self) -> &str {
        &self.torrc
    }

    pub(super) fn embedded(&self) -> &Embedded {
        &self.embedded
    }
}

impl fmt::Debug for InProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InProcess").field("torrc", &self.torrc).finish_non_exhaustive()
    }
}
