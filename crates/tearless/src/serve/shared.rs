//! One daemon, and so one set of guards, for all of a user's `serve` commands on one network.
//!
//! Every set of guards is one more chance that a hostile relay learns this machine's address. But two
//! daemons must not use one set: a guard bans an address that has two links to it and asks for many
//! circuits, which any visitor can bring about. So the first command runs the daemon, and each later
//! one has its site hosted there for as long as it stays connected. When the first is told to
//! stop, it withdraws its own site but stays for the others. If it is ended all the same, another takes
//! its place.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use data_encoding::HEXUPPER;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tearless_daemon::Handle;
use tearless_host::file::Locked;
use tearless_host::{Task, file, lock, off_reactor};
use tearless_onion::config::Authorities;
use tearless_onion::inspect::cached_consensus;
use tearless_torrc::Entry;
use tearless_torrc::locate::Visitor;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::WriteHalf;
use tokio::sync::Notify;

use super::progress::{Announcer, ProgressFeed};
use super::site::{NO_FILE, STATUS_SOCKET, Site, all_directories, stop_process};
use crate::user_state;

const SOCKET: &str = "tearless-serve";
const GUARDS: &str = "tearless-guards.json";
const LINKS: &str = "tearless-links.json";
const MAX_BYTES: usize = 16 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What a later command sends to the first, as a line of JSON. The answer is a line with an error, or
/// one with null and then a line for each change in the site's progress.
#[derive(Serialize, Deserialize)]
struct Request {
    settings: Settings,
    site: Site,
}

/// What commands must agree on, since one daemon cannot obey two sets of options.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Settings {
    version: String,
    /// The path and the contents.
    torrc: Option<(OsString, Vec<u8>)>,
}

/// The user's daemon for one network, whether or not it runs.
pub(super) struct SharedDaemon {
    pub(super) directory: PathBuf,
    authorities: Authorities,
    settings: Settings,
}

impl SharedDaemon {
    /// The one for the network that `torrc` describes.
    pub(super) fn find(torrc: Option<&Path>) -> Result<Self> {
        let read = |path: &Path| -> Result<_> {
            let contents = file::read(path, MAX_BYTES).with_context(|| {
                format!("cannot read {path:?}; only with --data-directory may it be a pipe")
            })?;
            Ok((path.canonicalize()?.into(), contents))
        };
        let contents = torrc.filter(|path| *path != NO_FILE).map(read).transpose()?;
        let none = Path::new(NO_FILE);
        let authorities = Visitor::read(torrc.or(Some(none)), Some(none))?.config.authorities;
        let directory = user_state::for_network("serve", &authorities);
        Ok(Self {
            directory: directory.context("there is no home directory; give --data-directory")?,
            authorities,
            settings: Settings { version: env!("CARGO_PKG_VERSION").into(), torrc: contents },
        })
    }

    /// Has `site` hosted, by this process or another, until this one is stopped. `site_lock` is
    /// released when the site has been withdrawn.
    pub(super) fn serve(
        &self,
        site: &Site,
        site_lock: Locked,
        announcer: Announcer,
    ) -> Result<ExitCode> {
        // This link lets `tearless status --data-directory` find the daemon by the site's directory.
        let link = site.directory().join(STATUS_SOCKET);
        let _none_there = fs::remove_file(&link);
        std::os::unix::fs::symlink(self.directory.join(STATUS_SOCKET), &link)
            .with_context(|| format!("cannot create {link:?}"))?;
        loop {
            let leading = user_state::try_lock(&self.directory, "serve.lock");
            if let Some(_lock) =
                leading.with_context(|| format!("cannot lock {:?}", self.directory))?
            {
                return self.lead(site, site_lock, announcer);
            }
            // An error in talking to it means that the other has yet to start, or has ended.
            if let Ok(refusal) = self.join(site, &announcer) {
                bail!("{refusal}");
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }

    fn lead(&self, site: &Site, site_lock: Locked, announcer: Announcer) -> Result<ExitCode> {
        self.take_over_guards(site).context("cannot take over the guards of an earlier run")?;
        let _none_there = fs::remove_file(self.directory.join(SOCKET));
        let listener = self.with_socket_path(|path| UnixListener::bind(path));
        let listener =
            listener.with_context(|| format!("cannot listen in {:?}", self.directory))?;
        listener.set_nonblocking(true)?;
        let torrc = self.settings.torrc.as_ref().map(|(path, _)| Path::new(path));
        let mut sources = site.daemon_sources(torrc, &self.directory);
        // Reading the options again would drop the other commands' sites.
        sources.command_line.push(Entry::new("__ReloadTorrcOnSIGHUP", "0"));
        let settings = self.settings.clone();
        let site = site.clone();
        Ok(tearless_daemon::start_embedded(sources, move |daemon| {
            let announcing = Task::spawn(announcer.follow(daemon.clone(), site.clone()));
            let sites = Mutex::new(vec![site.clone()]);
            let leader = Arc::new(Leader { daemon, settings, sites, must_exit: Notify::new() });
            tokio::spawn(leader.clone().accept_others(listener));
            async move {
                drop(announcing);
                tokio::select! {
                    biased;
                    () = leader.must_exit.notified() => {}
                    () = leader.stay_for_others(&site, site_lock) => {}
                }
            }
        }))
    }

    /// Returns the other command's reason for refusing, or else only with an error.
    fn join(&self, site: &Site, announcer: &Announcer) -> io::Result<String> {
        let mut stream = self.with_socket_path(|path| UnixStream::connect(path))?;
        let request = Request { settings: self.settings.clone(), site: site.clone() };
        stream.write_all(&json_line(&request)?)?;
        let mut stream = BufReader::new(stream);
        if let Some(refusal) = receive(&mut stream)? {
            return Ok(refusal);
        }
        loop {
            announcer.take_in(receive(&mut stream)?);
        }
    }

    /// A socket's path may be only about a hundred bytes long, but Linux has a short name for any
    /// open directory.
    fn with_socket_path<T>(&self, act: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        match act(&self.directory.join(SOCKET)) {
            Err(error) if error.kind() == ErrorKind::InvalidInput && cfg!(target_os = "linux") => {
                let open = File::open(&self.directory)?;
                act(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", open.as_raw_fd())))
            }
            outcome => outcome,
        }
    }

    /// A port's directory has guards if it has been a daemon's own. Those of `site` are preferred,
    /// and then those that were used last. They are copied, so that the directory stays whole.
    fn take_over_guards(&self, site: &Site) -> io::Result<()> {
        if self.directory.join(GUARDS).try_exists()? {
            return Ok(());
        }
        let is_of_this_network = |directory: &PathBuf| {
            let consensus = cached_consensus(directory);
            let mut signers = self.authorities.signers.iter();
            signers.any(|signer| consensus.contains(&HEXUPPER.encode(signer)))
        };
        // Guards that a running daemon uses would get a second link. The site's lock is ours.
        let is_free = |directory: &PathBuf| {
            directory == site.directory()
                || user_state::try_lock(directory, "lock").is_ok_and(|lock| lock.is_some())
        };
        let candidates = all_directories().filter(is_of_this_network).filter(is_free);
        let ranked = candidates.filter_map(|directory| {
            let last_used = directory.join(GUARDS).metadata().ok()?.modified().ok()?;
            Some((directory == site.directory(), last_used, directory))
        });
        let Some((_, _, source)) = ranked.max() else { return Ok(()) };
        for name in [LINKS, GUARDS] {
            match file::read(&source.join(name), MAX_BYTES) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                contents => file::replace(&self.directory.join(name), &contents?, file::PRIVATE)?,
            }
        }
        Ok(())
    }
}

/// The command in whose process the daemon runs.
struct Leader {
    daemon: Handle,
    settings: Settings,
    sites: Mutex<Vec<Site>>,
    /// Notified when no site is left, or when one cannot be withdrawn in any other way.
    must_exit: Notify,
}

impl Leader {
    /// Withdraws this command's own site. Returns at once unless there are others.
    async fn stay_for_others(&self, own: &Site, site_lock: Locked) {
        if self.withdraw(own).is_err() || lock(&self.sites).is_empty() {
            return;
        }
        drop(site_lock);
        let _unread = writeln!(
            io::stderr(),
            "{} is no longer published. This command stays while it carries the sites of \
             other tearless serve commands. Interrupt it again to end it now, which cuts their open \
             connections.",
            own.target
        );
        std::future::pending().await
    }

    fn withdraw(&self, site: &Site) -> Result<()> {
        self.change_sites(|sites| sites.retain(|other| other != site))
    }

    fn give_up(&self, cause: &str) {
        let _unread = writeln!(io::stderr(), "tearless: stopping, as {cause}");
        self.must_exit.notify_one();
        stop_process();
    }

    async fn accept_others(self: Arc<Self>, listener: UnixListener) {
        let listener = match tokio::net::UnixListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => {
                return self.give_up(&format!("other commands cannot join this one: {error}"));
            }
        };
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().attend(stream))),
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Hosts another command's site for as long as that stays connected.
    async fn attend(self: Arc<Self>, mut stream: tokio::net::UnixStream) {
        let (input, mut output) = stream.split();
        let mut input = tokio::io::BufReader::new(input.take(MAX_BYTES as u64));
        let mut line = String::new();
        let _an_error_leaves_no_request = input.read_line(&mut line).await;
        let request = serde_json::from_str(&line);
        let request = request.context("the tearless serve that is running did not understand");
        let site = match request.and_then(|request| self.add(request)) {
            Ok(site) => site,
            Err(refusal) => {
                let refusal = json_line(&format!("{refusal:#}")).unwrap_or_default();
                let _it_has_gone = output.write_all(&refusal).await;
                return;
            }
        };
        // It sends nothing more, so any read that ends means that it has gone.
        tokio::select! {
            _ = input.read_u8() => {}
            _ = self.send_progress(&site, &mut output) => {}
        }
        // Its port may soon be another program's, so it must not stay published at any cost.
        if let Err(error) = self.withdraw(&site) {
            self.give_up(&format!("another port cannot be withdrawn: {error:#}"));
        }
    }

    /// Returns only with an error.
    async fn send_progress(&self, site: &Site, output: &mut WriteHalf<'_>) -> io::Result<()> {
        output.write_all(&json_line(&None::<String>)?).await?;
        let mut feed = ProgressFeed::open(self.daemon.clone(), site.clone()).await;
        loop {
            output.write_all(&json_line(&feed.next().await)?).await?;
        }
    }

    fn add(&self, Request { settings, site }: Request) -> Result<Site> {
        ensure!(
            settings == self.settings,
            "another tearless serve is running with another torrc or version, and they share one \
             daemon. Give both the same -f, or restart that one."
        );
        self.change_sites(|sites| sites.push(site.clone()))?;
        Ok(site)
    }

    fn change_sites(&self, change: impl FnOnce(&mut Vec<Site>)) -> Result<()> {
        off_reactor(|| {
            let mut sites = lock(&self.sites);
            let mut changed = sites.clone();
            change(&mut changed);
            if changed.is_empty() {
                self.must_exit.notify_one();
            } else {
                self.daemon.set_options(changed.iter().flat_map(Site::options).collect())?;
            }
            *sites = changed;
            Ok(())
        })
    }
}

fn json_line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok((serde_json::to_string(message)? + "\n").into_bytes())
}

fn receive<T: DeserializeOwned>(stream: &mut BufReader<UnixStream>) -> io::Result<T> {
    let mut line = String::new();
    stream.take(MAX_BYTES as u64).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
