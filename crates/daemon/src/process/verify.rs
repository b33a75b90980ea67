//! `--verify-config`: takes the steps of a start in their order, and changes nothing.
//!
//! Each step is rehearsed by the module that takes it, with the checks and the words of the start.

use std::collections::HashSet;

use tearless_onion::StartError;
use tearless_onion::config::DirectoryLock;
use tearless_torrc::Config;
use tearless_torrc::directories::Rehearsal;

use crate::command::Commands;
use crate::logging::Sink;
use crate::supervisor::{self, PidFile};
use crate::{control, listeners, services};

/// A sentence for each thing that would stop a daemon with `config` from starting. Another daemon on
/// its data directory is no such thing, nor are the ports which that one holds: the check is run
/// before a reload or a restart.
pub(super) fn faults(config: &Config) -> Vec<String> {
    let mut faults: Vec<anyhow::Error> = Vec::new();
    let mut note = |outcome: anyhow::Result<()>| faults.extend(outcome.err());
    let mut disk = Rehearsal::default();

    if let Some(descriptor) = config.options.owning_descriptor {
        note(supervisor::inherited_socket(descriptor).map(drop));
    }
    for (directory, mode) in config.state_directories() {
        note(disk.make_private(&directory, mode));
    }
    let lock = config.data_directory.join(DirectoryLock::FILE);
    note(disk.open_for_writing(&lock).map_err(|error| StartError::Lock(lock, error).into()));
    for log in &config.logs {
        note(Sink::rehearse(log, &disk));
    }
    if let Some(path) = &config.options.pid_file {
        note(PidFile::rehearse(path, &disk));
    }
    let instance = config.tor_config();
    note(instance.check().map_err(Into::into));
    if let Some(relay) = config.relay.as_ref().filter(|_| !config.options.disable_network) {
        note(relay.relay_config().and_then(|relay| Ok(relay.check(&config.data_directory)?)));
    }
    // tor cannot be asked, so any port may be its own.
    let may_hold = |port| match Commands::open(&config.data_directory).map(|it| it.ports()) {
        Ok(Ok(ports)) => ports.contains(&port),
        _ => true,
    };
    listeners::rehearse(config, &mut disk, &may_hold).into_iter().for_each(&mut note);
    services::rehearse(config, &instance, &mut disk).into_iter().for_each(&mut note);
    note(control::Files::rehearse(&config.control, &disk));

    let mut said = HashSet::new();
    let sentences = faults.iter().map(|fault| format!("{fault:#}"));
    sentences.filter(|sentence| said.insert(sentence.clone())).collect()
}
