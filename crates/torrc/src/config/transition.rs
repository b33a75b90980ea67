//! What may differ between the running configuration and the next.

use std::sync::Arc;

use crate::Report;
use crate::Severity;
use crate::Snapshot;

/// What the process and the network are set up with, once.
pub const FIXED: &str = "DataDirectory CacheDirectory User KeepBindCapabilities PidFile \
    RunAsDaemon NumCPUs DisableDebuggerAttachment HiddenServiceSingleHopMode \
    HiddenServiceNonAnonymousMode DirAuthority FallbackDir UseDefaultFallbackDirs \
    TestingTorNetwork ClientUseIPv4 ClientUseIPv6 EnforceDistinctSubnets LongLivedPorts \
    CircuitPadding ReducedCircuitPadding PostQuantumRelays \
    ConnectionPadding ReducedConnectionPadding PostQuantum CircuitBuildTimeout \
    LearnCircuitBuildTimeout ParallelIntroductions MaxMemInQueues BandwidthRate BandwidthBurst \
    OutboundBindAddress OutboundBindAddressOR FullVanguards __DisablePredictedCircuits";
/// The same, if there is a relay.
const FIXED_IN_A_RELAY: &str = "ORPort Address Nickname ContactInfo ClientOnly RelayBandwidthRate \
    RelayBandwidthBurst ExtendAllowPrivateAddresses DoSConnectionMaxConcurrentCount \
    DoSConnectionEnabled DoSCircuitCreationEnabled MaxHSDirCacheBytes";

/// Reports each change that needs a restart.
pub fn check(running: &Snapshot, next: &Snapshot, report: &mut Report) {
    let has_relay = running.config.relay.is_some() || next.config.relay.is_some();
    let fixed = FIXED.split(' ').chain(FIXED_IN_A_RELAY.split(' ').filter(|_| has_relay));
    let changes = next.changed_pairs(running);
    for name in fixed.filter(|name| changes.iter().any(|(changed, _)| changed == name)) {
        let mut lines = next.settings.lines(name).chain(running.settings.lines(name));
        // With no line before or after, it only follows another option, which is reported.
        if let Some(line) = lines.next() {
            report.refuse(line, "this cannot change while the daemon runs; undo that, or restart");
        }
    }
}

/// Revoking a private service's last key must not let everyone in, even if the directory could not
/// be marked as private.
pub fn keep_private(running: &Snapshot, next: &mut Snapshot, report: &mut Report) {
    for service in &mut Arc::make_mut(&mut next.config).services {
        let before = running.config.services.iter().find(|old| old.directory == service.directory);
        let was_private = before.is_some_and(|old| old.authorized_clients.is_some());
        if was_private && service.authorized_clients.is_none() {
            service.authorized_clients = Some(Vec::new());
            let text = format!(
                "{:?} has no client key left, so nobody can connect. A restart would open it to \
                 everyone; to prevent that, put an empty file in its authorized_clients.",
                service.directory
            );
            report.note(Severity::Warn, text);
        }
    }
}
