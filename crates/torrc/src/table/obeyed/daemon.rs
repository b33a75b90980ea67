//! The rows of the options for the process, its circuits and its client.

use tearless_onion::wallet::MAX_BATCH;

use crate::table::types::*;

table! {
    /// The daemon's options that take one value.
    struct Options for Daemon {
        "General" {
            /// Holds the daemon's state. You must own it, and its parent must exist. It is created
            /// with mode 0700, or reset to that, and is locked against other daemons, tor included.
            DataDirectory: Optional<Path>, default_meaning("`~/.tor`"), needs_restart();
            /// Gives that directory mode 0750, so that its group can reach a cookie in it. Every other
            /// file stays private.
            DataDirectoryGroupReadable: Flag = "0" => data_directory_group_readable;
            /// Holds the downloaded directory documents. It is checked and created in the same way.
            CacheDirectory: Optional<Path> => separate_cache_directory,
                default_meaning("the data directory"), needs_restart();
            /// Gives that directory mode 0750. `auto` does so only if it is a data directory with that
            /// mode.
            CacheDirectoryGroupReadable: AutoFlag = "auto" => cache_directory_group_readable;
            /// Gives `keys` in the data directory mode 0750. Only a relay keeps keys there.
            KeyDirectoryGroupReadable: AutoFlag = "auto" => key_directory_group_readable;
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
            /// On SIGTERM, SIGINT or `SIGNAL SHUTDOWN`, services take no new visitors, and open streams
            /// get this long to [finish](../guide/restart.md). `auto` is 30 seconds with a
            /// `HiddenServiceCluster`, and otherwise 0. tor applies it only to relays.
            ShutdownWaitLength: AutoInterval = "auto" => shutdown_wait, syntax("TIME|auto");
            /// The daemon exits when this process does.
            __OwningControllerProcess: Optional<ProcessId> => owning_process, syntax("PID");
            /// An inherited socket to a controller, which need not authenticate. The daemon exits when
            /// it closes.
            __OwningControllerFD: Descriptor = "18446744073709551615" => owning_descriptor,
                syntax("FD"), default_meaning("none"), needs_restart();
            /// With 0, SIGHUP reads only the key files again.
            __ReloadTorrcOnSIGHUP: Flag = "1" => reload_torrc_on_sighup;
            /// Guards are saved at most every ten minutes and at exit, and services keep no
            /// [introduction points](files.md) across a restart.
            AvoidDiskWrites: Flag = "0" => avoid_disk_writes;
            /// Keeps debuggers out, and stops core dumps. It works on Linux only.
            DisableDebuggerAttachment: Flag = "1" => disable_debugger_attachment, needs_restart();
            /// Keeps the daemon's memory out of swap. It works on Linux only, and needs root or no
            /// limit on locked memory.
            DisableAllSwap: Flag = "0" => disable_all_swap, needs_restart();
            /// [Confines](../guide/sandbox.md) the daemon to its own files, and lets it start no
            /// program.
            Sandbox: Flag = "0" => sandbox, needs_restart();
            /// Makes no connection, and closes the SOCKS and metrics ports. In a relay, changing it
            /// needs a restart.
            DisableNetwork: Flag = "0" => disable_network;
            /// The number of worker threads, which do all forwarding, and the most threads that check
            /// a service's requests or solve puzzles. It is at most 1024. With 0 and no `ORPort`,
            /// there is a worker for every two cores. As in tor, the workers stay as they are until
            /// a restart.
            NumCPUs: ZeroIsNone<Number<usize, 0, 1024>> = "0" => worker_threads,
                default_meaning("one for each core");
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
                default_meaning("built in");
            /// Uses the built-in fallbacks, unless either of the two options above is given.
            UseDefaultFallbackDirs: Flag = "1" => use_default_fallbacks;
            /// Relaxes safety checks for a test network. It needs `DirAuthority`.
            TestingTorNetwork: Flag = "0" => testing_network, needs_restart();
            /// Allows links to relays over IPv4. With 0 they use IPv6. Neither this nor the next
            /// applies to the address of a bridge or a proxy.
            ClientUseIPv4: Flag = "1" => client_use_ipv4;
            /// Allows links to relays over IPv6.
            ClientUseIPv6: Flag = "1" => client_use_ipv6;
            /// The address that links to relays come from, once for IPv4 and once for IPv6. If it
            /// cannot be bound, no link is made. With only an IPv4 address, relays are not dialled
            /// over IPv6 unless `ClientUseIPv4` is 0. It never applies to backends. Unlike tor's, it
            /// applies to relays on loopback. A relay's open links to other relays outlast a change.
            OutboundBindAddress: Lines, syntax("IP"), default_meaning("chosen by the system");
            /// Overrides `OutboundBindAddress` in its address family.
            OutboundBindAddressOR: Lines, syntax("IP");
            /// Keeps two relays of one IPv4 /16 or IPv6 /32 out of an exit circuit.
            EnforceDistinctSubnets: Flag = "1" => enforce_distinct_subnets, testing_default("0");
            /// How long after its first use a circuit takes new streams. It is held between 10
            /// seconds and 30 days.
            MaxCircuitDirtiness: Dirtiness = "10 minutes" => max_circuit_dirtiness;
            /// The longest that a circuit, or one exchange over it, may take. While timeouts are
            /// learned, a shorter time than the default rises towards that on a slow network.
            CircuitBuildTimeout: ZeroIsNone<Interval> = "0" => circuit_build_timeout,
                default_meaning("60 seconds");
            /// Starts another attempt when a step is slower than those seen since the start. Nothing
            /// is stored. With 0, every step gets the whole `CircuitBuildTimeout`.
            LearnCircuitBuildTimeout: Flag = "1" => learn_circuit_build_timeout;
            /// Onion circuits get [a second layer of vanguards](../security.md#guards-and-vanguards),
            /// and both layers are kept on disk.
            FullVanguards: Flag = "0" => full_vanguards;
            /// Builds no spare circuits.
            __DisablePredictedCircuits: Flag = "0" => disable_predicted_circuits;
            /// Keeps [conflux legs](../spec/tor-protocol.md#paths) among the spare exit circuits.
            /// `auto` follows the consensus. A guard can see any other choice.
            ConfluxEnabled: AutoFlag = "auto" => conflux;
            /// A client tries two introduction points at once, so two relays see each visit.
            ParallelIntroductions: Flag = "0" => parallel_introductions;
            /// The memory for stream data and a relay's cells. It also bounds the number of visitors'
            /// circuits and streams; see the [limits](limits.md#circuits-and-streams).
            MaxMemInQueues: ZeroIsNone<Size> = "0" => max_mem_in_queues, default_meaning("512 MB");
            /// Bytes a second in each direction, over all links of the daemon. A relay needs at
            /// least 75 KB.
            BandwidthRate: Rate = "1 GB" => bandwidth_rate,
                default_meaning("no limit unless this or the burst is set");
            /// What may pass at once after a pause. It is at least the rate. Set it too if the rate
            /// must hold over short times.
            BandwidthBurst: Rate = "1 GB" => bandwidth_burst;
            /// Streams to these ports use only relays with the Stable flag.
            LongLivedPorts: Ports = "21,22,706,1863,5050,5190,5222,5223,6523,6667,6697,8300"
                => long_lived_ports;
            /// Pads idle links to relays. As in tor, a change to less padding applies only to new links.
            ConnectionPadding: AutoFlag = "auto" => connection_padding;
            /// Pads idle links less often.
            ReducedConnectionPadding: Flag = "0" => reduced_connection_padding;
            /// [Pads](../spec/tor-protocol.md#circuit-padding) a client's introduction and rendezvous
            /// circuits. Without it, a guard can tell that you are not running tor's defaults.
            CircuitPadding: Flag = "1" => circuit_padding;
            /// As in tor, 1 has the effect of `CircuitPadding 0`.
            ReducedCircuitPadding: Flag = "0" => reduced_circuit_padding;
            /// With 0, a client solves puzzles more slowly, but turns no stranger's puzzle
            /// into machine code. 1 compiles them where the system allows it, and so does `auto`
            /// without a [sandbox](../guide/sandbox.md).
            CompiledProofOfWorkHash: AutoFlag = "auto" => compiled_puzzles;
            /// With 0, services keep their introduction points but upload no descriptor.
            PublishHidServDescriptors: Flag = "1" => publish_descriptors;
            /// With 0, a client fetches no descriptor, so it reaches no service that is new to it.
            FetchHidServDescriptors: Flag = "1" => fetch_descriptors;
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
        /// | On; `No` in front turns one off | `IsolateClientAddr`, `IsolateSOCKSAuth`, `OnionTraffic`, `DNSRequest`, `IPv4Traffic`, `IPv6Traffic`, `PreferIPv6Automap` |
        /// | Off | `IsolateClientProtocol`, `IsolateDestPort`, `IsolateDestAddr`, `KeepAliveIsolateSOCKSAuth`, `SessionGroup=N`, `ExtendedErrors`, `OnionTrafficOnly`, `PreferIPv6` |
        /// | Off; for Unix sockets only | `GroupWritable`, `WorldWritable`, `RelaxDirModeCheck` |
        /// | No effect | The DNS cache flags, `PreferSOCKSNoAuth` |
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
}
