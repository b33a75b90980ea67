//! The types of the options that are obeyed. A type says how a value is parsed, what it becomes,
//! and which [`Kind`] a controller is told.

use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::User;
use tearless_onion::cluster::StoreUrl;
use tearless_onion::config::PostQuantum;
use tearless_onion::service::{Earning, Policy};
use tearless_onion::wallet::Spending;

use crate::listen::{Access, granting_socket};
use crate::report::{Report, quote};
use crate::row::Kind;
use crate::setting::Setting;
use crate::value::{self, keyword};

/// The largest value of tor's integer options.
pub const INT_MAX: u64 = i32::MAX as u64;
const MIN_CIRCUIT_DIRTINESS: Duration = Duration::from_secs(10);
const MAX_CIRCUIT_DIRTINESS: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const MAX_NICKNAME_BYTES: usize = 19;
/// Authorities turn down a descriptor of over 20,000 bytes.
const MAX_CONTACT_BYTES: usize = 8192;

pub trait ValueType {
    type Value;
    const KIND: Kind;

    /// An error says what was found and what is wanted.
    fn parse(text: &str) -> Result<Self::Value, String>;

    /// A type replaces this if it needs the value's bytes, or has a warning to give.
    fn read(line: &Setting, report: &mut Report) -> Option<Self::Value> {
        report.parse(line, Self::parse)
    }
}

/// Declares types that need only a parser, as `Name: Kind => Value = parser;`.
macro_rules! value_types {
    ($($name:ident: $kind:ident => $value:ty = $parser:expr;)+) => {$(
        pub enum $name {}

        impl ValueType for $name {
            type Value = $value;
            const KIND: Kind = Kind::$kind;

            fn parse(text: &str) -> Result<$value, String> {
                let parser: fn(&str) -> Result<$value, String> = $parser;
                parser(text)
            }
        }
    )+};
}

value_types! {
    Flag: Flag => bool = value::flag;
    AutoFlag: AutoFlag => Option<bool> = value::auto_flag;
    Interval: Interval => Duration = value::interval;
    Size: Size => u64 = value::size;
    Ports: Commas => Vec<u16> = value::ports;

    // The module under `config` that such an option belongs to parses each of its lines.
    Lines: List => () = |_| Ok(());
    Relays: Relays => () = |_| Ok(());

    Timeout: Interval => Duration = timeout;
    TimeGranularity: Milliseconds => Duration = time_granularity;
    KeyPeriod: Interval => Duration = key_period;
    // Controllers read an option of the kind `Interval` as a number, which `auto` is not.
    AutoInterval: Text => Option<Duration> = |text| {
        (!text.eq_ignore_ascii_case("auto")).then(|| value::interval(text)).transpose()
    };
    Rate: Size => u64 = rate;
    Account: Text => User = value::account;
    ProcessId: Text => u32 = process_id;
    Descriptor: Number => Option<i32> = descriptor;
    SyslogTag: Text => String = syslog_tag;
    Nickname: Text => String = nickname;
    Contact: Text => String = contact;
    ServiceVersion: Number => u8 = service_version;
    SocketPath: Text => (PathBuf, Access) = granting_socket;
    Store: Text => StoreUrl = |text| text.parse::<StoreUrl>().map_err(|error| error.to_string());
    Publication: Commas => () = publication;

    ScrubbingMode: Text => Scrubbing = |text| keyword(text, [
        ("0", Scrubbing::Never),
        ("1", Scrubbing::Always),
        ("relay", Scrubbing::InRelay),
    ]);
    PostQuantumLevel: Text => PostQuantum = |text| keyword(text, [
        ("auto", PostQuantum::Auto),
        ("0", PostQuantum::Off),
        ("required", PostQuantum::Required),
        ("strict", PostQuantum::Strict),
    ]);
    SpendingMode: Text => Spending = |text| keyword(text, [
        ("auto", Spending::UnderLoad),
        ("always", Spending::Always),
        ("0", Spending::Never),
    ]);
    WalletMode: Text => KeptSites = |text| keyword(text, [
        ("auto", KeptSites::Named),
        ("disk", KeptSites::All),
        ("memory", KeptSites::None),
    ]);
    EarningMode: Text => Option<Earning> = |text| keyword(text, [
        ("0", None),
        ("pow", Some(Earning::Work)),
        ("application", Some(Earning::Application)),
    ]);
    CircuitIdProtocol: Text => bool = |text| keyword(text, [("haproxy", true), ("none", false)]);
}

/// When addresses are scrubbed from the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scrubbing {
    Never,
    Always,
    InRelay,
}

/// The sites whose passes are kept on disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeptSites {
    Named,
    All,
    None,
}

/// A whole number from `MIN` to `MAX`, as a `T`.
pub struct Number<T, const MIN: u64, const MAX: u64>(PhantomData<T>);

impl<T: TryFrom<u64>, const MIN: u64, const MAX: u64> ValueType for Number<T, MIN, MAX> {
    type Value = T;
    const KIND: Kind = Kind::Number;

    fn parse(text: &str) -> Result<T, String> {
        let number = value::number(text, MIN..=MAX)?;
        number.try_into().map_err(|_| format!("{number} is too large for this machine"))
    }
}

/// A `T` that has no default.
pub struct Optional<T>(PhantomData<T>);

impl<T: ValueType> ValueType for Optional<T> {
    type Value = Option<T::Value>;
    const KIND: Kind = T::KIND;

    fn parse(text: &str) -> Result<Self::Value, String> {
        if text.is_empty() { Ok(None) } else { T::parse(text).map(Some) }
    }

    fn read(line: &Setting, report: &mut Report) -> Option<Self::Value> {
        T::read(line, report).map(Some)
    }
}

/// A `T` whose 0 stands for no limit, or leaves the choice to the daemon.
pub struct ZeroIsNone<T>(PhantomData<T>);

impl<T: ValueType<Value: Default + PartialEq>> ValueType for ZeroIsNone<T> {
    type Value = Option<T::Value>;
    const KIND: Kind = T::KIND;

    fn parse(text: &str) -> Result<Self::Value, String> {
        Ok(Some(T::parse(text)?).filter(|value| *value != T::Value::default()))
    }
}

/// An absolute path.
pub enum Path {}

impl ValueType for Path {
    type Value = PathBuf;
    const KIND: Kind = Kind::Path;

    fn parse(text: &str) -> Result<PathBuf, String> {
        value::absolute(text.as_bytes())
    }

    fn read(line: &Setting, report: &mut Report) -> Option<PathBuf> {
        let path = value::absolute(&line.value).map_err(|cause| report.refuse(line, cause)).ok()?;
        // Started from elsewhere, the daemon would make a new directory, with new keys.
        if !line.value.starts_with(b"/") && !line.value.starts_with(b"~/") {
            report.warn(line, format!("the path is relative; from here it means {path:?}"));
        }
        Some(path)
    }
}

/// A time that is brought within bounds with a warning, as tor does for `MaxCircuitDirtiness`.
pub enum Dirtiness {}

impl ValueType for Dirtiness {
    type Value = Duration;
    const KIND: Kind = Kind::Interval;

    fn parse(text: &str) -> Result<Duration, String> {
        value::interval(text)
    }

    fn read(line: &Setting, report: &mut Report) -> Option<Duration> {
        let wanted = report.parse(line, Self::parse)?;
        let allowed = wanted.clamp(MIN_CIRCUIT_DIRTINESS, MAX_CIRCUIT_DIRTINESS);
        if allowed != wanted {
            report.warn(line, format!("out of range; using {} seconds", allowed.as_secs()));
        }
        Some(allowed)
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = value::interval(text)?;
    if timeout.is_zero() {
        return Err("the time must be above 0".into());
    }
    Ok(timeout)
}

fn time_granularity(text: &str) -> Result<Duration, String> {
    let granularity = value::milliseconds(text)?;
    if granularity.as_millis() == 0 {
        return Err("it must be at least 1 msec".into());
    }
    Ok(granularity)
}

fn key_period(text: &str) -> Result<Duration, String> {
    let period = value::interval(text)?;
    if !(Policy::MIN_PERIOD..=Policy::MAX_PERIOD).contains(&period) {
        return Err("visitors accept only keys with a period of 1 to 30 days".into());
    }
    Ok(period)
}

fn rate(text: &str) -> Result<u64, String> {
    match value::size(text)? {
        0 => Err("0 would stop all traffic; remove the line to have no limit".into()),
        bytes => Ok(bytes),
    }
}

/// tor lets a description follow the number, after a space or a colon.
fn process_id(text: &str) -> Result<u32, String> {
    let number = text.split([' ', ':']).next().unwrap_or(text);
    Number::<u32, 1, INT_MAX>::parse(number)
}

/// To tor, the largest number stands for none.
fn descriptor(text: &str) -> Result<Option<i32>, String> {
    if text.parse() == Ok(u64::MAX) {
        return Ok(None);
    }
    Number::<i32, 0, INT_MAX>::parse(text).map(Some)
}

fn syslog_tag(text: &str) -> Result<String, String> {
    if !text.bytes().all(|byte| byte.is_ascii_graphic() && !b":[]".contains(&byte)) {
        return Err(format!("{} is not one word of ASCII without : [ or ]", quote(text)));
    }
    Ok(text.to_owned())
}

fn nickname(text: &str) -> Result<String, String> {
    if text.len() > MAX_NICKNAME_BYTES || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let rule = format!("use 1 to {MAX_NICKNAME_BYTES} ASCII letters and digits");
        return Err(format!("{} is not a nickname; {rule}", quote(text)));
    }
    Ok(text.to_owned())
}

/// The text goes into the signed descriptor, where a line break would start another item.
fn contact(text: &str) -> Result<String, String> {
    if text.contains(|c: char| c.is_control() && c != '\t') {
        Err("the text has a line break or another control character; remove it".into())
    } else if text.len() > MAX_CONTACT_BYTES {
        Err(format!("the text is over {MAX_CONTACT_BYTES} bytes; shorten it"))
    } else {
        Ok(text.to_owned())
    }
}

fn service_version(text: &str) -> Result<u8, String> {
    match text {
        "3" => Ok(3),
        "2" => Err("version 2 is gone from the network; remove this line".into()),
        _ => Err(format!("{} is not 3, the only version", quote(text))),
    }
}

/// A relay always publishes to the directory authorities, so nothing else may be asked for.
fn publication(text: &str) -> Result<(), String> {
    if text.split(',').all(|to| matches!(to.trim_ascii(), "1" | "v3" | "V3")) {
        return Ok(());
    }
    Err("not implemented, so the relay would be listed by the authorities; set it to 1 if you \
         accept that"
        .into())
}
