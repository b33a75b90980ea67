//! The rows of an onion service's options.

use tearless_onion::service::{MAX_EFFORT, Policy};
use tearless_onion::wallet::MAX_BATCH;

use crate::table::types::*;

table! {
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
            /// Serves the address together with every machine that has its keys and names the same
            /// Valkey or Redis server: `redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE]` on the private
            /// network or at an onion address, `rediss://...[?ca=FILE][&cert=FILE&key=FILE]`, or
            /// `unix://[USER:PASSWORD@]/PATH[?db=DATABASE]`. The password is shown as `***`.
            HiddenServiceCluster: Optional<Store> => cluster, syntax("URL");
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
}
