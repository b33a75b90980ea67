//! Punishes an address that asks for too much, when the consensus says so and just as tor does
//! (<https://spec.torproject.org/dos-spec/index.html>,
//! <https://spec.torproject.org/param-spec.html#dos>).
//!
//! A client that is tested against this relay must meet the bans that a public guard would give it.
//! So the rules keep tor's details: buckets fill in whole seconds, and taking the last token is
//! already the offence.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use tearless_host::{Clock, lock};
use tearless_proto::Params;
use tokio::time::Instant;

use crate::addresses::subscriber;

/// When this many addresses are remembered, those with no connection are forgotten. Banned ones go
/// only if that does not free enough.
const MAX_ADDRESSES: usize = 1 << 17;
const MAX_PARAM: u32 = i32::MAX as u32;
/// The value of a `DefenseType` parameter that refuses. The other one only keeps count.
const REFUSE: u32 = 2;

/// How fast a [`Bucket`] fills, and how much it holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub(crate) per_second: u64,
    pub(crate) burst: u64,
}

/// A token bucket that is refilled as each second begins. It starts full.
#[derive(Default)]
pub(crate) struct Bucket {
    tokens: u64,
    refilled_in_second: Option<u64>,
}

impl Bucket {
    /// Takes a token if there is one, and returns whether any is left.
    pub(crate) fn take(&mut self, allowance: Allowance, second: u64) -> bool {
        let earned = self.refilled_in_second.replace(second).map_or(u64::MAX, |last| {
            second.saturating_sub(last).saturating_mul(allowance.per_second)
        });
        self.tokens = self.tokens.saturating_add(earned).min(allowance.burst).saturating_sub(1);
        self.tokens > 0
    }
}

/// The limits on circuits and on connections have these in common.
#[derive(Clone, Copy)]
struct Defence {
    enabled: bool,
    refuses: bool,
    allowance: Allowance,
    ban_seconds: u32,
}

impl Defence {
    /// A ban lasts up to half as long again, so that its end cannot be foreseen.
    fn end_of_ban(&self, now: Instant) -> Instant {
        let extra = rand::random_range(1..(self.ban_seconds / 2).max(2));
        now + Duration::from_secs(u64::from(self.ban_seconds) + u64::from(extra))
    }
}

/// What the consensus and the torrc ask for.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    circuits: Defence,
    /// An address with fewer connections may create circuits at any rate.
    min_connections: u32,
    /// The outward overflows that earn a ban on circuits. At 0 none do.
    max_overflows: u32,
    connections: Defence,
    max_connections: u32,
    /// The cells that one circuit may have waiting towards its origin.
    pub(crate) max_queued_inwards: usize,
    /// The cells that one circuit may have waiting towards the next relay.
    pub(crate) max_queued_outwards: usize,
    pub(crate) refuses_single_hop_rendezvous: bool,
}

impl Rules {
    /// The torrc's `options` have the names of the `consensus` parameters that they replace.
    pub(crate) fn new(consensus: &Params, options: &Params) -> Self {
        let get = |name: &str, default, min, max| {
            options.get(name, consensus.get(name, default, min..=max), min..=max)
        };
        let number = |name, default, min| get(name, default, min, MAX_PARAM);
        let flag = |name| get(name, 0, 0, 1) == 1;
        let max_queued_inwards = number("circ_max_cell_queue_size", 2500, 50);
        Self {
            circuits: Defence {
                enabled: flag("DoSCircuitCreationEnabled"),
                refuses: get("DoSCircuitCreationDefenseType", REFUSE, 1, REFUSE) == REFUSE,
                allowance: Allowance {
                    per_second: number("DoSCircuitCreationRate", 3, 1).into(),
                    burst: number("DoSCircuitCreationBurst", 90, 1).into(),
                },
                ban_seconds: number("DoSCircuitCreationDefenseTimePeriod", 3600, 0),
            },
            min_connections: number("DoSCircuitCreationMinConnections", 3, 1),
            max_overflows: number("dos_num_circ_max_outq", 3, 0),
            connections: Defence {
                enabled: flag("DoSConnectionEnabled"),
                refuses: get("DoSConnectionDefenseType", REFUSE, 1, REFUSE) == REFUSE,
                allowance: Allowance {
                    per_second: number("DoSConnectionConnectRate", 20, 1).into(),
                    burst: number("DoSConnectionConnectBurst", 40, 1).into(),
                },
                ban_seconds: number("DoSConnectionConnectDefenseTimePeriod", 24 * 3600, 10),
            },
            max_connections: number("DoSConnectionMaxConcurrentCount", 100, 1),
            max_queued_inwards: max_queued_inwards as usize,
            max_queued_outwards: number("circ_max_cell_queue_size_out", max_queued_inwards, 50)
                as usize,
            refuses_single_hop_rendezvous: flag("DoSRefuseSingleHopClientRendezvous"),
        }
    }
}

/// What is held against one address.
#[derive(Default)]
struct Record {
    connections: u32,
    connection_bucket: Bucket,
    connections_banned_until: Option<Instant>,
    circuit_bucket: Bucket,
    circuits_banned_until: Option<Instant>,
    overflows: u32,
}

fn is_in_force(ban: Option<Instant>, now: Instant) -> bool {
    ban.is_some_and(|until| now <= until)
}

struct State {
    rules: Rules,
    clock: Clock,
    records: HashMap<IpAddr, Record>,
    overflowed_circuits: u64,
}

impl State {
    /// Buckets fill by the time of day, as tor's do.
    fn second(&self) -> u64 {
        self.clock.now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
    }

    fn make_room(&mut self, now: Instant) {
        if self.records.len() < MAX_ADDRESSES {
            return;
        }
        self.records.retain(|_, record| {
            record.connections > 0
                || is_in_force(record.connections_banned_until, now)
                || is_in_force(record.circuits_banned_until, now)
        });
        if self.records.len() > MAX_ADDRESSES / 2 {
            self.records.retain(|_, record| record.connections > 0);
        }
    }
}

/// A relay's bans, and the counts that lead to them.
#[derive(Clone)]
pub struct DosMitigation(Arc<Mutex<State>>);

/// Counts as one of an address's connections until it is dropped.
pub(crate) struct CountedConnection {
    address: IpAddr,
    dos_mitigation: DosMitigation,
}

impl DosMitigation {
    pub(crate) fn new(rules: Rules, clock: Clock) -> Self {
        let state = State { rules, clock, records: HashMap::new(), overflowed_circuits: 0 };
        Self(Arc::new(Mutex::new(state)))
    }

    pub(crate) fn rules(&self) -> Rules {
        lock(&self.0).rules
    }

    pub(crate) fn set_rules(&self, rules: Rules) {
        lock(&self.0).rules = rules;
    }

    /// Counts a new connection, unless it is to be closed. It has yet to say who it is, so a
    /// relay's counts like a client's.
    pub(crate) fn admit_connection(&self, address: IpAddr) -> Option<CountedConnection> {
        let address = subscriber(address);
        let now = Instant::now();
        let state = &mut *lock(&self.0);
        state.make_room(now);
        let defence = state.rules.connections;
        let second = state.second();
        let record = state.records.entry(address).or_default();
        let is_banned = is_in_force(record.connections_banned_until, now);
        // tor compares before it counts, and so lets in one more than its limit.
        let has_too_many = record.connections > state.rules.max_connections;
        if defence.enabled && defence.refuses && (is_banned || has_too_many) {
            return None;
        }
        record.connections += 1;
        if defence.enabled
            && !record.connection_bucket.take(defence.allowance, second)
            && !is_banned
        {
            record.connections_banned_until = Some(defence.end_of_ban(now));
        }
        Some(CountedConnection { address, dos_mitigation: self.clone() })
    }

    /// Counts a CREATE from a client, and returns whether it may be answered. One that is refused
    /// counts too, so a client that keeps asking renews its ban.
    pub(crate) fn admit_circuit(&self, address: IpAddr) -> bool {
        let now = Instant::now();
        let state = &mut *lock(&self.0);
        let defence = state.rules.circuits;
        let second = state.second();
        let record = state.records.get_mut(&subscriber(address));
        let Some(record) = record.filter(|_| defence.enabled) else { return true };
        let has_tokens = record.circuit_bucket.take(defence.allowance, second);
        if !has_tokens && record.connections >= state.rules.min_connections {
            record.circuits_banned_until = Some(defence.end_of_ban(now));
        }
        !(defence.refuses && is_in_force(record.circuits_banned_until, now))
    }

    /// Counts a circuit that is destroyed because its queue is full.
    pub(crate) fn note_overflow(&self) {
        lock(&self.0).overflowed_circuits += 1;
    }

    /// Counts against a client that it has sent more than the next relay takes.
    pub(crate) fn blame_for_overflow(&self, address: IpAddr) {
        let now = Instant::now();
        let state = &mut *lock(&self.0);
        let Rules { circuits: defence, max_overflows, .. } = state.rules;
        let Some(record) = state.records.get_mut(&subscriber(address)) else { return };
        if !defence.enabled || max_overflows == 0 || is_in_force(record.circuits_banned_until, now)
        {
            return;
        }
        record.overflows += 1;
        if record.overflows >= max_overflows {
            record.overflows = 0;
            record.circuits_banned_until = Some(defence.end_of_ban(now));
        }
    }

    /// Whether `address` has been banned from making circuits or connections, now or earlier.
    #[cfg(any(test, feature = "back-doors"))]
    pub fn has_banned(&self, address: IpAddr) -> bool {
        lock(&self.0).records.get(&subscriber(address)).is_some_and(|record| {
            record.circuits_banned_until.or(record.connections_banned_until).is_some()
        })
    }

    /// How many connections from `address` the relay believes to be open.
    #[cfg(any(test, feature = "back-doors"))]
    pub fn connections_from(&self, address: IpAddr) -> u32 {
        lock(&self.0).records.get(&subscriber(address)).map_or(0, |record| record.connections)
    }

    /// How many circuits have been destroyed at a queue limit.
    #[cfg(feature = "back-doors")]
    pub fn overflowed_circuits(&self) -> u64 {
        lock(&self.0).overflowed_circuits
    }
}

impl Drop for CountedConnection {
    fn drop(&mut self) {
        if let Some(record) = lock(&self.dos_mitigation.0).records.get_mut(&self.address) {
            record.connections -= 1;
        }
    }
}

#[cfg(test)]
mod tests;
