//! Our presence on one Tor network: its directory, our guards, and the circuits built from them
//! (<https://spec.torproject.org/path-spec/>). The modules below each add one job to [`Network`].

pub(crate) mod activity;
mod build;
pub(crate) mod changes;
mod dialling;
mod entry;
mod entry_rules;
mod link_record;
pub(crate) mod link_state;
mod path_bias;
mod pool;
pub(crate) mod rules;
pub(crate) mod spares;
mod status;
pub(crate) mod steering;
mod throttle;
mod used;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use tearless_channel::events::EventBus;
use tearless_channel::link::{CircuitLimit, FirstHops, LinkContext, RelayHandler, RelayLinks};
use tearless_channel::{Budget, Circuit, CircuitList, Phase};
use tearless_dir::{Directory, DirectoryUse, ExitNeed, Guards, GuardsError, Paths, Purpose, View};
use tearless_host::{Backoff, Clock, TaskGroup, lock, off_reactor};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::bootstrap::{self, Bootstrap};
use crate::current_directory::CurrentDirectory;
use crate::download::Downloader;
use crate::timeouts::Timeouts;
use crate::{Config, PostQuantum};
use link_record::LinkRecord;
use link_state::LinkState;
use pool::Pool;

/// The first pause after a circuit has failed. Each further one is longer.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_BOOTSTRAP_PAUSE: Duration = Duration::from_secs(10);
/// The least time between two writes of the guard file.
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// With `AvoidDiskWrites`, tor saves this seldom.
const SLOW_SAVE_INTERVAL: Duration = Duration::from_secs(600);

/// A handle on the network, shared by the client and every service.
#[derive(Clone)]
pub struct Network(Arc<Inner>);

struct Inner {
    config: watch::Sender<Arc<Config>>,
    clock: Clock,
    directory: CurrentDirectory,
    paths: Paths,
    rules: rules::RuleState,
    links: FirstHops,
    link_record: LinkRecord,
    context: Arc<LinkContext>,
    bootstrap: Arc<Bootstrap>,
    activity: activity::Activity,
    steered: steering::Steered,
    circuits: Mutex<CircuitList>,
    used_circuits: used::UsedCircuits,
    onion_spares: Pool,
    exit_spares: Pool,
    conflux_spares: Pool,
    idle_launches: pool::IdleLaunches,
    entry: entry::Entry,
    entry_rules: entry_rules::EntryRules,
    refusals: Mutex<link_state::Refusals>,
    /// Changes whenever a circuit finds a guard that refuses or is paced.
    link_trouble: watch::Sender<()>,
    background_rate: throttle::BackgroundRate,
    build_slots: throttle::BuildSlots,
    timeouts: Timeouts,
    events: EventBus,
    tasks: TaskGroup,
    changes: changes::Announcer,
    /// Whether the log has said that no circuit can be built with the present view.
    has_warned: AtomicBool,
    avoids_disk_writes: AtomicBool,
}

impl Network {
    /// Loads the guards. Nothing is dialled until [`Self::run`] runs.
    pub fn new(config: Config) -> Result<Self, GuardsError> {
        let starts_dormant = activity::starts_dormant(&config);
        let guards = Guards::open(&config.data_directory, config.host.clock)?;
        let events = EventBus::default();
        let paths = rules::open_paths(&config, guards, events.clone())?;
        let budget = Budget::new(config.memory_limit);
        let context =
            LinkContext::new(config.host.clone(), config.dial_rules(), budget, events.clone());
        context.reading.set(config.bandwidth);
        context.writing.set(config.bandwidth);
        let context = Arc::new(context);
        context.dormant.send_replace(starts_dormant);
        let (link_record, history) =
            LinkRecord::open(&config.data_directory, config.host.clock.now());
        let links = FirstHops::new(context.clone(), history);
        if config.directory_cache {
            links.redial_at_once();
        }
        let network = Self(Arc::new(Inner {
            directory: CurrentDirectory::new(config.host.clock),
            paths,
            rules: Default::default(),
            links,
            link_record,
            context,
            bootstrap: Bootstrap::new(events.clone()),
            activity: Default::default(),
            steered: Default::default(),
            used_circuits: Default::default(),
            onion_spares: Pool::new(pool::Kind::Onion, config.spare_timeout),
            exit_spares: Pool::new(pool::Kind::Exit, config.spare_timeout),
            conflux_spares: Pool::new(pool::Kind::Conflux, config.spare_timeout),
            idle_launches: pool::IdleLaunches::default(),
            entry: Default::default(),
            entry_rules: Default::default(),
            refusals: Mutex::default(),
            link_trouble: watch::Sender::new(()),
            background_rate: Default::default(),
            build_slots: Default::default(),
            timeouts: Timeouts::new(config.build_timeout, config.tuning.learned_timeouts),
            events,
            tasks: TaskGroup::default(),
            changes: Default::default(),
            circuits: Mutex::default(),
            has_warned: false.into(),
            avoids_disk_writes: false.into(),
            clock: config.host.clock,
            config: watch::Sender::new(Arc::new(config)),
        }));
        network.set_up_guards();
        Ok(network)
    }

    /// Bootstraps, and then keeps the directory current and the guards saved. Never returns.
    pub async fn run(self) {
        self.announce_start();
        self.follow_links();
        let Config { authorities, cache_directory, .. } = &*self.config();
        let kept_for = match self.config().post_quantum {
            _ if self.config().directory_cache => DirectoryUse::Cache,
            PostQuantum::Strict => DirectoryUse::StrictClient,
            _ => DirectoryUse::Client,
        };
        let directory = off_reactor(|| {
            Directory::open(authorities, kept_for, cache_directory, self.now(), &mut rand::rng())
        });
        let downloader = Downloader::new(self.clone(), directory);
        tokio::join!(
            downloader.run(),
            self.keep_pools_filled(),
            self.prove_circuits_work(),
            self.keep_used_circuits(),
            self.keep_rules_judged(),
            self.watch_clock(),
            self.watch_activity(),
            self.keep_status_current(),
            self.keep_links_recorded(),
            self.keep_record_covered(),
            self.keep_guards_saved()
        );
    }

    /// Bootstrapping ends with the first circuit. As in tor that is a spare, if we keep any, so that
    /// the guard sees no circuit that is closed unused.
    async fn prove_circuits_work(&self) {
        self.awake().await;
        let builds_spares = || self.keeps_spares() && !self.config().directory_cache;
        while builds_spares() && !self.0.bootstrap.is_done() {
            self.expect_visits();
            sleep(LONGEST_BOOTSTRAP_PAUSE).await;
        }
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_BOOTSTRAP_PAUSE);
        while !self.0.bootstrap.is_done()
            && let Err(error) = self.circuit(Purpose::Rendezvous).await
        {
            tracing::debug!("The first circuit failed: {error}.");
            backoff.wait().await;
        }
    }

    /// Saves the guards at the start and with each new consensus, whether or not they have changed.
    /// A visit can confirm a guard, replace a vanguard or change a count, and a write at that
    /// moment would leave the visit's time on the disk.
    async fn keep_guards_saved(&self) {
        let mut view = self.directory().view().await;
        // The first circuits confirm their guards meanwhile, so a start has two writes.
        self.save_and_rest().await;
        loop {
            self.save_and_rest().await;
            view = self.directory().view_after(&view).await;
        }
    }

    async fn save_and_rest(&self) {
        // The guard algorithm takes in a view in a task of its own.
        sleep(Duration::from_millis(100)).await;
        off_reactor(|| self.save());
        sleep(if self.avoids_disk_writes() { SLOW_SAVE_INTERVAL } else { SAVE_INTERVAL }).await;
    }

    /// The settings that are in force now.
    pub fn config(&self) -> Arc<Config> {
        self.0.config.borrow().clone()
    }

    /// Puts new settings into force. The caller sees to it that only those differ which can change.
    pub fn reconfigure(&self, config: Config) {
        self.0.timeouts.reconfigure(config.build_timeout, config.tuning.learned_timeouts);
        self.reconfigure_links(&config);
        let earlier = self.0.config.send_replace(Arc::new(config));
        self.apply_path_rules(&earlier);
        self.apply_guard_rules();
    }

    /// Waits until services may upload their descriptors.
    pub async fn until_publishing(&self) {
        drop(self.0.config.subscribe().wait_for(|config| config.publishes_descriptors).await);
    }

    /// What its circuits may hold together.
    pub fn budget(&self) -> &Budget {
        &self.0.context.budget
    }

    /// The time of day.
    pub fn now(&self) -> SystemTime {
        self.0.clock.now()
    }

    /// Links on which `relay` proves its identity. They share our limits, but
    /// never our circuits.
    pub fn links_for(&self, relay: Weak<dyn RelayHandler>) -> RelayLinks {
        RelayLinks::new(self.0.context.clone(), relay)
    }

    /// The links that carry our own circuits, for tests that write their own cells.
    #[cfg(feature = "back-doors")]
    pub fn links(&self) -> &FirstHops {
        &self.0.links
    }

    /// Whether the latest attempt to dial a first hop was refused.
    pub(crate) fn last_dial_was_refused(&self) -> bool {
        self.0.links.was_refused()
    }

    /// How the links to our guards are doing.
    pub fn link_state(&self) -> LinkState<'_> {
        LinkState(&self.0)
    }

    /// Closes every link, and makes dialling wait until this is undone.
    pub fn set_offline(&self, offline: bool) {
        if offline {
            self.0.bootstrap.note_circuits_lost();
        }
        self.0.links.set_offline(offline);
    }

    /// Where the roles start the tasks that would not end with their circuits.
    pub fn tasks(&self) -> &TaskGroup {
        &self.0.tasks
    }

    /// Closes every link, which ends its circuits, and ends all other tasks but [`Self::run`].
    pub fn stop(&self) {
        self.set_offline(true);
        self.0.tasks.stop();
        self.guards().stop();
    }

    /// Says whether to write less often, and to keep nothing that only makes a restart quicker.
    pub fn set_avoids_disk_writes(&self, avoids: bool) {
        self.0.avoids_disk_writes.store(avoids, Relaxed);
    }

    /// Whether `AvoidDiskWrites` is set.
    pub fn avoids_disk_writes(&self) -> bool {
        self.0.avoids_disk_writes.load(Relaxed)
    }

    /// Writes the guards, their counts of circuits and any full vanguards to disk now.
    fn save(&self) {
        if let Err(error) = self.0.paths.save() {
            tracing::warn!("{error}");
        }
    }

    /// The directory that we have, or are about to have.
    pub fn directory(&self) -> &CurrentDirectory {
        &self.0.directory
    }

    /// How long steps over circuits may take.
    pub fn timeouts(&self) -> &Timeouts {
        &self.0.timeouts
    }

    /// Where every role reports what happens.
    pub fn events(&self) -> &EventBus {
        &self.0.events
    }

    /// How far bootstrapping is.
    pub fn bootstrap_phase(&self) -> Phase {
        self.0.bootstrap.phase()
    }

    /// The open circuits that end here, oldest first, each with a number of its own.
    pub fn circuits(&self) -> Vec<(u64, Circuit)> {
        lock(&self.0.circuits).open()
    }

    /// Whether the exit of `circuit` meets `need`.
    pub fn exit_allows(&self, circuit: &Circuit, need: ExitNeed) -> bool {
        let Some(view) = self.directory().usable_view() else { return false };
        let exit = circuit.path().last();
        exit.is_some_and(|exit| self.0.paths.exit_allows(&view, exit.identity(), need))
    }

    pub(crate) fn set_view(&self, view: Arc<View>) {
        self.0.links.set_limit(CircuitLimit::of(view.params()));
        self.0.background_rate.follow(&view);
        self.guards().update(view.clone());
        self.0.bootstrap.reach(bootstrap::ENOUGH_DIRECTORY);
        self.0.has_warned.store(false, Relaxed);
        self.0.directory.replace(view);
    }

    pub(crate) fn guards(&self) -> &Guards {
        self.0.paths.guards()
    }

    pub(crate) fn bootstrap(&self) -> &Bootstrap {
        &self.0.bootstrap
    }
}
