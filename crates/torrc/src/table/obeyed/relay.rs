//! The rows of the relay's options.

use crate::table::types::*;

table! {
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
