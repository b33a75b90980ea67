//! Reads tor's command line, on which any torrc option is a flag and dashes are optional.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use zeroize::Zeroizing;

use crate::listing::{Dump, Listing};
use crate::password::HashedPassword;
use crate::report::{Report, Severity, quote};
use crate::setting::{Entry, Origin};
use crate::sources::Sources;

const UNIMPLEMENTED_FLAGS: &str = "--list-fingerprint --keygen --keygen-family --key-expiration \
    --format --newpass --no-passphrase --passphrase-fd --library-versions";

/// What the program is to do.
#[derive(Debug)]
pub enum Action {
    /// Run the daemon.
    Run,
    /// Only check the configuration.
    VerifyConfig,
    /// Print the configuration.
    DumpConfig(Dump),
    /// Print this hash.
    HashPassword(HashedPassword),
    /// Print a list that no configuration changes.
    List(Listing),
}

/// What the arguments ask for.
#[derive(Debug)]
pub struct CommandLine {
    /// Where the configuration comes from.
    pub sources: Sources,
    /// What to do with it.
    pub action: Action,
    /// The lowest severity shown on the console. `None` is `--quiet`.
    pub console: Option<Severity>,
}

impl CommandLine {
    /// Reads `arguments`, which do not include the program's name.
    pub fn parse(arguments: impl IntoIterator<Item = OsString>, report: &mut Report) -> Self {
        let mut parsed = Self {
            sources: Sources::default(),
            action: Action::Run,
            console: Some(Severity::Notice),
        };
        let mut arguments = arguments.into_iter();
        while let Some(argument) = arguments.next() {
            if let Err(cause) = parsed.take(&argument.to_string_lossy(), &mut arguments, report) {
                report.error(&Origin::CommandLine, cause);
            }
        }
        parsed
    }

    fn take(
        &mut self,
        flag: &str,
        rest: &mut impl Iterator<Item = OsString>,
        report: &mut Report,
    ) -> Result<(), String> {
        let mut value = || {
            rest.next().ok_or_else(|| {
                let tors_words =
                    format!("Command-line option '{flag:.80}' with no value. Failing.");
                report.note(Severity::Warn, tors_words);
                format!("{} is neither a command nor followed by a value; see --help", quote(flag))
            })
        };
        match flag {
            "-f" | "--torrc-file" | "--defaults-torrc" => {
                let Sources { torrc, defaults, .. } = &mut self.sources;
                let file = if flag == "--defaults-torrc" { defaults } else { torrc };
                if file.replace(value()?.into()).is_some() {
                    return Err(format!("{flag} is given twice; join the files with %include"));
                }
            }
            "--ignore-missing-torrc" | "--allow-missing-torrc" => {
                self.sources.ignore_missing_torrc = true;
            }
            "--verify-config" => self.action = Action::VerifyConfig,
            "--dump-config" => {
                self.action = Action::DumpConfig(match rest.next().unwrap_or_default().to_str() {
                    Some("short" | "non-builtin") => Dump::Short,
                    Some("full") => Dump::Full,
                    _ => return Err(format!("put short or full after {flag}")),
                });
            }
            "--list-torrc-options" => self.action = Action::List(Listing::Options),
            "--list-deprecated-options" => self.action = Action::List(Listing::Deprecated),
            "--list-modules" => self.action = Action::List(Listing::Modules),
            "--hash-password" => {
                let password = Zeroizing::new(value()?.into_vec());
                self.action = Action::HashPassword(HashedPassword::new(&password));
                // The rest of a password must be neither dropped nor echoed as an unknown option.
                if rest.any(|next| next != "--quiet" && next != "--hush") {
                    rest.for_each(drop);
                    return Err(format!(
                        "{flag} comes last, with one password; put that in quotes"
                    ));
                }
            }
            "--quiet" => self.console = None,
            "--hush" => self.console = self.console.and(Some(Severity::Warn)),
            _ if UNIMPLEMENTED_FLAGS.split_whitespace().any(|known| known == flag) => {
                // What follows may be a password, which must not be echoed as an unknown option.
                rest.for_each(drop);
                return Err(format!("{flag} is not implemented; use tor for that"));
            }
            _ => {
                let key = flag.strip_prefix("--").or(flag.strip_prefix('-')).unwrap_or(flag);
                if let Some((name, _)) = key.split_once('=') {
                    return Err(format!("put a space after {} in place of the =", quote(name)));
                }
                if key.rfind('/').is_some_and(|position| position > 0) {
                    return Err(format!("{} is not an option; put -f before a torrc", quote(flag)));
                }
                let value = if key.starts_with('/') { Vec::new() } else { value()?.into_vec() };
                let entry = Entry { key: key.to_owned(), value, origin: Origin::CommandLine };
                self.sources.command_line.push(entry);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> (CommandLine, String) {
        let mut report = Report::default();
        let parsed = CommandLine::parse(line.split(' ').map(OsString::from), &mut report);
        (parsed, report.errors().concat())
    }

    #[test]
    fn options_take_any_number_of_dashes_and_a_slash_takes_no_value() {
        let (parsed, errors) = parse("--A 1 -f - B --quiet -C 3 /D +E 5 --+F 6 --hush");
        let show = |entry: &Entry| format!("{}={}", entry.key, entry.value.escape_ascii());
        let options: Vec<_> = parsed.sources.command_line.iter().map(show).collect();
        assert_eq!(options, ["A=1", "B=--quiet", "C=3", "/D=", "+E=5", "+F=6"]);
        assert_eq!(parsed.sources.torrc, Some("-".into()));
        assert_eq!((parsed.console, errors.as_str()), (Some(Severity::Warn), ""));
    }

    #[test]
    fn mistakes_come_with_their_fix() {
        for (line, fix) in [
            ("--SocksPort", "followed by a value"),
            ("--SocksPort=0", "a space after"),
            ("/etc/tor/torrc", "put -f before"),
            ("-f a -f b", "%include"),
            ("--dump-config", "short or full"),
            ("--dump-config long", "short or full"),
            ("--newpass secret", "not implemented"),
            ("--hash-password my secret words", "in quotes"),
        ] {
            let (_, errors) = parse(line);
            assert!(errors.contains(fix) && !errors.contains("secret"), "{errors}");
        }
    }
}
