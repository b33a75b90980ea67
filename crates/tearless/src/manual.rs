//! What describes the command line: the daemon's flags, man pages and shell completions.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, Command, ValueHint};
use clap_complete::Shell;

const OPTIONS_HELP: &str = "\
Without a command, Tearless runs as a daemon, and takes any torrc option as tor does.

--OPTION VALUE sets one, +OPTION VALUE adds to its list, and /OPTION removes it.

SIGHUP applies a changed torrc and reopens the logs; SIGINT and SIGTERM stop the daemon.";

const MANUAL_ENDING: &str = "\
Options keep tor's names, meanings and defaults. One that is not implemented is refused if ignoring \
it could harm you, and otherwise logged. The exit code is 0, or 1 on any failure.

The Debian package's systemd unit reads /etc/tearless/torrc, and keeps its keys in /var/lib/tearless.

In /usr/share/doc/tearless, or docs/ in the source, guide/ explains each task, and \
reference/ every option and file.";

/// Write the man pages into a directory
#[derive(clap::Args)]
pub struct Pages {
    #[arg(value_hint = ValueHint::DirPath)]
    directory: PathBuf,
}

/// Print a script that completes these commands in a shell
#[derive(clap::Args)]
pub struct Completions {
    shell: Shell,
}

/// Only for showing. The daemon reads its flags itself, as their syntax is tor's.
pub fn with_daemon_flags(command: Command) -> Command {
    let flag = |name, help| Arg::new(name).long(name).help(help).action(ArgAction::SetTrue);
    let value = |name, value, help| flag(name, help).action(ArgAction::Set).value_name(value);
    let file = |name, help| value(name, "FILE", help).value_hint(ValueHint::FilePath);
    command.after_help(OPTIONS_HELP).args([
        file(
            "torrc-file",
            "Read this torrc; - is standard input [default: /etc/tor/torrc, ~/.torrc]",
        )
        .short('f'),
        file("defaults-torrc", "Read this file first [default: /etc/tor/torrc-defaults]"),
        flag("ignore-missing-torrc", "Carry on if the torrc does not exist"),
        flag("verify-config", "Check the configuration and exit"),
        value("dump-config", "short|full", "Print the options that are set, or all, and exit"),
        flag("list-torrc-options", "Print the name of every option and exit"),
        flag("list-deprecated-options", "Print the options that tor is about to drop and exit"),
        flag("list-modules", "Print which of tor's optional parts there are and exit"),
        value("hash-password", "PASSWORD", "Print a value for HashedControlPassword and exit"),
        flag("hush", "Show only warnings, unless a Log line says otherwise"),
        flag("quiet", "Show nothing, unless a Log line says otherwise"),
        flag("version", "Print the version"),
    ])
}

pub fn write_pages(Pages { directory }: Pages, command: Command) -> Result<()> {
    let command = command.after_long_help(format!("{OPTIONS_HELP}\n\n{MANUAL_ENDING}"));
    std::fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(command, &directory))
        .with_context(|| format!("cannot write in {directory:?}"))
}

pub fn print_completions(Completions { shell }: Completions, mut command: Command) -> Result<()> {
    // The generator panics if a write fails, as it does on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "tearless", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
