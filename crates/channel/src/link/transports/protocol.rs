//! Reads what the program of a transport writes to its standard output
//! (<https://spec.torproject.org/pt-spec/ipc.html>).

use std::net::SocketAddr;

use crate::link::reach::SocksVersion;

/// The keys and values of a LOG or STATUS line.
pub(super) type Fields = Vec<(String, String)>;

/// A transport that a program offers.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::link) struct Method {
    pub(in crate::link) name: String,
    pub(in crate::link) version: SocksVersion,
    pub(in crate::link) address: SocketAddr,
}

/// A line that someone must hear of.
#[derive(Debug, PartialEq)]
pub(super) enum Message {
    /// The program is set up, and offers these of the transports that it was asked for.
    Ready(Vec<Method>),
    /// It does not offer one, with its name and the reason.
    Declined(String),
    Log {
        severity: String,
        text: String,
        fields: Fields,
    },
    Status(Fields),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Version,
    Methods,
    Done,
}

/// How far a program is in setting itself up.
pub(super) struct Setup<'a> {
    wanted: &'a [String],
    /// Whether it was given a proxy, and has yet to say that it uses it.
    owes_proxy: bool,
    stage: Stage,
    methods: Vec<Method>,
}

impl<'a> Setup<'a> {
    pub(super) fn new(wanted: &'a [String], has_proxy: bool) -> Self {
        Self { wanted, owes_proxy: has_proxy, stage: Stage::Version, methods: Vec::new() }
    }

    /// Takes in one line. After an error, whose words can follow its name, the program must not be
    /// used.
    pub(super) fn take(&mut self, line: &str) -> Result<Option<Message>, String> {
        let (keyword, rest) = line.split_once(' ').unwrap_or((line, ""));
        match (keyword, self.stage) {
            ("LOG", _) => return Ok(fields(rest).and_then(log_message)),
            ("STATUS", _) => return Ok(fields(rest).map(Message::Status)),
            ("VERSION", Stage::Version) if rest == "1" => self.stage = Stage::Methods,
            ("PROXY", Stage::Methods) if rest == "DONE" => self.owes_proxy = false,
            ("CMETHOD", Stage::Methods) => {
                let method = method(rest).ok_or("has offered a transport in a malformed line")?;
                let is_new = self.methods.iter().all(|known| known.name != method.name);
                if is_new && self.wanted.contains(&method.name) {
                    self.methods.push(method);
                }
            }
            ("CMETHOD-ERROR", Stage::Methods) => return Ok(Some(Message::Declined(rest.into()))),
            ("CMETHODS", Stage::Methods) if rest == "DONE" => {
                if self.owes_proxy {
                    return Err("has not confirmed the proxy, and might bypass it".into());
                }
                self.stage = Stage::Done;
                return Ok(Some(Message::Ready(std::mem::take(&mut self.methods))));
            }
            // Its reason may repeat the proxy's URI, and with that the password.
            ("PROXY-ERROR", _) => return Err("cannot use the proxy".into()),
            ("ENV-ERROR", _) if self.owes_proxy => {
                return Err("has refused its environment, perhaps for the proxy".into());
            }
            ("ENV-ERROR", _) => return Err(format!("has refused its environment: {rest:?}")),
            ("VERSION" | "VERSION-ERROR", _) => {
                return Err("does not speak version 1 of the transport protocol".into());
            }
            ("PROXY" | "CMETHOD" | "CMETHOD-ERROR" | "CMETHODS", _) => {
                return Err(format!("has written {keyword} out of turn"));
            }
            _ => {}
        }
        Ok(None)
    }
}

fn method(text: &str) -> Option<Method> {
    let mut words = text.split_ascii_whitespace();
    let name = words.next()?.to_owned();
    let version = match words.next()? {
        "socks4" => SocksVersion::Four,
        "socks5" => SocksVersion::Five,
        _ => return None,
    };
    let address: SocketAddr = words.next()?.parse().ok()?;
    (address.port() != 0).then_some(Method { name, version, address })
}

fn log_message(fields: Fields) -> Option<Message> {
    let value = |wanted: &str| Some(fields.iter().find(|(key, _)| key == wanted)?.1.clone());
    let severity = value("SEVERITY")?;
    let text = value("MESSAGE")?;
    let is_known = ["error", "warning", "notice", "info", "debug"].contains(&&severity[..]);
    is_known.then_some(Message::Log { severity, text, fields })
}

/// Reads `KEY=VALUE` words, in which a value may be a quoted string with C's escapes.
fn fields(text: &str) -> Option<Fields> {
    let mut fields = Vec::new();
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        let (key, tail) = rest.split_once('=')?;
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"') {
            return None;
        }
        let (value, tail) = match tail.strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => {
                let (value, tail) = tail.split_once(' ').unwrap_or((tail, ""));
                (value.to_owned(), tail)
            }
        };
        fields.push((key.to_owned(), value));
        rest = tail.trim_ascii_start();
    }
    (!fields.is_empty()).then_some(fields)
}

/// Reads up to the closing quote, and returns what follows that too.
fn unquote(text: &str) -> Option<(String, &str)> {
    let mut value = Vec::new();
    let mut rest = text.as_bytes();
    let number =
        |digits: &[u8], radix| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
    loop {
        let (byte, length) = match rest {
            [b'"', tail @ ..] => {
                let tail = text.get(text.len() - tail.len()..)?;
                return Some((String::from_utf8_lossy(&value).into_owned(), tail));
            }
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'x', ..] => (number(rest.get(2..4)?, 16)?, 4),
            [b'\\', b'0'..=b'7', ..] => {
                let is_octal = |digit: &&u8| matches!(**digit, b'0'..=b'7');
                let digits = rest.iter().skip(1).take(3).take_while(is_octal).count();
                (number(rest.get(1..=digits)?, 8)?, 1 + digits)
            }
            [b'\\', escaped, ..] => (*escaped, 2),
            [plain, ..] => (*plain, 1),
            [] => return None,
        };
        value.push(byte);
        rest = rest.get(length..)?;
    }
}
