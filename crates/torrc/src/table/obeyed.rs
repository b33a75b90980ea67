//! The rows of the options that Tearless obeys. Names and meanings are those of tor's manual page.
//!
//! A row reads `Name: Type = "default" => field, property(), ...;` under its description. The
//! types are in [`super::types`], and the properties are the methods of [`Row`]. From the rows come
//! the structs with those fields, the code that fills them, and `docs/reference/options.md`.
//!
//! A row has no field if its lines have a syntax of their own, or must be readable without judging
//! any other option. A module under `config` then reads it.

use tearless_onion::service::{MAX_EFFORT, Policy};
use tearless_onion::wallet::MAX_BATCH;

use super::types::*;
use crate::report::Report;
use crate::row::{Row, Scope};
use crate::setting::Setting;

/// Rows under one heading of the reference page.
#[cfg_attr(not(test), expect(dead_code, reason = "a test writes the page"))]
pub(super) struct Section {
    pub title: &'static str,
    /// Markdown that comes before the rows.
    pub introduction: &'static str,
    pub rows: &'static [Row],
}

/// The value that the last of `lines` gives to the option `name`, or else its default. The default
/// also stands in for a malformed value, so that reading goes on to find every mistake.
pub(crate) fn read<T: ValueType>(name: &str, lines: &[Setting], report: &mut Report) -> T::Value {
    let mut given = None;
    for line in lines.iter().filter(|line| line.name() == name) {
        given = T::read(line, report);
    }
    given.unwrap_or_else(|| {
        let mut rows = SECTIONS.iter().flat_map(|section| section.rows);
        let row = rows.find(|row| row.name == name).expect("the option has a row");
        let default = row.default_on(is_testing_network(lines)).unwrap_or_default();
        T::parse(default).expect("an option has a valid default, or is optional")
    })
}

fn is_testing_network(lines: &[Setting]) -> bool {
    lines.iter().any(|line| line.name() == "TestingTorNetwork" && line.value == b"1")
}

macro_rules! table {
    ($(
        $(#[doc = $about:literal])+
        struct $group:ident for $scope:ident {$(
            $(#[doc = $introduction:literal])*
            $title:literal {$(
                $(#[doc = $description:literal])+
                $name:ident: $type:ty $(= $default:literal)? $(=> $field:ident)?
                    $(, $property:ident($($argument:literal)?))*;
            )+}
        )+}
    )+) => {
        pub(super) static SECTIONS: &[Section] = &[$($(Section {
            title: $title,
            introduction: concat!($($introduction, "\n"),*),
            rows: &[$(
                Row::new(
                    stringify!($name),
                    <$type as ValueType>::KIND,
                    Scope::$scope,
                    concat!($($description),+),
                )
                $(.with_default($default))?
                $(.$property($($argument)?))*
            ),+],
        },)+)+];

        $(
            $(#[doc = $about])+
            #[derive(Clone, Debug, PartialEq)]
            pub struct $group {$($($(
                #[doc = concat!("The value of `", stringify!($name), "`.")]
                pub $field: <$type as ValueType>::Value,
            )?)+)+}

            impl $group {
                pub(crate) fn read(lines: &[Setting], report: &mut Report) -> Self {
                    Self {$($($($field: read::<$type>(stringify!($name), lines, report),)?)+)+}
                }
            }
        )+
    };
}

table! {
    /// The daemon's options that take one value.
    struct Options for Daemon {
        "General" {
            /// Holds the daemon's state. You must own it, and its parent must exist. It is created
            /// with mode 0700, or reset to that, and is locked against other daemons, tor included.
            DataDirectory: Optional<Path>, default_meaning("`~/.tor`"), needs_restart();
            /// Holds the downloaded directory documents. It gets the same owner and mode.
            CacheDirectory: Optional<Path> => separate_cache_directory,
                default_meaning("the data directory"), needs_restart();
            /// Gets the process id, and is removed at exit.
            PidFile: Optional<Path> => pid_file, needs_restart();
            /// Root becomes this user, with its groups, before any file is written. The default data
            /// directory is then in that user's home.
            User: Optional<Account> => user, needs_restart();
            /// Lets `User` listen on ports below 1024. `auto` does so if such a port is configured at
            /// the start.
            KeepBindCapabilities: AutoFlag = "auto" => keep_bind_capabilities, needs_restart();
            /// Runs in the background. The command returns once the listeners are open, or fails with
            /// the reason. The working directory does not change.
            RunAsDaemon: Flag = "0" => run_as_daemon, needs_restart();
            /// The daemon exits when this process does.
            __OwningControllerProcess: Optional<ProcessId> => owning_process, syntax("PID");
            /// With 0, SIGHUP reads only the key files again.
            __ReloadTorrcOnSIGHUP: Flag = "1" => reload_torrc_on_sighup;
            /// Guards are saved at most every ten minutes and at exit, and services keep no
            /// [introduction points](files.md) across a restart.
            AvoidDiskWrites: Flag = "0" => avoid_disk_writes;
            /// Keeps debuggers out, and stops core dumps. It works on Linux only.
            DisableDebuggerAttachment: Flag = "1" => disable_debugger_attachment, needs_restart();
            /// Makes no connection, and closes the SOCKS and metrics ports. In a relay, changing it
            /// needs a restart.
            DisableNetwork: Flag = "0" => disable_network;
            /// The number of worker threads, which do all forwarding, and the most threads that check
            /// a service's requests or solve puzzles. It is at most 1024. With 0 and no `ORPort`,
            /// there is a worker for every two cores.
            NumCPUs: ZeroIsNone<Number<usize, 0, 1024>> = "0" => worker_threads,
                default_meaning("one for each core"), needs_restart();
        }

        /// At `notice` and above, a client logs nothing about its visits: not even that one failed, or
        /// had a puzzle to solve. A site could otherwise leave a marker in the log.
        "Logging" {
            /// The severities are `debug`, `info`, `notice`, `warn` and `err`. A range for a
            /// `[domain]` is skipped.
            Log: Lines, syntax("MIN[-MAX] stdout|stderr|syslog|file PATH"),
                default_meaning("`notice stdout`");
            /// Times in the log are rounded down to a multiple of this. Syslog adds times of its own.
            LogTimeGranularity: TimeGranularity = "1 second" => log_time_granularity;
            /// Empties the log files at each start and reload.
            TruncateLogFile: Flag = "0" => truncate_log_file;
            /// The syslog tag is `Tor`, or `Tor-` followed by this.
            SyslogIdentityTag: Optional<SyslogTag> => syslog_identity_tag;
            /// Scrubs addresses from the log. `relay` acts as 1 with an `ORPort`, and otherwise as 0.
            SafeLogging: ScrubbingMode = "1" => scrubbing, syntax("0|1|relay");
        }

        "Network and circuits" {
            /// An authority of a private network. `mldsa=` pins its
            /// [post-quantum key](../spec/post-quantum-keys.md).
            DirAuthority: Lines,
                syntax("[NAME] orport=PORT v3ident=HEX [ipv6=[ADDR]:PORT] [mldsa=HEX] ADDR:DIRPORT FINGERPRINT"),
                default_meaning("the public network's"), needs_restart();
            /// A relay to bootstrap from. `weight=` has no effect.
            FallbackDir: Lines, syntax("ADDR[:DIRPORT] orport=PORT id=HEX [ipv6=[ADDR]:PORT]"),
                default_meaning("built in"), needs_restart();
            /// Uses the built-in fallbacks, unless either of the two options above is given.
            UseDefaultFallbackDirs: Flag = "1" => use_default_fallbacks, needs_restart();
            /// Relaxes safety checks for a test network. It needs `DirAuthority`.
            TestingTorNetwork: Flag = "0" => testing_network, needs_restart();
            /// Allows links to relays over IPv4.
            ClientUseIPv4: Flag = "1" => client_use_ipv4, needs_restart();
            /// Allows links to relays over IPv6.
            ClientUseIPv6: Flag = "1" => client_use_ipv6, needs_restart();
            /// The address that links to relays come from, once for IPv4 and once for IPv6. If it
            /// cannot be bound, no link is made. With only an IPv4 address, relays are not dialled
            /// over IPv6 unless `ClientUseIPv4` is 0. It never applies to backends. Unlike tor's, it
            /// applies to relays on loopback.
            OutboundBindAddress: Lines, syntax("IP"), default_meaning("chosen by the system"),
                needs_restart();
            /// Overrides `OutboundBindAddress` in its address family.
            OutboundBindAddressOR: Lines, syntax("IP"), needs_restart();
            /// Keeps two relays of one IPv4 /16 or IPv6 /32 out of an exit circuit.
            EnforceDistinctSubnets: Flag = "1" => enforce_distinct_subnets, testing_default("0"),
                needs_restart();
            /// How long after its first use a circuit takes new streams. It is held between 10
            /// seconds and 30 days.
            MaxCircuitDirtiness: Dirtiness = "10 minutes" => max_circuit_dirtiness;
            /// The longest that a circuit, or one exchange over it, may take.
            CircuitBuildTimeout: ZeroIsNone<Interval> = "0" => circuit_build_timeout,
                default_meaning("60 seconds"), needs_restart();
            /// Starts another attempt when a step is slower than those seen since the start. Nothing
            /// is stored. With 0, every step gets the whole `CircuitBuildTimeout`.
            LearnCircuitBuildTimeout: Flag = "1" => learn_circuit_build_timeout, needs_restart();
            /// Onion circuits get [a second layer of vanguards](../security.md#guards-and-vanguards),
            /// and both layers are kept on disk.
            FullVanguards: Flag = "0" => full_vanguards, needs_restart();
            /// Builds no spare circuits.
            __DisablePredictedCircuits: Flag = "0" => disable_predicted_circuits, needs_restart();
            /// Keeps [conflux legs](../spec/tor-protocol.md#paths) among the spare exit circuits.
            /// `auto` follows the consensus. A guard can see any other choice.
            ConfluxEnabled: AutoFlag = "auto" => conflux, needs_restart();
            /// A client tries two introduction points at once, so two relays see each visit.
            ParallelIntroductions: Flag = "0" => parallel_introductions, needs_restart();
            /// The memory for stream data and a relay's cells. It also bounds the number of visitors'
            /// circuits and streams; see the [limits](limits.md#circuits-and-streams).
            MaxMemInQueues: ZeroIsNone<Size> = "0" => max_mem_in_queues, default_meaning("512 MB"),
                needs_restart();
            /// Bytes a second in each direction, over all links of the daemon. A relay needs at
            /// least 75 KB.
            BandwidthRate: Rate = "1 GB" => bandwidth_rate,
                default_meaning("no limit unless this or the burst is set"), needs_restart();
            /// What may pass at once after a pause. It is at least the rate. Set it too if the rate
            /// must hold over short times.
            BandwidthBurst: Rate = "1 GB" => bandwidth_burst, needs_restart();
            /// Streams to these ports use only relays with the Stable flag.
            LongLivedPorts: Ports = "21,22,706,1863,5050,5190,5222,5223,6523,6667,6697,8300"
                => long_lived_ports, needs_restart();
            /// Pads idle links to relays.
            ConnectionPadding: AutoFlag = "auto" => connection_padding, needs_restart();
            /// Pads idle links less often.
            ReducedConnectionPadding: Flag = "0" => reduced_connection_padding, needs_restart();
            /// [Pads](../spec/tor-protocol.md#circuit-padding) a client's introduction and rendezvous
            /// circuits. Without it, a guard can tell that you are not running tor's defaults.
            CircuitPadding: Flag = "1" => circuit_padding, needs_restart();
            /// As in tor, 1 has the effect of `CircuitPadding 0`.
            ReducedCircuitPadding: Flag = "0" => reduced_circuit_padding, needs_restart();
            /// Sets [post-quantum encryption](../guide/post-quantum.md) for the client, every service
            /// and the relay.
            PostQuantum: PostQuantumLevel = "auto" => post_quantum,
                syntax("auto|0|required|strict"), needs_restart();
            /// Upgrades hops to relays too. `auto` does so only if a `DirAuthority` line has
            /// `mldsa=`. With 1, any relay that offers the upgrade learns that you run Tearless, your
            /// guard included.
            PostQuantumRelays: AutoFlag = "auto" => post_quantum_relays, needs_restart();
        }

        /// A `SocksPort` takes these flags. An unknown one is refused, where tor only warns.
        ///
        /// | Default | Flags |
        /// |---|---|
        /// | On; `No` in front turns one off | `IsolateClientAddr`, `IsolateSOCKSAuth`, `OnionTraffic`, `DNSRequest`, `IPv4Traffic`, `IPv6Traffic` |
        /// | Off | `IsolateClientProtocol`, `IsolateDestPort`, `IsolateDestAddr`, `KeepAliveIsolateSOCKSAuth`, `SessionGroup=N`, `ExtendedErrors`, `OnionTrafficOnly`, `PreferIPv6` |
        /// | Off; for Unix sockets only | `GroupWritable`, `WorldWritable`, `RelaxDirModeCheck` |
        /// | No effect | The DNS cache flags, `PreferIPv6Automap`, `PreferSOCKSNoAuth` |
        "SOCKS" {
            /// `ADDR` is an IP address or `localhost`. One beyond loopback gets a warning.
            SocksPort: Lines = "127.0.0.1:9050", syntax("[ADDR:]PORT|auto|unix:PATH|0 [FLAG]...");
            /// Says who may connect. The first rule that matches decides, and no match accepts.
            SocksPolicy: Lines, syntax("accept|reject[6] ADDR[/MASK]|*|*4|*6|private, ..."),
                default_meaning("accept all");
            /// How long a request may wait for its connection.
            SocksTimeout: Timeout = "2 minutes" => socks_timeout;
            /// Refuses requests that name an IP address, which the application may have looked up
            /// outside Tor.
            SafeSocks: Flag = "0" => safe_socks;
            /// Logs of each request whether it names an IP address. With 0, only an application's
            /// first such request gets a warning, since a page can cause the later ones.
            TestSocks: Flag = "0" => test_socks;
            /// Holds your keys to [private services](../guide/private-services.md#visit-a-private-service).
            ClientOnionAuthDir: Optional<Path> => client_onion_auth_directory;
            /// Refuses requests for addresses of a local network.
            ClientRejectInternalAddresses: Flag = "1" => client_reject_internal_addresses,
                testing_default("0");
            /// Refuses an exit's answer that resolves a name to such an address.
            ClientDNSRejectInternalAddresses: Flag = "1" => client_dns_reject_internal_addresses,
                testing_default("0");
            /// Sets `GroupWritable` on every Unix `SocksPort`.
            UnixSocksGroupWritable: Flag = "0" => unix_socks_group_writable;
        }

        /// See [Onion Pass](../guide/passes.md#use-passes-as-a-visitor).
        "A client's passes" {
            /// Says when a pass is spent. `auto` spends one under load, or after an unanswered
            /// attempt. With `0`, none is earned either.
            OnionPass: SpendingMode = "auto" => pass_spending, syntax("auto|always|0");
            /// Says which sites are [kept](../guide/passes.md#keep-a-sites-passes): those that you
            /// name, all, or none. `memory` neither reads nor erases a wallet that is already on disk.
            OnionPassWallet: WalletMode = "auto", syntax("auto|disk|memory");
            /// Keeps this site's passes on disk, for all isolations. It may be given up to 256 times.
            OnionPassKeep: Lines, syntax("ADDRESS");
            /// How many passes to work for at once, from 1 to 100.
            OnionPassBatch: Number<usize, 1, { MAX_BATCH as u64 }> = "30" => pass_batch;
        }

        "Metrics" {
            /// Serves `/metrics`, which names every service. An address beyond loopback gets a
            /// warning.
            MetricsPort: Lines, syntax("[ADDR:]PORT|auto|unix:PATH|0 [prometheus]");
            /// Has the syntax of `SocksPolicy`, but no match rejects.
            MetricsPortPolicy: Lines, default_meaning("loopback only");
        }

        /// Together, these make every service a
        /// [single onion service](../guide/private-services.md#single-onion-services), which is not
        /// anonymous. They need `SocksPort 0`.
        "Single onion services" {
            /// Builds one-hop circuits to introduction and rendezvous points.
            HiddenServiceSingleHopMode: Flag = "0" => single_hop_mode, needs_restart();
            /// Confirms that the services may give up their anonymity.
            HiddenServiceNonAnonymousMode: Flag = "0" => non_anonymous_mode, needs_restart();
        }
    }

    /// The control port's options that take one value.
    struct ControlOptions for Daemon {
        /// The [control port](control.md) is open with `DisableNetwork 1` too. With neither a cookie
        /// nor a password, a port beyond loopback is refused, and a loopback port or a `WorldWritable`
        /// socket gets a warning. A port beyond loopback always gets one, as nothing is encrypted.
        "Control port" {
            /// A Unix socket takes the flags `GroupWritable`, `WorldWritable` and `RelaxDirModeCheck`.
            ControlPort: Lines, syntax("[ADDR:]PORT|auto|unix:PATH|0 [FLAG]...");
            /// Means the same as `ControlPort unix:PATH`.
            ControlSocket: Lines, syntax("PATH|0 [FLAG]...");
            /// Sets `GroupWritable` on every Unix control socket.
            ControlSocketsGroupWritable: Flag = "0" => sockets_group_writable;
            /// Gets a `PORT=ADDR:PORT` or `UNIX_PORT=PATH` line for each listener, and is removed at
            /// exit.
            ControlPortWriteToFile: Optional<Path> => port_file;
            /// Gives that file mode 0640 in place of 0600.
            ControlPortFileGroupReadable: Flag = "0" => port_file_group_readable;
            /// Lets in whoever can read the cookie file.
            CookieAuthentication: Flag = "0" => cookie_authentication;
            /// Gets 32 random bytes at each start, and is removed at exit.
            CookieAuthFile: Optional<Path> => cookie_file,
                default_meaning("`control_auth_cookie` in the data directory");
            /// Gives that file mode 0640 in place of 0600.
            CookieAuthFileGroupReadable: Flag = "0" => cookie_file_group_readable;
            /// The hash of a password, from our `--hash-password` or tor's. One on the command line
            /// adds to those of the torrc.
            HashedControlPassword: Lines, syntax("16:HEX");
            /// A further password, which SAVECONF does not save.
            __HashedControlSessionPassword: Lines, syntax("16:HEX");
        }
    }

    /// One service's options that take one value.
    struct ServiceOptions for Service {
        /// Each of these belongs to the `HiddenServiceDir` above it.
        "Onion services" {
            /// Starts a service, and holds [its key files](files.md). It needs at least one port.
            HiddenServiceDir: Optional<Path>;
            /// Forwards a port to a backend, by default the same port on 127.0.0.1. Repeat a
            /// `VIRTPORT` for several backends. A name need not resolve at the start, and is looked up
            /// again every five minutes. Write `unix:"PATH"` for a path with spaces.
            HiddenServicePort: Lines, syntax("VIRTPORT [PORT|HOST[:PORT]|[IPV6][:PORT]|unix:PATH]");
            /// There is no other version.
            HiddenServiceVersion: ServiceVersion = "3" => version;
            /// The number of introduction points, from 3 to 20.
            HiddenServiceNumIntroductionPoints: Number<usize, 3, 20> = "3" => introduction_points;
            /// The most streams that one circuit may have open, up to 65535.
            HiddenServiceMaxStreams: ZeroIsNone<Number<usize, 0, 65535>> = "0" => max_streams,
                default_meaning("no limit");
            /// Closes a circuit that asks for more streams than that.
            HiddenServiceMaxStreamsCloseCircuit: Flag = "0" => max_streams_close_circuit;
            /// Lets the directory's group read the `hostname` file.
            HiddenServiceDirGroupReadable: Flag = "0" => directory_group_readable;
            /// With 0, a visitor who asks for an unlisted port loses its circuit, which slows port
            /// scans. With 1, only that stream is refused.
            HiddenServiceAllowUnknownPorts: Flag = "0" => allow_unknown_ports;
            /// Starts each backend connection with a HAProxy line that names its circuit.
            HiddenServiceExportCircuitID: CircuitIdProtocol = "none" => export_circuit_id,
                syntax("haproxy|none");
            /// Serves the frontends that [`ob_config`](../guide/private-services.md#onionbalance) names.
            HiddenServiceOnionBalanceInstance: Flag = "0" => is_onionbalance_instance;
        }

        /// These too belong to the `HiddenServiceDir` above them. The [guide to floods](../guide/floods.md)
        /// explains how to choose. A burst must be at least its rate.
        "A service's defences" {
            /// Asks visitors for a [proof of work](admission.md) under load. In tor the default is 0.
            HiddenServicePoWDefensesEnabled: Optional<Flag> => wants_proof_of_work,
                default_meaning("1, but 0 for an Onionbalance instance without passes");
            /// The most rendezvous circuits a second, for proofs and passes together, while that
            /// defence is on. 0 is no limit.
            HiddenServicePoWQueueRate: Number<u32, 0, INT_MAX> = "250" => launch_rate;
            /// How many of those may start at once. A burst below the rate is refused if the torrc
            /// turns a defence on, and is otherwise raised to the rate.
            HiddenServicePoWQueueBurst: Number<u32, 0, INT_MAX> = "2500" => launch_burst;
            /// Asks each introduction point to keep to the next two options.
            HiddenServiceEnableIntroDoSDefense: Flag = "0" => limits_introductions;
            /// The requests a second that an introduction point passes on.
            HiddenServiceEnableIntroDoSRatePerSec: Number<u64, 0, INT_MAX> = "25"
                => introduction_rate;
            /// How many of those may pass at once.
            HiddenServiceEnableIntroDoSBurstPerSec: Number<u64, 0, INT_MAX> = "200"
                => introduction_burst;
            /// Says what earns passes. `application` needs `HiddenServiceExportCircuitID haproxy`, and
            /// a granting socket or a control port.
            HiddenServiceOnionPass: EarningMode = "0" => earning, syntax("0|pow|application");
            /// A Unix socket through which the site can
            /// [grant passes](../guide/passes.md#grant-passes-from-your-site), and do nothing else.
            /// The flags are `GroupWritable`, `WorldWritable` and `RelaxDirModeCheck`.
            HiddenServiceOnionPassSocket: Optional<SocketPath> => granting_socket,
                syntax("PATH [FLAG]...");
            /// The least effort for one pass, up to 10,000.
            HiddenServiceOnionPassPrice: Number<u32, 0, { MAX_EFFORT as u64 }> = "30" => pass_price;
            /// The most passes that are issued on one circuit.
            HiddenServiceOnionPassPerCircuit: Number<u32, 1, INT_MAX> = "100" => passes_per_circuit;
            /// The most that are issued in an hour, at least 100. The count starts afresh at a restart.
            HiddenServiceOnionPassPerHour: Number<u32, { MAX_BATCH as u64 }, INT_MAX> = "6000"
                => passes_per_hour;
            /// A new key takes over after this time, from 1 to 30 days. A key is valid for twice as
            /// long.
            HiddenServiceOnionPassKeyPeriod: KeyPeriod = "7 days" => pass_key_period;
            /// A new key also takes over after this many passes, from 100 to 10,000,000.
            HiddenServiceOnionPassPerKey: Number<u64, 100, { Policy::MAX_ISSUED }> = "1000000"
                => passes_per_key;
        }
    }

    /// The relay's options that take one value.
    struct RelayOptions for Relay {
        /// An `ORPort` makes the daemon a relay as well: guard, middle, introduction and rendezvous
        /// point, and directory. It is never an exit or a bridge. **It is meant for private networks**,
        /// and warns at the start if there is no `DirAuthority` line. Without a relay, the other
        /// options here have no effect.
        ///
        /// ```
        /// %include net/network.torrc
        /// DataDirectory /var/lib/tearless-relay
        /// SocksPort 0
        /// ORPort 127.0.0.1:9001
        /// Nickname fern
        /// ```
        ///
        /// | `ORPort` flags | Meaning |
        /// |---|---|
        /// | `NoListen`, `NoAdvertise` | Only advertise, or only listen. Behind a port forward, write `ORPort 443 NoListen` and `ORPort 127.0.0.1:9090 NoAdvertise`. |
        /// | `IPv4Only`, `IPv6Only` | The family of a line with no address. Without either it is IPv4, and IPv6 too if there is an IPv6 `Address`. |
        "Relay" {
            /// The first advertised line of each address family goes in the descriptor, and one must
            /// be IPv4. `auto` takes a new free port at each start.
            ORPort: Lines, syntax("[ADDR:]PORT|[ADDR:]auto|0 [FLAG]..."), needs_restart();
            /// With 1, no relay runs even if there is an `ORPort`.
            ClientOnly: Flag = "0", needs_restart();
            /// The address to advertise, on one line for each family. Tearless does not discover its
            /// address and looks up no name, so an `ORPort` without an address needs this. A private
            /// address needs `DirAuthority`.
            Address: Lines, syntax("IP"), default_meaning("that of the `ORPort`"), needs_restart();
            /// It has 1 to 19 ASCII letters and digits.
            Nickname: Optional<Nickname> => nickname, default_meaning("Unnamed"), needs_restart();
            /// One line of UTF-8 for the descriptor, up to 8192 bytes.
            ContactInfo: Optional<Contact> => contact, needs_restart();
            /// Lowers `BandwidthRate`, so unlike tor's it also limits the daemon's own client and
            /// services.
            RelayBandwidthRate: ZeroIsNone<Size> = "0" => bandwidth_rate,
                default_meaning("the burst, or else no limit"), needs_restart();
            /// Lowers `BandwidthBurst` in the same way.
            RelayBandwidthBurst: ZeroIsNone<Size> = "0" => bandwidth_burst,
                default_meaning("the rate, or else no limit"), needs_restart();
            /// Lets clients extend circuits to addresses of a local network.
            ExtendAllowPrivateAddresses: Flag = "0" => extend_to_private_addresses,
                testing_default("1"), needs_restart();
            /// The most links from one address. By default, a lower limit in the consensus applies.
            DoSConnectionMaxConcurrentCount: ZeroIsNone<Number<usize, 0, INT_MAX>> = "0"
                => max_links_per_address, default_meaning("256"), needs_restart();
            /// [Bans](relay.md#what-it-punishes) an address for too many links. `auto` follows the
            /// consensus. 0 also lifts the [fixed limit](limits.md#relay) on links.
            DoSConnectionEnabled: AutoFlag = "auto" => limits_links, needs_restart();
            /// Does the same for circuits.
            DoSCircuitCreationEnabled: AutoFlag = "auto" => limits_circuits, needs_restart();
            /// The memory for stored onion service descriptors.
            MaxHSDirCacheBytes: ZeroIsNone<Size> = "0" => descriptor_cache_bytes,
                default_meaning("64 MB"), needs_restart();
            /// An `accept` before `reject *:*` is refused. Without `ExitRelay 0`, so is a policy that
            /// lacks `reject *:*`, since tor would add its default rules.
            ExitPolicy: Lines, default_meaning("`reject *:*`");
            /// Any value but 1 or `v3` is refused.
            PublishServerDescriptor: Publication = "1" => publication;
        }
    }
}
