//! The files that a confined daemon may use, and the Landlock rules that keep it from all others
//! (<https://docs.kernel.org/userspace-api/landlock.html>).
//!
//! A rule on a directory covers all that is below it. So only the daemon's own directories get one
//! that lets it read or write, and never one that merely holds its torrc, a log or a cookie.

use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use anyhow::ensure;
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, make_bitflags,
};
use tearless_onion::service::marks::AUTHORIZED_CLIENTS;
use tearless_torrc::controller::saved_files;
use tearless_torrc::directories::{PRIVATE_MODE, make_private};
use tearless_torrc::sandbox::{OwnDirectories, Usage};
use tearless_torrc::{Config, Report, Sources};

/// What the daemon and its libraries read of the system. None of it is secret.
const SYSTEM_FILES: [&str; 23] = [
    // The resolver, for the names of backends, and the modules that it loads.
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/resolv.conf",
    "/run/resolvconf",
    "/run/systemd/resolve",
    "/etc/ld.so.cache",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    // OpenSSL's settings, without which the TLS hello could differ from tor's.
    "/etc/crypto-policies",
    "/etc/pki/tls/openssl.cnf",
    "/etc/ssl/openssl.cnf",
    "/usr/share/crypto-policies",
    // The time zone of the log, and what tells a suspend or a reboot.
    "/etc/localtime",
    "/usr/share/zoneinfo",
    "/proc/sys/kernel/random/boot_id",
    "/proc/uptime",
    "/dev/null",
    "/dev/sysgenid",
    "/dev/urandom",
];

/// It has no right to make a link, which could lead the deputy or the next start to a stranger's file.
const OWN: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    ReadFile | ReadDir | WriteFile | Truncate | MakeReg | MakeDir | MakeSock | RemoveFile | RemoveDir
});
const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const WRITE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{WriteFile | Truncate});

/// Each path that may be used, and how. All are absolute.
pub(super) struct Files(pub(super) Vec<(PathBuf, Usage)>);

/// Makes the directories that the daemon would otherwise make later, as a rule needs them to exist.
pub(super) fn create_directories(config: &Config) -> anyhow::Result<()> {
    for service in &config.services {
        service.prepare_directory(config.single_onion)?;
    }
    // Whoever needs one of these reports a failure.
    if let Some(keys) = config.client_keys.directory.as_ref().filter(|it| !it.exists()) {
        let _ = make_private(keys, PRIVATE_MODE);
    }
    for socket in config.file_uses() {
        if let (Usage::Listen(access), Some(directory)) = (socket.usage, socket.path.parent())
            && !access.world_writable
        {
            let mode = if access.group_writable { 0o750 } else { PRIVATE_MODE };
            let _ = DirBuilder::new().mode(mode).create(directory);
        }
    }
    Ok(())
}

impl Files {
    pub(super) fn of(config: &Config, sources: &Sources, report: &Report) -> Self {
        let uses = config.file_uses();
        let own = OwnDirectories::among(&uses);
        let mut all: Vec<_> = uses.into_iter().map(|it| (it.path, it.usage)).collect();
        let mut add = |path: PathBuf, usage| all.extend(path::absolute(path).map(|it| (it, usage)));

        SYSTEM_FILES.into_iter().for_each(|path| add(path.into(), Usage::Read));
        add("/dev/null".into(), Usage::Log);
        add(sources.defaults_path(), Usage::Read);
        report.includes().iter().for_each(|pattern| add(pattern.clone(), Usage::Include));
        if let Some(torrc) = sources.torrc_path() {
            // Whoever can write the torrc decides the next start, so that is only for SAVECONF.
            if !config.control.ports.is_empty() || config.options.owning_descriptor.is_some() {
                saved_files(&torrc).into_iter().for_each(|file| add(file, Usage::Publish));
            }
            add(torrc, Usage::Read);
        }
        linked_keys(config).for_each(|link| add(link, Usage::Read));

        all.retain(|(path, usage)| matches!(usage, Usage::Own | Usage::Include) || !own.hold(path));
        Self(all)
    }

    /// Confines this thread, and those that it will start.
    pub(super) fn restrict(&self) -> anyhow::Result<()> {
        // Later kernels can also limit truncating and a device's ioctls, which seccomp does too.
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(ABI::V1))?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(ABI::V5))?
            .create()?;
        for (path, usage) in &self.0 {
            let (path, rights): (&Path, BitFlags<AccessFs>) = match usage {
                Usage::Own => (path, OWN),
                Usage::Read => (path, READ),
                Usage::Log if path.is_dir() => continue,
                Usage::Log => (path, WRITE),
                Usage::Listen(_) => (path.parent().unwrap_or(path), AccessFs::MakeSock.into()),
                Usage::Include => (before_wildcards(path), AccessFs::ReadDir.into()),
                Usage::Publish => continue,
            };
            // A path without its rule, such as one that does not exist, only stays out of reach.
            let _ = allow(&mut ruleset, path, rights);
        }
        let status = ruleset.restrict_self()?;
        ensure!(status.ruleset != RulesetStatus::NotEnforced, "the kernel does not enforce it");
        Ok(())
    }
}

fn allow(
    ruleset: &mut RulesetCreated,
    path: &Path,
    rights: BitFlags<AccessFs>,
) -> anyhow::Result<()> {
    let rights = if path.is_dir() { rights } else { rights & AccessFs::from_file(ABI::V5) };
    if !rights.is_empty() {
        ruleset.add_rule(PathBeneath::new(PathFd::new(path)?, rights))?;
    }
    Ok(())
}

/// The longest start of `pattern` that stands for one path.
fn before_wildcards(pattern: &Path) -> &Path {
    let is_plain = |path: &&Path| !path.as_os_str().as_bytes().iter().any(|it| b"*?".contains(it));
    pattern.ancestors().find(is_plain).unwrap_or(pattern)
}

/// The links among the key files, by which stores of secrets hand them out.
fn linked_keys(config: &Config) -> impl Iterator<Item = PathBuf> {
    let services = config.services.iter().map(|service| &service.directory);
    let folders = services.flat_map(|home| [home.clone(), home.join(AUTHORIZED_CLIENTS)]);
    let folders = folders.chain(config.client_keys.directory.clone());
    let entries = folders.flat_map(fs::read_dir).flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_symlink())
}
