//! Single onion services, which give up the service's anonymity, and the safeguards against doing
//! so by accident.

use std::path::Path;

use super::value;
use crate::directories::{SECRET_KEY, shell_word};
use crate::{Report, Settings};

/// In a `HiddenServiceDir`: relays have seen where this key is served from.
pub const MARKER: &str = "onion_service_non_anonymous";

const OPTIONS: [&str; 2] = ["HiddenServiceSingleHopMode", "HiddenServiceNonAnonymousMode"];

pub fn take_from(settings: &mut Settings, report: &mut Report, has_socks: bool) -> bool {
    let lines = OPTIONS.map(|name| {
        settings.take_one(name).filter(|line| line.parse(report, value::flag) == Some(true))
    });
    match &lines {
        [None, None] => return false,
        [Some(line), None] | [None, Some(line)] => {
            let [one, other] = OPTIONS;
            let fix = format!("set both {one} and {other} to 1 if you accept that, or neither");
            report.refuse(line, format!("this reveals where every service here is; {fix}"));
        }
        [Some(_), Some(line)] if has_socks => {
            let fix = "set SocksPort 0, and run another daemon as the client";
            report
                .refuse(line, format!("a daemon that is not anonymous cannot be a client; {fix}"));
        }
        [Some(_), Some(line)] => {
            report.warn(line, "the services here are not anonymous; their visitors still are");
        }
    }
    true
}

/// A key serves in one mode only.
pub fn check_directory(directory: &Path, single_onion: bool) -> Result<(), String> {
    let holds = |name| directory.join(name).symlink_metadata().is_ok();
    match (single_onion, holds(MARKER)) {
        (false, true) => Err("this key served a single onion service, so its location is known; \
                              use a new directory for an anonymous one"
            .into()),
        (true, false) if holds(SECRET_KEY) => Err(format!(
            "this key may have served an anonymous service, whose location would be revealed; \
             use a new directory, or confirm with: touch {}",
            shell_word(&directory.join(MARKER))
        )),
        _ => Ok(()),
    }
}
