//! The rows of the options for guards, and for the bridges that take their place.

use crate::table::types::*;

table! {
    /// Those that take one value.
    struct BridgeOptions for Daemon {
        /// See [the guide to bridges](../guide/bridges.md).
        "Bridges and guards" {
            /// Connects only to the `Bridge` lines, of which there must be one. When this or those
            /// lines change, the circuits through first hops that are no longer allowed end at once.
            UseBridges: Flag = "0" => use_bridges;
            /// A bridge, of at most 256. The port is 443 unless it is given. Without a fingerprint,
            /// whoever first answers at the address is taken to be the bridge.
            Bridge: Lines, syntax("[TRANSPORT] IP[:PORT] [FINGERPRINT] [KEY=VALUE...]");
            /// Descriptors are fetched only from the bridges themselves, so 1 is refused while
            /// bridges are in use.
            UpdateBridgesFromAuthority: Flag = "0" => update_from_authority;
            /// How many guards or bridges carry circuits at once. It cannot be more than the
            /// primary guards.
            NumEntryGuards: ZeroIsNone<Number<u32, 0, INT_MAX>> = "0" => guards_in_use,
                default_meaning("as the consensus says");
            /// How many guards are preferred to all others.
            NumPrimaryGuards: ZeroIsNone<Number<u32, 0, INT_MAX>> = "0" => primary_guards,
                default_meaning("as the consensus says");
            /// How many primary guards or bridges are asked for the directory.
            NumDirectoryGuards: ZeroIsNone<Number<u32, 0, INT_MAX>> = "0" => directory_guards,
                default_meaning("as the consensus says");
            /// How long a guard is kept, in whole days from 1 to 3650. Less than a day counts as 0.
            GuardLifetime: ZeroIsNone<Interval> = "0" => guard_lifetime,
                default_meaning("as the consensus says");
        }
    }
}
