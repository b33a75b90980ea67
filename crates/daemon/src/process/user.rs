//! `User`: gives up root for good, before any file is written or any thread is started.

use std::ffi::CString;

use anyhow::{Context, ensure};
use nix::unistd::{self, Uid, User};
use tearless_torrc::{Config, Listen};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub(super) fn switch(config: &Config) -> anyhow::Result<()> {
    let Some(user @ User { name, uid, .. }) = &config.options.user else { return Ok(()) };
    let running_as = Uid::effective();
    if running_as == *uid && Uid::current() == *uid {
        return Ok(());
    }
    ensure!(
        running_as.is_root(),
        "User is {name} (user {uid}), but Tearless was started as user {running_as}, and only root \
         can switch. Start it as root or as {name}, or remove the User line."
    );
    let keeps_binding = config.options.keep_bind_capabilities.unwrap_or(has_low_port(config));
    become_user(user, keeps_binding)
        .with_context(|| format!("Cannot switch to the user {name}"))?;
    let is_final = uid.is_root() || unistd::setuid(Uid::from_raw(0)).is_err();
    ensure!(is_final, "The user {name} could become root again. Start Tearless as {name} instead.");
    Ok(())
}

fn has_low_port(config: &Config) -> bool {
    let others = config.control.ports.iter().chain(&config.metrics.ports).map(|(listen, _)| listen);
    let listeners = config.client_ports().map(|port| &port.listen).chain(others);
    let addresses = listeners.filter_map(|listen| match listen {
        Listen::Tcp(address) => Some(address),
        Listen::Unix(_) => None,
    });
    let mut addresses = addresses.chain(config.relay.iter().flat_map(|relay| &relay.listen));
    addresses.any(|address| (1..FIRST_UNPRIVILEGED_PORT).contains(&address.port()))
}

#[cfg(target_os = "linux")]
fn become_user(user: &User, keeps_binding: bool) -> anyhow::Result<()> {
    use rustix::thread::{CapabilitySet, CapabilitySets, capabilities};
    use rustix::thread::{set_capabilities, set_keep_capabilities};

    let mut kept = capabilities(None)?.permitted & CapabilitySet::NET_BIND_SERVICE;
    if !keeps_binding {
        kept = CapabilitySet::empty();
    }
    set_keep_capabilities(true)?;
    set_ids(user)?;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    Ok(set_keep_capabilities(false)?)
}

#[cfg(not(target_os = "linux"))]
fn become_user(user: &User, _keeps_binding: bool) -> anyhow::Result<()> {
    set_ids(user)
}

fn set_ids(User { name, uid, gid, .. }: &User) -> anyhow::Result<()> {
    unistd::initgroups(&CString::new(name.as_str())?, *gid)?;
    unistd::setgid(*gid)?;
    Ok(unistd::setuid(*uid)?)
}
