//! The rows of the options that choose relays.

use crate::table::types::*;

table! {
    /// Those that take one value.
    struct NodeOptions for Daemon {
        /// `RELAYS` are fingerprints, nicknames, addresses and countries, with commas between them.
        /// Several lines add up. [The guide](../guide/choose-relays.md) says what such choices cost.
        "Choosing relays" {
            /// The only relays that may be guards.
            EntryNodes: Relays, syntax("RELAYS");
            /// The only relays that may be middle hops, other than vanguards.
            MiddleNodes: Relays, syntax("RELAYS");
            /// The only relays that may be exits.
            ExitNodes: Relays, syntax("RELAYS");
            /// Relays that are never chosen, whichever other option names them.
            ExcludeNodes: Relays, syntax("RELAYS");
            /// Relays that are never exits.
            ExcludeExitNodes: Relays, syntax("RELAYS");
            /// `ExcludeNodes` also holds for directories and other services' introduction points,
            /// even if nothing else is left.
            StrictNodes: Flag = "0" => strict;
            /// No exit circuit has two of these relays. Each line is one family.
            NodeFamily: Lines, syntax("RELAYS");
            /// The second hops of onion circuits, in place of the daemon's own vanguards.
            HSLayer2Nodes: Relays, syntax("RELAYS");
            /// The third hops of onion circuits, which makes most of them one hop longer.
            HSLayer3Nodes: Relays, syntax("RELAYS");
            /// With 0 the daemon draws no lite vanguards, so a peer who runs a relay can find the
            /// guard. `auto` is 1.
            VanguardsLiteEnabled: AutoFlag = "auto" => vanguards_lite;
            /// The countries of IPv4 addresses. It is read only when a country is needed.
            GeoIPFile: Path = "/usr/share/tor/geoip" => geoip_file;
            /// The same for IPv6.
            GeoIPv6File: Path = "/usr/share/tor/geoip6" => geoip6_file;
            /// Excludes relays whose country is unknown. With `auto`, each of the two exclusions does
            /// so if it names a country.
            GeoIPExcludeUnknown: AutoFlag = "auto" => exclude_unknown;
            /// Spare circuits are kept up for one to two times this long after the last request.
            CircuitsAvailableTimeout: ZeroIsNone<Interval> = "0" => spare_timeout,
                default_meaning("30 minutes");
        }
    }
}
