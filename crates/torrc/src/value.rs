//! Parses the forms of value that many options share, with the units of tor's manual page.
//!
//! An error says what was found and what is wanted.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use ipnet::IpNet;
use nix::unistd::User;

use crate::report::{CURLY_QUOTES, quote};
use crate::syntax::unquote;

/// What fits in `sun_path` on Linux, less the final NUL.
const MAX_SOCKET_PATH_BYTES: usize = 107;

pub(crate) fn flag(text: &str) -> Result<bool, String> {
    keyword(text, [("0", false), ("1", true)])
}

/// `None` is `auto`.
pub(crate) fn auto_flag(text: &str) -> Result<Option<bool>, String> {
    keyword(text, [("0", Some(false)), ("1", Some(true)), ("auto", None)])
}

/// Reads one of a few words, in any letter case.
pub(crate) fn keyword<T, const N: usize>(text: &str, choices: [(&str, T); N]) -> Result<T, String> {
    let mut words = Vec::new();
    for (word, value) in choices {
        if word.eq_ignore_ascii_case(text) {
            return Ok(value);
        }
        words.push(word);
    }
    let last = words.pop().unwrap_or_default();
    Err(format!("{} is not {} or {last}", quote(text), words.join(", ")))
}

/// The first user that is found is remembered, since a sandbox hides the list of users.
pub(crate) fn account(name: &str) -> Result<User, String> {
    static FIRST: OnceLock<User> = OnceLock::new();
    if let Some(user) = FIRST.get().filter(|user| user.name == name) {
        return Ok(user.clone());
    }
    match User::from_name(name) {
        Ok(Some(user)) => {
            FIRST.get_or_init(|| user.clone());
            Ok(user)
        }
        Ok(None) => Err(format!("there is no user {}; create it, or name another", quote(name))),
        Err(error) => Err(format!("cannot look up the user {}: {error}", quote(name))),
    }
}

pub(crate) fn number<T>(text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display,
{
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        format!("{} is not a whole number from {} to {}", quote(text), range.start(), range.end())
    })
}

pub(crate) fn port(text: &str) -> Result<u16, String> {
    number(text, 1..=u16::MAX).map_err(|_| format!("{} is not a port from 1 to 65535", quote(text)))
}

/// The items of a list with commas, without the empty ones.
pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim_ascii).filter(|item| !item.is_empty())
}

/// Reads `ADDRESS`, `ADDRESS/BITS` or `ADDRESS/MASK`. An IPv6 address may have brackets.
pub(crate) fn network(text: &str) -> Option<IpNet> {
    let (host, mask) = text.split_once('/').map_or((text, None), |(host, mask)| (host, Some(mask)));
    let unbracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let address: IpAddr = unbracketed.unwrap_or(host).parse().ok()?;
    match mask {
        None => Some(address.into()),
        Some(mask) if mask.contains('.') => IpNet::with_netmask(address, mask.parse().ok()?).ok(),
        Some(bits) => IpNet::new(address, bits.parse().ok()?).ok(),
    }
}

pub(crate) fn ports(text: &str) -> Result<Vec<u16>, String> {
    items(text).map(port).collect()
}

/// Splits `90seconds` or `1.5 GB`. The unit comes back in lower case.
fn amount(text: &str) -> Option<(f64, String)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    Some((number.parse().ok()?, unit.trim_ascii().to_ascii_lowercase()))
}

fn duration(text: &str, seconds_without_unit: f64) -> Result<Duration, String> {
    let parsed = amount(text).and_then(|(number, unit)| {
        let seconds = match unit.strip_suffix('s').unwrap_or(&unit) {
            _ if unit.is_empty() => seconds_without_unit,
            "msec" | "millisecond" => 0.001,
            "second" => 1.0,
            "minute" => 60.0,
            "hour" => 3600.0,
            "day" => 86_400.0,
            "week" => 604_800.0,
            "month" => 2_629_728.0,
            _ => return None,
        };
        Some(number * seconds)
    });
    match parsed {
        // This is tor's limit. It also keeps `Instant + Duration` from overflowing.
        Some(seconds) if seconds <= f64::from(i32::MAX) => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err(format!("{} is too long; the limit is 68 years", quote(text))),
        None => Err(format!(
            "{} is not a time; write a number and seconds, minutes, hours, days or weeks",
            quote(text)
        )),
    }
}

pub(crate) fn interval(text: &str) -> Result<Duration, String> {
    duration(text, 1.0)
}

pub(crate) fn milliseconds(text: &str) -> Result<Duration, String> {
    duration(text, 0.001)
}

/// Reads an amount of data, and returns it in bytes.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    const PREFIXES: [(&str, &str); 4] =
        [("k", "kilo"), ("m", "mega"), ("g", "giga"), ("t", "tera")];
    let parsed = amount(text).and_then(|(number, unit)| {
        let prefixed = PREFIXES.iter().zip(1..).find_map(|((short, long), power)| {
            Some((unit.strip_prefix(long).or_else(|| unit.strip_prefix(short))?, power))
        });
        let (base, power) = prefixed.unwrap_or((&unit, 0));
        let bytes = match base {
            "" | "b" | "byte" | "bytes" => number,
            "bit" | "bits" => number / 8.0,
            _ => return None,
        };
        Some(bytes * 1024f64.powi(power)).filter(|bytes| *bytes < i64::MAX as f64)
    });
    parsed.map(|bytes| bytes as u64).ok_or_else(|| {
        format!("{} is not a size; write a number and bytes, KB, MB, GB or Mbits", quote(text))
    })
}

/// Splits off the first word, and the blanks after it.
pub(crate) fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(|c: char| c.is_ascii_whitespace()).unwrap_or((text, ""));
    (word, rest.trim_ascii_start())
}

/// Splits `host`, `host:port`, `[v6]`, `[v6]:port` or a bare IPv6 address.
pub(crate) fn host_and_port(text: &str) -> (&str, Option<&str>) {
    if let Some(bracketed) = text.strip_prefix('[') {
        return match (bracketed.split_once("]:"), bracketed.strip_suffix(']')) {
            (Some((host, port)), _) => (host, Some(port)),
            (None, host) => (host.unwrap_or(text), None),
        };
    }
    match text.split_once(':') {
        Some((host, port)) if !port.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

/// The home directory, which is looked up once for the same reason as an [`account`].
pub(crate) fn home() -> Option<PathBuf> {
    static HOME: LazyLock<Option<PathBuf>> = LazyLock::new(std::env::home_dir);
    HOME.clone()
}

/// Replaces a leading `~` with the home directory.
pub(crate) fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), home()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

/// Reads a path, which starts from the working directory if it is relative.
pub(crate) fn absolute(bytes: &[u8]) -> Result<PathBuf, String> {
    let text = String::from_utf8_lossy(bytes);
    if text.starts_with(CURLY_QUOTES) || text.starts_with('\'') {
        return Err("only straight double quotes can enclose a path".into());
    }
    if text.trim() != text.trim_ascii() {
        return Err(format!("the path {} starts or ends with an unusual space", quote(&text)));
    }
    // These are pasted without being seen, and would lead to a new directory with new keys.
    if text.contains("\x1b[") || text.contains(['\u{200b}', '\u{feff}']) {
        return Err(format!("the path {} is not what it looks like", quote(&text)));
    }
    std::path::absolute(expand_home(Path::new(OsStr::from_bytes(bytes))))
        .map_err(|_| format!("{} is not a usable path; give an absolute one", quote(&text)))
}

/// Reads what follows `unix:`, a word or a quoted string, and returns the rest of the line too.
pub(crate) fn socket_path(text: &str) -> Result<(PathBuf, &str), String> {
    let (bytes, rest) = if text.starts_with('"') {
        let (bytes, rest) = unquote(text.as_bytes())?;
        (bytes, text[text.len() - rest.len()..].trim_ascii_start())
    } else {
        let (word, rest) = first_word(text);
        (word.as_bytes().to_vec(), rest)
    };
    let path = absolute(&bytes)?;
    if path.as_os_str().len() > MAX_SOCKET_PATH_BYTES {
        return Err(format!(
            "{path:?} is over the {MAX_SOCKET_PATH_BYTES} bytes that a socket allows; shorten it"
        ));
    }
    Ok((path, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_tors_units() {
        for (text, seconds) in
            [("45", 45), ("90seconds", 90), ("1.5 Hours", 5400), ("1\tday", 86400)]
        {
            assert_eq!(interval(text), Ok(Duration::from_secs(seconds)));
        }
        assert_eq!(milliseconds("250"), Ok(Duration::from_millis(250)));
        for text in ["-1", "1,5 hours", "5 s", "minutes", "1e9", "9999 months"] {
            assert!(interval(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_take_tors_units() {
        for (text, bytes) in
            [("7", 7), ("1.5 GB", 3 << 29), ("80 Mbits", 10 << 20), ("2kilobytes", 2048)]
        {
            assert_eq!(size(text), Ok(bytes));
        }
        assert!(size("5 parsecs").is_err() && size("99999999 TB").is_err());
    }
}
