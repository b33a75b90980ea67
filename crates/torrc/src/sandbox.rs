//! The files that a configuration makes the daemon use. With `Sandbox 1` it can reach no others, so a
//! later configuration must get by with those of the first.

use std::mem::discriminant;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::config::log::Destination;
use crate::directories::resolve;
pub use crate::include::included_files;
use crate::listen::{Access, Listen};
use crate::report::Report;
use crate::settings::Settings;
use crate::table::Options;

/// What the daemon does with a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    /// It keeps files of its own anywhere in this directory.
    Own,
    /// It reads this file, or all that is in this directory.
    Read,
    /// It reads the [`included_files`] of this pattern.
    Include,
    /// It appends to this file, and creates it again if it has been moved away.
    Log,
    /// It writes this file anew for others to read, and may remove it.
    Publish,
    /// It listens on this Unix socket, and removes it.
    Listen(Access),
}

/// A path that an option names.
#[derive(Clone, Debug)]
pub struct FileUse {
    /// The option.
    pub option: &'static str,
    /// The path, which is absolute.
    pub path: PathBuf,
    /// What it is for.
    pub usage: Usage,
}

impl Config {
    /// Every path that its options name.
    pub fn file_uses(&self) -> Vec<FileUse> {
        let mut uses = Vec::new();
        let mut add = |option, path: &Path, usage| {
            uses.push(FileUse { option, path: path.to_owned(), usage });
        };
        add("DataDirectory", &self.data_directory, Usage::Own);
        add("CacheDirectory", &self.cache_directory, Usage::Own);
        for service in &self.services {
            add("HiddenServiceDir", &service.directory, Usage::Own);
            if let Some((path, access)) = &service.options.granting_socket {
                add("HiddenServiceOnionPassSocket", path, Usage::Listen(*access));
            }
            for path in service.options.cluster.iter().flat_map(|url| url.files()) {
                add("HiddenServiceCluster", path, Usage::Read);
            }
        }
        if let Some(directory) = &self.client_keys.directory {
            add("ClientOnionAuthDir", directory, Usage::Own);
        }
        add("GeoIPFile", &self.nodes.options.geoip_file, Usage::Read);
        add("GeoIPv6File", &self.nodes.options.geoip6_file, Usage::Read);
        for log in &self.logs {
            if let Destination::File(path) = &log.destination {
                add("Log", path, Usage::Log);
            }
        }
        let published = [
            ("PidFile", self.options.pid_file.as_ref()),
            ("CookieAuthFile", self.control.cookie_file.as_ref().map(|file| &file.path)),
            ("ControlPortWriteToFile", self.control.port_file.as_ref().map(|file| &file.path)),
        ];
        for (option, path) in published {
            if let Some(path) = path {
                add(option, path, Usage::Publish);
            }
        }
        for (option, listen, access) in self.listeners() {
            if let Listen::Unix(path) = listen {
                add(option, path, Usage::Listen(access));
            }
        }
        uses
    }

    fn listeners(&self) -> Vec<(&'static str, &Listen, Access)> {
        let socks = self.socks_ports.iter().map(|port| ("SocksPort", &port.listen, port.access));
        let control = self.control.ports.iter().map(|port| ("ControlPort", &port.0, port.1));
        let metrics = self.metrics.ports.iter().map(|port| ("MetricsPort", &port.0, port.1));
        socks.chain(control).chain(metrics).collect()
    }

    /// Whether puzzles may be compiled. As in tor, a sandbox allows no new machine code by default.
    pub fn compiles_puzzles(&self) -> bool {
        self.options.compiled_puzzles.unwrap_or(!self.options.sandbox)
    }

    /// A sentence for each thing in `next` that a daemon cannot do if it started with this configuration.
    pub fn beyond_its_sandbox(&self, next: &Self) -> Vec<String> {
        if !self.options.sandbox {
            return Vec::new();
        }
        let allowed = self.file_uses();
        let own = OwnDirectories::among(&allowed);
        let is_allowed = |wanted: &FileUse| {
            let is_alike = |it: &FileUse| discriminant(&it.usage) == discriminant(&wanted.usage);
            allowed.iter().any(|it| it.path == wanted.path && is_alike(it))
                || own.hold(&wanted.path)
        };
        let explain = |option: &str, why: String| {
            format!(
                "While Tor is running with Sandbox active, changing {option} is not allowed. {why}"
            )
        };
        let mut sentences = Vec::new();
        for FileUse { option, path, .. } in
            next.file_uses().into_iter().filter(|it| !is_allowed(it))
        {
            let fix = "use a path in the DataDirectory, or restart";
            sentences.push(explain(option, format!("{path:?} is outside the sandbox; {fix}.")));
        }
        if next.compiles_puzzles() && !self.compiles_puzzles() {
            let why = "The sandbox allows no new machine code; undo that, or restart.";
            sentences.push(explain("CompiledProofOfWorkHash", why.into()));
        }
        sentences
    }
}

/// The directories in which the daemon may do as it likes.
pub struct OwnDirectories(Vec<PathBuf>);

impl OwnDirectories {
    /// Those that `uses` name.
    pub fn among(uses: &[FileUse]) -> Self {
        Self(uses.iter().filter(|it| it.usage == Usage::Own).map(|it| resolve(&it.path)).collect())
    }

    /// Whether `path` leads into one of them.
    pub fn hold(&self, path: &Path) -> bool {
        let resolved = resolve(path);
        self.0.iter().any(|directory| resolved.starts_with(directory))
    }
}

/// Refuses a managed transport, even one that no bridge needs. tor does so too.
pub(crate) fn check(settings: &Settings, options: &Options, report: &mut Report) {
    for line in settings.lines("ClientTransportPlugin").filter(|_| options.sandbox) {
        let text = String::from_utf8_lossy(&line.value);
        if text.split_ascii_whitespace().nth(1).is_some_and(|it| it.eq_ignore_ascii_case("exec")) {
            report.refuse(
                line,
                "Managed proxies are not compatible with Sandbox mode, in which no program can be \
                 started; start the transport yourself and name its socks5 port, or set Sandbox 0",
            );
        }
    }
}
