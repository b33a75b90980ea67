//! The rows of the control port's options.

use crate::table::types::*;

table! {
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
}
