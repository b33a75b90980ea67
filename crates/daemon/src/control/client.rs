//! The controller's end of the protocol, for our own commands. It finds a running daemon by its
//! torrc (<https://spec.torproject.org/control-spec/index.html>).

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use data_encoding::{HEXUPPER, HEXUPPER_PERMISSIVE};
use tearless_torrc::key_text::{bare, parse_address};
use tearless_torrc::{Control, Listen, locate, quote};
use zeroize::Zeroizing;

use super::authentication::{Cookie, random_nonce};
use super::files;
use crate::logging::printable;

/// Other users can read a process's arguments, but not its environment.
const PASSWORD_VARIABLE: &str = "TEARLESS_CONTROL_PASSWORD";
const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// The most that is read of a reply, or of the list of ports.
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
        let parsed = parse_address(address).with_context(|| {
            format!("{} is not an onion address; copy it from the hostname file", quote(address))
        })?;
        self.ask(&format!("ONIONPASS_ROTATE {}", bare(parsed))).map(drop)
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
        let nonce = random_nonce();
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
        let code = line.get(..3).filter(|code| code.parse::<u16>().is_ok());
        let separator = line.get(3..4);
        let text = line.get(4..).unwrap_or_default();
        match (code, separator) {
            (Some(_), Some("-")) => {}
            (Some("250"), Some(" ")) => return Ok(text.into()),
            (Some(code), Some(" ")) => bail!("the daemon refused: {} ({code})", printable(text)),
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
            let stream = TcpStream::connect_timeout(&(ip, address.port()).into(), IO_TIMEOUT)?;
            stream.set_read_timeout(Some(IO_TIMEOUT))?;
            Box::new(stream)
        }
        Listen::Unix(path) => {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(IO_TIMEOUT))?;
            Box::new(stream)
        }
    })
}

/// The fuzzing harness for our own controller, which may have reached an impostor.
#[cfg(test)]
pub(super) mod fuzz {
    use tearless_fuzz::{Harness, Input};

    use super::*;

    /// Answers with its bytes, whatever it is asked.
    struct Impostor(io::Cursor<Vec<u8>>);

    impl Read for Impostor {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer)
        }
    }

    impl Write for Impostor {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    pub(in crate::control) const ANSWERS: Harness = Harness {
        check: |Input(bytes)| {
            let impostor = Impostor(io::Cursor::new(bytes.into()));
            let mut controller = Controller(BufReader::new(Box::new(impostor)));
            let error = controller.challenge(&Cookie::generate()).expect_err("it lacks the cookie");
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        },
        seeds: || {
            tearless_fuzz::texts([
                "250-a\r\n250 AUTHCHALLENGE SERVERHASH=00 SERVERNONCE=01\r\n",
                "515 a\n",
            ])
        },
    };
}
