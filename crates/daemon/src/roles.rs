//! Turns the torrc's options into the settings of the network, the client, the services and the
//! relay.

#[cfg(test)]
pub(crate) mod tests;

use anyhow::Context;
use tearless_dir::{AddressFamilies, Authorities, PathRules, directory_server};
use tearless_proto::RelayIdentity;
use tearless_proto::link::PaddingLevel;
use tearless_proto::relay::IpPreference;
use tearless_service::Backend;

use tearless_torrc::Config;
use tearless_torrc::Relay;
use tearless_torrc::SocksPort;
use tearless_torrc::{DirServer, Network};
use tearless_torrc::{Service, Target};

pub(crate) fn network(config: &Config) -> tearless_circuits::Config {
    let defaults =
        tearless_circuits::Config::new(authorities(&config.network), config.data_directory.clone());
    let memory_limit = config.options.max_mem_in_queues.and_then(|bytes| bytes.try_into().ok());
    tearless_circuits::Config {
        cache_directory: config.cache_directory.clone(),
        host: tearless_host::Host::bound_to(config.outbound),
        families: families(config),
        rules: PathRules {
            allow_shared_subnets: !config.options.enforce_distinct_subnets,
            long_lived_ports: config.options.long_lived_ports.iter().copied().collect(),
        },
        full_vanguards: config.options.full_vanguards,
        padding: match (
            config.options.connection_padding,
            config.options.reduced_connection_padding,
        ) {
            (Some(false), _) => PaddingLevel::Off,
            (_, true) => PaddingLevel::Reduced,
            _ => PaddingLevel::Normal,
        },
        circuit_padding: config.options.circuit_padding && !config.options.reduced_circuit_padding,
        post_quantum: config.options.post_quantum,
        post_quantum_relays: config.options.post_quantum_relays,
        build_timeout: config.options.circuit_build_timeout.unwrap_or(defaults.build_timeout),
        memory_limit: memory_limit.unwrap_or(defaults.memory_limit),
        bandwidth: config
            .bandwidth
            .map(|limit| tearless_host::Bandwidth { rate: limit.rate, burst: limit.burst }),
        directory_cache: config.relay.is_some(),
        tuning: tearless_circuits::Tuning {
            learned_timeouts: config.options.learn_circuit_build_timeout,
            parallel_introductions: config.options.parallel_introductions,
            pool: !config.options.disable_predicted_circuits,
            ..defaults.tuning
        },
        single_onion: config.single_onion,
        ..defaults
    }
}

/// Unlike tor we try a relay's IPv6 address when its IPv4 one fails. If only IPv4 is bound, as to a
/// VPN, that would show the relay another address of ours just when the VPN is down.
fn families(config: &Config) -> AddressFamilies {
    let ipv4 = config.options.client_use_ipv4;
    let would_escape = ipv4 && config.outbound.ipv4.is_some() && config.outbound.ipv6.is_none();
    AddressFamilies { ipv4, ipv6: config.options.client_use_ipv6 && !would_escape }
}

/// With any `DirAuthority` line, nothing of the public network is left.
fn authorities(network: &Network) -> Authorities {
    let server = |server: &DirServer| {
        directory_server(
            &server.or_addresses,
            RelayIdentity { rsa: server.rsa_identity, ed25519: None },
        )
    };
    let fallbacks = network.fallbacks.iter().map(server).collect();
    if network.authorities.is_empty() {
        let public = Authorities::public();
        return if network.use_default_fallbacks {
            public
        } else {
            Authorities { fallbacks, ..public }
        };
    }
    let voting = || network.authorities.iter().filter(|authority| authority.v3_identity.is_some());
    Authorities {
        signers: voting().filter_map(|authority| authority.v3_identity).collect(),
        pin: network.pin(),
        servers: voting().map(|authority| server(&authority.server)).collect(),
        fallbacks,
        testing: network.testing,
    }
}

pub(crate) fn client(config: &Config) -> tearless_client::Config {
    tearless_client::Config {
        timeout: config.options.socks_timeout,
        max_dirtiness: config.options.max_circuit_dirtiness,
        safe_socks: config.options.safe_socks,
        test_socks: config.options.test_socks,
        reject_internal_addresses: config.options.client_reject_internal_addresses,
        reject_internal_answers: config.options.client_dns_reject_internal_addresses,
        passes: tearless_client::PassConfig {
            avoid_disk_writes: config.options.avoid_disk_writes,
            ..config.passes.clone()
        },
        threads: threads(config),
    }
}

pub(crate) fn threads(config: &Config) -> usize {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    config.options.worker_threads.unwrap_or_else(cores)
}

/// The flags of the `index`th `SocksPort`.
pub(crate) fn listener(index: usize, port: &SocksPort) -> tearless_client::Listener {
    let own_group = (1 << u32::BITS) + index as u64;
    tearless_client::Listener {
        isolation: tearless_client::Isolation {
            group: port.session_group.map_or(own_group, u64::from),
            client_address: port.isolation.client_addr,
            credentials: port.isolation.socks_auth,
            protocol: port.isolation.client_protocol,
            port: port.isolation.dest_port,
            host: port.isolation.dest_addr,
            keep_alive: port.keep_alive_isolate_socks_auth,
        },
        extended_errors: port.extended_errors,
        onions: port.onion_traffic,
        names: port.dns_request,
        addresses: match (port.ipv4_traffic, port.ipv6_traffic) {
            (true, true) if port.prefer_ipv6 => Some(IpPreference::Ipv6First),
            (true, true) => Some(IpPreference::Ipv4First),
            (true, false) => Some(IpPreference::Ipv4Only),
            (false, true) => Some(IpPreference::Ipv6Only),
            (false, false) => None,
        },
    }
}

pub(crate) fn service(config: &Config, service: &Service) -> tearless_service::Config {
    let backend = |target: &Target| match target {
        Target::Tcp(address) => Backend::Tcp(*address),
        Target::Host(name, port) => Backend::Host(name.clone(), *port),
        Target::Unix(path) => Backend::Unix(path.clone()),
    };
    tearless_service::Config {
        group_readable: service.options.directory_group_readable,
        ports: service
            .ports
            .iter()
            .map(|port| (port.virtual_port, backend(&port.target)))
            .collect(),
        introduction_points: service.options.introduction_points.into(),
        max_streams: service.options.max_streams.map(usize::from),
        max_streams_close_circuit: service.options.max_streams_close_circuit,
        allow_unknown_ports: service.options.allow_unknown_ports,
        export_circuit_id: service.options.export_circuit_id,
        introduction_limit: service.introduction_limit(),
        proof_of_work: service.proof_of_work(),
        passes: service.passes(),
        authorized_clients: service.authorized_clients.clone(),
        frontends: service.frontends.clone(),
        threads: threads(config),
        ..tearless_service::Config::new(service.directory.clone(), Vec::new())
    }
}

pub(crate) fn relay(config: &Config, relay: &Relay) -> anyhow::Result<tearless_relay::Config> {
    let ipv4 = *relay.advertise.first().context("No ORPort is advertised")?;
    let defaults =
        tearless_relay::Config::new(relay.nickname.clone(), ipv4, config.data_directory.clone());
    Ok(tearless_relay::Config {
        contact: relay.contact.clone(),
        listen: relay.listen.clone(),
        advertise: relay.advertise.clone(),
        extend_to_private_addresses: relay.extend_to_private_addresses,
        max_links_per_address: relay
            .max_links_per_address
            .unwrap_or(defaults.max_links_per_address),
        max_circuits_per_address: relay
            .max_circuits_per_address
            .unwrap_or(defaults.max_circuits_per_address),
        dos_options: relay.dos_options.iter().copied().collect(),
        descriptor_cache_bytes: relay
            .descriptor_cache_bytes
            .unwrap_or(defaults.descriptor_cache_bytes),
        ..defaults
    })
}
