//! A members' site that gives Onion Passes to whoever logs in. `docs/guide/passes.md` has its
//! torrc.
//!
//! ```text
//! MEMBERS_PASSWORD=... members_site 127.0.0.1:8080 /run/tearless-site/grant
//! ```
//!
//! To port it, take `circuit_of` and `grant`; the rest is a small web server. No page repeats
//! anything that a visitor sent, so there is nothing to escape.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use subtle::ConstantTimeEq;

const PASSES_PER_LOGIN: u32 = 30;
const WORKERS: usize = 16;
const MAX_BYTES: u64 = 16 * 1024;
const PATIENCE: Duration = Duration::from_secs(30);

const FORM: &str = r#"<form method="post"><label>Password
<input type="password" name="password"></label> <button>Log in</button></form>"#;

struct Site {
    password: String,
    /// The service's `HiddenServiceOnionPassSocket`.
    granting_socket: PathBuf,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [listen, granting_socket] = &arguments[..] else {
        bail!("usage: members_site LISTEN_ADDRESS GRANTING_SOCKET");
    };
    let password = env::var("MEMBERS_PASSWORD").ok().filter(|password| !password.is_empty());
    let site = Site {
        password: password.context("put the site's password in MEMBERS_PASSWORD")?,
        granting_socket: granting_socket.into(),
    };
    let listen: SocketAddr = listen.parse().context("give the listen address as IP:PORT")?;
    ensure!(listen.ip().is_loopback(), "listen on 127.0.0.1, or anyone could send a PROXY line");
    let listener = TcpListener::bind(listen).with_context(|| format!("cannot use {listen}"))?;
    println!("Listening on {}", listener.local_addr()?);

    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                for visitor in listener.incoming().flatten() {
                    if let Err(error) = serve(&visitor, &site) {
                        eprintln!("A request failed: {error:#}");
                    }
                }
            });
        }
    });
    Ok(())
}

fn serve(mut visitor: &TcpStream, site: &Site) -> Result<()> {
    let mut input = bounded(visitor);
    let circuit = circuit_of(&read_line(&mut input)?)
        .context("there is no PROXY line; set HiddenServiceExportCircuitID haproxy")?;
    let is_login = read_line(&mut input)?.starts_with("POST ");
    let body = read_body(&mut input)?;

    let is_member = |password: Vec<u8>| password.ct_eq(site.password.as_bytes()).into();
    let (status, page) = if !is_login {
        ("200 OK", FORM.to_owned())
    } else if !form_field(&body, "password").is_some_and(is_member) {
        ("403 Forbidden", format!("<p>Wrong password.</p>{FORM}"))
    } else if let Err(error) = grant(site, circuit) {
        eprintln!("No passes were granted: {error:#}");
        ("503 Service Unavailable", "<p>Welcome. There are no passes just now.</p>".to_owned())
    } else {
        ("200 OK", format!("<p>Welcome. You may collect {PASSES_PER_LOGIN} passes.</p>"))
    };
    let page = format!("<!doctype html><title>Members</title>{page}\n");
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/html; charset=utf-8\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{page}",
        page.len()
    );
    Ok(visitor.write_all(response.as_bytes())?)
}

/// The daemon starts each connection with a line such as
/// `PROXY TCP6 fc00:dead:beef:4dad::0:d3 ::1 211 80`. The source's last 32 bits are the circuit.
fn circuit_of(line: &str) -> Option<u32> {
    let source: Ipv6Addr = line.strip_prefix("PROXY TCP6 ")?.split(' ').next()?.parse().ok()?;
    Some(source.to_bits() as u32)
}

fn grant(site: &Site, circuit: u32) -> Result<()> {
    let daemon = UnixStream::connect(&site.granting_socket);
    let mut daemon = daemon.context("cannot connect to the granting socket")?;
    daemon.set_read_timeout(Some(PATIENCE))?;
    writeln!(daemon, "GRANT {circuit} {PASSES_PER_LOGIN}")?;
    let reply = read_line(&mut BufReader::new(daemon.take(MAX_BYTES)))?;
    ensure!(reply == "OK", "the daemon answered {reply:?}");
    Ok(())
}

/// Skips the headers, and returns what follows them.
fn read_body(input: &mut impl BufRead) -> Result<String> {
    let mut length = 0;
    while let Some((name, value)) = read_line(input)?.split_once(':') {
        if name.eq_ignore_ascii_case("Content-Length") {
            length = value.trim().parse()?;
        }
    }
    let body = io::read_to_string(input.take(length))?;
    ensure!(body.len() as u64 == length, "the body is too long, or was cut short");
    Ok(body)
}

fn form_field(body: &str, name: &str) -> Option<Vec<u8>> {
    let value = body.split('&').find_map(|field| field.strip_prefix(name)?.strip_prefix('='))?;
    let value = value.replace('+', " ");
    let mut pieces = value.split('%');
    let mut decoded = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (hex, rest) = piece.split_at_checked(2)?;
        decoded.push(u8::from_str_radix(hex, 16).ok()?);
        decoded.extend(rest.as_bytes());
    }
    Some(decoded)
}

fn read_line(input: &mut impl BufRead) -> Result<String> {
    let mut line = String::new();
    input.read_line(&mut line)?;
    ensure!(line.ends_with('\n'), "the message is too long, or was cut short");
    Ok(line.trim_end().to_owned())
}

/// Limits bytes and time in total, so that neither a flood nor a trickle holds a worker.
fn bounded(stream: &TcpStream) -> impl BufRead {
    struct Until<'a>(&'a TcpStream, Instant);
    impl Read for Until<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let left = self.1.checked_duration_since(Instant::now());
            self.0.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
            self.0.read(buffer)
        }
    }
    BufReader::new(Until(stream, Instant::now() + PATIENCE).take(MAX_BYTES))
}
