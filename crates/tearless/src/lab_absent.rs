//! What stands in for `tearless lab` and `tearless demo` in a build without the `lab` feature.
//! Were the names unknown, the daemon would take them for torrc options.

use std::ffi::OsString;

use anyhow::{Result, bail};

/// Not in this build, which lacks the cargo feature `lab`
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _ignored: Vec<OsString>,
}

/// Says how to get the lab, whatever the arguments are.
pub fn run(_: Args) -> Result<()> {
    bail!(
        "this build has no lab, which the commands `lab` and `demo` need. To get them, build or \
         install Tearless again with `--features lab`"
    )
}
