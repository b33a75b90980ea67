//! Turns a configuration into the settings of `tearless-onion`: those of the instance, of each SOCKS
//! listener, of each service and of the relay. Most options have their one use here.

use std::sync::LazyLock;

use anyhow::Context;
use tearless_onion::ServiceConfig;
use tearless_onion::config::{
    AddressFamilies, Authorities, PaddingLevel, PathRules, RelayIdentity, directory_server,
};
use tearless_onion::relay::RelayConfig;
use tearless_onion::service::{LaunchRate, PassConfig, Policy, RateLimit};
use tearless_onion::socks::{self, IpPreference};

use crate::config::Config;
use crate::config::directory::DirServer;
use crate::config::relay::Relay;
use crate::config::service::Service;
use crate::config::socks::ClientPort;
use crate::listen::Listen;

const UNNAMED_RELAY: &str = "Unnamed";

impl Config {
    /// The settings of the library's instance.
    pub fn tor_config(&self) -> tearless_onion::Config {
        let options = &self.options;
        let mut tor =
            tearless_onion::Config::private(self.data_directory.clone(), self.authorities());
        tor.cache_directory = Some(self.cache_directory.clone());
        tor.avoid_disk_writes = options.avoid_disk_writes;
        tor.offline = options.disable_network;
        tor.threads = self.threads();
        tor.compile_puzzles = self.compiles_puzzles();
        tor.publish_descriptors = options.publish_descriptors;
        tor.fetch_descriptors = options.fetch_descriptors;
        tor.directory_cache = self.relay.is_some();
        tor.single_onion = self.single_onion;
        if let Some(bytes) = options.max_mem_in_queues {
            tor.memory_limit = bytes.try_into().unwrap_or(usize::MAX);
        }

        tor.families = self.address_families();
        tor.bandwidth = self.bandwidth;
        tor.padding = match (options.connection_padding, options.reduced_connection_padding) {
            (Some(false), _) => PaddingLevel::Off,
            (_, true) => PaddingLevel::Reduced,
            (_, false) => PaddingLevel::Normal,
        };

        tor.path_rules = PathRules {
            allow_shared_subnets: !options.enforce_distinct_subnets,
            long_lived_ports: options.long_lived_ports.iter().copied().collect(),
            ..PathRules::default()
        };
        tor.full_vanguards = options.full_vanguards;
        tor.circuit_padding = options.circuit_padding && !options.reduced_circuit_padding;
        tor.conflux = options.conflux;
        tor.post_quantum = options.post_quantum;
        tor.post_quantum_relays = options.post_quantum_relays;
        tor.build_timeout = options.circuit_build_timeout.unwrap_or(tor.build_timeout);
        tor.learn_build_timeout = options.learn_circuit_build_timeout;
        tor.predicted_circuits = !options.disable_predicted_circuits;
        tor.parallel_introductions = options.parallel_introductions;

        tor.connect_timeout = options.socks_timeout;
        tor.max_circuit_dirtiness = options.max_circuit_dirtiness;
        tor.reject_internal_addresses = options.client_reject_internal_addresses;
        tor.reject_internal_answers = options.client_dns_reject_internal_addresses;
        tor.safe_socks = options.safe_socks;
        tor.test_socks = options.test_socks;
        tor.pass_spending = options.pass_spending;
        tor.pass_storage = self.pass_storage.clone();
        tor.pass_batch = options.pass_batch;

        self.reach.apply(&mut tor);
        self.bridges.apply(&mut tor);
        self.nodes.apply(&mut tor);
        self.entrances.apply(&mut tor);
        self.steering.apply(&mut tor);
        tor
    }

    /// The most threads that may compute at once: `NumCPUs`, or else one for each core.
    pub fn threads(&self) -> usize {
        self.options.worker_threads.unwrap_or(Self::cores())
    }

    /// The cores that this process has.
    pub fn cores() -> usize {
        // They are counted once, since a sandbox hides the files that give a container's share.
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        *CORES
    }

    /// As in tor, IPv6 is used if it is preferred or is all that is left.
    fn address_families(&self) -> AddressFamilies {
        let ipv4 = self.options.client_use_ipv4;
        let ipv6 = self.options.client_use_ipv6 || !ipv4 || self.reach.rules.prefer_ipv6;
        AddressFamilies { ipv4, ipv6 }
    }

    /// With any `DirAuthority` line, nothing of the public network is left.
    fn authorities(&self) -> Authorities {
        let network = &self.network;
        let target = |server: &DirServer| {
            let identity = RelayIdentity { rsa: server.rsa_identity, ed25519: None };
            directory_server(&server.or_addresses, identity)
        };
        if network.use_default_fallbacks {
            return Authorities::public();
        }
        let fallbacks = network.fallbacks.iter().map(target).collect();
        if network.authorities.is_empty() {
            return Authorities { fallbacks, ..Authorities::public() };
        }
        let voting = network.authorities.iter().filter(|authority| authority.v3_identity.is_some());
        Authorities {
            signers: voting.clone().filter_map(|authority| authority.v3_identity).collect(),
            pin: network.pin(),
            servers: voting.map(|authority| target(&authority.server)).collect(),
            fallbacks,
            testing: self.options.testing_network,
        }
    }
}

impl ClientPort {
    /// The group of the listener with the number 0. It is above every group that a torrc can name.
    pub const FIRST_OWN_GROUP: u64 = 1 << u32::BITS;

    /// The library's settings for this listener. Unless they name the same `SessionGroup`, listeners
    /// with different `number`s never share a circuit.
    pub fn listener(&self, number: usize) -> socks::Listener {
        let own_group = Self::FIRST_OWN_GROUP + number as u64;
        socks::Listener {
            isolation: socks::Isolation {
                group: self.session_group.map_or(own_group, u64::from),
                client_address: self.isolation.client_addr && matches!(self.listen, Listen::Tcp(_)),
                credentials: self.isolation.socks_auth,
                protocol: self.isolation.client_protocol,
                port: self.isolation.dest_port,
                host: self.isolation.dest_addr,
                keep_alive: self.keep_alive_isolate_socks_auth,
            },
            extended_errors: self.extended_errors,
            prefer_ipv6_automap: self.prefer_ipv6_automap,
            onions: self.onion_traffic,
            names: self.dns_request,
            addresses: match (self.ipv4_traffic, self.ipv6_traffic) {
                (true, true) if self.prefer_ipv6 => Some(IpPreference::Ipv6First),
                (true, true) => Some(IpPreference::Ipv4First),
                (true, false) => Some(IpPreference::Ipv4Only),
                (false, true) => Some(IpPreference::Ipv6Only),
                (false, false) => None,
            },
        }
    }
}

impl Service {
    /// The library's settings for this service.
    pub fn service_config(&self) -> ServiceConfig {
        let options = &self.options;
        let mut service = ServiceConfig::new(self.directory.clone());
        service.group_readable = options.directory_group_readable;
        service.ports = self.ports.clone();
        service.introduction_points = options.introduction_points;
        service.max_streams = options.max_streams;
        service.max_streams_close_circuit = options.max_streams_close_circuit;
        service.allow_unknown_ports = options.allow_unknown_ports;
        service.export_circuit_id = options.export_circuit_id;
        service.authorized_clients = self.authorized_clients.clone();
        service.revoked_clients = self.revoked_clients.clone();
        service.frontends = self.frontends.clone();
        service.cluster = options.cluster.clone().map(Into::into);
        service.introduction_limit = options.limits_introductions.then_some(RateLimit {
            per_second: options.introduction_rate,
            burst: options.introduction_burst,
        });
        service.proof_of_work = self.asks_for_work().then_some(LaunchRate {
            per_second: options.launch_rate,
            burst: options.launch_burst.max(options.launch_rate),
        });
        service.passes = options.earning.map(|earning| PassConfig {
            earning,
            price: options.pass_price,
            per_circuit: options.passes_per_circuit,
            per_hour: options.passes_per_hour,
            rotation: Policy {
                period: options.pass_key_period,
                max_issued: options.passes_per_key,
            },
        });
        service
    }

    /// Proof of work is on by default, but not for an Onionbalance instance without passes: its
    /// frontend's descriptor has no seed, so no visitor could bring a proof.
    fn asks_for_work(&self) -> bool {
        let by_default = self.options.earning.is_some() || self.frontends.is_empty();
        self.options.wants_proof_of_work.unwrap_or(by_default)
    }
}

impl Relay {
    /// The library's settings for this relay.
    pub fn relay_config(&self) -> anyhow::Result<RelayConfig> {
        let options = &self.options;
        let ipv4 = *self.advertise.first().context("No ORPort is advertised")?;
        let mut relay =
            RelayConfig::new(options.nickname.as_deref().unwrap_or(UNNAMED_RELAY), ipv4);
        relay.contact = options.contact.clone();
        relay.listen = self.listen.clone();
        relay.advertise = self.advertise.clone();
        relay.extend_to_private_addresses = options.extend_to_private_addresses;
        if let Some(bytes) = options.descriptor_cache_bytes {
            relay.descriptor_cache_bytes = bytes.try_into().unwrap_or(usize::MAX);
        }
        if let Some(links) = options.max_links_per_address {
            relay.max_links_per_address = links;
        }
        if options.limits_links == Some(false) {
            relay.max_links_per_address = usize::MAX;
        }
        if options.limits_circuits == Some(false) {
            relay.max_circuits_per_address = usize::MAX;
        }
        // An option that is set replaces the consensus parameter of the same name.
        let max_links = options.max_links_per_address.and_then(|links| links.try_into().ok());
        let parameters = [
            ("DoSConnectionEnabled", options.limits_links.map(i32::from)),
            ("DoSCircuitCreationEnabled", options.limits_circuits.map(i32::from)),
            ("DoSConnectionMaxConcurrentCount", max_links),
        ];
        relay.dos_options =
            parameters.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(relay)
    }
}
