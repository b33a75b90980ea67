//! Turns the library's settings into those of the network, the client, the services and the relay.

#[cfg(test)]
pub(crate) mod tests;

use std::path::Path;

use tearless_client::PassConfig;
use tearless_torrc::{Config, Relay, Service, SocksPort};

pub(crate) fn network(config: &Config) -> tearless_circuits::Config {
    network_of(&config.tor_config())
}
pub(crate) fn client(config: &Config) -> tearless_client::Config {
    client_of(&config.tor_config())
}

pub(crate) fn network_of(it: &tearless_onion::Config) -> tearless_circuits::Config {
    let directory = it.data_directory.clone();
    let mut network = tearless_circuits::Config::new(it.authorities.clone(), directory);
    if let Some(cache_directory) = &it.cache_directory {
        network.cache_directory.clone_from(cache_directory);
    }
    network.host = it.host.clone();
    network.families = it.families;
    network.rules = it.path_rules.clone();
    network.full_vanguards = it.full_vanguards;
    network.padding = it.padding;
    network.circuit_padding = it.circuit_padding;
    network.post_quantum = it.post_quantum;
    network.post_quantum_relays = it.post_quantum_relays;
    network.build_timeout = it.build_timeout;
    network.tuning.learned_timeouts = it.learn_build_timeout;
    network.tuning.pool = it.predicted_circuits;
    network.tuning.parallel_introductions = it.parallel_introductions;
    network.memory_limit = it.memory_limit;
    network.bandwidth = it.bandwidth;
    network.directory_cache = it.directory_cache;
    network.single_onion = it.single_onion;
    network
}

pub(crate) fn client_of(it: &tearless_onion::Config) -> tearless_client::Config {
    tearless_client::Config {
        timeout: it.connect_timeout,
        max_dirtiness: it.max_circuit_dirtiness,
        safe_socks: it.safe_socks,
        test_socks: it.test_socks,
        reject_internal_addresses: it.reject_internal_addresses,
        reject_internal_answers: it.reject_internal_answers,
        passes: PassConfig {
            spending: it.pass_spending,
            storage: it.pass_storage.clone(),
            avoid_disk_writes: it.avoid_disk_writes,
            batch: it.pass_batch,
        },
        threads: it.threads,
    }
}

pub(crate) fn threads(config: &Config) -> usize {
    config.threads()
}

pub(crate) fn listener(index: usize, port: &SocksPort) -> tearless_client::Listener {
    port.listener(index)
}

pub(crate) fn service(config: &Config, service: &Service) -> tearless_service::Config {
    let it = service.service_config();
    let threads = config.threads();
    tearless_service::Config {
        directory: it.directory().map(Path::to_owned),
        group_readable: it.group_readable,
        ports: it.ports.clone(),
        introduction_points: it.introduction_points,
        max_streams: it.max_streams,
        max_streams_close_circuit: it.max_streams_close_circuit,
        allow_unknown_ports: it.allow_unknown_ports,
        export_circuit_id: it.export_circuit_id,
        introduction_limit: it.introduction_limit,
        proof_of_work: it.proof_of_work,
        passes: it.passes.clone(),
        authorized_clients: it.authorized_clients.clone(),
        frontends: it.frontends.clone(),
        threads,
    }
}

pub(crate) fn relay(config: &Config, relay: &Relay) -> anyhow::Result<tearless_relay::Config> {
    let it = relay.relay_config()?;
    let data_directory = config.data_directory.clone();
    Ok(tearless_relay::Config {
        nickname: it.nickname,
        contact: it.contact,
        listen: it.listen,
        advertise: it.advertise,
        data_directory,
        extend_to_private_addresses: it.extend_to_private_addresses,
        max_links_per_address: it.max_links_per_address,
        max_circuits_per_address: it.max_circuits_per_address,
        dos_options: it.dos_options,
        descriptor_cache_bytes: it.descriptor_cache_bytes,
        authority: None,
    })
}
