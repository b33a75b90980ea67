//! The rules of the public Tor network, for private networks that must not flatter us
//! (<https://spec.torproject.org/param-spec.html>).

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use tearless_host::lock;

/// In the torrc of a network that keeps these rules. [`Daemon`](crate::Daemon) looks for it, so
/// that no daemon can join such a network without an address of its own.
pub(crate) const NOTICE: &str =
    "# Relays here keep the public network's rules. Give each daemon an address of its own.\n";

const FIRST_DAEMON: Ipv4Addr = Ipv4Addr::new(127, 2, 0, 1);

/// The address of the node with this index in a network of ours. The first is the authority.
pub(crate) fn address_of_node(index: u16) -> Ipv4Addr {
    match index {
        0 => Ipv4Addr::LOCALHOST,
        _ => Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + u32::from(index)),
    }
}

/// The address from which the client or service in `home` dials. It is the same after a restart,
/// so that a relay's ban outlasts one.
pub fn address_of(home: &Path) -> Ipv4Addr {
    static GIVEN: LazyLock<Mutex<HashMap<PathBuf, Ipv4Addr>>> = LazyLock::new(Mutex::default);
    let mut given = lock(&GIVEN);
    let next = Ipv4Addr::from_bits(FIRST_DAEMON.to_bits() + given.len() as u32);
    *given.entry(home.to_owned()).or_insert(next)
}

/// The parameters of the public consensus of 27 July 2026.
pub const PARAMS: [(&str, i32); 45] = [
    ("AuthDirMaxServersPerAddr", 8),
    ("CircuitPriorityHalflifeMsec", 30000),
    ("DoSCircuitCreationBurst", 60),
    ("DoSCircuitCreationEnabled", 1),
    ("DoSCircuitCreationMinConnections", 2),
    ("DoSCircuitCreationRate", 2),
    ("DoSConnectionEnabled", 1),
    ("DoSConnectionMaxConcurrentCount", 50),
    ("DoSRefuseSingleHopClientRendezvous", 1),
    ("ExtendByEd25519ID", 1),
    ("KISTSchedRunInterval", 3),
    ("NumNTorsPerTAP", 100),
    ("UseOptimisticData", 1),
    ("bwauthpid", 1),
    ("bwscanner_cc", 1),
    ("cbttestfreq", 10),
    ("cc_alg", 2),
    ("cc_cwnd_full_gap", 4),
    ("cc_cwnd_full_minpct", 25),
    ("cc_cwnd_inc", 1),
    ("cc_cwnd_inc_rate", 31),
    ("cc_cwnd_min", 124),
    ("cc_sscap_exit", 600),
    ("cc_sscap_onion", 475),
    ("cc_sscap_sbws", 600),
    ("cc_vegas_alpha_exit", 186),
    ("cc_vegas_alpha_sbws", 186),
    ("cc_vegas_beta_onion", 372),
    ("cc_vegas_beta_sbws", 248),
    ("cc_vegas_delta_exit", 310),
    ("cc_vegas_delta_onion", 434),
    ("cc_vegas_delta_sbws", 310),
    ("cc_vegas_gamma_onion", 248),
    ("cc_vegas_gamma_sbws", 186),
    ("cfx_low_exit_threshold", 5000),
    ("circ_max_cell_queue_size", 1750),
    ("circ_max_cell_queue_size_out", 1500),
    ("dos_num_circ_max_outq", 5),
    ("guard-n-primary-dir-guards-to-use", 2),
    ("guard-n-primary-guards-to-use", 2),
    ("hs_service_max_rdv_failures", 1),
    ("hsdir_spread_store", 4),
    ("overload_onionskin_ntor_period_secs", 10800),
    ("overload_onionskin_ntor_scale_percent", 500),
    ("sendme_accept_min_version", 1),
];
