//! A controller that finds a running daemon by its torrc.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use data_encoding::{HEXUPPER, HEXUPPER_PERMISSIVE};
use zeroize::Zeroizing;

use super::cookie::{self, Cookie};
use super::files;
use crate::logging::printable;
use tearless_torrc::Control;
use tearless_torrc::Listen;
use tearless_torrc::locate;
use tearless_torrc::quote;

/// Other users can read a process's arguments, but not its environment.
const PASSWORD_VARIABLE: &str = "TEARLESS_CONTROL_PASSWORD";
const PATIENCE: Duration = Duration::from_secs(30);
/// For a reply, or the list of ports.
const MAX_BYTES: u64 = 64 * 1024;

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// An authenticated connection to a daemon's control port. Its calls block.
pub struct Controller(BufReader<Box<dyn Stream>>);

impl Controller {
    /// Connects to the daemon that was started with this `-f` and `--defaults-torrc`. It shows the
    /// cookie if it can read that, and otherwise the password in `TEARLESS_CONTROL_PASSWORD`.
    pub fn connect(torrc: Option<&Path>, defaults: Option<&Path>) -> Result<Self> {
        let password = std::env::var_os(PASSWORD_VARIABLE).map(|p| Zeroizing::new(p.into_vec()));
        Self::connect_to(&locate::control(torrc, defaults)?, password.as_ref().map(|p| &p[..]))
    }

    /// Lets the visitor on `circuit` have `count` passes.
    pub fn grant_passes(&mut self, circuit: u32, count: u32) -> Result<()> {
        self.ask(&format!("ONIONPASS_GRANT {circuit} {count}")).map(drop)
    }

    /// Makes the service at the onion `address` issue passes under a new key.
    pub fn rotate_pass_key(&mut self, address: &str) -> Result<()> {
        let parsed = tearless_torrc::key_text::parse_address(address).with_context(|| {
            format!("{} is not an onion address; copy it from the hostname file", quote(address))
        })?;
        self.ask(&format!("ONIONPASS_ROTATE {}", tearless_torrc::key_text::bare(parsed))).map(drop)
    }

    pub(super) fn connect_to(config: &Control, password: Option<&[u8]>) -> Result<Self> {
        let mut failure = anyhow!(
            "the torrc has no control port. Add \"ControlPort 9051\" and \
             \"CookieAuthentication 1\" and restart the daemon, or name its torrc with -f"
        );
        for (listen, _) in &config.ports {
            match reach(listen, config) {
                Ok(stream) => {
                    let mut controller = Self(BufReader::new(stream));
                    controller.authenticate(config, password)?;
                    return Ok(controller);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Goes by the torrc rather than by what the port says: anyone may have taken that while the
    /// daemon was down, and could name any file as its cookie.
    fn authenticate(&mut self, config: &Control, password: Option<&[u8]>) -> Result<()> {
        // A daemon that answers has finished writing its cookie.
        self.ask("PROTOCOLINFO 1")?;
        let or_password = format!("put the control password in {PASSWORD_VARIABLE}");
        let password = password.filter(|_| !config.passwords.is_empty());
        let cookie = config.cookie_file.as_ref().map(|file| (Cookie::read(&file.path), &file.path));
        let secret = Zeroizing::new(match (cookie, password) {
            (Some((Ok(cookie), _)), _) => self.challenge(&cookie)?,
            (_, Some(password)) => HEXUPPER.encode(password),
            (Some((Err(error), path)), None) => bail!(
                "cannot read the cookie {path:?}: {error}. Run this as the daemon's user{}",
                if config.passwords.is_empty() { "".into() } else { format!(", or {or_password}") }
            ),
            (None, None) if config.passwords.is_empty() => String::new(),
            (None, None) => bail!("the daemon wants a password; {or_password}"),
        });
        let command = Zeroizing::new(["AUTHENTICATE ", &secret].concat());
        self.ask(&command).map(drop).context("cannot authenticate")
    }

    /// Checks the daemon's proof that it knows the cookie, and returns ours in hex.
    fn challenge(&mut self, cookie: &Cookie) -> Result<String> {
        let nonce = cookie::nonce();
        let reply = self.ask(&format!("AUTHCHALLENGE SAFECOOKIE {}", HEXUPPER.encode(&nonce)))?;
        let field = |name| {
            let hex = reply.split(' ').find_map(|word| word.strip_prefix(name));
            let bytes = hex.and_then(|hex: &str| HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok());
            bytes.context("the answer to AUTHCHALLENGE is malformed")
        };
        let proofs = cookie.proofs(&nonce, &field("SERVERNONCE=")?);
        ensure!(
            verify_slices_are_equal(proofs.server.as_ref(), &field("SERVERHASH=")?).is_ok(),
            "what answers on the control port does not know the cookie, so it is not this torrc's \
             daemon; check what else is running"
        );
        Ok(HEXUPPER.encode(proofs.controller.as_ref()))
    }

    fn ask(&mut self, command: &str) -> Result<String> {
        let line = Zeroizing::new([command, "\r\n"].concat());
        self.0.get_mut().write_all(line.as_bytes()).context("the daemon closed the connection")?;
        read_reply(&mut self.0)
    }
}

/// The last line of a reply that has no data, if it reports success.
pub(super) fn read_reply(input: impl BufRead) -> Result<String> {
    for line in input.take(MAX_BYTES).lines() {
        let line = line.context("no answer from the control port")?;
        let parts = line.split_at_checked(3).filter(|(code, _)| code.parse::<u16>().is_ok());
        match parts.and_then(|(code, rest)| Some((code, rest.split_at_checked(1)?))) {
            Some((_, ("-", _))) => {}
            Some(("250", (" ", text))) => return Ok(text.into()),
            Some((code, (" ", text))) => bail!("the daemon refused: {} ({code})", printable(text)),
            _ => bail!("the answer {} is not from a control port; check the torrc", quote(&line)),
        }
    }
    bail!("the control port closed the connection, or sent too much; see the daemon's log")
}

fn reach(listen: &Listen, config: &Control) -> Result<Box<dyn Stream>> {
    let listen = match listen {
        Listen::Tcp(address) if listen.is_auto() => Listen::Tcp(chosen_port(*address, config)?),
        fixed => fixed.clone(),
    };
    dial(&listen)
        .map_err(|error| advise(&format!("connect to the control port at {listen}"), &error))
}

fn advise(attempt: &str, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        io::ErrorKind::PermissionDenied => "Run this as the daemon's user",
        _ => "Is the daemon running?",
    };
    anyhow!("cannot {attempt}: {error}. {advice}")
}

/// The port that `auto` became.
fn chosen_port(auto: SocketAddr, config: &Control) -> Result<SocketAddr> {
    let file = config.port_file.as_ref().context(
        "\"ControlPort auto\" cannot be found without ControlPortWriteToFile; add that to the torrc \
         and restart the daemon",
    )?;
    let path = &file.path;
    let list = tearless_host::file::read(path, MAX_BYTES as usize)
        .map_err(|error| advise(&format!("read {path:?}"), &error))?;
    let found = files::tcp_ports(&String::from_utf8_lossy(&list)).find(|at| at.ip() == auto.ip());
    found.with_context(|| format!("{path:?} lists no port on {}; restart the daemon", auto.ip()))
}

fn dial(listen: &Listen) -> io::Result<Box<dyn Stream>> {
    Ok(match listen {
        Listen::Tcp(address) => {
            let ip = match address.ip() {
                ip if !ip.is_unspecified() => ip,
                ip if ip.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
                _ => Ipv6Addr::LOCALHOST.into(),
            };
            let stream = TcpStream::connect_timeout(&(ip, address.port()).into(), PATIENCE)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            Box::new(stream)
        }
        Listen::Unix(path) => {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            Box::new(stream)
        }
    })
}

#[cfg(test)]
pub(super) mod fuzz;
